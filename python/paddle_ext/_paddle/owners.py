"""Stands in for the collectives of sharding stage 1, in both of its forms.

What has a group of its own, or is an expert, stays with Paddle.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NoReturn

import paddle

from paddle_ext._paddle import fleet, gradients, sharding, views
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext._paddle.sharding import Part


def of(stage_1: Any, columns_of: Callable[[Sequence[int]], int]) -> AllParts:
    if type(stage_1) not in sharding.STAGE_1:
        sharding.refuse_unknown(stage_1)
    return (_Split if fleet.splits_params() else _Whole)(stage_1, columns_of)


class AllParts:
    """It has the parts of all ranks of the sharding group."""

    def __init__(self, stage_1: Any, columns_of: Callable[[Sequence[int]], int]) -> None:
        self._stage_1, self.rank = stage_1, stage_1._sharding_rank
        self._parts: dict[str, list[Part]] = {}
        # By name: where this rank's range of a parameter begins, and the room for its target.
        self._begins: dict[str, int] = {}
        self._targets: dict[str, Tensor] = {}
        for whole, owner, begin, end in self._ranges():
            if owner == self.rank:
                self._begins[whole.name] = begin
            for start, shape in sharding.cut(begin, end, columns_of(whole.shape)):
                self._parts.setdefault(whole.name, []).append(Part(whole, start, shape, owner))
        self.all = [part for parts in self._parts.values() for part in parts]

    def _ranges(self) -> Iterator[tuple[Tensor, int, int, int]]:
        """Each parameter's, with their owners."""
        raise NotImplementedError

    def _gradient(self, whole: Tensor) -> tuple[Tensor, int]:
        """A tensor that holds it, and where."""
        raise NotImplementedError

    def _updated(self, whole: Tensor) -> Tensor:
        """What this rank's optimizer has for it."""
        raise NotImplementedError

    def stand_in(
        self,
        patches: Patches,
        average: Callable[[], None],
        updating: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`average` replaces the reduce, and `updating` goes around the update."""

        def reduce_gradients(reduce: Any, params: Any, topology: Any) -> None:
            with paddle.no_grad():
                self._reduce_others(reduce, params, topology)
                average()

        def step(method: Any, *args: Any, **kwargs: Any) -> Any:
            with updating():
                return method(*args, **kwargs)

        patches.wrap(self._stage_1, "reduce_gradients", reduce_gradients)
        for name in ("step", "minimize"):
            patches.wrap(self._stage_1, name, step)

    def _reduce_others(self, reduce: Any, params: Any, topology: Any) -> None:
        raise NotImplementedError

    def parts(self) -> dict[str, list[Part]]:
        return self._parts

    def trainable(self) -> list[Part]:
        return [part for part in self.all if not part.whole.stop_gradient]

    def gradient(self, part: Part) -> Tensor:
        grads, start = self._gradient(part.whole)
        return views.elements(grads, start + part.start, part.shape)

    def gradients(self, _: list[Tensor]) -> dict[Part, Tensor]:
        """Returns a view for each trainable part, whichever parameters this rank updates."""
        return {part: self.gradient(part) for part in self.trainable()}

    def targets(self) -> list[tuple[Part, Tensor]]:
        """The trainable parts that this rank owns, each with the room for its target."""
        own = [part for part in self.trainable() if part.owner == self.rank]
        before, self._targets = self._targets, {}
        for name, whole in {part.whole.name: part.whole for part in own}.items():
            room = before.pop(name, None)
            if room is None or room.dtype != whole.dtype:
                room = self._updated(whole).detach().clone()
            self._targets[name] = room
        return [(part, self._target(part)) for part in own]

    def _target(self, part: Part) -> Tensor:
        name = part.whole.name
        return views.elements(self._targets[name], part.start - self._begins[name], part.shape)

    def updated(self, names: Set[str]) -> list[Tensor]:
        """What this rank's optimizer has for the parameters of these names."""
        return [self._updated(self._parts[name][0].whole) for name in names]

    @contextlib.contextmanager
    def targets_in_place(self) -> Iterator[None]:
        """The optimizer finds the targets in its parameters. Nothing is copied."""
        params, targets = self.updated(self._targets.keys()), self._targets.values()
        weights = [views.elements(param, 0, param.shape) for param in params]
        for param, target in zip(params, targets, strict=True):
            target._share_buffer_to(param)
        try:
            yield
        finally:
            for param, target, own in zip(params, targets, weights, strict=True):
                # An optimizer may have given the parameter other memory.
                if param.data_ptr() != target.data_ptr():
                    paddle.assign(param.detach(), target)
                own._share_buffer_to(param)


class _Whole(AllParts):
    def _ranges(self) -> Iterator[tuple[Tensor, int, int, int]]:
        for whole in self._stage_1._parameter_list:
            if not fleet.is_local(whole):
                yield whole, self._stage_1._param2rank[whole.name], 0, math.prod(whole.shape)

    def _gradient(self, whole: Tensor) -> tuple[Tensor, int]:
        """As in the dense job, one that is missing becomes zeros."""
        (held,) = gradients.of([whole])
        (grad,) = [gradients.zeros(whole)] if held is None else gradients.plain([whole], [held])
        if grad is not held:
            gradients.put(whole, grad)
        return grad, 0

    def _updated(self, whole: Tensor) -> Tensor:
        return whole

    def stand_in(self, patches: Patches, *callbacks: Any) -> None:
        super().stand_in(patches, *callbacks)
        patches.wrap(self._stage_1, "_sharding_sync_parameters", self._sync_others)

    def _others(self, params: Any) -> list[Tensor]:
        return [param for param in params if param.name not in self._parts]

    def _reduce_others(self, reduce: Any, params: Any, topology: Any) -> None:
        reduce(self._others(params), topology)

    def _sync_others(self, sync: Any) -> None:
        stage_1 = vars(self._stage_1)
        before = {name: stage_1[name] for name in ("_rank2params", "_broadcast_overlap")}
        others = {rank: self._others(own) for rank, own in before["_rank2params"].items()}
        stage_1.update(_rank2params=others, _broadcast_overlap=False)
        try:
            sync()
        finally:
            stage_1.update(before)


class _Split(AllParts):
    def _buffers(self) -> list[Any]:
        return [
            buffer
            for buffer in self._stage_1._comm_buffer_list
            if buffer._comm_group.ranks == fleet.sharding_group().ranks
            and not any(map(fleet.is_local, buffer.params))
        ]

    def _ranges(self) -> Iterator[tuple[Tensor, int, int, int]]:
        for buffer in self._buffers():
            run = int(buffer.buffer_size) // buffer._comm_group.nranks
            for view in buffer._sharding_param_grad_view.values():
                first, numel = int(view._index), math.prod(view._param.shape)
                for owner in range(first // run, -(-(first + numel) // run)):
                    begin = owner * run - first
                    yield view._param, owner, max(begin, 0), min(begin + run, numel)

    def _gradient(self, whole: Tensor) -> tuple[Tensor, int]:
        (buffer,) = self._stage_1.param2bucket[whole.name]
        return buffer.grad_storage, int(buffer._sharding_param_grad_view[whole.name]._index)

    def _updated(self, whole: Tensor) -> Tensor:
        return self._stage_1._slice_params[whole.name]

    def stand_in(self, patches: Patches, *callbacks: Any) -> None:
        super().stand_in(patches, *callbacks)
        # The slices get their gradients at the reduce, and Paddle's check fails a second time.
        self._assign_slice_grad = self._stage_1._assign_slice_grad
        patches.wrap(self._stage_1, "_assign_slice_grad", lambda _: None)
        patches.wrap(self._stage_1, "clear_param_storage", _refusal("clear_param_storage"))
        for buffer in self._buffers():
            _stand_in_for(buffer, patches)

    def _reduce_others(self, reduce: Any, params: Any, topology: Any) -> None:
        """That also brings released gradients into their buffers."""
        reduce(params, topology)
        self._assign_slice_grad()


def _stand_in_for(buffer: Any, patches: Patches) -> None:
    def sync_params(*_: Any, **__: Any) -> None:
        buffer.sync_param_task = SimpleNamespace(wait=lambda: None)

    patches.wrap(buffer, "_comm_grads", lambda _: None)
    patches.wrap(buffer, "scale_grads", lambda _: buffer._reset_params_checked_in())
    patches.wrap(buffer, "sync_params", sync_params)
    if hasattr(type(buffer), "param_buffer_ipc_meta"):
        refusal = property(_refusal("enable_zero_cost_checkpoint"))
        patches.set(type(buffer), "param_buffer_ipc_meta", refusal)


def _refusal(option: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            f"{option} takes over the memory of the sharded weights, which compression has not "
            "been made to work with. Turn it off."
        )

    return refuse
