"""A CE task's folder: finding it, reading which KPIs it tracks, and running it."""

from __future__ import annotations

import contextlib
import os
import runpy
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from paddle_ext import _processes
from paddle_ext.ce._job import PROFILE

SCRIPT = "run.xsh"
_ROOT = str(Path(__file__).with_name("root"))


class TaskError(Exception):
    """Why a task, or one of its KPIs, has no verdict."""


def find(folder: Path) -> list[Path]:
    """The folder itself if it is a task, or else the tasks in it."""
    scripts = [*folder.glob(SCRIPT)] or sorted(folder.glob(f"*/{SCRIPT}"))
    if not scripts:
        raise ValueError(
            f"{folder} is not a folder with a {SCRIPT}, nor one that holds such folders."
        )
    return [script.parent.resolve() for script in scripts]


@contextlib.contextmanager
def _as_under_ce(task: Path) -> Iterator[None]:
    """Afterwards the task's modules are forgotten, since the next one's may have the same names."""
    path, modules, environment = list(sys.path), set(sys.modules), os.environ.copy()
    sys.path[:0], os.environ["ceroot"] = [_ROOT, str(task)], _ROOT
    try:
        yield
    finally:
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(environment)
        for name in sys.modules.keys() - modules:
            if str(getattr(sys.modules[name], "__file__", "")).startswith((_ROOT, str(task))):
                del sys.modules[name]


def tracked(task: Path) -> list[Any]:
    sources = [
        task / name for name in ("continuous_evaluation.py", "_ce.py") if (task / name).exists()
    ]
    if not sources:
        raise TaskError("it has neither continuous_evaluation.py nor _ce.py")
    for source in sources:
        try:
            with _as_under_ce(task):
                kpis = list(runpy.run_path(str(source)).get("tracking_kpis", ()))
        except (Exception, SystemExit) as error:
            raise TaskError(f"{source.name} raised {type(error).__name__}: {error}") from None
        for kpi in kpis:
            if not hasattr(kpi, "diff_thre") or Path(kpi.out_file).name != kpi.out_file:
                name = getattr(kpi, "name", kpi)
                raise TaskError(f"tracking_kpis has {name!r}, which is not a KPI with a plain name")
        if kpis:
            return kpis
    raise TaskError(f"{sources[0].name} has no tracking_kpis")


def run(task: Path, kpis: list[Any], logs: Sequence[Path], timeout: float) -> None:
    """Leaves only this run's factor files in the task's folder. `logs` get stdout and stderr."""
    for name in (PROFILE, *(kpi.out_file for kpi in kpis)):
        (task / name).unlink(missing_ok=True)
    # So that `python` in the script is the one that has this package.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    environment = os.environ | {"ceroot": _ROOT, "PATH": path}
    try:
        with _processes.started(_command(task), logs[0], environment, task, logs[1]) as process:
            status = process.wait(timeout)
    except psutil.TimeoutExpired:
        raise TaskError(f"{SCRIPT} was stopped after {timeout:g} s (--timeout)") from None
    except OSError as error:
        raise TaskError(f"{SCRIPT} can't be started: {error}") from None
    if status:
        raise TaskError(f"{SCRIPT} ended with status {int(status)}")


def _command(task: Path) -> list[str]:
    """Through its interpreter, since a copied script often has lost its permission to run."""
    text = (task / SCRIPT).read_bytes().decode("utf-8-sig", "replace")
    if "\r\n" in text:
        raise TaskError(f"{SCRIPT} has Windows line endings, which a shell can't run")
    first = text.partition("\n")[0]
    return [*(shlex.split(first[2:]) if first.startswith("#!") else ["bash"]), SCRIPT]
