"""The step of a job under sharding stage 1: reduce-scatter, update, and all-gather."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import any_optimizer, modes
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._comm import watchdog
from paddle_ext.distributed._core.weights import Parts, Target
from paddle_ext.distributed._hooks.averager import Averager
from paddle_ext.distributed._hooks.reducer import Reducer


class ShardedStep:
    def __init__(self, reducer: Reducer, averager: Averager) -> None:
        assert reducer.parameters.all_parts
        self._reducer, self._averager, self._exchange = reducer, averager, averager.exchange
        self._parts, self._positions = reducer.parameters.all_parts, reducer.parameters.parts
        self._patches = Patches()
        averager.take_parts()
        self._parts.stand_in(self._patches, self._reduce, self._updating)
        any_optimizer.let_masters_lead(self._patches, reducer.parameters.optimizer)

    def _reduce(self) -> None:
        """It replaces Fleet's `reduce_gradients`, and leaves each part's mean with its owner."""
        if len(self._positions) < len(self._parts.all):
            self._averager.take_parts()
        if self._reducer.mean is None:
            trainable = (self._positions[part] for part in self._parts.trainable())
            for position in self._exchange.weights.written(trainable):
                self._exchange.masks.note_write(position)
            self._averager.average([self._reducer], is_early=True)

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        """It goes around the optimizer's step, which then updates the targets."""
        if (mean := self._reducer.mean) is None:
            raise RuntimeError("The sharded optimizer takes a step before its reduce_gradients.")
        reducer, parts, weights = self._reducer, self._parts, self._exchange.weights
        model = {self._positions[part]: part.weights() for part in parts.trainable()}
        targets = [
            Target(self._positions[part], room, functools.partial(parts.gradient, part))
            for part, room in parts.targets()
        ]
        with _interrupts.held():
            with self._exchanging():
                written = weights.begin(model, targets)
            try:
                with parts.targets_in_place():
                    names = {self._exchange.entries[position].param.name for position in written}
                    for param in parts.updated(names):
                        any_optimizer.restart_master(reducer.parameters.optimizer, param)
                    yield
            finally:
                # This also runs after an error in this rank's update, since the other ranks go on.
                try:
                    self._send(model, targets, bool(mean.fallback))
                finally:
                    weights.end(model, targets)

    def _send(self, model: Parts, targets: list[Target], falls_back: bool) -> None:
        if not (self._reducer.skipped or watchdog.is_out_of_step()):
            with self._exchanging():
                steps = self._reducer.policy.fallback.steps
                self._exchange.weights.send(model, targets, falls_back, steps)
                self._exchange.drain()

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        with (
            paddle.no_grad(),
            modes.without_autocast(),
            self._exchange.counters.timing("exchange"),
            self._exchange.replicas.together(),
        ):
            yield

    def close(self) -> None:
        self._patches.remove()
