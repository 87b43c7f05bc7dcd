"""What a rank has yet to send of its gradients, and who may look at that."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import paddle

from paddle_ext import _ops
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._wire.ownership import RESIDUALS, Placement


class Observer(Protocol):
    optimizer: Any

    def around(
        self, sent: list[Sent], loss_scale: float
    ) -> contextlib.AbstractContextManager[None]:
        """Is entered around each exchange of that optimizer's gradients."""


# Gradient monitors', which may come before the exchange or after it.
observers: weakref.WeakSet[Observer] = weakref.WeakSet()


class Sent(NamedTuple):
    param: Tensor
    # None in two levels, where a rank encodes part of its node's mean, and not its own gradient.
    grad: Tensor | None
    up_residual: Tensor


class Residuals:
    """A parameter's state is its "step" count and its residuals, or nothing before a step."""

    def __init__(self, kept_by: Callable[[Tensor], dict[str, Tensor]] | None = None) -> None:
        """`kept_by` finds the state, if an optimizer makes it and keeps it with its own."""
        self._kept_by = kept_by
        # By a parameter's id: its state, and the loss scale in its residuals unless it is 1.
        self._states: dict[int, dict[str, Tensor]] = {}
        self._loss_scales: dict[int, float] = {}

    def of(self, param: Tensor) -> dict[str, Tensor]:
        return self._kept_by(param) if self._kept_by else self._states.get(id(param), {})

    def fit(self, params: Iterable[Tensor], placement_of: Callable[[Tensor], Placement]) -> None:
        """Makes the state that these placements need, and frees what they don't."""
        for param in () if self._kept_by else params:
            held = self.of(param)
            self._states[id(param)] = {
                name: held[name] if name in held else paddle.zeros(*like)
                for name, like in state_shapes(placement_of(param)).items()
            }

    def clear(self) -> None:
        self._states, self._loss_scales = {}, {}

    def forget(self, params: Iterable[Tensor]) -> None:
        for key in map(id, params):
            self._states.pop(key, None)
            self._loss_scales.pop(key, None)

    def drop(self, params: Iterable[Tensor]) -> None:
        """Sets the residuals to zero."""
        held = [state[name] for state in map(self.of, params) for name in state.keys() & RESIDUALS]
        if held:
            _ops.rescale_(x=held, factor=paddle.zeros([len(held)], "float32"))

    def follow(self, params: Sequence[Tensor], loss_scale: float) -> None:
        """A residual is part of a gradient, so it must carry the same loss scale."""
        for param in params if loss_scale != 1 or self._loss_scales else ():
            before = self._loss_scales.pop(id(param), 1.0)
            if loss_scale != 1:
                self._loss_scales[id(param)] = loss_scale
            for name in self.of(param).keys() & RESIDUALS if before != loss_scale else ():
                self.of(param)[name].scale_(loss_scale / before)

    def unscaled(self, param: Tensor) -> dict[str, Tensor]:
        scale = self._loss_scales.get(id(param), 1.0)
        return {
            name: _unscaled(tensor, scale) if name in RESIDUALS else tensor
            for name, tensor in self.of(param).items()
        }


def _unscaled(residual: Tensor, scale: float) -> Tensor:
    residual = residual if residual.dtype == paddle.float32 else residual.astype("float32")
    return residual / scale if scale != 1 else residual


def state_shapes(placement: Placement) -> dict[str, tuple[tuple[int, ...], str]]:
    """With the types."""
    dtype = placement.residual_type
    residuals = {name: (placement.shape_of(name), dtype) for name in placement.residuals()}
    return {"step": ((1,), "int64"), **residuals}
