"""Sends buckets during the backward pass, before the ranks have voted on the step.

Sending them changes no state. So a bucket that turns out to be wrong, because the step is skipped
or a gradient changed again, is dropped, and the results are those of an exchange without overlap.
"""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed import layout, waiting
from paddle_ext.distributed.exchange import Exchange
from paddle_ext.distributed.pipeline import Pipeline, Stages
from paddle_ext.distributed.plan import Plan
from paddle_ext.distributed.side_info import SideInfo
from paddle_ext.distributed.stats import Traffic
from paddle_ext.distributed.transfer import Feedback

# The last bucket can't be hidden, so more of them are better until their messages get short.
_PARTS = 8
_LONGEST_PROBATION = 1024


def is_enabled() -> bool:
    if (value := os.environ.get("PADDLE_EXT_OVERLAP", "1")) not in ("0", "1"):
        raise ValueError(f"PADDLE_EXT_OVERLAP must be 0 or 1, but is {value!r}.")
    return value == "1"


@dataclass
class Arrived:
    """A bucket whose packets have travelled, and whose residuals have not moved yet."""

    params: TensorList
    plan: Plan
    side: SideInfo
    # For each of the plan's transfers.
    packets: list[Tensor]
    feedback: Feedback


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
    arrivals: Counter[int] = field(default_factory=Counter)
    # A hook runs just before its gradient is added up, which is done by the time of the next hook.
    latest: int | None = None
    # By a parameter's id: its bucket, while that still waits for it. And how many each waits for.
    awaited: dict[int, int] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)
    ready: int = 0
    pipeline: Pipeline | None = None
    sent: set[int] = field(default_factory=set)
    # The ids of those that got more after they were sent, and of those that are sparse.
    stale: set[int] = field(default_factory=set)
    sparse: set[int] = field(default_factory=set)


class Overlap:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._habits: dict[int, _Habit] = {}
        self._pass: _Pass | None = None
        # What the buckets were made for, and each one's parameters and plan.
        self._buckets: tuple[object, list[tuple[TensorList, Plan]]] = None, []

    @property
    def has_sent(self) -> bool:
        return bool(self._pass and self._pass.pipeline)

    def forget_plans(self) -> None:
        self._buckets = None, []

    def begin(
        self, params: Sequence[Tensor], sketch: bool, prepare: Callable[[TensorList], None]
    ) -> None:
        """Collective, before a pass that ends in an exchange. `prepare` readies the state."""
        if len(self._cuts(params)) < 2:
            return
        self._pass = now = _Pass(params)
        habits = [self._habits.setdefault(id(param), _Habit()) for param in params]
        places = [i for i, habit in enumerate(habits) if habit.streak >= habit.probation]
        # Gradients come in about the reverse of the parameters' order.
        early = TensorList(params[i] for i in reversed(places))
        if len(cuts := self._cuts(early)) < 2:
            return
        if not self._exchange.start_overlap(zlib.crc32(repr((places, sketch)).encode())):
            return
        prepare(early)
        if self._buckets[0] != (early.words, sketch):
            plans = self._exchange.plans_for_overlap(early, cuts, sketch)
            lists = [TensorList(early[cut]) for cut in cuts]
            self._buckets = (early.words, sketch), list(zip(lists, plans, strict=True))
        buckets = self._buckets[1]
        now.awaited = {id(p): number for number, (own, _) in enumerate(buckets) for p in own}
        now.missing = [len(own) for own, _ in buckets]
        stages = [self._stages(now, *bucket) for bucket in buckets]
        now.pipeline = Pipeline(stages, self._exchange.counters)

    def _cuts(self, params: Sequence[Tensor]) -> list[slice]:
        numels = np.array([self._exchange.placement(param).numel for param in params], np.int64)
        return list(layout.cuts(numels, self._exchange.bucket_limit(int(numels.sum()), _PARTS)))

    def note(self, key: int, grad: Tensor) -> None:
        """The parameter with this id is about to get a gradient."""
        if (now := self._pass) is None:
            return
        latest, now.latest = now.latest, key
        if latest in now.awaited and now.arrivals[latest] >= self._habits[latest].arrivals:
            now.missing[now.awaited.pop(latest)] -= 1
        now.arrivals[key] += 1
        if grad is not None and grad.is_selected_rows():
            now.sparse.add(key)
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

    def _run(self, move: Callable[[], Any]) -> None:
        exchange = self._exchange
        with (
            _interrupts.held(),
            exchange.counters.timing("exchange"),
            exchange.together(),
            paddle.no_grad(),
            modes.without_autocast(),
        ):
            move()

    def _stages(self, now: _Pass, params: TensorList, plan: Plan) -> Stages:
        now.sent.update(map(id, params))
        held = zip(params, gradients.of(params), strict=True)
        grads = gradients.plain(params, [gradients.zeros(p) if g is None else g for p, g in held])
        side, feedback, packets = (
            (yield from plan.sharing(plan.measure_own(grads, None))),
            Feedback(),
            [],
        )
        for transfer in plan.transfers:
            packets.append((yield from transfer.travel(grads, side, None, feedback=feedback)))
        # A dense job would have sent a bucket that is dropped only once.
        sent = plan.traffic + plan.side_traffic
        self._exchange.counters.add(Traffic(sent.across, sent.within))
        return Arrived(params, plan, side, packets, feedback)

    def remarks(self) -> tuple[set[int], set[int]]:
        """For the vote: the ids of the stale parameters, and of those that broke their habit."""
        if (now := self._pass) is None:
            return set(), set()
        irregular = set(now.sparse)
        for key in map(id, now.params):
            habit, count = self._habits[key], now.arrivals[key]
            if not count or habit.arrivals not in (0, count):
                irregular.add(key)
            habit.arrivals = count
        return now.stale, irregular

    def conclude(self, usable: set[int], irregular: set[int]) -> Iterator[Arrived]:
        """Collective, to its end. Takes what all ranks have remarked, and yields each bucket that
        can be used as soon as it has arrived."""
        if (now := self._pass) is None:
            return
        self._pass = None
        for key in map(id, now.params):
            habit = self._habits[key]
            if key in irregular and habit.streak >= habit.probation:
                habit.probation = min(2 * habit.probation, _LONGEST_PROBATION)
            habit.streak = 0 if key in irregular else habit.streak + 1
        for number in range(len(now.missing)):
            assert now.pipeline
            if usable.issuperset(map(id, (arrived := now.pipeline.result(number)).params)):
                yield arrived

    def abandon(self) -> None:
        """Collective, if a pass has ended in no exchange. The other ranks send every bucket."""
        now, self._pass = self._pass, None
        if now and now.pipeline and not waiting.is_out_of_step():
            self._run(now.pipeline.finish)
