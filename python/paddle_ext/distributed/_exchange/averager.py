"""One step of the exchange, from this rank's gradients to the mean that all ranks hold."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle.distributed as dist

from paddle_ext import _ops
from paddle_ext._paddle import modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange.audit import Audit
from paddle_ext.distributed._exchange.checkpoints import LAYOUT
from paddle_ext.distributed._exchange.job import Options, Source
from paddle_ext.distributed._exchange.overlap import Overlap
from paddle_ext.distributed._exchange.planner import Planner
from paddle_ext.distributed._exchange.replicas import Ballot, Replicas, Step
from paddle_ext.distributed._exchange.residuals import Residuals, Sent, observers
from paddle_ext.distributed._exchange.sinks import Sink
from paddle_ext.distributed._exchange.weights import Weights
from paddle_ext.distributed._exchange.zeros import Zeros
from paddle_ext.distributed._ranks import gloo
from paddle_ext.distributed._wire import fingerprints
from paddle_ext.distributed._wire.ownership import UP
from paddle_ext.distributed._wire.pipeline import Pipeline, Stages
from paddle_ext.distributed._wire.plan import Measured
from paddle_ext.distributed._wire.transfer import Flight, Transfer


class Averager:
    def __init__(
        self,
        source: Source,
        options: Options,
        residuals: Residuals | None = None,
        rate_count: int = 1,
        will_close: bool = False,
    ) -> None:
        """It connects to the other ranks when it is first used."""
        self.source, self.options, self.residuals = source, options, residuals or Residuals()
        self.replicas = Replicas(source, self.residuals, options, rate_count, will_close)
        self._start_planning()

    def _start_planning(self) -> None:
        self.counters = self.replicas.counters
        self.planner = Planner(self.source, self.residuals, self.replicas, self.options)
        self.overlap = Overlap(self.replicas, self.planner, self.options.overlap is True)
        self.zeros = Zeros(self.replicas, self.planner.placement, self.source.watches_all_zeros)
        self.weights = Weights(self.replicas, self.planner.placement, self.options.seed)
        self._audit = Audit(self.replicas, self.source)
        # Of the last step, as a guess at the next.
        self._was_edited = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Averager:
        twin = memo[id(self)] = copy.copy(self)
        names = "source", "residuals", "replicas"
        vars(twin).update({name: copy.deepcopy(vars(self)[name], memo) for name in names})
        twin._start_planning()  # noqa: SLF001 - our own class
        return twin

    def connect(self) -> None:
        """Collective, before the first step."""
        if modes.is_legacy() and dist.get_world_size() > 1:
            raise NotImplementedError(
                f"Compressing on {dist.get_world_size()} ranks needs dynamic mode or PIR: the "
                "legacy IR has no collectives for it."
            )
        self.replicas.connect()

    def step(self, params: TensorList, grads: TensorList, sink: Sink, ballot: Ballot) -> Step:
        """Collective. Gives the sink the ranks' mean gradients, unless they skip the step."""

        def deliver(transfer: Transfer, flight: Flight) -> Stages:
            if (packets := flight.early.get(transfer)) is None:
                packets = yield from transfer.up_leg(flight)
            if not flight.early or transfer.encoding.sends_direction:
                packets = yield from sink.own(transfer, packets, flight)
                packets = yield from transfer.down_leg(packets)
            sink.receive(transfer, packets, flight)
            self.counters.dense_bytes += transfer.dense_bytes

        with self.counters.timing("exchange"):
            self.residuals.follow(params, ballot.loss_scale)
            measured = self._check(params, grads, sink, ballot)
            step = self.replicas.vote(params, grads, ballot)
            with self.replicas.together():
                if step.skipped:
                    list(self.overlap.conclude(step, sink.recipe))
                    return step
                self._begin(step, params)
                step = sink.prepare(step, functools.partial(self._measured, sink))
                with self._observed(step), self._with_care(step):
                    for flight in sink.clip(step, self._flights(step, sink, measured)):
                        if flight.early and flight.feedback:
                            flight.feedback.apply(flight.grads)
                            flight.feedback = None
                        Pipeline([run(flight) for run in flight.scatters], self.counters).finish()
                        stages = [deliver(transfer, flight) for transfer in flight.transfers]
                        Pipeline(stages, self.counters).finish()
                if modes.is_dynamic():
                    sink.restore_zeros(step, self.zeros)
            if modes.is_dynamic():
                self.overlap.end_exchange()
                self._audit.after_exchange(functools.partial(sink.results, step))
        return step

    def _check(
        self, params: TensorList, grads: TensorList, sink: Sink, ballot: Ballot
    ) -> Measured | None:
        """Fills in the ballot. Where the last step's plan is likely to serve again, one pass both
        checks the gradients' range and measures them."""
        self.connect()
        ballot.unfit, measured, prints = storage.scratch([1], "bool"), None, None
        check = {"found": ballot.unfit, "limit": sink.limit}
        plan = self.planner.last_plan(params, sink.recipe)
        if sink.needs_prints:
            prints = fingerprints.reading(grads, **check)
        elif plan and plan.checks and not (self.overlap.has_sent or self._was_edited):
            measured = plan.measure(grads, **check)
        elif left := self.overlap.verify(params, grads, **check):
            ballot.unfit = _ops.check_range_(grad=left, **check)[0]
        if modes.is_dynamic():
            self.zeros.look(params, grads, ballot.unfit)
            # The step's one wait for the device, which brings all its readings.
            ballot.unfit = bool(Reading(ballot.unfit).array.item())
            has_unfit = ballot.unfit
            if prints:
                sink.fill_in(ballot, params, prints.array)
            if has_unfit and not ballot.unfit:
                self.zeros.look_again(params, grads, ballot.remarks.unfit)
            (stale, irregular), (marked, pruned) = self.overlap.remarks(), self.zeros.remarks()
            ballot.remarks = ballot.remarks._replace(
                stale=stale, irregular=irregular, marked=marked, pruned=pruned
            )
        return measured

    def _begin(self, step: Step, own: TensorList) -> None:
        self.counters.loss_scale = step.loss_scale
        self.counters.true_norms, self.counters.guessed_norms = [], []
        if step.params is not own:
            self.residuals.follow(step.params, step.loss_scale)
        if modes.is_dynamic():
            self.zeros.agree(step)
        else:
            # Kept in the program only so that paddle.static.save writes it beside the residuals.
            storage.new_state(LAYOUT, [len(layout := self.planner.layout())], "int32", layout)

    def _flights(self, step: Step, sink: Sink, measured: Measured | None) -> Iterator[Flight]:
        """Those that have left during the backward pass, and then one with all other tensors."""
        early, self._was_edited = self.overlap.conclude(step, sink.recipe), step.is_edited

        def all_of_them() -> Iterator[Flight]:
            is_left, flights = np.ones(len(step.params), bool), []
            for flight in early:
                index = step.params.find(flight.params)
                assert index is not None
                is_left[index], flight.grads = False, step.grads.take(index)
                flights.append(flight)
                yield flight
            if len(left := is_left.nonzero()[0]):
                rest = replace(step, params=step.params.take(left), grads=step.grads.take(left))
                flights.append(self._measured(sink, rest, None if step.is_edited else measured))
                yield flights[-1]
            if norms := [one.true_norm for one in flights if one.true_norm is not None]:
                self.counters.true_norms = norms

        return all_of_them()

    def _measured(self, sink: Sink, step: Step, own: Measured | None = None) -> Flight:
        """Collective. `own` saves the pass over the gradients, if it is of the same plan."""
        plan = self.planner.plan(step.params, sink.recipe)
        if own is None or own.plan is not plan:
            own = plan.measure(step.grads, step.skip_update)
        sharing = plan.share(step.params, step.grads, own, step.skip_update)
        return Pipeline([sharing], self.counters).result(0)

    @contextlib.contextmanager
    def _with_care(self, step: Step) -> Iterator[None]:
        """A careful step sends no residual, and leaves none."""
        if step.care:
            self.counters.careful_steps[step.care] += 1
            self.residuals.drop(step.params)
        yield
        self.residuals.drop(step.params if step.care else ())

    @contextlib.contextmanager
    def _observed(self, step: Step) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for observer in list(observers):
                if observer.optimizer in self.source.optimizers():
                    stack.enter_context(observer.around(self._sent(step), step.loss_scale))
            yield

    def _sent(self, step: Step) -> list[Sent]:
        self.residuals.fit(step.params, self.planner.placement)
        return [
            Sent(param, None if self.replicas.route.within else grad, self.residuals.of(param)[UP])
            for param, grad in zip(step.params, step.grads, strict=True)
            if UP in self.residuals.of(param)
        ]

    def forget(self, params: Sequence[Tensor]) -> None:
        """Their next exchange is like a first one."""
        self.residuals.forget(params)
        self.weights.forget(params)
        self.zeros.forget(set(map(id, params)))
        self.note_load()

    def note_load(self) -> None:
        """After a checkpoint has been loaded, the next step starts from nothing that was kept."""
        self.replicas.compare_again()
        self.planner.forget()
        self.overlap.spoil()

    def close(self) -> None:
        gloo.stop_threads()
        for route in filter(None, (self.replicas.route, self.overlap.route)):
            route.close()
        self.residuals.clear()
        self.weights.forget(self.replicas.shared)
        self.planner.forget()
