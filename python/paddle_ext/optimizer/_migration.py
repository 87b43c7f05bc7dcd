"""Finishes loading a compressed optimizer's checkpoint of format 1 or 2, in its first step.

Those releases encoded a gradient as it was, where today's shrinks a large one for its clip. Their
residuals must shrink alike, by a factor that only the next gradient tells.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches


def shrink_residuals_once(
    patches: Patches, optimizer: Any, residuals_of: Callable[[Tensor], list[Tensor]]
) -> None:
    """Wraps two of the optimizer's methods, until it has taken a step."""

    def shrink(method: Any, params: Sequence[Tensor], grads: Any, factors: Tensor) -> Any:
        if modes.is_dynamic():
            for param, factor in zip(params, factors.tolist(), strict=True):
                for residual in residuals_of(param):
                    residual.scale_(factor)
        return method(params, grads, factors)

    def optimize(method: Any, *args: Any) -> bool:
        if not (skipped := method(*args)):
            patches.remove()
        return skipped

    patches.wrap(optimizer, "_shrink", shrink)
    patches.wrap(optimizer, "_optimize", optimize)
