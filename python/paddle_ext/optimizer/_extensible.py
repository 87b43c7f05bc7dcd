"""Honours the private methods that subclasses of stock's optimizers override.

While none is overridden, a step is one op for many parameters. Otherwise it runs through stock's
pass, which calls them, and `_append_optimize_op` runs our kernel on one parameter.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import paddle

from paddle_ext._paddle import any_optimizer, gradients, modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._groups import Batch
from paddle_ext.optimizer._resumable import ResumableOptimizer
from paddle_ext.optimizer._state import StateSpec

_STATE_METHODS = frozenset(
    {"_create_accumulators", "_add_moments_pows", "_add_accumulator", "_create_master_weight"}
)
STOCK_METHODS = _STATE_METHODS | {
    "_append_optimize_op",
    "_create_global_learning_rate",
    "_create_optimization_pass",
    "_create_param_lr",
    "_create_regularization_of_grad",
    "_finish_update",
    "_global_learning_rate",
    "_pir_create_optimization_pass",
    "_update_param_group",
    "append_regularization_ops",
}


class ExtensibleOptimizer(ResumableOptimizer):
    """A subclass implements `_update` and `_update_batch`."""

    # The options of a group that stock's `_update_param_group` copies into the optimizer.
    _group_options: ClassVar[tuple[str, ...]] = ()

    def _stays_sparse(self, param: Tensor) -> bool:
        return False

    def _update(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        rate: Tensor,
        skip_update: Tensor | None,
    ) -> None:
        """Clips, regularizes and updates."""
        raise NotImplementedError

    def _update_batch(
        self, batch: Batch, grads: Sequence[Tensor], rate: Tensor, skip_update: Tensor | None
    ) -> None:
        """From gradients that have been clipped and regularized."""
        raise NotImplementedError

    def _optimize(self, params: Sequence[Tensor], grads: Sequence[Tensor], found_inf: Any) -> bool:
        skipped, skip_update = modes.known_now(found_inf)
        if skipped:
            return True
        grads, rates = gradients.densified(params, grads, self._stays_sparse), self._checked_rates()
        if any_optimizer.overridden(self, STOCK_METHODS):
            self._auxiliary_vars["found_inf"] = skip_update
            self._update_as_stock(params, grads)
        else:
            self._update(params, grads, self._rate_tensor(rates), skip_update)
        return False

    def _update_as_stock(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        self._groups.meet(params)
        # A shared weight that is listed twice still takes one step.
        pairs = {
            p.name: (p, g) for p, g in zip(params, self._groups.clipped(params, grads), strict=True)
        }
        in_pir = not (modes.is_dynamic() or modes.is_legacy())
        run = self._pir_create_optimization_pass if in_pir else self._create_optimization_pass
        for index, group in enumerate(self._groups.all()):
            names = [param.name for param in group["params"]] if group else list(pairs)
            own = [pairs.pop(name) for name in names if name in pairs]
            own = self.append_regularization_ops(own, self.regularization)
            with self._in_group(group):
                run({**group, "params": own} if group and modes.is_dynamic() else own, index)

    @contextlib.contextmanager
    def _in_group(self, group: Mapping[str, Any]) -> Iterator[None]:
        before = {name: getattr(self, f"_{name}") for name in self._group_options if name in group}
        ExtensibleOptimizer._update_param_group(self, group)
        try:
            yield
        finally:
            ExtensibleOptimizer._update_param_group(self, before)

    def _prepare_state(self, params: Sequence[Tensor]) -> None:
        if any_optimizer.overridden(self, _STATE_METHODS) and modes.is_dynamic():
            any_optimizer.create_accumulators(self, list(params), {})
        self._create_state(params)

    def _checked(
        self, state_dict: Mapping[str, Any], params: Sequence[Tensor]
    ) -> tuple[dict[str, Saved], dict[str, list[StateSpec]]]:
        # A subclass's own state is known only once it has been made.
        if any_optimizer.overridden(self, _STATE_METHODS):
            self._complete_state()
        return super()._checked(state_dict, params)

    # Stock's methods, on our state and kernels.

    def _update_param_group(self, parameters: Mapping[str, Any]) -> Any:
        for name in parameters.keys() & self._group_options:
            setattr(self, f"_{name}", parameters[name])
        return parameters.get("params")

    def _create_global_learning_rate(self) -> None:
        if modes.is_dynamic():
            dtype = "float64" if self._dtype == paddle.float64 else "float32"
            program = paddle.base.framework.default_main_program()
            self._learning_rate_map[program] = paddle.full([], self.get_lr(), dtype)
        elif isinstance(self._learning_rate, modes.TENSOR_TYPES):
            self._learning_rate_map[modes.program()] = self._learning_rate
        else:
            super()._create_global_learning_rate()

    @paddle.no_grad()
    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        """Fleet's sharding also calls it, to make the state ahead of the first step."""
        params = parameters["params"] if isinstance(parameters, dict) else parameters
        self._follow_names()
        self._groups.meet(params)
        for param in params if any_optimizer.overridden(self, _STATE_METHODS) else ():
            if not self._state.of(param):
                has_master = self._state.wants_master(param)
                self._add_moments_pows(self._create_master_weight(param) if has_master else param)
        self._create_state(params)

    def _add_moments_pows(self, p: Tensor) -> None:
        self._create_state([self._param_of(p)])

    def _add_accumulator(
        self,
        name: str,
        param: Tensor,
        dtype: Any = None,
        fill_value: float = 0.0,
        shape: Any = None,
        type: Any = None,
        device: Any = None,
    ) -> Tensor:
        """The state joins ours, so checkpoints hold it."""
        own_type = storage.dtype_of(param) if dtype is None else storage.dtype_name(dtype)
        own_shape = tuple(param.shape if shape is None else shape)
        spec = StateSpec(name, own_shape, own_type, start=float(fill_value))
        return self._state.add(self._param_of(param), spec)

    def _param_of(self, owner: Tensor) -> Tensor:
        """Stock files the state of a half parameter under its master weight."""
        return self._groups.known.get(re.sub(r"_fp32_master_\d+$", "", owner.name), owner)

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        if isinstance(param_and_grad, dict):
            param_and_grad = self._update_param_group(param_and_grad)
        param, grad = param_and_grad
        self._create_state([param])
        rate = self._create_param_lr(param_and_grad)
        _, skip_update = modes.known_now(self._get_auxiliary_var("found_inf"))
        self._update_batch(self._groups.alone(param, self._state), [grad], rate, skip_update)
