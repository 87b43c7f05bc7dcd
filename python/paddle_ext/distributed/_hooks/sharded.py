"""The step of a job under sharding stage 1: reduce-scatter, update, and all-gather."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import all_reduce, any_optimizer, modes, sharding
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext._paddle.tensor_list import Index
from paddle_ext.distributed._comm import watchdog
from paddle_ext.distributed._core.codec import DENSE
from paddle_ext.distributed._core.weights import Parts, Target
from paddle_ext.distributed._hooks.averager import Averager
from paddle_ext.distributed._hooks.reducer import Reducer


class ShardedStep:
    def __init__(
        self, reducer: Reducer, averager: Averager, overlap: ShardedOverlap | None
    ) -> None:
        assert reducer.parameters.all_parts
        self._overlap = overlap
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
            if self._overlap:
                self._overlap.note_reduce()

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


class ShardedOverlap:
    """It sends the gradients during a step's last backward pass, if the step has as many as the one
    before. The deltas can't wait for the next forward pass, since a script may read any weight."""

    def __init__(self, reducer: Reducer, averager: Averager) -> None:
        self._reducer, self._averager, self._exchange = reducer, averager, averager.exchange
        # So many passes have reached the parameters: since the last reduce, and before that one.
        self._passes = self._passes_before = 0
        self._is_in_pass = False
        # The positions of the parts that may leave early, by their parameters' ids.
        self._positions: dict[int, list[int]] = {}

    @staticmethod
    def is_wanted(averager: Averager) -> bool:
        """Only a job that asks for overlap promises that its ranks make the same passes."""
        asked = averager.exchange.options.overlap
        return len(averager.reducers) == 1 and (sharding.overlaps() if asked is None else asked)

    def note_gradient(self, param_id: int, grad: Tensor) -> None:
        if not self._is_in_pass:
            self._is_in_pass, self._passes = True, self._passes + 1
            self._exchange.overlap.abandon()
            if self._passes == self._passes_before:
                self._begin()
        self._exchange.overlap.note(self._positions.get(param_id, ()), grad)

    @paddle.no_grad()
    def _begin(self) -> None:
        self._reducer.policy.settle()
        precision = self._averager.likely_precision([self._reducer])
        # A scaler divides the gradients before their reduce.
        self._exchange.overlap.begin(self._early(), precision, divisor=all_reduce.loss_scale())

    def _early(self) -> Index:
        """A dense reduce works in place, and experts have groups of their own."""
        entries, self._positions = self._exchange.entries, {}
        for part, position in self._reducer.parameters.parts.items():
            is_encoded = entries[position].encoding.codec != DENSE
            if is_encoded and not (part.group or part.whole.stop_gradient):
                self._positions.setdefault(id(part.whole), []).append(position)
        return np.fromiter(itertools.chain(*self._positions.values()), np.int64)

    def end_pass(self) -> None:
        if self._is_in_pass:
            self._is_in_pass = False
            self._exchange.overlap.finish()

    def note_reduce(self) -> None:
        if not self._passes_before:
            self._exchange.overlap.connect_ahead(self._early())
        self._passes, self._passes_before = 0, self._passes
