"""Hears where the dense job would all-reduce, and has the gradients averaged there instead."""

from __future__ import annotations

import atexit
import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence, Set
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext._paddle import all_reduce, any_optimizer, fleet, gradients, reads, sharding
from paddle_ext._paddle.all_reduce import Backward
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._comm.watchdog import Call
from paddle_ext.distributed._core import sketch
from paddle_ext.distributed._hooks import claim
from paddle_ext.distributed._hooks.auto_bits import AUTO, AutoBits
from paddle_ext.distributed._hooks.averager import Averager
from paddle_ext.distributed._hooks.dense import DenseClient
from paddle_ext.distributed._hooks.parameters import Parameters
from paddle_ext.distributed._hooks.reducer import Reducer, State
from paddle_ext.distributed._hooks.sharded import ShardedOverlap, ShardedStep
from paddle_ext.distributed._hooks.traffic import DenseTraffic
from paddle_ext.distributed._hooks.update import OptimizerStep
from paddle_ext.distributed._options import Options


class Hook(DenseClient):
    """One call of `compress` makes one, and `paddle-ext run` makes one for each optimizer."""

    def __init__(
        self,
        optimizers: Sequence[Parameters],
        bits: int | str | None,
        options: Options,
        network: paddle.nn.Layer | None = None,
        has_stepped_alone: bool = False,
    ) -> None:
        """Until the first exchange, the network tells which parameters the job may average."""
        self._chooses_bits, self._network = bits == AUTO, network
        fixed = None if bits is None or self._chooses_bits else int(bits)
        in_model = None if network is None else fleet.averaged_ids(network)
        self.averager = Averager(optimizers, fixed, options, in_model, has_stepped_alone)
        self.exchange, self.reducers = self.averager.exchange, self.averager.reducers
        super().__init__(options, self.exchange.counters)
        self.param_ids = self.averager.param_ids
        self._ranks: list[int] = []
        self._sharded_overlap: ShardedOverlap | None = None
        self._gradient_hooks, self._patches = gradients.Hooks(self._note_gradient), Patches()
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self.exchange.close)

    @property
    def ranks(self) -> list[int]:
        return self._ranks

    def open(self, ranks: list[int] | None) -> None:
        """Takes the all-reduce's place until it is closed, unless there are no other ranks."""
        open_hooks.append(self)
        self.cleanup.callback(open_hooks.remove, self)
        if ranks is None:
            return
        self._ranks = fleet.data_parallel_ranks() if self.options.is_sharded else ranks
        all_reduce.stand_in(self)
        claim.release(self.exchange.entries.params)
        self.cleanup.callback(all_reduce.stand_down, self)
        self.cleanup.callback(lambda: self._patches.remove())
        self.cleanup.callback(self._gradient_hooks.remove)
        self.cleanup.callback(reads.stop_listening, self.param_ids)
        auto_bits = AutoBits(self.averager) if self._chooses_bits else None
        after_step = functools.partial(_after_step, DenseTraffic(self.averager), auto_bits)
        for number, reducer in enumerate(self.reducers):
            average = functools.partial(self._average_at_step, reducer)
            after = functools.partial(after_step, number)
            step = OptimizerStep(reducer, self.exchange, average, self.averager.rates, after)
            step.wrap(self._patches)
            reducer.listen()
            self._replace_stage_1(reducer)
            if shard := reducer.parameters.shard:
                patches = Patches()
                self.cleanup.callback(patches.remove)
                shard.stand_in(patches)
        self._find_new_params()

    def close(self) -> None:
        self.cleanup.close()

    def let_go(self) -> Callable[[], bool]:
        """Lets the collector have its one optimizer, whose wrapped methods hold their patches.
        Returns what takes it back, and says whether it was still there."""
        take_optimizer_back = self.reducers[0].parameters.let_go()
        patches, self._patches = weakref.ref(self._patches), Patches()

        def take_back() -> bool:
            self._patches = patches() or Patches()
            return take_optimizer_back()

        return take_back

    def include(self, reducer: Reducer, param_ids: Set[int]) -> None:
        """The dense job averages these parameters."""
        if reducer.parameters.include(param_ids):
            self._find_new_params()
            if not reducer.parameters.is_found:
                self.exchange.entries.compare_again()

    def _find_new_params(self) -> None:
        self.averager.register()
        for reducer in self.reducers:
            self._gradient_hooks.add(reducer.parameters.of_model())

    def guarded(self) -> list[Tensor]:
        return [entry.param for entry in self.exchange.entries if entry.is_averaged]

    # DataParallel averages at the end of a backward pass.

    def before_backward(self, backward: Backward) -> None:
        last = []
        for reducer in self.reducers:
            syncs = backward.syncs(map(id, reducer.parameters.updated()))
            reducer.begin_pass(syncs)
            is_due = reducer.state is State.NEEDS_SYNC and not reducer.parameters.is_sharded
            if syncs is False and is_due:
                self._average_early([reducer], backward.loss_scale)
            if syncs and not reducer.passes.may_go_on(ahead=1):
                last.append(reducer)
        if self.options.may_overlap and last and not any(one.parameters.is_sharded for one in last):
            self.averager.begin_overlap(last, backward.loss_scale)

    def _note_gradient(self, param_id: int, grad: Tensor) -> None:
        reducer = self.averager.reducer_of[param_id]
        reducer.note_gradient(param_id)
        if self._sharded_overlap:
            self._sharded_overlap.note_gradient(param_id, grad)
        else:
            self.exchange.overlap.note([reducer.parameters.wholes[param_id]], grad)

    def after_backward(self, backward: Backward) -> None:
        due = []
        for reducer in self.reducers:
            synced = backward.syncs(map(id, reducer.parameters.updated()))
            if synced is None or reducer.parameters.all_parts:
                continue
            if synced:
                self.include(reducer, backward.synced_ids)
                due.append(reducer)
            reducer.note_pass(synced)
        if due:
            self.exchange.overlap.end_pass()
            self._average_early(due, backward.loss_scale)
        elif not self._sharded_overlap:
            self.exchange.overlap.cancel()

    def leave_backward(self) -> None:
        for reducer in self.reducers:
            reducer.end_pass()
        if self._sharded_overlap:
            self._sharded_overlap.end_pass()
        else:
            self.exchange.overlap.abandon()

    # Fleet and the suites ask for the all-reduce themselves.

    def all_reduce(self, param_ids: Set[int], loss_scale: float) -> None:
        self.all_reduce_by_step(param_ids)
        asked = [one for one in self._having(param_ids) if not one.parameters.is_sharded]
        due = [reducer for reducer in asked if not self._is_still_averaged(reducer)]
        for reducer in due:
            reducer.ask()
        self._average_early(due, loss_scale)

    def all_reduce_by_step(self, param_ids: Set[int]) -> None:
        for reducer in self._having(param_ids):
            self.include(reducer, param_ids)
            reducer.ask_by_step()

    def _having(self, param_ids: Set[int]) -> list[Reducer]:
        return [one for one in self.reducers if not param_ids.isdisjoint(one.parameters.wholes)]

    def _is_still_averaged(self, reducer: Reducer) -> bool:
        """All ranks call this. A script may have changed the mean on each in its own way."""
        if not reducer.passes.count:
            return False
        # A pass since may have reached the gradients on only some ranks.
        digest = 2**32 + dist.get_rank()
        if reducer.mean:
            grads = gradients.plain(*gradients.present(reducer.parameters.averaged()))
            digest = sketch.digest(grads)
        return self.exchange.replicas.has_same(Call.STEP, digest)

    def note_stage_1(self, stage_1: Any) -> None:
        optimizer = any_optimizer.unwrapped(stage_1)
        for reducer in self.reducers:
            parameters = reducer.parameters
            if parameters.stage_1 is not stage_1 and parameters.optimizer is optimizer:
                parameters.follow_stage_1(stage_1, self.options.is_sharded)
                self.averager.register()
                self._replace_stage_1(reducer)

    def replaces(self, buffer: Any) -> bool:
        sharders = filter(None, (reducer.parameters.all_parts for reducer in self.reducers))
        return any(sharder.has_buffer(buffer) for sharder in sharders)

    def _replace_stage_1(self, reducer: Reducer) -> None:
        if reducer.parameters.all_parts:
            if ShardedOverlap.is_wanted(self.averager):
                self._sharded_overlap = ShardedOverlap(reducer, self.averager)
            self.cleanup.callback(ShardedStep(reducer, self.averager, self._sharded_overlap).close)

    # Both ways end here.

    def _average_early(self, reducers: list[Reducer], loss_scale: float) -> None:
        """It comes before the step, so a scaler or the script may still look for bad values."""
        average = functools.partial(self.averager.average, loss_scale=loss_scale, is_early=True)
        # A provisional exchange is committed as a whole, so it serves one optimizer.
        provisional = [reducer for reducer in reducers if reducer.passes.may_go_on()]
        if final := [reducer for reducer in reducers if reducer not in provisional]:
            average(final)
        for reducer in provisional:
            average([reducer], is_provisional=True)
        for reducer in reducers:
            self._network = None
            reducer.listen()

    def _average_at_step(self, reducer: Reducer, params: list[Tensor]) -> None:
        if self.options.is_sharded:
            sharding.refuse_unknown(reducer.parameters.optimizer)
        if self._network is not None and reducer.parameters.only is None:
            _warn_of_others(self._network)
        self._network = None
        self.averager.average([reducer], params)


# They are held until they are closed, since each rank would collect them at another time.
open_hooks: list[Hook] = []


def _after_step(traffic: DenseTraffic, auto_bits: AutoBits | None, optimizer_number: int) -> None:
    traffic.end_step(optimizer_number)
    if auto_bits and optimizer_number == 0:
        auto_bits.end_step()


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
    for hook in open_hooks[::-1]:
        hook.close()
