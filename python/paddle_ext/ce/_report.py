"""A task's table, and the op types behind a regression."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from paddle_ext.ce._job import PROFILE
from paddle_ext.ce._verdict import Verdict

_SLOWEST_SHOWN = 5


def table(verdicts: list[Verdict]) -> Iterator[str]:
    names = [v.kpi.name + (f" ({v.kpi.unit_repr})" if v.kpi.unit_repr else "") for v in verdicts]
    width = max(map(len, [*names, "KPI"]))
    yield f"{'KPI':{width}} {'baseline':>12} {'current':>12} {'change':>9} {'limit':>7}  verdict"
    for name, one in zip(names, verdicts, strict=True):
        baseline, current = ("-" if x is None else f"{x:.6g}" for x in (one.baseline, one.current))
        change = "-"
        if one.baseline and one.current is not None:
            change = f"{(one.current - one.baseline) / abs(one.baseline):+.2%}"
        limit = f"{one.kpi.diff_thre:.1%}"
        yield f"{name:{width}} {baseline:>12} {current:>12} {change:>9} {limit:>7}  {_word(one)}"


def _word(one: Verdict) -> str:
    if one.fault:
        return f"FAILED: {one.fault}"
    if one.baseline is None:
        return "new"
    return "REGRESSED" if one.fails else "worse, not gated" if one.is_worse else "ok"


def op_changes(task: Path) -> Iterator[str]:
    """Every op type whose count changed, and those that lost the most time."""
    profiles = []
    for name in (f"latest_kpis/{PROFILE}", PROFILE):
        try:
            ops = json.loads((task / name).read_bytes())["ops"]
            profiles.append({op: (float(x["count"]), float(x["ms"])) for op, x in ops.items()})
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            yield f"No readable {name}: paddle_ext.ce.profile_ops would show which ops changed."
            return
    before, after = profiles
    rows = [(op, *before.get(op, (0, 0)), *after.get(op, (0, 0))) for op in before | after]
    yield "Op types that changed, in one step:"
    for place, (op, count, ms, new_count, new_ms) in enumerate(
        sorted(rows, key=lambda row: row[2] - row[4])
    ):
        if count != new_count or (place < _SLOWEST_SHOWN and new_ms > ms):
            yield (
                f"  {op}: {new_count - count:+g} ops ({count:g} to {new_count:g}), "
                f"{new_ms - ms:+.3f} ms ({ms:.3f} to {new_ms:.3f})"
            )
