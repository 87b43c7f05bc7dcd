"""Takes what an exchange has learnt of its job into a checkpoint, so that it resumes exactly."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np

from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._attach.passes import Passes
from paddle_ext.distributed._exchange.evenness import Evenness
from paddle_ext.distributed._exchange.precision import FIRST_STEPS, Echo, Level, Precision

KEY = "paddle_ext_memory"
Learnt = list[tuple[Precision, Passes]]


def stored(members: list[Member], params: Mapping[str, Tensor], watched: list[str]) -> Array:
    """As JSON, in which a parameter goes by its number. `watched` are those that have marks."""
    numbers = {id(param): number for number, param in params.items()}
    optimizers = [
        {
            "steps": member.precision.steps,
            "level": {
                "average": member.precision.level.average,
                "peak": member.precision.level.peak,
            },
            "echo": {"excess": member.precision.echo.excess},
            "unstable_until": member.precision.unstable_until,
            "edited": sorted(numbers[key] for key in member.precision.edited),
            "noticed": sorted(numbers[key] for key in member.precision.noticed),
            "even": sorted(numbers[key] for key in member.precision.evenness.even),
            "uneven": sorted(numbers[key] for key in member.precision.evenness.uneven),
            "passes": {
                "count": member.passes.count,
                "history": member.passes.history,
                "agreed": member.passes.agreed,
                "seen": member.passes.seen,
                "has_looked": member.passes.has_looked,
            },
        }
        for member in members
    ]
    text = json.dumps({"optimizers": optimizers, "watched": watched})
    return np.frombuffer(text.encode(), np.uint8).copy()


def read(array: Array, count: int, params: Mapping[str, Tensor]) -> tuple[Learnt, list[str]]:
    """For so many optimizers."""

    def ids(numbers: list[str]) -> set[int]:
        return {id(params[number]) for number in numbers}

    try:
        memory = json.loads(np.asarray(array).tobytes())
        learnt = [
            (
                Precision(
                    one["steps"],
                    Level(average=one["level"]["average"], peak=one["level"]["peak"]),
                    Echo(excess=one["echo"]["excess"]),
                    one["unstable_until"],
                    ids(one["edited"]),
                    ids(one["noticed"]),
                    Evenness(ids(one["even"]), ids(one["uneven"])),
                ),
                Passes(
                    count=one["passes"]["count"],
                    history=one["passes"]["history"],
                    agreed=one["passes"]["agreed"],
                    seen=one["passes"]["seen"],
                    has_looked=one["passes"]["has_looked"],
                ),
            )
            for one in memory["optimizers"]
        ]
        watched = list(memory["watched"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The checkpoint's {KEY!r} is not of this job: {error!r}.") from error
    if len(learnt) != count:
        raise ValueError(
            f"The checkpoint is of {len(learnt)} optimizer(s), but this exchange has {count}."
        )
    return learnt, watched


def without(count: int, has_stepped: bool) -> Learnt:
    """For a checkpoint that has no memory. Careful first steps would drop its residuals."""
    return [(Precision(steps=FIRST_STEPS * has_stepped), Passes()) for _ in range(count)]
