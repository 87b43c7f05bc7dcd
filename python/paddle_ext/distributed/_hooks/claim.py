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

import numpy as np
import paddle

from paddle_ext._paddle import all_reduce, any_optimizer, fleet, gradients, modes
from paddle_ext._paddle.all_reduce import Backward
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._comm.replicas import Replicas
from paddle_ext.distributed._comm.watchdog import Call
from paddle_ext.distributed._core.codec import Precision
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.vote import Step
from paddle_ext.distributed._hooks.dense import DenseClient
from paddle_ext.distributed._hooks.reducer import PassCounts

_claimants: weakref.WeakSet[Any] = weakref.WeakSet()


def compresses_itself(optimizer: Any) -> bool:
    return optimizer in _claimants


def release(params: Iterable[Tensor], but: Claim | None = None) -> None:
    """Something else averages these from now on."""
    keys = set(map(id, params))
    for client in all_reduce.clients():
        if isinstance(client, Claim) and client is not but:
            client.release(keys)


class Claim(DenseClient):
    """It keeps neither its optimizer nor the parameters alive."""

    follows_optimizers = True

    def __init__(self, optimizer: Any, exchange: Exchange) -> None:
        super().__init__(exchange.options, exchange.counters)
        _claimants.add(optimizer)
        self._exchange = weakref.ref(exchange, self._orphan)
        self._params: dict[int, weakref.ref[Tensor]] = {}
        self.param_ids = self._params.keys()
        # How many parameters the optimizer had when all were last claimed.
        self._claimed = 0
        # Whether an all-reduce has passed over the gradients: ever, and since the last step.
        self._has_stood_in = self._needs_sync = False
        self._passes, self._hooks = PassCounts(), gradients.Hooks(self._note_gradient)
        # The positions of the parameters that the last pass could send early, by their ids.
        self._positions: dict[int, int] = {}
        # While the next backward pass may send buckets: their precision, and the other ranks.
        self._early: tuple[Precision, Replicas] | None = None

    @property
    def ranks(self) -> list[int]:
        group = self.options.group
        return fleet.ranks_of(group) if group else fleet.data_parallel_ranks()

    def take(self, params: Collection[Tensor]) -> None:
        """Claims these parameters, also again if another optimizer has had a turn."""
        if self._claimed == len(params) or not modes.is_dynamic() or len(self.ranks) == 1:
            return
        release(params, but=self)
        for param in itertools.filterfalse(fleet.is_local, params):
            key = id(param)
            self._params[key] = weakref.ref(param, functools.partial(self._forget, key))
        self._claimed = len(params)
        if self._params:
            all_reduce.stand_in(self)

    def end_step(self, exchange: Exchange, step: Step) -> None:
        """Decides whether the next backward pass sends buckets, as this step's could have."""
        if self._needs_sync and not step.skipped:
            shared, self._early = step.positions[: step.shared], None
            may_send = self.options.may_overlap and self._passes.count > 0 and not step.is_edited
            if may_send and exchange.overlap.is_worthwhile(shared):
                self._early = step.precision, exchange.replicas
                exchange.overlap.connect_ahead(shared)
        self._needs_sync = False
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
        if not (self._early and backward.syncs(self.param_ids)) or self._passes.went_on_lately(1):
            return
        (precision, replicas), exchange = self._early, self._exchange()
        if exchange is None:
            replicas.has_same(Call.BACKWARD, 0)
            return
        shared = zip(exchange.entries.shared.tolist(), exchange.shared_params(), strict=True)
        trainable = {position: param for position, param in shared if not param.stop_gradient}
        self._positions = {id(param): position for position, param in trainable.items()}
        self._hooks.add(trainable.values())
        positions = np.array(list(trainable), np.int64)
        exchange.overlap.begin(positions, precision, divisor=backward.loss_scale)

    def _note_gradient(self, param_id: int, grad: Tensor) -> None:
        if (exchange := self._exchange()) and param_id in self._positions:
            exchange.overlap.note([self._positions[param_id]], grad)

    def after_backward(self, backward: Backward) -> None:
        if backward.syncs(self.param_ids):
            self._passes.add()
            self._has_stood_in = self._needs_sync = True
        elif exchange := self._exchange():
            exchange.overlap.cancel()

    def leave_backward(self) -> None:
        if exchange := self._exchange():
            exchange.overlap.finish()

    def all_reduce(self, param_ids: Set[int], loss_scale: float) -> None:
        self._has_stood_in = self._needs_sync = True

    def note_optimizer(self, optimizer: Any, steps: bool) -> None:
        """One that averages nothing gets the all-reduce back, also the one just passed over."""
        if compresses_itself(optimizer) or not any_optimizer.reads_gradients(optimizer):
            return
        params = [param for param in any_optimizer.params(optimizer) if id(param) in self._params]
        # An optimizer that is made between a backward pass and its step gets them at that step.
        if params and (steps or not self._needs_sync):
            self.release(set(map(id, params)))
            late = list(itertools.filterfalse(all_reduce.is_averaged, params))
            if late and self._needs_sync and modes.is_dynamic():
                found_inf = any_optimizer.found_inf(optimizer)
                skipped = self._run_densely(self._dense_exchange(late), bool(found_inf))
                if skipped and found_inf is not None:
                    any_optimizer.set_found_inf(optimizer, paddle.to_tensor([True]))
