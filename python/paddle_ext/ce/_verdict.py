"""Compares a KPI's records with its baseline."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ext._paddle.modes import Array
from paddle_ext.ce._task import TaskError


@dataclass(frozen=True)
class Verdict:
    kpi: Any
    baseline: float | None = None
    current: float | None = None
    is_worse: bool = False
    # Why the values can't be compared.
    fault: str = ""

    @property
    def fails(self) -> bool:
        return bool(self.fault or (self.is_worse and self.kpi.actived))


def _records(path: Path) -> list[Any]:
    records = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        try:
            if line.strip():
                records.append(np.array(json.loads(line), float, ndmin=1))
        except (ValueError, TypeError):
            raise TaskError(
                f"line {number} of {path.parent.name}/{path.name} is {line[:40]!r}, "
                "not a JSON list of numbers"
            ) from None
    return records


def values(task: Path, kpi: Any, name: str) -> Array:
    """The numbers of one of the KPI's files that count."""
    records = _records(task / name)
    if not all(np.isfinite(record).all() for record in records):
        raise TaskError(f"{name} holds a NaN or an infinity")
    counted = np.concatenate([[], *records[kpi.skip_head :]], axis=None)
    if not counted.size:
        raise TaskError(
            f"{name} has {len(records)} record(s), and skip_head={kpi.skip_head} leaves none"
        )
    return counted


def collect_printed(task: Path, kpis: list[Any], logs: list[Path]) -> None:
    """Writes the factor files of a job that only prints its records."""
    text = "\n".join(log.read_text(errors="replace") for log in logs)
    # A progress bar leaves its line open, so a record may start anywhere.
    records = re.findall(r"(?m)kpis\t([^\t\n]+)\t([^\t\n]+?)[ \t]*$", text)
    for kpi in kpis:
        printed = [value for name, value in records if name == kpi.name]
        if printed and not (task / kpi.out_file).exists():
            try:
                (task / kpi.out_file).write_text("\n".join(json.dumps([float(x)]) for x in printed))
            except ValueError as error:
                raise TaskError(f"the job's {kpi.name} is no number: {error}") from None


def judge(task: Path, kpi: Any, needs_baseline: bool) -> Verdict:
    if not (task / kpi.out_file).exists():
        return Verdict(kpi, fault="the job did not report it")
    try:
        current = values(task, kpi, kpi.out_file)
    except TaskError as error:
        return Verdict(kpi, fault=str(error))
    if not needs_baseline and current.mean() == 0:
        return Verdict(
            kpi, current=0.0, fault="its mean is 0, and no run can be judged against that"
        )
    try:
        if not (task / kpi.his_file).exists():
            raise TaskError(f"there is no {kpi.his_file}; --update writes it")
        baseline = values(task, kpi, kpi.his_file)
        if baseline.mean() == 0:
            raise TaskError("its baseline is 0, and no run can be judged against that")
    except TaskError as error:
        return Verdict(kpi, None, current.mean(), fault=str(error) if needs_baseline else "")
    # CE divides by the baseline, and so turns its verdict around where that is negative.
    gain = kpi.compare_with(current, baseline) * np.sign(baseline.mean())
    is_worse = not -gain < kpi.diff_thre
    return Verdict(kpi, baseline.mean(), current.mean(), is_worse)
