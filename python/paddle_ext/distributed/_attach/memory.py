"""Takes what an exchange has learnt of its job into a checkpoint, so that it resumes exactly."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._attach.passes import Passes
from paddle_ext.distributed._exchange import migrations
from paddle_ext.distributed._exchange.precision import FIRST_STEPS, Echo, Leak, Level, Precision

KEY = "paddle_ext_memory"
Learnt = list[tuple[Precision, Passes]]


def stored(members: list[Member], params: Mapping[str, Tensor], watched: list[str]) -> Array:
    """As JSON, in which a parameter goes by its number. `watched` are those that have marks."""
    numbers = {id(param): number for number, param in params.items()}
    optimizers = [_entry(member.precision, member.passes, numbers) for member in members]
    text = json.dumps({"optimizers": optimizers, "watched": watched})
    return np.frombuffer(text.encode(), np.uint8).copy()


def _entry(precision: Precision, passes: Passes, numbers: Mapping[int, str]) -> dict[str, Any]:
    def listed(ids: set[int]) -> list[str]:
        return sorted(numbers[key] for key in ids)

    leak = precision.leak
    return {
        "steps": precision.steps,
        "level": {"average": precision.level.average, "peak": precision.level.peak},
        "echo": {"excess": precision.echo.excess},
        "leak": {"factor": leak.factor, "norm": leak.norm, "mean_square": leak.mean_square},
        "unstable_until": precision.unstable_until,
        "varying_until": precision.varying_until,
        "edited": listed(precision.edited),
        "noticed": listed(precision.noticed),
        "read": listed(precision.read),
        "noticed_reads": listed(precision.noticed_reads),
        "read_until": precision.read_until,
        "passes": {
            "count": passes.count,
            "history": passes.history,
            "agreed": passes.is_watched,
            "seen": passes.has_looked,
        },
    }


def read(array: Array, count: int, params: Mapping[str, Tensor]) -> tuple[Learnt, list[str]]:
    """For so many optimizers."""
    try:
        memory = json.loads(np.asarray(array).tobytes())
        learnt = [_learnt(migrations.EMPTY_MEMORY | one, params) for one in memory["optimizers"]]
        watched = list(memory["watched"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The checkpoint's {KEY!r} is not of this job: {error!r}.") from error
    if len(learnt) != count:
        raise ValueError(
            f"The checkpoint is of {len(learnt)} optimizer(s), but this exchange has {count}."
        )
    return learnt, watched


def _learnt(entry: Mapping[str, Any], params: Mapping[str, Tensor]) -> tuple[Precision, Passes]:
    def ids(key: str) -> set[int]:
        return {id(params[number]) for number in entry[key]}

    level, leak, passes = entry["level"], entry["leak"], entry["passes"]
    precision = Precision(
        steps=entry["steps"],
        level=Level(average=level["average"], peak=level["peak"]),
        echo=Echo(excess=entry["echo"]["excess"]),
        leak=Leak(factor=leak["factor"], norm=leak["norm"], mean_square=leak["mean_square"]),
        unstable_until=entry["unstable_until"],
        varying_until=entry["varying_until"],
        edited=ids("edited"),
        noticed=ids("noticed"),
        read=ids("read"),
        noticed_reads=ids("noticed_reads"),
        read_until=entry["read_until"],
    )
    return precision, Passes(
        count=passes["count"],
        history=passes["history"],
        is_watched=bool(passes["agreed"]),
        has_looked=bool(passes["seen"]),
    )


def without(count: int, has_stepped: bool) -> Learnt:
    """For a checkpoint that has no memory. Careful first steps would drop its residuals."""
    return [(Precision(steps=FIRST_STEPS * has_stepped), Passes()) for _ in range(count)]
