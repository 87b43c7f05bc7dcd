"""Paddle's ways into an optimizer, and its learning rate, in any mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper

from paddle_ext import _arguments, _interrupts
from paddle_ext._paddle import any_optimizer, gradients, modes
from paddle_ext._paddle.modes import Tensor

Pairs = list[tuple[Tensor, Tensor]]


class OptimizerBase(paddle.optimizer.Optimizer):
    """Leads `step`, `minimize` and the calls of Fleet's wrappers to one `_optimize`."""

    def __init__(
        self, learning_rate: Any, parameters: Any, regularizer: Any, grad_clip: Any, name: Any
    ) -> None:
        # Not super(): stock Adam may come next, and does nothing more that we need.
        paddle.optimizer.Optimizer.__init__(self, 0.0, parameters, regularizer, grad_clip, name)
        self._learning_rate = learning_rate
        # The program that holds the state, in static mode.
        self._program: Any = None
        self._rate: tuple[float, Tensor] = (-1.0, None)
        self._found_inf: Any = None
        self._waiting_groups: list[Pairs] = []

    def _optimize(self, params: Sequence[Tensor], grads: Sequence[Tensor], found_inf: Any) -> bool:
        """Steps on the parameters that have a gradient. Returns whether it skipped the step."""
        raise NotImplementedError

    def _checked_rates(self) -> list[float]:
        """The learning rate, or nothing in a program, where it is known only in each run."""
        if not modes.is_dynamic():
            return []
        # A schedule that ends at zero may round to just below it.
        return [_arguments.non_negative("learning_rate", self.get_lr(), slack=1e-12)]

    def _rate_tensor(self, rates: Sequence[float]) -> Tensor:
        if rates:
            if rates[0] != self._rate[0]:
                self._rate = (rates[0], paddle.full([], rates[0], "float64"))
            return self._rate[1]
        if isinstance(self._learning_rate, modes.TENSOR_TYPES):
            return self._learning_rate
        self._create_global_learning_rate()
        return self._global_learning_rate()

    def get_lr(self) -> float:
        if isinstance(self._learning_rate, paddle.Tensor):
            return float(self._learning_rate.item())
        return super().get_lr()

    def set_lr(self, value: float) -> None:
        super().set_lr(_arguments.non_negative("learning_rate", value))

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        super()._set_auxiliary_var(key, val)
        # GradScaler asks before each step, and then reads the answer from the same variable.
        if key == "found_inf":
            self._found_inf = val

    def _take_step(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        found_inf, self._found_inf = self._found_inf, None
        with _interrupts.held():
            skipped = self._optimize(params, grads, found_inf)
            if modes.is_dynamic():
                self._auxiliary_vars["found_inf"] = skipped

    @modes.untraced
    @paddle.no_grad()
    @paddle.base.framework.non_static_only
    def step(self) -> None:
        """Updates the parameters from their gradients, in dynamic mode."""
        if not modes.is_dynamic():
            super().step()
            return
        params, present = gradients.present(any_optimizer.params(self))
        if type(self)._apply_optimize is OptimizerBase._apply_optimize:
            self._take_step(params, present)
            return
        # A subclass sees the calls that stock's `step` makes.
        pairs = list(zip(params, present, strict=True))
        for index, group in enumerate(any_optimizer.groups(self)):
            own = set(map(id, group["params"]))
            given = group | {"params": [pair for pair in pairs if id(pair[0]) in own]}
            self._apply_optimize(
                loss=None, startup_program=None, params_grads=given, param_group_idx=index
            )
        if not any_optimizer.groups(self):
            self._apply_optimize(loss=None, startup_program=None, params_grads=pairs)

    @modes.untraced
    def backward(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Pairs:
        # Stock's `minimize` hands its parameter groups on as if they were parameters.
        if any_optimizer.groups(self) and (not parameters or isinstance(parameters[0], dict)):
            parameters = any_optimizer.params(self)
        return super().backward(loss, startup_program, parameters, no_grad_set, callbacks)

    def apply_gradients(self, params_grads: Pairs) -> list[Any]:
        return self._apply(params_grads)

    def _apply_optimize(
        self, loss: Tensor, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> list[Any]:
        if not modes.is_legacy():
            return self._apply(params_grads)
        main = modes.program() if loss is None else loss.block.program
        with paddle.static.program_guard(main, startup_program):
            return self.apply_gradients(params_grads)

    @modes.untraced
    @paddle.no_grad()
    def _apply(self, params_grads: Any) -> list[Any]:
        if isinstance(params_grads, dict):
            # Fleet's wrappers call once for each group, but a step is taken or skipped as a whole.
            self._waiting_groups.append(params_grads.get("params", []))
            if len(self._waiting_groups) < len(self._param_groups):
                return []
            params_grads = [pair for pairs in self._waiting_groups for pair in pairs]
            self._waiting_groups = []
        pairs = [(p, grad) for p, grad in params_grads if grad is not None and not p.stop_gradient]
        if modes.is_converting():
            by_name = {param.name: param for param in any_optimizer.params(self)}
            pairs = [(by_name[param.name], grad) for param, grad in pairs]
        with modes.optimizer_ops() as ops:
            if not modes.is_dynamic():
                self._enter_program()
            self._take_step([param for param, _ in pairs], [grad for _, grad in pairs])
        return ops

    def _enter_program(self) -> None:
        if self._program not in (None, modes.program()):
            raise RuntimeError(
                "This optimizer's state is in another program: make a new optimizer."
            )
        # Each program that `to_static` makes works on the state of dynamic mode.
        self._program = None if modes.is_converting() else modes.program()
        self.helper = LayerHelper(type(self).__name__)

    def _state_is_in_program(self) -> bool:
        """Such state is made by `minimize` alone. In dynamic mode it can be made at any time."""
        if not modes.is_dynamic() and self._program is None:
            raise RuntimeError("A static optimizer has no state until `minimize` is called.")
        return not modes.is_dynamic()
