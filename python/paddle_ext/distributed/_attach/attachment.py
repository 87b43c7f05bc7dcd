"""Averages the gradients of the optimizers under `compress`, where the dense job would."""

from __future__ import annotations

import atexit
import contextlib
import functools
import warnings
from collections.abc import Set
from typing import Any

import paddle

from paddle_ext._paddle import all_reduce, any_optimizer, fleet, gradients
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._attach import claim
from paddle_ext.distributed._attach.members import Member, Members
from paddle_ext.distributed._attach.stand_in import StandIn, into_gradients, spread_bad_values
from paddle_ext.distributed._attach.stock_step import StockStep
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.job import Options
from paddle_ext.distributed._exchange.sinks import (
    LARGEST_GRADIENT,
    LARGEST_SQUARED_GRADIENT,
    Average,
    IntoGradients,
)


class Attachment(StandIn):
    def __init__(
        self, network: paddle.nn.Layer | None, members: list[Member], options: Options
    ) -> None:
        """`network` is only looked at for parameters that nothing averages."""
        self._network, self.members = network, Members(members)
        self.param_ids = self.members.param_ids
        self.averager = Averager(self.members, options, rate_count=len(members), will_close=True)
        super().__init__(options, self.averager.counters)
        self._ranks: list[int] = []
        self._is_first_step, self._hooks = True, gradients.Hooks(self._note_gradient)
        # What `close` undoes.
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self.averager.close)

    @property
    def ranks(self) -> list[int]:
        return self._ranks

    def open(self, ranks: list[int] | None) -> None:
        """Hooks in until it is closed, unless there are no other ranks."""
        open_attachments.append(self)
        self.cleanup.callback(open_attachments.remove, self)
        if ranks is None:
            return
        self._ranks, patches = ranks, Patches()
        all_reduce.stand_in(self)
        claim.release(self.members.params())
        self.cleanup.callback(all_reduce.stand_down, self)
        self.cleanup.callback(patches.remove)
        self.cleanup.callback(self._hooks.remove)
        for member in self.members.all:
            at_step = functools.partial(self._average_at_step, member)
            StockStep(member, self.averager.replicas, at_step, self._rates).hook(patches)
            patches.wrap(member.optimizer, "set_state_dict", self._load)
        self.find_new_params()

    def close(self) -> None:
        self.cleanup.close()

    def find_new_params(self) -> None:
        self.members.params()
        self._hooks.add(param for member in self.members.all for param in member.model_params())

    def guarded(self) -> list[Tensor]:
        return self.members.params()

    def before_backward(self, loss_scale: float) -> None:
        members = [member for member in self.members.all if member.passes.next_is_last]
        if self.options.overlaps and members and not any(member.stage_1 for member in members):
            listed = {id(p): p for one in members for p in one.params() if not p.stop_gradient}
            params, sketch = list(listed.values()), any(one.needs_sketch for one in members)
            with paddle.no_grad():
                self.averager.residuals.follow(params, loss_scale)
            self.averager.overlap.begin(params, sketch)

    def _note_gradient(self, key: int, grad: Tensor) -> None:
        self.members.owner(key).has_new_gradient = True
        self.averager.overlap.note(key, grad)

    def after_backward(self, synced: bool | None, loss_scale: float) -> None:
        self.averager.overlap.end_pass()
        self._average_early([m for m in self.members.all if m.count_backward(synced)], loss_scale)

    def leave_backward(self) -> None:
        self.averager.overlap.abandon()

    def all_reduce(self, param_ids: Set[int], loss_scale: float) -> None:
        # Which gradients are this rank's under stage 1 is known only at the step.
        members = [m for m in self.members.having(param_ids) if not (m.average or m.stage_1)]
        self._average_early(members, loss_scale)

    def note_stage_1(self, stage_1: Any) -> None:
        optimizer = any_optimizer.unwrapped(stage_1)
        for member in self.members.all:
            if member.stage_1 is not stage_1 and member.optimizer is optimizer:
                member.follow_stage_1(stage_1)
                self.members.params()

    def _average_early(self, members: list[Member], loss_scale: float) -> None:
        """Before the step, so a scaler or the script may still look for bad values."""
        if members:
            self._network = None
            params = [param for member in members for param in member.params()]
            spread_bad_values(self._average(members, params, loss_scale))

    def _average_at_step(self, member: Member, params: list[Tensor]) -> Average:
        if self._network is not None:
            _warn_of_others(self._network)
            self._network = None
        return self._average([member], params, 1.0)

    def _average(self, members: list[Member], params: list[Tensor], loss_scale: float) -> Average:
        self._choose_encodings()
        is_linear = all(member.is_linear for member in members)
        limit = LARGEST_GRADIENT if is_linear else LARGEST_SQUARED_GRADIENT
        sink = IntoGradients(limit, any(member.needs_sketch for member in members))
        arguments = any(bool(member.found_inf) for member in members), self._rates(), loss_scale
        # A member under stage 1 is averaged alone.
        average = members[0].in_parts(
            params, lambda parts: into_gradients(self.averager, parts, sink, *arguments)
        )
        for member in members:
            member.receive(average)
        return average

    def _choose_encodings(self) -> None:
        if self._is_first_step:
            self._is_first_step = False
            for member in self.members.all:
                member.choose_encoding()

    def _rates(self) -> list[float]:
        return [member.optimizer.get_lr() for member in self.members.all]

    def _load(self, set_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        self.averager.replicas.compare_again()
        return set_state_dict(*args, **kwargs)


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
