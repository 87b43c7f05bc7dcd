"""Hands each bucket's packets to an optimizer's own op, which never writes the mean to memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import paddle

from paddle_ext._paddle import any_optimizer, fleet, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._exchange import clipping
from paddle_ext.distributed._exchange.clipping import Clipping
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.replicas import Replicas, Step
from paddle_ext.distributed._exchange.sinks import Sink
from paddle_ext.distributed._exchange.zeros import Zeros
from paddle_ext.distributed._wire.pipeline import Stages
from paddle_ext.distributed._wire.transfer import Flight, Transfer
from paddle_ext.optimizer._groups import Batch, Groups
from paddle_ext.optimizer._roster import Selection
from paddle_ext.optimizer._state import math_type

# Up to so many times the clip's norm, a gradient is encoded as it is, so that it can leave early.
_ROOM = 4.0


class Part(NamedTuple):
    """Those of a bucket's tensors that one op can update."""

    batch: Batch
    # The arguments that say where they lie in the bucket.
    places: dict[str, Any]
    # Where they stand in the flight's tables.
    positions: Index


class Delivery(NamedTuple):
    """What an optimizer needs beside a bucket's packets."""

    transfer: Transfer
    flight: Flight
    parts: list[Part]
    learning_rate: Tensor
    # A table like the true norms, or None.
    clip_factor: Tensor | None


@dataclass(frozen=True)
class Rule:
    """The optimizer's side."""

    select: Callable[[TensorList], Selection]
    rate_of: Callable[[Sequence[float]], Tensor]
    update: Callable[[Tensor, Delivery], None]
    # Where an owner sends an update's direction down: returns its packets.
    advance: Callable[[Tensor, Delivery], Stages]
    # Of a parameter: the tensors of its shape through which a gradient moves it.
    moving_state: Callable[[Tensor], list[Tensor]]
    # Of some parameters: the state that follows from the mean gradients alone.
    results: Callable[[Sequence[Tensor]], list[Tensor]]
    # Hears that these parameters' gradients have been multiplied by a table's factors.
    note_shrinking: Callable[[Sequence[Tensor], Tensor], None]


def _by_norm(clip: Any) -> Any:
    return clip if any_optimizer.is_by_norm(clip) else None


class FusedSink(Sink):
    """A clip by norm acts on the mean, through a factor. Any other is for a single rank."""

    def __init__(
        self, rule: Rule, groups: Groups, replicas: Replicas, limit: float, has_units: bool
    ) -> None:
        self._rule, self._groups, self.clipping = rule, groups, Clipping(replicas)
        self._clips = list(filter(None, groups.clips()))
        self._clips_mean = bool(replicas.route.across) and any(map(_by_norm, self._clips))
        super().__init__(limit, Recipe(sketch=has_units or self._clips_mean))
        self._factors: dict[Flight, Tensor] = {}
        # Whether a clip has acted on the gradients before they were encoded.
        self.has_shrunk = False

    def prepare(self, step: Step, measure: Callable[[Step], Flight]) -> Step:
        self._measure = measure
        self._params, self._selection = step.params, self._rule.select(step.params)
        self._rate, unfused = self._rule.rate_of(step.rates), self._selection.unfused
        if not (self._clips or unfused):
            return step
        params, shared = step.params, step.shared
        self._clips_mean &= shared > 0
        grads = self._clipped(params, step.grads, self._own_clip)
        if self._clips_mean and shared < len(params):
            # A norm that counted an expert would differ among the replicas, as would the update.
            local = params[shared:], grads[shared:]
            grads = [*grads[:shared], *self._clipped(*local, lambda c: _by_norm(fleet.own_clip(c)))]
        is_regularized = any(position < shared for position in unfused)
        is_edited = is_regularized or any(map(self._own_clip, self._clips))
        if self._clips_mean and is_regularized:
            # A regularizer's term must join a clipped gradient, and be measured with it.
            flight = measure(replace(step, grads=TensorList.of(grads)))
            factors, grads = self._find_factors(step, [flight])[flight], list(grads)
            for i in range(shared):
                grads[i] = grads[i] * paddle.cast(factors[i], grads[i].dtype)
            self._clips_mean = False
        grads = TensorList.of(self._groups.regularized(params, grads, unfused))
        return replace(step, grads=grads, is_edited=is_edited)

    def clip(self, step: Step, flights: Iterable[Flight]) -> Iterable[Flight]:
        if self._clips_mean and step.shared:
            flights = list(flights)
            self._factors = self._find_factors(
                step, [f for f in flights if f.true_norm is not None]
            )
        if self._clips and self.clipping.has_failed():
            return ()
        return self._shrunk(step, flights) if self._factors else flights

    def own(self, transfer: Transfer, received: Tensor, flight: Flight) -> Stages:
        if transfer.encoding.sends_direction:
            return self._rule.advance(received, self._delivery(transfer, flight))
        return super().own(transfer, received, flight)

    def receive(self, transfer: Transfer, packets: Tensor, flight: Flight) -> None:
        self._rule.update(packets, self._delivery(transfer, flight))

    def restore_zeros(self, step: Step, zeros: Zeros) -> None:
        """Only pruned weights are watched, so what the update has made of them can be undone."""
        watched = zeros.watched(step.params)
        held = [(param, x) for param in watched for x in (param, *self._rule.moving_state(param))]
        zeros.clear_in([param for param, _ in held], [tensor for _, tensor in held])

    def results(self, step: Step) -> Sequence[Tensor]:
        return self._rule.results(step.params[: step.shared])

    def _shrunk(self, step: Step, flights: Iterable[Flight]) -> Iterable[Flight]:
        """A spike's residual would arrive in later steps, which the clip lets pass. So a gradient
        is shrunk to a few times the clip's norm before it is encoded. A program can't branch, so
        there it is multiplied by 1 where it is small enough."""
        factors = self._factors
        if modes.is_dynamic() and not any((x < 1 / _ROOM).any() for x in factors.values()):
            return flights
        by_id = {
            id(param): factor
            for flight, table in factors.items()
            for param, factor in zip(
                flight.params, paddle.split(table, table.shape[0]), strict=False
            )
        }
        table = paddle.concat([by_id[id(param)] for param in step.params[: step.shared]])
        # A clip's factor may underflow.
        early = paddle.clip(table * _ROOM, 1e-37, 1)
        grads = list(step.grads)
        for i, factor in enumerate(paddle.split(early, step.shared)):
            dtype = math_type(grads[i])
            grads[i] = paddle.cast(grads[i], dtype) * paddle.cast(factor, dtype).reshape([])
        self._rule.note_shrinking(step.params[: step.shared], early)
        flight = self._measure(replace(step, grads=TensorList(grads)))
        self._factors, self.has_shrunk = {flight: table / early}, True
        return [flight]

    def _own_clip(self, clip: Any) -> Any:
        return None if self._clips_mean and _by_norm(clip) else clip

    def _clipped(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], choose: Callable[[Any], Any]
    ) -> Sequence[Tensor]:
        def guarded(clip: Any) -> Any:
            return (chosen := choose(clip)) and functools.partial(self.clipping.run, chosen)

        return self._groups.clipped(params, grads, guarded)

    def _find_factors(self, step: Step, flights: list[Flight]) -> dict[Flight, Tensor]:
        def clipped(norms: dict[int, Tensor]) -> dict[int, Tensor]:
            params = step.params[: step.shared]
            found = self._clipped(params, [norms[id(param)] for param in params], _by_norm)
            return dict(zip(map(id, params), found, strict=True))

        return clipping.factors(flights, clipped)

    def _delivery(self, transfer: Transfer, flight: Flight) -> Delivery:
        selection, positions = self._selection, transfer.bucket.positions
        if transfer not in selection.kept:
            rows = selection.index[self._params.find(flight.params)][positions]
            selection.kept[transfer] = [
                Part(batch, transfer.places(batch.positions), positions[batch.positions])
                for batch in selection.roster.batches(rows)
            ]
        factor = self._factors.get(flight) if transfer.is_sketched else None
        return Delivery(transfer, flight, selection.kept[transfer], self._rate, factor)
