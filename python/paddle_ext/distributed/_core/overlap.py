"""Sends buckets during the backward pass, before the ranks have voted on the step.

Their works are deferred, and so change no state. One that turns out to be wrong, because the step
is skipped or a gradient changed again, is dropped. The results are those without overlap.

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
from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.streams import SideStream, has_memory_for_each_stream
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._comm import mesh, watchdog
from paddle_ext.distributed._comm.pipeline import Pipeline, Stages
from paddle_ext.distributed._comm.replicas import Replicas
from paddle_ext.distributed._comm.watchdog import Call
from paddle_ext.distributed._core import sketch
from paddle_ext.distributed._core.bucket import Work
from paddle_ext.distributed._core.codec import Precision
from paddle_ext.distributed._core.entries import Entries
from paddle_ext.distributed._core.plan import Plan, Planner
from paddle_ext.distributed._core.trial import Trial
from paddle_ext.distributed._core.vote import Step
from paddle_ext.distributed._options import Options

_LONGEST_PROBATION = 1024


@dataclass
class _Arrivals:
    """It records how an entry gets its gradient. Only `count` may differ among the ranks."""

    # How many times in the last pass. Recomputation runs a pass inside a pass.
    count: int = 0
    # For how many passes in a row that has held on every rank, and how many it must be.
    streak: int = 0
    probation: int = 1


@dataclass
class _Pass:
    """It records what has happened in one backward pass, by the entries' positions."""

    positions: list[int]
    precision: Precision
    # What the gradients will have been divided by when their step comes, unless it comes at once.
    divisor: float | None
    arrivals: Counter[int] = field(default_factory=Counter)
    # A hook runs just before its gradient is added up, which is done by the time of the next hook.
    latest: Sequence[int] = ()
    # An entry's bucket while that still waits for it, and how many entries each bucket waits for.
    awaited: dict[int, int] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)
    buckets: Sequence[tuple[Index, Plan]] = ()
    ready: int = 0
    pipeline: Pipeline | None = None
    has_finished: bool = False
    sent: set[int] = field(default_factory=set)
    stale: set[int] = field(default_factory=set)
    irregular: set[int] = field(default_factory=set)
    # With a divisor, each plan has the sketches of what it has sent.
    sketches: dict[Plan, Tensor] = field(default_factory=dict)
    # At the step, each bucket then has its sketches when it was sent, and its rows in a new table.
    compared: list[tuple[Index, Reading, Reading, Index]] = field(default_factory=list)


class Overlap:
    def __init__(
        self, entries: Entries, replicas: Replicas, planner: Planner, options: Options
    ) -> None:
        self._entries, self._replicas, self._planner = entries, replicas, planner
        self._is_forced = options.overlap is True
        self.set_forced(False)
        self._arrivals = defaultdict[int, _Arrivals](_Arrivals)
        self._pass: _Pass | None = None
        # It has groups of its own, and on a GPU a stream of its own.
        self.mesh: mesh.Mesh | None = None
        self._stream: SideStream | None = None

    def set_forced(self, for_now: bool) -> None:
        """Unless overlap is forced, a new trial decides on it."""
        self._trial = None if for_now or self._is_forced else Trial()

    @property
    def has_sent(self) -> bool:
        return bool(self._pass and self._pass.pipeline)

    def is_worthwhile(self, positions: Index) -> bool:
        """On a GPU it needs a side stream, which is not safe with every allocator."""
        is_safe = self._replicas.mesh.outermost.gpu is None or has_memory_for_each_stream()
        return is_safe and len(self._planner.early_cuts(positions)) > 1

    def connect_ahead(self, positions: Index) -> None:
        """All ranks connect now, since NCCL needs memory, of which a backward pass leaves least."""
        if self._replicas.mesh.outermost.gpu is not None and self.is_worthwhile(positions):
            self._connect()

    def _connect(self) -> mesh.Mesh:
        if self.mesh is None:
            self.mesh = mesh.private_copy(self._replicas.mesh)
            gpu = self.mesh.outermost.gpu
            self._stream = None if gpu is None else SideStream(gpu)
        return self.mesh

    def close(self) -> None:
        if self.mesh:
            self.mesh.close()

    # The backward pass.

    def begin(self, positions: Index, precision: Precision, divisor: float | None = None) -> None:
        """All ranks call this before a pass whose gradients will be exchanged.

        That is at its end, or with a `divisor` at a later step. Then the ranks always talk, since
        one whose optimizer has been collected can't know whether the others have much to send.
        """
        now = _Pass(positions.tolist(), precision, divisor)
        self._pass = now if self.is_worthwhile(positions) else None
        known = map(self._arrivals.__getitem__, now.positions)
        regular = [i for i, one in enumerate(known) if one.streak >= one.probation]
        # Gradients come in about the reverse of the parameters' order.
        early = positions[regular[::-1]]
        sends = self._pass is not None and self.is_worthwhile(early)
        trial = self._trial if sends else None
        if trial and not trial.begin():
            sends = False
        if not sends and divisor is None:
            return
        counters = self._replicas.counters
        with _interrupts.held(), counters.timing("exchange"), paddle.no_grad():
            sends = sends and not (trial and trial.objects)
            terms = (
                regular,
                precision.has_sketches,
                precision.falls_back,
                sorted(precision.four_bit),
            )
            digest = 1 + zlib.crc32(repr(terms).encode()) if sends else 0
            sends = self._replicas.has_same(Call.BACKWARD, digest) and sends
            if trial:
                trial.settle(sends)
            if not sends:
                return
            with counters.timing("wait"):
                private = self._connect()
            now.buckets = self._planner.early_plans(early, precision, private)
        for number, (own, _) in enumerate(now.buckets):
            now.awaited |= dict.fromkeys(own.tolist(), number)
        now.missing = [len(own) for own, _ in now.buckets]
        now.pipeline = Pipeline([self._stages(now, *bucket) for bucket in now.buckets], counters)

    def note(self, positions: Sequence[int], grad: Tensor) -> None:
        """The parameter that has these entries is about to get a gradient."""
        if (now := self._pass) is None:
            return
        for latest in now.latest:
            if latest in now.awaited and now.arrivals[latest] >= self._arrivals[latest].count:
                now.missing[now.awaited.pop(latest)] -= 1
        now.latest = positions
        for position in positions:
            now.arrivals[position] += 1
        if grad is not None and grad.is_selected_rows():
            now.irregular.update(positions)
        if now.pipeline is None:
            return
        while now.ready < len(now.missing) and not now.missing[now.ready]:
            now.ready += 1
        if now.pipeline.can_advance(now.ready):
            self._run(now.pipeline.advance)
        now.stale |= now.sent.intersection(positions)

    def _stages(self, now: _Pass, positions: Index, plan: Plan) -> Stages:
        now.sent.update(positions.tolist())
        grads = self._entries.gradients(positions)
        if now.divisor not in (None, 1):
            grads = TensorList(paddle.scale(grad, 1 / now.divisor) for grad in grads)
        measured = plan.measure(grads)
        if now.divisor:
            now.sketches[plan] = sketch.table(grads)
        work = yield from plan.share(grads, measured)
        work.defer()
        for scatter in plan.scatters:
            work.note_arrival(scatter, (yield from scatter.send_early(work)))
        # Under stage 1, the replicas of an owner exchange what it decodes at the step.
        for bucket in [] if plan.scatters else plan.buckets:
            packets = yield from bucket.reduce_scatter(work)
            # An owner that updates state of its own must wait for the vote.
            if not bucket.encoding.sends_direction:
                packets = yield from bucket.all_gather(bucket.mean(packets, work))
            work.note_arrival(bucket, packets)
        work.hold(TensorList(()))
        return work

    def end_pass(self) -> None:
        """Every gradient is final. Nothing waits, so that the vote travels beside the buckets."""
        if (now := self._pass) and now.pipeline and now.pipeline.can_advance(len(now.missing)):
            self._run(now.pipeline.advance)

    def finish(self) -> None:
        """Waits for every bucket of the pass, since the other ranks send them all."""
        if (now := self._pass) and not watchdog.is_out_of_step():
            self._finish(now)

    def abandon(self) -> None:
        """Does the same for a pass that has ended in no exchange."""
        try:
            self.finish()
        finally:
            self._pass = None

    def cancel(self) -> None:
        """A pass that has not reached the model on any rank has nothing to wait for."""
        if self._pass and not (self._pass.arrivals or self._pass.sent):
            self._pass = None

    def spoil(self) -> None:
        """The residuals have been replaced, so nothing that was sent can be used."""
        if self._pass:
            self._pass.stale |= self._pass.sent

    def _finish(self, now: _Pass) -> None:
        if now.pipeline and not now.has_finished:
            self._run(now.pipeline.finish)
            if self._stream:
                self._stream.join()
            now.has_finished = True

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

    # The step.

    def verify(self, positions: Index, grads: TensorList, **check: Any) -> TensorList:
        """Looks for gradients that a script has changed since they were sent, and checks their
        range in the same pass. Returns the others."""
        if not ((now := self._pass) and now.sketches):
            return grads
        is_left = np.ones(len(positions), bool)
        for own, sent, index in self._sent_among(now, positions):
            is_left[index] = False
            found = sketch.reading(grads.take(index), **check)
            now.compared.append((own, sent, found, np.arange(len(index))))
        return grads.take(is_left.nonzero()[0])

    def compare(self, positions: Index, sketches: Reading) -> None:
        """Looks for such changes in sketches that the caller has taken."""
        if (now := self._pass) and now.sketches:
            for own, sent, index in self._sent_among(now, positions):
                now.compared.append((own, sent, sketches, index))

    def _sent_among(self, now: _Pass, positions: Index) -> Iterator[tuple[Index, Reading, Index]]:
        """Yields each bucket's entries, their sketches, and where they stand among these."""
        index_of = np.full(len(self._entries), -1)
        index_of[positions] = np.arange(len(positions))
        for own, plan in now.buckets:
            if ((index := index_of[own]) < 0).any():
                now.stale.update(own.tolist())
            else:
                yield own, Reading(now.sketches[plan]), index

    def flags(self) -> tuple[set[int], set[int]]:
        """Returns the stale and the irregular entries, for the vote."""
        if (now := self._pass) is None:
            return set(), set()
        for own, sent, found, rows in now.compared:
            changed = own[(sent.array != found.array[rows]).any(axis=1)].tolist()
            now.stale.update(changed)
            now.irregular.update(changed)
        for position in now.positions:
            usual, count = self._arrivals[position], now.arrivals[position]
            if not count or usual.count not in (0, count):
                now.irregular.add(position)
            usual.count = count
        return now.stale, now.irregular

    def conclude(self, step: Step) -> Iterator[Work]:
        """Yields each work that the step can use, once it has arrived. All ranks exhaust this."""
        now, self._pass = self._pass, None
        if now is None:
            return
        for position in now.positions:
            usual, is_irregular = self._arrivals[position], position in step.flags.irregular
            if is_irregular and usual.streak >= usual.probation:
                usual.probation = min(2 * usual.probation, _LONGEST_PROBATION)
            usual.streak = 0 if is_irregular else usual.streak + 1
        if now.pipeline is None:
            return
        if self._stream:
            self._finish(now)
        is_as_sent = not (step.skipped or step.is_edited) and step.precision == now.precision
        usable = set(step.positions.tolist()) - step.flags.stale if is_as_sent else set()
        for work in map(now.pipeline.result, range(len(now.buckets))):
            if usable.issuperset(work.positions.tolist()):
                yield work

    def end_exchange(self) -> None:
        if self._trial:
            self._trial.end()
