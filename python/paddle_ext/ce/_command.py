"""Run Paddle CE task folders, and compare their KPIs with the baselines."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from paddle_ext import _arguments, _processes
from paddle_ext.ce import _report, _task, _verdict
from paddle_ext.ce._job import PROFILE
from paddle_ext.ce._task import TaskError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        type=_arguments.path,
        nargs="*",
        default=[Path("ce")],
        metavar="FOLDER",
        help="a task, or a folder of tasks (default: ce)",
    )
    add("--update", action="store_true", help="make this run's values the baselines")
    add("--timeout", type=float, default=3600, help="seconds for each task (default: 3600)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not args.timeout > 0:
        raise ValueError(f"--timeout must be above 0, but is {args.timeout}.")
    tasks = [task for folder in args.folders for task in _task.find(folder)]
    failed = []
    for task in tasks:
        print(f"\n== {task.name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="paddle-ext-") as folder:
            # Apart, since a progress bar could land in the middle of a record.
            logs = [Path(folder) / name for name in ("output", "error output")]
            try:
                passed = _evaluate(task, logs, args)
            except TaskError as error:
                passed = False
                print(f"FAILED: {error}.")
                _show_logs(logs)
        failed += [] if passed else [task.name]
    if failed:
        sys.exit(f"\npaddle-ext: {len(failed)} of {len(tasks)} task(s) failed: {', '.join(failed)}")
    print(f"\n{len(tasks)} task(s) {'updated' if args.update else 'passed'}.")


def _evaluate(task: Path, logs: list[Path], args: argparse.Namespace) -> bool:
    kpis = _task.tracked(task)
    _task.run(task, kpis, logs, args.timeout)
    _verdict.collect_printed(task, kpis, logs)
    verdicts = [_verdict.judge(task, kpi, needs_baseline=not args.update) for kpi in kpis]
    print(*_report.table(verdicts), sep="\n")
    if any(one.is_worse for one in verdicts):
        print(*_report.op_changes(task), sep="\n")
    if any(one.current is None for one in verdicts):
        # In `job | python _ce.py`, a crash shows only as missing records.
        _show_logs(logs)
        return False
    if not args.update:
        return not any(one.fails for one in verdicts)
    if any(one.fault for one in verdicts):
        return False
    for kpi in kpis:
        _keep(task / kpi.out_file, task / kpi.his_file)
    if (task / PROFILE).exists():
        _keep(task / PROFILE, task / "latest_kpis" / PROFILE)
    return True


def _show_logs(logs: list[Path]) -> None:
    for log in logs:
        if log.exists() and (tail := _processes.tail(log, 20)):
            print(f"The end of its {log.name}:\n{tail}")


def _keep(current: Path, baseline: Path) -> None:
    baseline.parent.mkdir(exist_ok=True)
    Path(shutil.copyfile(current, f"{baseline}.part")).replace(baseline)
