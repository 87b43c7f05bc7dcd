"""The exchange turns each rank's gradients into a mean that all ranks hold.

A caller lists its tensors in `entries`, and takes a step in this order. All ranks make each call.

    own = exchange.check(positions, grads, ...)
    while (step := exchange.vote(own, ...)) is None:
        exchange.compare(...)
    if not step.skipped:
        with exchange.sending(step):
            for work in exchange.share_metadata(step):
                exchange.all_reduce(work, consume)
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paddle_ext import _ops
from paddle_ext._paddle import gradients, modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._comm import consistency, gloo, nccl, pipeline, watchdog
from paddle_ext.distributed._comm.pipeline import Pipeline, Stages
from paddle_ext.distributed._comm.replicas import Replicas, Vote
from paddle_ext.distributed._core import resharding, sketch
from paddle_ext.distributed._core.bucket import AtOwner, Bucket, Consume, Work
from paddle_ext.distributed._core.codec import DENSE, Precision, blocks_of
from paddle_ext.distributed._core.entries import Entries, Observer, Residuals, Sent
from paddle_ext.distributed._core.layout import UP
from paddle_ext.distributed._core.masks import GradientMasks
from paddle_ext.distributed._core.overlap import Overlap
from paddle_ext.distributed._core.plan import Measured, Planner
from paddle_ext.distributed._core.vote import Checked, Flags, Step
from paddle_ext.distributed._core.weights import Weights
from paddle_ext.distributed._options import Options
from paddle_ext.distributed._stats import Counters

# The replicas are audited after the tenth exchange, and then after every hundredth.
_FIRST_AUDIT, _AUDIT_EVERY = 10, 100
Facts = Callable[[], Mapping[str, Any]]


class Exchange:
    def __init__(
        self,
        options: Options,
        *,
        state_of: Callable[[Tensor], dict[str, Tensor]] | None = None,
        rate_count: int = 1,
        masks_all_zeros: bool = False,
        will_close: bool = False,
    ) -> None:
        """`state_of` finds the residuals, if the caller keeps them. Without `masks_all_zeros`, only
        pruned weights get a mask. An exchange that will be closed has groups of its own."""
        self.options, self.entries = options, Entries()
        self._rate_count, self._will_close = rate_count, will_close
        self._masks_all_zeros = masks_all_zeros
        self.residuals = Residuals(self.entries, state_of)
        self.replicas = Replicas(Counters())
        self._start()

    def _start(self) -> None:
        self.counters = self.replicas.counters
        self.planner = Planner(self.entries, self.residuals, self.replicas, self.options)
        self.overlap = Overlap(self.entries, self.replicas, self.planner, self.options)
        self.masks = GradientMasks(self.entries, self.replicas, self.planner, self._masks_all_zeros)
        self.weights = Weights(self.entries, self.replicas, self.options)
        self.entries.compare_again()
        self._exchanges, self._has_warned = 0, False
        # Whether the last step's gradients were edited after the vote, as the next ones may be.
        self._was_edited = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Exchange:
        """The copy talks to the same ranks, and compares its own entries at its first step."""
        twin = memo[id(self)] = copy.copy(self)
        for name in ("entries", "residuals", "replicas"):
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        twin._start()  # noqa: SLF001 - our own class
        return twin

    # Before the first step, and whenever a vote asks for it.

    def connect(self, facts: Facts) -> None:
        self.replicas.connect(self.options, lambda: self.compare(facts), not self._will_close)
        # The weights and their types may change before the first step.
        self.entries.compare_again()

    def join_groups(self) -> None:
        """All ranks call this once they are connected, whenever their entries have new groups."""
        for group in dict.fromkeys(entry.group for entry in self.entries if entry.group):
            self.replicas.join(group, self.options, not self._will_close)

    def compare(self, facts: Facts) -> None:
        """Raises on every rank if the replicas differ in their entries, or in the given facts."""
        entries = self.entries
        shared = np.array([i for i, entry in enumerate(entries) if not entry.is_local], np.int64)
        self.replicas.compare(lambda: self._facts(shared, facts), len(entries), self._rate_count)
        trains = np.array([not entries[i].param.stop_gradient for i in shared], bool)
        entries.note_comparison(shared, shared[self.replicas.on_any(trains)])

    def _facts(self, shared: Index, callers: Facts) -> dict[str, Any]:
        codecs = sorted({self.entries[position].encoding.codec.name for position in shared})
        facts = {"the codec": " and ".join(codecs), **self.options.facts()}
        facts["the number of parameters"] = len(shared)
        steps, blocks = {}, 0
        for i, position in enumerate(shared.tolist()):
            entry, state = self.entries[position], self.residuals.of(position)
            own = {
                "shape": list(entry.shape),
                "dtype": storage.dtype_of(entry.param),
                "bits": entry.encoding.codec.bits,
                # They decide its owners, also where the tensors before it are each rank's own.
                "blocks ahead": blocks,
            }
            blocks += blocks_of(entry.numel)
            if entry.is_averaged:
                facts |= {f"the {name} of parameter {i}": value for name, value in own.items()}
                steps[f"the step count of parameter {i}"] = state["step"].item() if state else 0
        return facts | dict(callers()) | steps

    def adopt(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Overwrites these with the first replica's, and returns those that have changed."""
        return consistency.adopt_first_replica(self.replicas.peers.replicas, params)

    def shared_params(self) -> list[Tensor]:
        return list(self.entries.params.take(self.entries.shared))

    # A step.

    def check(
        self, positions: Index, grads: TensorList, limit: float, precision: Precision
    ) -> Checked:
        """Finds out whether any gradient is above the limit or not finite. Where the last step's
        plan is likely to serve again, the same pass measures them."""
        found, measured = storage.scratch([1], "bool"), None
        plan = self.planner.last_plan(positions, precision)
        if plan and plan.reads_all and not (self.overlap.has_sent or self._was_edited):
            measured = plan.measure(grads, found=found, limit=limit)
        elif left := self.overlap.verify(positions, grads, found=found, limit=limit):
            (found,) = _ops.check_range_(grad=left, found=found, limit=limit)
        if not modes.is_dynamic():
            return Checked(positions, grads, found)
        self.masks.look(positions, grads, found)
        # This is the step's one wait for the device, and brings all its readings.
        is_out_of_range = bool(Reading(found).array.item())
        return Checked(positions, grads, is_out_of_range, self._flags(), measured=measured)

    def check_and_sketch(
        self, positions: Index, grads: TensorList, limit: float, loss_scale: float, passes_bad: bool
    ) -> Checked:
        """Does the same in dynamic mode, and sketches the gradients. With `passes_bad`, one that is
        out of range does not skip the step, but travels as it is for a script to repair."""
        self.residuals.follow(positions, loss_scale)
        found = storage.scratch([1], "bool")
        sketches = self.masks.look_and_sketch(positions, grads, found=found, limit=limit)
        self.overlap.compare(positions, sketches)
        is_out_of_range = bool(Reading(found).array.item())
        norms, bad = sketch.norms(sketches.array), frozenset[int]()
        if is_out_of_range and passes_bad:
            # The estimate of a norm may be a little under a tensor's largest element.
            bad = frozenset(positions[~(2 * norms <= limit)].tolist())
        if is_out_of_range:
            self.masks.take_back(bad or set(positions.tolist()))
        norm = float(np.linalg.norm(norms[norms <= limit])) / loss_scale
        flags, skips = self._flags()._replace(non_finite=bad), is_out_of_range and not bad
        return Checked(positions, grads, skips, flags, loss_scale, sketches.array, norm)

    def _flags(self) -> Flags:
        (stale, irregular), (grown, pruned) = self.overlap.flags(), self.masks.flags()
        return Flags(stale=stale, irregular=irregular, grown=grown, pruned=pruned)

    def vote(
        self, own: Checked, flags: Flags, found_inf: Any, rates: Sequence[float]
    ) -> Step | None:
        """Returns None if some rank has new entries or has loaded a checkpoint. The caller must
        then `compare`, and vote again."""
        if not modes.is_dynamic():
            return self._vote_in_program(own, found_inf)
        entries, skip = self.entries, bool(found_inf or own.is_out_of_range)
        flags, table = own.flags.union(flags), None
        if entries.are_compared(own.positions):
            table = flags.table(own.positions, len(entries))[:, entries.shared]
        result = self.replicas.vote(Vote(skip, flags.of_step, table, rates, own.norm))
        if result.table is None:
            return None
        self.counters.count(result.skip)
        present, *sets = (entries.shared[row] for row in result.table)
        positions, grads = self._complete(own, present)
        step = Step(
            positions,
            grads,
            shared=len(present),
            skipped=result.skip,
            flags=Flags.from_parts(result.flags, sets),
            rates=result.rates,
            norm=result.norm,
            loss_scale=own.loss_scale,
            measured=own.measured,
        )
        with self.replicas.together():
            if step.skipped:
                list(self.overlap.conclude(step))
            else:
                self.residuals.follow(positions, own.loss_scale)
                self.masks.agree(step)
        return step

    def confirm(self, skip: bool, flags: Flags, rates: Sequence[float]) -> tuple[bool, Flags]:
        """Votes again on a step whose gradients have travelled, on the flags of the whole step."""
        own = Vote(skip, flags.of_step, np.zeros(0, bool), rates)
        result = self.replicas.vote(own, watchdog.Call.CONFIRM)
        if result.skip:
            self.counters.count_as_skipped()
        return result.skip, Flags.from_parts(result.flags)

    def _vote_in_program(self, own: Checked, found_inf: Any) -> Step:
        """Which entries have gradients is settled now, and whether to skip in every run."""
        skip = own.is_out_of_range
        if isinstance(found_inf, modes.TENSOR_TYPES):
            # Paddle 3.3's logical_or takes no legacy variables.
            skip = (skip.astype("int32") + found_inf.astype("int32")).astype("bool")
        shared = np.array([i for i, x in enumerate(self.entries) if not x.is_local], np.int64)
        present = shared[self.replicas.on_any(np.isin(shared, own.positions))]
        skip = self.replicas.vote_in_program(skip)
        self.counters.count_in_program(skip)
        # The program keeps this only so that paddle.static.save writes it beside the residuals.
        storage.new_state(resharding.LAYOUT, [len(layout := self.layout())], "int32", layout)
        return Step(*self._complete(own, present), shared=len(present), skip_update=skip)

    def _complete(self, own: Checked, present: Index) -> tuple[Index, TensorList]:
        """Lists the entries that any replica has a gradient for, and then the local ones."""
        if np.array_equal(own.positions, present):
            return own.positions, own.grads
        grads = dict(zip(own.positions.tolist(), own.grads, strict=True))
        positions = [*present.tolist(), *(i for i in grads if self.entries[i].is_local)]
        return np.array(positions, np.int64), TensorList(
            grads[i]
            if i in grads
            else gradients.zeros(self.entries[i].param, self.entries[i].shape)
            for i in positions
        )

    @contextlib.contextmanager
    def sending(self, step: Step, observers: Sequence[Observer] = ()) -> Iterator[None]:
        """Goes around a step's works. A step that falls back sends no residual, and leaves none."""
        dropped = step.positions.tolist() if step.fallback else []
        # Gradients that always travel exactly have nothing to fall back from.
        is_compressed = any(self.entries[i].encoding.codec != DENSE for i in dropped)
        self.counters.begin_exchange(step.loss_scale, step.fallback if is_compressed else None)
        with self.replicas.together(), contextlib.ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer.around(self._sent(step), step.loss_scale))
            self.residuals.drop(dropped)
            yield
            self.residuals.drop(dropped)
        self._was_edited = step.is_edited
        if modes.is_dynamic():
            self.overlap.end_exchange()
            self._exchanges += 1

    def _sent(self, step: Step) -> list[Sent]:
        self.planner.make_state(step.positions)
        states = map(self.residuals.of, step.positions.tolist())
        return [
            Sent(param, None if self.replicas.mesh.within else grad, state[UP])
            for param, grad, state in zip(
                self.entries.params.take(step.positions), step.grads, states, strict=True
            )
            if UP in state
        ]

    def share_metadata(self, step: Step) -> Iterator[Work]:
        """Yields the works that have left during the backward pass, and then each group's rest."""
        is_left = np.ones(len(step.positions), bool)
        index_of = np.zeros(len(self.entries), np.int64)
        index_of[step.positions] = np.arange(len(step.positions))
        for work in self.overlap.conclude(step):
            is_left[index_of[work.positions]] = False
            work.hold(step.grads.take(index_of[work.positions]))
            yield self._counted(work)
        left, own = is_left.nonzero()[0], None if step.is_edited else step.measured
        for index in self.entries.by_group(step.positions[left]):
            yield self._counted(self.measure(step, left[index], own))

    def measure(self, step: Step, index: Index, own: Measured | None = None) -> Work:
        """Makes a work of some of the step's gradients. `own` saves a pass, if its plan fits."""
        grads, shared = step.grads.take(index), int(index.searchsorted(step.shared))
        plan = self.planner.plan(step.positions[index], shared, step.precision)
        if own is None or own.plan is not plan:
            own = plan.measure(grads, step.skip_update)
        return pipeline.run(plan.share(grads, own, step.skip_update), self.counters)

    def _counted(self, work: Work) -> Work:
        self.counters.add_bits(work.plan.numel_by_bits)
        if work.true_norm is not None:
            self.counters.add_norms(work.true_norm)
        return work

    def all_reduce(self, work: Work, consume: Consume, at_owner: AtOwner | None = None) -> None:
        """Gives `consume` each bucket's mean. Under stage 1, a rank gets only what it owns."""

        def stages(bucket: Bucket) -> Stages:
            packets = work.arrived.get(bucket)
            if packets is None:
                packets = yield from bucket.reduce_scatter(work)
            if at_owner:
                packets = yield from bucket.all_gather((yield from at_owner(bucket, packets, work)))
            elif bucket not in work.arrived:
                packets = yield from bucket.all_gather(bucket.mean(packets, work))
            consume(bucket, packets, work)
            self.counters.count_dense(bucket.dense_bytes)

        if work.arrived:
            work.commit(work.grads)
        for scatter in work.plan.scatters:
            scatter.run(work, consume)
        Pipeline(list(map(stages, work.plan.buckets)), self.counters).finish()

    def drain(self) -> None:
        """Waits for the link, once all of a step's work is queued on the device."""
        nccl.drain()

    @property
    def is_audit_due(self) -> bool:
        """It is asked after each step that has been sent."""
        return self._exchanges % _AUDIT_EVERY == _FIRST_AUDIT and bool(self.replicas.peers.voters)

    def audit(self, results: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Compares the replicas, so that they never part in silence. Nothing but the exchange has a
        say in the `results`, but a script may treat its ranks' `weights` differently."""
        # Under stage 1, each rank gets another part of the mean.
        means = sketch.digest(() if self.replicas.mesh.sharding else results)
        weights = list(filter(storage.has_memory, weights))
        ours, theirs = self.replicas.differing_ranks(means, sketch.digest(weights))
        if ours:
            raise RuntimeError(
                f"The exchange has given {watchdog.name_ranks(ours)} another mean gradient than "
                "the first replica, so the replicas have parted. Start the job again from a "
                "checkpoint, with the same build of paddle-ext on every machine."
            )
        if theirs and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The weights on {watchdog.name_ranks(theirs)} differ from the first replica's, "
                "though all get the same mean gradient. The script treats its ranks differently: "
                "it may load, clip or change weights or gradients on only some of them.",
                RuntimeWarning,
                stacklevel=2,
            )

    # Checkpoints, and the end.

    def layout(self, with_experts: bool = True) -> resharding.Layout:
        pairs = zip(self.entries, self.planner.placements, strict=True)
        placements = [placement for entry, placement in pairs if with_experts or not entry.group]
        return resharding.Layout.of(self.replicas.mesh, placements)

    def forget(self, positions: Sequence[int]) -> None:
        """Makes these entries' next exchange like a first one."""
        self.residuals.forget(positions)
        self.weights.forget(positions)
        self.masks.forget(positions)
        self.note_new_state()

    def note_new_state(self) -> None:
        """The residuals have been replaced, so the next step starts from nothing that was kept."""
        self.entries.compare_again()
        self.planner.forget()
        self.overlap.spoil()

    def close(self) -> None:
        gloo.stop_threads()
        self.replicas.close()
        self.overlap.close()
        self.residuals.forget(range(len(self.entries)))
        self.weights.forget(range(len(self.entries)))
        self.planner.forget()
