"""Keeps DataParallel and Fleet from all-reducing what a compressed optimizer averages in its step.

The collector runs at another time on each rank. So once an all-reduce has passed over a parameter,
its claim outlives the optimizer, and ends only with the parameter or when another optimizer has it.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Collection, Iterable, Set
from typing import Any

import paddle

from paddle_ext._paddle import all_reduce, any_optimizer, fleet, gradients, modes
from paddle_ext._paddle.all_reduce import Backward
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._attach.passes import Passes
from paddle_ext.distributed._attach.stand_in import StandIn
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.replicas import Step
from paddle_ext.distributed._ranks.agreement import Agreement
from paddle_ext.distributed._ranks.waiting import Call

_claimants: weakref.WeakSet[Any] = weakref.WeakSet()


def compresses_itself(optimizer: Any) -> bool:
    return optimizer in _claimants


def release(params: Iterable[Tensor], but: Claim | None = None) -> None:
    """Something else averages these from now on."""
    keys = set(map(id, params))
    for client in all_reduce.clients():
        if isinstance(client, Claim) and client is not but:
            client.release(keys)


class Claim(StandIn):
    """It keeps neither its optimizer nor the parameters alive."""

    follows_optimizers = True

    def __init__(self, optimizer: Any, averager: Averager) -> None:
        super().__init__(averager.options, averager.counters)
        _claimants.add(optimizer)
        self._averager = weakref.ref(averager, self._orphan)
        self._params: dict[int, weakref.ref[Tensor]] = {}
        self.param_ids = self._params.keys()
        # How many parameters the optimizer had when all were last claimed.
        self._claimed = 0
        # Whether an all-reduce has passed over the gradients: ever, and since the last step.
        self._has_stood_in = self._is_owed = False
        self._passes, self._hooks = Passes(), gradients.Hooks(self._note_gradient)
        # While the next backward pass may send buckets: their recipe, and the voters.
        self._early: tuple[Recipe, Agreement] | None = None

    @property
    def ranks(self) -> list[int]:
        group = self.options.group
        return fleet.ranks_of(group) if group else fleet.data_parallel_ranks()

    def take(self, params: Collection[Tensor]) -> None:
        """Also back, if another optimizer has had a turn."""
        if self._claimed == len(params) or not modes.is_dynamic() or len(self.ranks) == 1:
            return
        release(params, but=self)
        for param in itertools.filterfalse(fleet.is_local, params):
            key = id(param)
            self._params[key] = weakref.ref(param, functools.partial(self._forget, key))
        self._claimed = len(params)
        if self._params:
            all_reduce.stand_in(self)

    def end_step(self, averager: Averager, step: Step, recipe: Recipe) -> None:
        if self._is_owed and not step.skipped:
            may_send = self.options.overlaps and self._passes.count > 0 and not step.is_edited
            is_worthwhile = may_send and averager.overlap.is_worthwhile(step.params[: step.shared])
            self._early = (recipe, averager.replicas.agreement) if is_worthwhile else None
            if is_worthwhile:
                averager.overlap.connect_ahead(step.params[: step.shared])
        self._is_owed = False
        self._passes.end_step()

    def release(self, keys: Set[int]) -> None:
        if own := keys & set(self._params):
            self._early, self._claimed = None, 0
            self._hooks.remove()
        for key in own:
            self._forget(key)

    def _forget(self, key: int, *_: object) -> None:
        self._params.pop(key, None)
        if not self._params:
            all_reduce.stand_down(self)

    def _orphan(self, _: object) -> None:
        if not self._has_stood_in:
            self.release(set(self._params))

    # Where the dense job would all-reduce.

    def before_backward(self, backward: Backward) -> None:
        if not (self._early and backward.syncs(self.param_ids)) or self._passes.is_early(1):
            return
        (recipe, agreement), averager = self._early, self._averager()
        if averager is None:
            agreement.has_same(Call.BACKWARD, 0)
            return
        params = [param for param in averager.replicas.shared if not param.stop_gradient]
        self._hooks.add(params)
        averager.overlap.begin(params, recipe, unscales=backward.loss_scale)

    def _note_gradient(self, key: int, grad: Tensor) -> None:
        if averager := self._averager():
            averager.overlap.note(key, grad)

    def after_backward(self, backward: Backward) -> None:
        if backward.syncs(self.param_ids):
            self._passes.count += 1
            self._has_stood_in = self._is_owed = True
        elif averager := self._averager():
            averager.overlap.cancel()

    def leave_backward(self) -> None:
        if averager := self._averager():
            averager.overlap.finish()

    def all_reduce(self, param_ids: Set[int], loss_scale: float) -> None:
        self._has_stood_in = self._is_owed = True

    def note_optimizer(self, optimizer: Any, steps: bool) -> None:
        """One that averages nothing gets the all-reduce back, also the one just passed over."""
        if compresses_itself(optimizer) or not any_optimizer.reads_gradients(optimizer):
            return
        params = [param for param in any_optimizer.params(optimizer) if id(param) in self._params]
        # An optimizer that is made between a backward pass and its step gets them at that step.
        if params and (steps or not self._is_owed):
            self.release(set(map(id, params)))
            late = list(itertools.filterfalse(all_reduce.is_averaged, params))
            if late and self._is_owed and modes.is_dynamic():
                found_inf = any_optimizer.found_inf(optimizer)
                average = self._run_densely(self._dense_averager(late), bool(found_inf))
                if average.skipped and found_inf is not None:
                    any_optimizer.set_found_inf(optimizer, paddle.to_tensor([True]))
