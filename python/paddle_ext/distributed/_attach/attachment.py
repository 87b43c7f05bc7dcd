"""Averages the gradients of the optimizers under `compress`, where the dense job would."""

from __future__ import annotations

import atexit
import contextlib
import functools
import warnings
import weakref
import zlib
from collections.abc import Callable, Set
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext._paddle import all_reduce, any_optimizer, fleet, gradients, modes, reads, sharding
from paddle_ext._paddle.all_reduce import Backward
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._attach import claim, recipes
from paddle_ext.distributed._attach.choice import Choice
from paddle_ext.distributed._attach.cycle import Cycle
from paddle_ext.distributed._attach.members import Member, Members
from paddle_ext.distributed._attach.passes import Passes
from paddle_ext.distributed._attach.sharded_step import ShardedStep
from paddle_ext.distributed._attach.stand_in import StandIn, into_gradients, spread_bad_values
from paddle_ext.distributed._attach.stock_step import StockStep
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.into_gradients import IntoGradients
from paddle_ext.distributed._exchange.job import Options
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.precision import Precision
from paddle_ext.distributed._exchange.replicas import Ballot
from paddle_ext.distributed._ranks.waiting import Call
from paddle_ext.distributed._wire import fingerprints


class Attachment(StandIn):
    def __init__(
        self, network: paddle.nn.Layer | None, members: list[Member], options: Options
    ) -> None:
        """`network` is only looked at for parameters that nothing averages."""
        self._network, self.members = network, Members(members, options.is_sharded)
        self.param_ids = self.members.param_ids
        self.averager = Averager(self.members, options, rate_count=len(members), will_close=True)
        super().__init__(options, self.averager.counters)
        self.cycles = {member: Cycle(member, self.averager) for member in members}
        self._ranks: list[int] = []
        self._is_first_step, self._hooks = True, gradients.Hooks(self._note_gradient)
        self._patches = Patches()
        # Whether the residuals have been loaded since the last exchange.
        self.has_just_loaded = False
        # What `close` undoes.
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self.averager.close)

    @property
    def ranks(self) -> list[int]:
        return self._ranks

    def open(self, ranks: list[int] | None, chooses_bits: bool) -> None:
        """Hooks in until it is closed, unless there are no other ranks."""
        open_attachments.append(self)
        self.cleanup.callback(open_attachments.remove, self)
        if ranks is None:
            return
        self._ranks = fleet.data_parallel_ranks() if self.options.is_sharded else ranks
        all_reduce.stand_in(self)
        claim.release(self.members.params())
        self.cleanup.callback(all_reduce.stand_down, self)
        self.cleanup.callback(lambda: self._patches.remove())
        self.cleanup.callback(self._hooks.remove)
        self.cleanup.callback(reads.stop_listening, self.param_ids)
        for member, cycle in self.cycles.items():
            at_step = functools.partial(self._average_at_step, cycle)
            step = StockStep(cycle, self.averager.replicas, at_step, self._rates)
            step.hook(self._patches)
            cycle.listen()
            load = functools.partial(self._load, cycle)
            self._patches.wrap(member.optimizer, "set_state_dict", load)
        self._find_new_params()
        for cycle in self.cycles.values():
            self._stand_in_for_sharding(cycle)
        if chooses_bits:
            self.cycles[self.members.all[0]].after_step = Choice(
                self.members, self.averager
            ).end_step

    def _stand_in_for_sharding(self, cycle: Cycle) -> None:
        if parts := cycle.member.all_parts:

            def average() -> None:
                self._average([cycle], cycle.member.params(), 1.0, True, False)

            self.cleanup.callback(ShardedStep(cycle, parts, self.averager, average).close)

    def close(self) -> None:
        self.cleanup.close()

    def let_go(self) -> Callable[[], bool]:
        """Of its one optimizer, so that the collector can have it. Returns what takes it back, and
        says whether it was still there. The optimizer's wrapped methods hold their patches."""
        (member,) = self.members.all
        optimizer, patches = weakref.ref(member.optimizer), weakref.ref(self._patches)
        member.optimizer, self._patches = None, Patches()

        def take_back() -> bool:
            member.optimizer, self._patches = optimizer(), patches() or Patches()
            return member.optimizer is not None

        return take_back

    def include(self, member: Member, param_ids: Set[int]) -> None:
        """The dense job averages these, and so perhaps none of the optimizer's others."""
        if member.only is None or not param_ids <= member.only:
            member.only = {*(member.only or ()), *param_ids}
            self._find_new_params()
            if not member.is_found:
                self.averager.replicas.compare_again()

    def _find_new_params(self) -> None:
        self.members.params()
        self._hooks.add(param for member in self.members.all for param in member.model_params())

    def guarded(self) -> list[Tensor]:
        return list(filter(self.members.is_averaged, self.members.params()))

    # Where the dense job would all-reduce.

    def before_backward(self, backward: Backward) -> None:
        early = []
        for member, cycle in self.cycles.items():
            cycle.syncs = backward.syncs(map(id, member.listed()))
            if cycle.syncs is False and cycle.is_owed and not member.stage_1:
                self._average_early([cycle], backward.loss_scale)
            if cycle.syncs and not member.passes.may_go_on(1):
                early.append(member)
        if self.options.overlaps and early and not any(member.stage_1 for member in early):
            listed = {id(p): p for one in early for p in one.params() if not p.stop_gradient}
            with paddle.no_grad():
                self.averager.residuals.follow(list(listed.values()), backward.loss_scale)
            self.averager.overlap.begin(list(listed.values()), self._recipe(early))

    def _note_gradient(self, key: int, grad: Tensor) -> None:
        cycle = self.cycles[self.members.owner(key)]
        cycle.show_after_step = None
        if cycle.shown:
            with paddle.no_grad(), modes.without_autocast():
                cycle.note_gradient(key)
        self.averager.overlap.note(key, grad)

    def after_backward(self, backward: Backward) -> None:
        due = []
        for member, cycle in self.cycles.items():
            if member.all_parts or (synced := backward.syncs(map(id, member.listed()))) is None:
                continue
            if synced:
                self.include(member, backward.synced_ids)
            with paddle.no_grad():
                cycle.note_pass(synced)
            if synced:
                due.append(cycle)
        if due:
            self.averager.overlap.end_pass()
            self._average_early(due, backward.loss_scale)
        else:
            self.averager.overlap.cancel()

    def leave_backward(self) -> None:
        for cycle in self.cycles.values():
            cycle.syncs = None
        self.averager.overlap.abandon()

    def all_reduce(self, param_ids: Set[int], loss_scale: float) -> None:
        self.all_reduce_by_step(param_ids)
        # Which gradients are this rank's under stage 1 is known only at the step.
        cycles = [self.cycles[m] for m in self.members.having(param_ids) if not m.stage_1]
        due = [cycle for cycle in cycles if not self._is_averaged(cycle)]
        for cycle in due:
            cycle.ask()
        self._average_early(due, loss_scale)

    def all_reduce_by_step(self, param_ids: Set[int]) -> None:
        for member in self.members.having(param_ids):
            self.include(member, param_ids)
            self.cycles[member].is_owed = self.cycles[member].shown is None

    def note_stage_1(self, stage_1: Any) -> None:
        optimizer = any_optimizer.unwrapped(stage_1)
        for member, cycle in self.cycles.items():
            if member.stage_1 is not stage_1 and member.optimizer is optimizer:
                member.follow_stage_1(stage_1, self.options.is_sharded)
                self.members.params()
                self._stand_in_for_sharding(cycle)

    def _is_averaged(self, cycle: Cycle) -> bool:
        """Collective. A script may have changed the mean on each rank in its own way."""
        if not cycle.member.passes.count:
            return False
        # A pass since may have reached the gradients on only some ranks.
        digest = 2**32 + dist.get_rank()
        if cycle.shown:
            grads = gradients.plain(*gradients.present(cycle.member.params()))
            digest = zlib.crc32(fingerprints.of(grads).tobytes())
        return self.averager.replicas.agreement.has_same(Call.STEP, digest)

    # The exchange.

    def _average_early(self, cycles: list[Cycle], loss_scale: float) -> None:
        """Before the step, so a scaler or the script may still look for bad values."""
        self._network = None if cycles else self._network
        # A provisional exchange is committed as a whole, so it serves one optimizer.
        apart = [cycle for cycle in cycles if cycle.member.passes.may_go_on()]
        together = [cycle for cycle in cycles if cycle not in apart]
        for own in filter(None, [together, *([cycle] for cycle in apart)]):
            params = [param for cycle in own for param in cycle.member.params()]
            self._average(own, params, loss_scale, True, own is not together)
        for cycle in cycles:
            cycle.listen()

    def _average_at_step(self, cycle: Cycle, params: list[Tensor]) -> None:
        if self.options.is_sharded:
            sharding.refuse_unknown(cycle.member.optimizer)
        if self._network is not None and cycle.member.only is None:
            _warn_of_others(self._network)
        self._network = None
        self._average([cycle], params, 1.0, False, False)

    @paddle.no_grad()
    @modes.without_autocast()
    def _average(
        self,
        cycles: list[Cycle],
        params: list[Tensor],
        loss_scale: float,
        is_early: bool,
        is_provisional: bool,
    ) -> None:
        members = [cycle.member for cycle in cycles]
        self._begin_exchange(members)
        for member in members:
            if member.lazy_rows and not member.stage_1:
                member.lazy_rows.average(self.averager.replicas, member.params())
                params = [param for param in params if id(param) not in member.lazy_rows.ids]
        # A scaler is about to skip the step, and needs only to hear of the bad values.
        passes_unfit = is_early and (loss_scale == 1 or any(cycle.repairs for cycle in cycles))
        limit, recipe = recipes.limit_of(members), self._recipe(members)
        sink = IntoGradients(limit, recipe, members, passes_unfit, is_provisional)
        ballot = Ballot(any(bool(cycle.found_inf) for cycle in cycles), self._rates(), loss_scale)
        # A member under stage 1 is averaged alone.
        average = members[0].in_parts(
            params, lambda parts: into_gradients(self.averager, parts, sink, ballot)
        )
        for cycle in cycles:
            cycle.member.passes.is_watched |= ballot.has_looked
            cycle.receive(average, is_early, loss_scale != 1)
        # The padding of a sharded job's slices must stay zero.
        if is_early and not self.options.is_sharded:
            spread_bad_values(average)
        self.averager.counters.edited_tensors = sum(len(m.precision.four_bit) for m in self.cycles)

    def _begin_exchange(self, members: list[Member]) -> None:
        reads.stop_listening(id(param) for member in members for param in member.listed())
        self.has_just_loaded, self.members.in_model = False, None
        if self._is_first_step:
            self._is_first_step = False
            for member in self.members.all:
                member.choose_encoding()
                member.notices.speaks = self._is_first_replica()
            self.connect_overlap()

    def connect_overlap(self) -> None:
        """Collective. Fleet's other kinds of job have no backward pass that we may overlap."""
        if self.options.overlaps and fleet.is_data_parallel():
            params = [p for one in self.members.all for p in one.params() if not p.stop_gradient]
            self.averager.overlap.connect_ahead(params)

    def _recipe(self, members: list[Member]) -> Recipe:
        return recipes.expected(members, is_hybrid=len(self._ranks) < dist.get_world_size())

    def _is_first_replica(self) -> bool:
        replicas = self.averager.replicas.connect().replicas
        return replicas is not None and replicas.rank == 0

    def _rates(self) -> list[float]:
        return [member.optimizer.get_lr() for member in self.members.all]

    def _load(self, cycle: Cycle, set_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Nothing is left of the run that the script abandons."""
        (member := cycle.member).settle()
        self.averager.replicas.compare_again()
        result = set_state_dict(*args, **kwargs)
        member.grown_moments.clear()
        if not self.has_just_loaded:
            self.averager.forget([param for param, _ in member.travellers()])
            member.precision, member.passes = Precision(), Passes()
            # A mean that is waiting for its step now goes through an exchange of the new run.
            cycle.is_owed, cycle.shown = cycle.is_owed or bool(cycle.shown), None
        return result


# Held until they are closed: were they collected, that would be at another time on each rank.
open_attachments: list[Attachment] = []


def _warn_of_others(network: paddle.nn.Layer) -> None:
    params = [p for p in network.parameters() if not (p.stop_gradient or fleet.is_local(p))]
    if others := [param.name for param in params if not all_reduce.is_averaged(param)]:
        warnings.warn(
            f"{len(others)} of the model's parameters ({others[0]}, ...) belong to no optimizer "
            "that compress was given, so nothing averages their gradients.",
            stacklevel=2,
        )


@atexit.register
def _close_all() -> None:
    for attachment in open_attachments[::-1]:
        attachment.close()
