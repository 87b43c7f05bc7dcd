"""Calls a function at the start of each step of any optimizer, before it clips."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer
from paddle.distributed.fleet.utils.hybrid_parallel_util import obtain_optimizer_parameters_list

from paddle_ext._paddle import modes
from paddle_ext._paddle.patches import STEP_ENTRIES, Patches, StepCall, StepHook

_StaticAmp = paddle.static.amp.decorator.OptimizerWithMixedPrecision
# Wrappers that average or unscale the gradients first, and then call what they wrap.
_LOOKED_THROUGH = {
    HybridParallelOptimizer: "_inner_opt",
    _StaticAmp: "_optimizer",
    fleet.Fleet: "user_defined_optimizer",
}


class StepObserver:
    def __init__(self, optimizer: Any, on_step: Callable[[Any], None]) -> None:
        """`on_step` gets the pairs of parameter and gradient, or None where those are implied."""
        self._on_step, self._program = on_step, None
        # Whether a step has begun, and has not ended yet.
        self.is_in_step = False
        self._patches = Patches()
        hook = StepHook(self._patches, self._around)
        while inner := next(
            (a for c, a in _LOOKED_THROUGH.items() if isinstance(optimizer, c)), None
        ):
            if isinstance(optimizer, _StaticAmp):
                # It zeroes gradients that have overflowed, which is what a dump is there to show.
                hook.attach(optimizer, "_add_dynamic_loss_scaling", 0)
            optimizer = getattr(optimizer, inner)
        entries = [name for name in STEP_ENTRIES if hasattr(type(optimizer), name)]
        if not entries:
            raise TypeError(f"optimizer must be an optimizer, but is {type(optimizer)}.")
        self.optimizer = optimizer
        for name in entries:
            hook.attach(optimizer, name, STEP_ENTRIES[name])

    def params(self) -> list[Any]:
        return list(obtain_optimizer_parameters_list(self.optimizer))

    def remove(self) -> None:
        self._patches.remove()

    def _around(self, call: StepCall) -> Any:
        if isinstance(call.pairs, dict):
            if call.begins:
                self._on_step(None)
        elif modes.is_dynamic() or self._program is not modes.program():
            # A run of a program is one step.
            self._program = modes.program()
            self._on_step(call.pairs)
        self.is_in_step = True
        try:
            return call.proceed()
        finally:
            self.is_in_step = False
