"""Sends buckets during the backward pass, before the ranks have voted on the step.

Sending them changes no state. So a bucket that turns out to be wrong, because the step is skipped
or a gradient changed again, is dropped, and the results are those of an exchange without overlap.

The backward pass never waits for a bucket: a rank that has skipped a layer sends it only after its
pass, and so after any collective of the model's own.
"""

from __future__ import annotations

import contextlib
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.streams import SideStream
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange.planner import Planner, Recipe
from paddle_ext.distributed._exchange.replicas import Replicas, Step
from paddle_ext.distributed._exchange.trial import Trial
from paddle_ext.distributed._ranks import topology, waiting
from paddle_ext.distributed._ranks.topology import Route
from paddle_ext.distributed._ranks.waiting import Call
from paddle_ext.distributed._wire import fingerprints
from paddle_ext.distributed._wire.pipeline import Pipeline, Stages
from paddle_ext.distributed._wire.plan import Plan
from paddle_ext.distributed._wire.transfer import Feedback, Flight

_LONGEST_PROBATION = 1024


@dataclass
class _Habit:
    """How a parameter gets its gradient. Only `arrivals` may differ among the ranks."""

    # How many times in the last pass. Recomputation runs a pass inside a pass.
    arrivals: int = 0
    # For how many passes in a row that has held on every rank, and how many it must be.
    streak: int = 0
    probation: int = 1


@dataclass
class _Pass:
    """What has happened in one backward pass."""

    params: Sequence[Tensor]
    recipe: Recipe
    # What the gradients will have been divided by when their step comes, unless it comes at once.
    unscales: float | None
    arrivals: Counter[int] = field(default_factory=Counter)
    # A hook runs just before its gradient is added up, which is done by the time of the next hook.
    latest: int | None = None
    # By a parameter's id: its bucket, while that still waits for it. And how many each waits for.
    awaited: dict[int, int] = field(default_factory=dict)
    buckets: Sequence[tuple[TensorList, Plan]] = ()
    missing: list[int] = field(default_factory=list)
    ready: int = 0
    pipeline: Pipeline | None = None
    sent: set[int] = field(default_factory=set)
    # The ids of those that changed after they were sent, and of those that must not be sent early.
    stale: set[int] = field(default_factory=set)
    irregular: set[int] = field(default_factory=set)
    # With `unscales`, those of the gradients that each plan has sent.
    prints: dict[Plan, Tensor] = field(default_factory=dict)
    # Then, at the step: each bucket, and its fingerprints when it was sent and now.
    compared: list[tuple[TensorList, Reading, Reading]] = field(default_factory=list)


class Overlap:
    def __init__(self, replicas: Replicas, planner: Planner, is_forced: bool) -> None:
        self._replicas, self._planner = replicas, planner
        self._is_forced = is_forced
        self.set_forced(False)
        self._habits = defaultdict[int, _Habit](_Habit)
        self._pass: _Pass | None = None
        # In groups of its own, and on a GPU with a stream of its own.
        self.route: Route | None = None
        self._stream: SideStream | None = None

    def set_forced(self, for_now: bool) -> None:
        """Otherwise a new trial decides."""
        self._trial = None if for_now or self._is_forced else Trial()

    @property
    def has_sent(self) -> bool:
        return bool(self._pass and self._pass.pipeline)

    def is_worthwhile(self, params: Sequence[Tensor]) -> bool:
        return len(self._planner.early_cuts(params)) > 1

    def connect_ahead(self, params: Sequence[Tensor]) -> None:
        """Collective. NCCL needs memory of its own, of which a backward pass leaves least."""
        if self._replicas.route.gpu is not None and self.is_worthwhile(params):
            self._connect()

    def _connect(self) -> Route:
        if self.route is None:
            self.route = topology.apart(self._replicas.route)
            self._stream = None if self.route.gpu is None else SideStream(self.route.gpu)
        return self.route

    def begin(
        self, params: Sequence[Tensor], recipe: Recipe, unscales: float | None = None
    ) -> None:
        """Collective, before a pass whose gradients will be exchanged.

        That is at its end, or with `unscales` at a later step. Then the ranks always talk, since
        one whose optimizer has been collected can't know whether the others have much to send.
        """
        now = _Pass(params, recipe, unscales)
        self._pass = now if self.is_worthwhile(params) else None
        habits = [self._habits[id(param)] for param in params]
        places = [i for i, habit in enumerate(habits) if habit.streak >= habit.probation]
        # Gradients come in about the reverse of the parameters' order.
        early = TensorList(params[i] for i in reversed(places))
        sends = self._pass is not None and self.is_worthwhile(early)
        trial = self._trial if sends else None
        if trial and not trial.begin():
            sends = False
        if not sends and unscales is None:
            return
        counters = self._replicas.counters
        with _interrupts.held(), counters.timing("exchange"), paddle.no_grad():
            with counters.timing("wait"):
                sends = sends and not (trial and trial.objects)
                digest = 1 + zlib.crc32(repr((places, recipe.sketch)).encode()) if sends else 0
                sends = self._replicas.agreement.has_same(Call.BACKWARD, digest) and sends
                if trial:
                    trial.settle(sends)
                if not sends:
                    return
                route = self._connect()
            now.buckets = self._planner.early_plans(early, recipe, route)
        now.awaited = {id(p): number for number, (own, _) in enumerate(now.buckets) for p in own}
        now.missing = [len(own) for own, _ in now.buckets]
        now.pipeline = Pipeline([self._stages(now, *bucket) for bucket in now.buckets], counters)

    def note(self, key: int, grad: Tensor) -> None:
        """The parameter with this id is about to get a gradient."""
        if (now := self._pass) is None:
            return
        latest, now.latest = now.latest, key
        if latest in now.awaited and now.arrivals[latest] >= self._habits[latest].arrivals:
            now.missing[now.awaited.pop(latest)] -= 1
        now.arrivals[key] += 1
        if grad is not None and grad.is_selected_rows():
            now.irregular.add(key)
        if now.pipeline is None:
            return
        while now.ready < len(now.missing) and not now.missing[now.ready]:
            now.ready += 1
        if now.pipeline.can_advance(now.ready):
            self._run(now.pipeline.advance)
        if key in now.sent:
            now.stale.add(key)

    def end_pass(self) -> None:
        """Every gradient is final. Nothing waits, so that the vote travels beside the buckets."""
        if (now := self._pass) and now.pipeline and now.pipeline.can_advance(len(now.missing)):
            self._run(now.pipeline.advance)

    def finish(self) -> None:
        """Collective. Waits for every bucket of the pass, as the other ranks send them all."""
        if (now := self._pass) and now.pipeline and not waiting.is_out_of_step():
            self._finish(now.pipeline)

    def _finish(self, pipeline: Pipeline) -> None:
        self._run(pipeline.finish)
        if self._stream:
            self._stream.join()

    def abandon(self) -> None:
        """Collective, if a pass has ended in no exchange."""
        try:
            self.finish()
        finally:
            self._pass = None

    def end_exchange(self) -> None:
        if self._trial:
            self._trial.end()

    def cancel(self) -> None:
        """A pass that has not reached the model on any rank has nothing to wait for."""
        if self._pass and not (self._pass.arrivals or self._pass.sent):
            self._pass = None

    def spoil(self) -> None:
        """The residuals have been replaced, so nothing that was sent can be used."""
        if self._pass:
            self._pass.stale |= self._pass.sent

    def _run(self, move: Callable[[], Any]) -> None:
        with (
            _interrupts.held(),
            self._replicas.counters.timing("exchange"),
            self._replicas.together(),
            paddle.no_grad(),
            modes.without_autocast(),
            self._stream.following() if self._stream else contextlib.nullcontext(),
        ):
            move()

    def _stages(self, now: _Pass, params: TensorList, plan: Plan) -> Stages:
        now.sent.update(map(id, params))
        held = zip(params, gradients.of(params), strict=True)
        grads = gradients.plain(params, [gradients.zeros(p) if g is None else g for p, g in held])
        if now.unscales not in (None, 1):
            grads = TensorList(paddle.scale(grad, 1 / now.unscales) for grad in grads)
        measured = plan.measure(grads)
        if now.unscales:
            now.prints[plan] = fingerprints.table(grads)
        flight = yield from plan.share(params, grads, measured)
        flight.feedback = Feedback()
        for transfer in plan.transfers:
            packets = yield from transfer.up_leg(flight)
            # An owner that updates state of its own must wait for the vote.
            if not transfer.encoding.sends_direction:
                packets = yield from transfer.down_leg(transfer.mean(packets, flight))
            flight.early[transfer] = packets
        flight.grads = TensorList(())
        return flight

    def verify(self, params: TensorList, grads: TensorList, **check: Any) -> TensorList:
        """Looks for gradients that a script has changed since they were sent, and checks their
        range in the same pass. Returns the others."""
        if not ((now := self._pass) and now.prints):
            return grads
        is_left = np.ones(len(params), bool)
        for own, plan in now.buckets:
            if (index := params.find(own)) is None:
                now.stale.update(map(id, own))
                continue
            is_left[index] = False
            found = fingerprints.reading(grads.take(index), **check)
            now.compared.append((own, Reading(now.prints[plan]), found))
        return grads.take(is_left.nonzero()[0])

    def remarks(self) -> tuple[set[int], set[int]]:
        """For the vote: the ids of the stale parameters, and of those that broke their habit."""
        if (now := self._pass) is None:
            return set(), set()
        irregular = now.irregular
        for own, sent, found in now.compared:
            if not np.array_equal(sent.array, found.array):
                now.stale.update(map(id, own))
                irregular.update(map(id, own))
        for key in map(id, now.params):
            habit, count = self._habits[key], now.arrivals[key]
            if not count or habit.arrivals not in (0, count):
                irregular.add(key)
            habit.arrivals = count
        return now.stale, irregular

    def conclude(self, step: Step, recipe: Recipe) -> Iterator[Flight]:
        """Collective, to its end. Yields each flight that the step can use, once it has arrived."""
        now, self._pass = self._pass, None
        stale, irregular = step.remarks.stale, step.remarks.irregular
        for key in map(id, now.params) if now else ():
            habit = self._habits[key]
            if key in irregular and habit.streak >= habit.probation:
                habit.probation = min(2 * habit.probation, _LONGEST_PROBATION)
            habit.streak = 0 if key in irregular else habit.streak + 1
        if not (now and now.pipeline):
            return iter(())
        if self._stream:
            self._finish(now.pipeline)
        is_as_sent = not (step.skipped or step.is_edited) and recipe == now.recipe
        usable = set(map(id, step.params)) - stale if is_as_sent else set()
        flights = map(now.pipeline.result, range(len(now.buckets)))
        return (flight for flight in flights if usable.issuperset(map(id, flight.params)))
