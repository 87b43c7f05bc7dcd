"""Goes around a sharded optimizer's step, whose update then travels to all ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import any_optimizer, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.owners import AllParts
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._attach.cycle import Cycle
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.weights import Target
from paddle_ext.distributed._ranks import nccl, waiting


class ShardedStep:
    def __init__(
        self, cycle: Cycle, parts: AllParts, averager: Averager, average: Callable[[], None]
    ) -> None:
        """Collective."""
        self._cycle, self._parts, self._averager, self._average = cycle, parts, averager, average
        averager.connect()
        self._patches = Patches()
        parts.stand_in(self._patches, self._reduce, self._updating)
        any_optimizer.let_masters_lead(self._patches, cycle.member.optimizer)

    def _reduce(self) -> None:
        if self._cycle.shown is None:
            self._parts.point_at_weights()
            params = [part.param for part in self._parts.trainable()]
            for param in self._averager.weights.written(params):
                self._averager.zeros.note_write(param)
            self._average()

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        if (shown := self._cycle.shown) is None:
            raise RuntimeError("The sharded optimizer takes a step before its reduce_gradients.")
        parts, weights = self._parts, self._averager.weights
        parts.point_at_weights()
        params = [part.param for part in parts.trainable()]
        targets = [
            Target(part.param, room, functools.partial(parts.gradient, part))
            for part, room in parts.targets()
        ]
        with _interrupts.held():
            with self._exchanging():
                written = weights.begin(params, targets)
            try:
                with parts.targets_in_place():
                    for param in parts.updated({target.param.name for target in written}):
                        any_optimizer.restart_master(self._cycle.member.optimizer, param)
                    yield
            finally:
                self._end(params, targets, is_careful=bool(shown.average.care))

    def _end(self, params: list[Tensor], targets: list[Target], is_careful: bool) -> None:
        """It also runs after an error in this rank's update, since the other ranks go on."""
        weights, placement = self._averager.weights, self._averager.planner.placement
        weights.keep(targets)
        if self._cycle.skipped or waiting.is_out_of_step():
            return
        recipe = Recipe(care=is_careful)
        codecs = [recipe.encoding(id(param), placement(param).encoding).codec for param in params]
        with self._exchanging():
            weights.send(params, codecs, targets, self._cycle.member.precision.steps)
            nccl.drain()

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        with (
            paddle.no_grad(),
            modes.without_autocast(),
            self._averager.counters.timing("exchange"),
            self._averager.replicas.together(),
        ):
            yield

    def close(self) -> None:
        self._patches.remove()
