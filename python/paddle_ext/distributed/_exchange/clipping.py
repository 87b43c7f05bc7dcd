"""Runs a script's clips on the mean gradient.

The decoded mean is several times as long as the true one, so a clip is shown tensors that have the
true norms. Any clip then works, also one that sums the norms over Fleet's ranks.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Pairs, Tensor
from paddle_ext.distributed._exchange.replicas import Replicas
from paddle_ext.distributed._ranks import waiting
from paddle_ext.distributed._wire.transfer import Flight

# A gradient of zeros still needs a factor, for what its residual sends.
_SMALLEST_NORM = 1e-18


class Clipping:
    """One step's. The replicas would part if one's clip raised and the others updated, so an error
    is kept until all have heard of it."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._error: Exception | None = None
        self._failed_ranks: list[int] = []

    def run(self, clip: Any, pairs: Pairs) -> Pairs:
        try:
            return clip(pairs)
        except Exception as error:
            if not modes.is_dynamic():
                raise
            self._error = self._error or error
            return pairs

    def has_failed(self) -> bool:
        """Collective, after the clips."""
        if modes.is_dynamic():
            with self._replicas.counters.timing("wait"):
                self._failed_ranks = self._replicas.agreement.failed_ranks(self._error is not None)
        return bool(self._failed_ranks)

    def report(self) -> bool:
        """Raises this rank's error, and warns of another's. Returns whether there was one."""
        if not self._failed_ranks:
            return False
        self._replicas.counters.count_as_skipped()
        if self._error is not None:
            raise self._error
        warnings.warn(
            f"grad_clip raised an error on {waiting.name_ranks(self._failed_ranks)}, so every rank "
            "skips this step.",
            RuntimeWarning,
            stacklevel=2,
        )
        return True


def factors(
    flights: Sequence[Flight], clipped: Callable[[dict[int, Tensor]], Mapping[int, Tensor]]
) -> dict[Flight, Tensor]:
    """For a mean that stays in its packets: a table of what each tensor's is to be multiplied by.

    `clipped` is given one number in place of each gradient, by the parameter's id.
    """
    norms = {one: paddle.clip(one.true_norm, min=_SMALLEST_NORM) for one in flights}
    keys = {one: list(map(id, one.params[: table.shape[0]])) for one, table in norms.items()}
    stand_ins: dict[int, Tensor] = {}
    for one, table in norms.items():
        numbers = map(paddle.assign, paddle.split(table, len(keys[one])))
        stand_ins.update(zip(keys[one], numbers, strict=True))
    found = clipped(stand_ins)
    return {one: paddle.concat([found[key] for key in keys[one]]) / norms[one] for one in flights}
