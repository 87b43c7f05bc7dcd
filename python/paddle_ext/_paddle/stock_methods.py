"""The private methods that subclasses of stock's optimizers override, on our state and kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import paddle

from paddle_ext._paddle import any_optimizer, modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.optimizer import OptimizerBase, Pairs

STATE_METHODS = frozenset(
    {"_create_accumulators", "_add_moments_pows", "_add_accumulator", "_create_master_weight"}
)
STOCK_METHODS = STATE_METHODS | {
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


class StockMethods(OptimizerBase):
    """A subclass implements the first four methods."""

    # The options of a group that stock's `_update_param_group` copies into the optimizer.
    _group_options: ClassVar[tuple[str, ...]] = ()

    def _create_state_of(self, owners: Sequence[Tensor]) -> None:
        """An owner is a parameter, or the master weight that stock files its state under."""
        raise NotImplementedError

    def _new_owners(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Of those parameters that have no state yet."""
        raise NotImplementedError

    def _add_state(self, owner: Tensor, name: str, shape: Any, dtype: str, start: float) -> Tensor:
        raise NotImplementedError

    def _update_one(self, param: Tensor, grad: Tensor, rate: Tensor, skip: Tensor | None) -> None:
        raise NotImplementedError

    def _run_stock_pass(
        self, by_group: list[tuple[Mapping[str, Any], Pairs]], skip_update: Tensor | None
    ) -> None:
        """On gradients that have been clipped."""
        self._auxiliary_vars["found_inf"] = skip_update
        in_pir = not (modes.is_dynamic() or modes.is_legacy())
        run = self._pir_create_optimization_pass if in_pir else self._create_optimization_pass
        for index, (group, pairs) in enumerate(by_group):
            pairs = self.append_regularization_ops(pairs, self.regularization)
            with self._in_group(group):
                run({**group, "params": pairs} if group and modes.is_dynamic() else pairs, index)

    @contextlib.contextmanager
    def _in_group(self, group: Mapping[str, Any]) -> Iterator[None]:
        before = {name: getattr(self, f"_{name}") for name in self._group_options if name in group}
        StockMethods._update_param_group(self, group)
        try:
            yield
        finally:
            StockMethods._update_param_group(self, before)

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
        for owner in (
            self._new_owners(params) if any_optimizer.overridden(self, STATE_METHODS) else ()
        ):
            self._add_moments_pows(owner)
        self._create_state_of(params)

    def _add_moments_pows(self, p: Tensor) -> None:
        self._create_state_of([p])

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
        return self._add_state(param, name, own_shape, own_type, float(fill_value))

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        if isinstance(param_and_grad, dict):
            param_and_grad = self._update_param_group(param_and_grad)
        param, grad = param_and_grad
        _, skip_update = modes.known_now(self._get_auxiliary_var("found_inf"))
        self._update_one(param, grad, self._create_param_lr(param_and_grad), skip_update)
