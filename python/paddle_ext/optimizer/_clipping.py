"""Applies a compressed optimizer's clips and regularizers, to a mean that stays in its packets.

A clip by norm is given one number for each tensor: its estimated norm. What it makes of that number
is the factor for the update. Any other clip is for a single rank, and acts on the gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import any_optimizer, fleet, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._core import ClipGuard, Exchange, Step, Work
from paddle_ext.optimizer._groups import Groups

# Up to so many times the clip's norm, a gradient is encoded as it is, so that it can leave early.
_ROOM = 4.0
# A gradient of zeros still needs a factor, for what its residual sends.
_SMALLEST_NORM = 1e-18
# It multiplies some parameters' gradients by a table's factors, and returns all gradients.
Shrink = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], TensorList]


def _by_norm(clip: Any) -> Any:
    return clip if any_optimizer.is_by_norm(clip) else None


def clips_mean(groups: Groups, exchange: Exchange) -> bool:
    return bool(exchange.replicas.mesh.across) and any(map(_by_norm, groups.clips()))


class Clipping:
    """It serves one step, all of whose ranks call its methods in order."""

    def __init__(self, groups: Groups, exchange: Exchange, step: Step) -> None:
        self._groups, self._exchange = groups, exchange
        self._params, self._shared = exchange.entries.params.take(step.positions), step.shared
        self._clips = list(filter(None, groups.clips()))
        self._clips_mean = step.shared > 0 and clips_mean(groups, exchange)
        self.guard = ClipGuard(exchange.replicas, step.flags.may_fail)
        # Each work has a table of what its tensors' means are to be multiplied by.
        self.factors: dict[Work, Tensor] = {}
        # Whether a clip has acted on the gradients before they were encoded.
        self.has_shrunk = False

    def prepare(self, step: Step, regularized: list[int]) -> Step:
        """Returns the step with the gradients to encode. Some get a regularizer's term."""
        if not (self._clips or regularized):
            return step
        params, shared = self._params, self._shared
        grads = self._clipped(params, step.grads, self._own_clip)
        if self._clips_mean and shared < len(params):
            # A norm that counted an expert would differ among the replicas, as would the update.
            local = params[shared:], grads[shared:]
            grads = [*grads[:shared], *self._clipped(*local, lambda c: _by_norm(fleet.own_clip(c)))]
        is_regularized = any(i < shared for i in regularized)
        is_edited = is_regularized or any(map(self._own_clip, self._clips))
        if self._clips_mean and is_regularized:
            # A regularizer's term must join a clipped gradient, and be measured with it.
            work = self._measure(step, grads)
            factors, grads = self._find_factors([work])[work], list(grads)
            for i in range(shared):
                grads[i] = grads[i] * paddle.cast(factors[i], grads[i].dtype)
            self._clips_mean = False
        grads = TensorList.of(self._groups.regularized(params, grads, regularized))
        return replace(step, grads=grads, is_edited=is_edited)

    def clip(self, step: Step, works: list[Work], shrink: Shrink) -> list[Work]:
        """Finds the factors, before any state changes. Returns the works that are to go on.

        A spike's residual would arrive in later steps, which the clip lets pass. So a gradient is
        shrunk to a few times the clip's norm before it is encoded. A program can't branch, so there
        it is multiplied by 1 where it is small enough.
        """
        if self._clips_mean:
            self.factors = self._find_factors([one for one in works if one.true_norm is not None])
        if self._clips and self.guard.has_failed():
            return []
        tables = self.factors.values()
        if not tables or (modes.is_dynamic() and not any((x < 1 / _ROOM).any() for x in tables)):
            return works
        by_id = self._by_id(self.factors)
        table = paddle.concat([by_id[id(param)] for param in self._params[: self._shared]])
        # A clip's factor may underflow.
        early = paddle.clip(table * _ROOM, 1e-37, 1)
        work = self._measure(step, shrink(self._params[: self._shared], step.grads, early))
        self.factors, self.has_shrunk = {work: table / early}, True
        return [work]

    def _measure(self, step: Step, grads: Sequence[Tensor]) -> Work:
        step = replace(step, grads=TensorList.of(grads))
        return self._exchange.measure(step, np.arange(len(grads)))

    def _own_clip(self, clip: Any) -> Any:
        return None if self._clips_mean and _by_norm(clip) else clip

    def _clipped(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], choose: Callable[[Any], Any]
    ) -> Sequence[Tensor]:
        def guarded(clip: Any) -> Any:
            return (chosen := choose(clip)) and functools.partial(self.guard.run, chosen)

        return self._groups.clipped(params, grads, guarded)

    def _find_factors(self, works: list[Work]) -> dict[Work, Tensor]:
        norms = {work: paddle.clip(work.true_norm, min=_SMALLEST_NORM) for work in works}
        params, numbers = self._params[: self._shared], self._by_id(norms)
        given = [paddle.assign(numbers[id(param)]) for param in params]
        clipped = dict(zip(map(id, params), self._clipped(params, given, _by_norm), strict=True))
        return {
            work: paddle.concat([clipped[key] for key in self._ids(work, table)]) / table
            for work, table in norms.items()
        }

    def _by_id(self, tables: dict[Work, Tensor]) -> dict[int, Tensor]:
        """Splits the works' tables into one number for each parameter."""
        numbers: dict[int, Tensor] = {}
        for work, table in tables.items():
            ids = self._ids(work, table)
            numbers.update(zip(ids, paddle.split(table, len(ids)), strict=True))
        return numbers

    def _ids(self, work: Work, table: Tensor) -> list[int]:
        return self._exchange.entries.params.addresses[work.positions[: table.shape[0]]].tolist()
