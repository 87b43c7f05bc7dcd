"""Calls a function at the start of each step of any optimizer, before it clips."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer

from paddle_ext import _modes

_StaticAmp = paddle.static.amp.decorator.OptimizerWithMixedPrecision
# Wrappers that average or unscale the gradients first, and then call what they wrap.
_LOOKED_THROUGH = {
    HybridParallelOptimizer: "_inner_opt",
    _StaticAmp: "_optimizer",
    fleet.Fleet: "user_defined_optimizer",
}
# Each way in, and the place of its params_grads.
_ENTRIES = {"step": None, "apply_gradients": 0, "_apply_optimize": 2}


class StepHook:
    def __init__(self, optimizer: Any, on_step: Callable[[Any], None]) -> None:
        """`on_step` gets the pairs of parameter and gradient, or None where those are implied."""
        self._on_step, self._program = on_step, None
        self._inside, self._groups_seen, self._active = False, 0, True
        # An object's attributes, the name that is ours there, our wrapper, and what it hides.
        self._patches: list[tuple[dict[str, Any], str, Any, Any]] = []
        while inner := next(
            (a for c, a in _LOOKED_THROUGH.items() if isinstance(optimizer, c)), None
        ):
            if isinstance(optimizer, _StaticAmp):
                # It zeroes gradients that have overflowed, which is what a dump is there to show.
                self._patch(optimizer, "_add_dynamic_loss_scaling", 0)
            optimizer = getattr(optimizer, inner)
        entries = [name for name in _ENTRIES if hasattr(type(optimizer), name)]
        if not entries:
            raise TypeError(f"optimizer must be an optimizer, but is {type(optimizer)}.")
        self.optimizer = optimizer
        for name in entries:
            self._patch(optimizer, name, _ENTRIES[name])

    def remove(self) -> None:
        self._active = False
        for attributes, name, ours, hidden in self._patches:
            # A wrapper that something else has wrapped since must stay, and just passes calls on.
            if attributes.get(name) is ours:
                del attributes[name]
                attributes.update({name: hidden} if hidden else {})

    def _patch(self, owner: Any, name: str, place: int | None) -> None:
        method = getattr(owner, name)

        @_modes.untraced
        def entry(*args: Any, **kwargs: Any) -> Any:
            if self._inside or not self._active or (place is None and not _modes.is_dynamic()):
                return method(*args, **kwargs)
            self._begin(
                args[place]
                if place is not None and place < len(args)
                else kwargs.get("params_grads")
            )
            self._inside = True
            try:
                return method(*args, **kwargs)
            finally:
                self._inside = False

        self._patches.append((vars(owner), name, entry, vars(owner).get(name)))
        vars(owner)[name] = entry

    def _begin(self, pairs: Any) -> None:
        if isinstance(pairs, dict):
            # Fleet's wrappers call once for each parameter group.
            if self._groups_seen % len(self.optimizer._param_groups) == 0:
                self._on_step(None)
            self._groups_seen += 1
        elif _modes.is_dynamic() or self._program is not _modes.program():
            # A run of a program is one step.
            self._program = _modes.program()
            self._on_step(pairs)
