"""What Adam and AdamW share: stock's state, and one op for many parameters."""

from __future__ import annotations

import copy
from typing import Any, ClassVar

import paddle

from paddle_ext import _modes, _ops
from paddle_ext._modes import Tensor
from paddle_ext.optimizer._adam_options import NUMBERS, AdamOptions
from paddle_ext.optimizer._base import Batch, Group
from paddle_ext.optimizer._resumable import ResumableOptimizer
from paddle_ext.optimizer._state import StateSpec, math_type

_MOMENTS = ("moment1", "moment2", "moment2_max")
# Each power's beta, and where stock starts it when that beta is a tensor.
_POWERS = {"beta1_pow_acc": ("beta1", 0.9), "beta2_pow_acc": ("beta2", 0.999)}


class FusedAdam(AdamOptions, ResumableOptimizer):
    """Comes before the stock class among the bases."""

    _state_names = (*_MOMENTS, *_POWERS)
    _counter = "beta1_pow_acc"
    _decoupled: ClassVar[bool]
    _amsgrad: bool
    _use_lowprecision_moment = False

    def _is_fed(self, group: Group, name: str) -> bool:
        value = self._option(group, name)
        return isinstance(value, _modes.TENSOR_TYPES) and not isinstance(value, paddle.Tensor)

    def _is_lazy(self, param: Tensor) -> bool:
        return bool(self._option(self._group(param), "lazy_mode"))

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        dtype = _modes.dtype_of(param) if self._use_lowprecision_moment else math_type(param)
        moments = _MOMENTS if self._amsgrad else _MOMENTS[:2]
        specs = [StateSpec(name, tuple(param.shape), dtype) for name in moments]
        for name, (option, stocks_start) in _POWERS.items():
            beta = self._option(self._group(param), option)
            start = stocks_start if isinstance(beta, _modes.TENSOR_TYPES) else float(beta)
            specs.append(StateSpec(name, (1,), math_type(param), start=start))
        return specs

    def _is_half_in_stock(self, name: str) -> bool:
        return self._use_lowprecision_moment and name in _POWERS and not self._multi_precision

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        """Fleet's sharding makes the state ahead of the first step."""
        params = parameters["params"] if isinstance(parameters, dict) else parameters
        self._enrol(params)
        self._create_state(params)

    def _make_plan(self, params: list[Tensor]) -> tuple[list[Batch], list[int]]:
        self._create_state(params)
        return self._batches(params), self._unfused(params)

    def _update(self, params: list[Tensor], grads: list[Tensor], found_inf: Any) -> bool:
        if _modes.is_dynamic() and found_inf:
            return True
        learning_rate = self._rate_tensor()
        batches, unfused = self._plan(params)
        if for_stock := self._left_to_stock(params, grads):
            batches = self._batches(params, leave_out=for_stock)
            unfused = sorted({*unfused, *for_stock.values()})
        options = [self._adam_options(batch.group) for batch in batches]
        grads = self._prepared(params, grads, unfused)
        for batch, numbers in zip(batches, options, strict=True):
            _ops.adam_(
                param=batch.params,
                grad=[grads[position] for position in batch.positions],
                learning_rate=learning_rate,
                master_param=batch.masters or None,
                skip_update=None if _modes.is_dynamic() else found_inf,
                lr_scale=batch.lr_scale,
                weight_decay=batch.weight_decay,
                decoupled=self._decoupled,
                **{name.removesuffix("_acc"): own for name, own in batch.state.items()},
                **numbers,
            )
        for position in for_stock.values():
            self._stock_update(params[position], grads[position], learning_rate, found_inf)
        return False

    def _left_to_stock(self, params: list[Tensor], grads: list[Tensor]) -> dict[str, int]:
        """Lazy sparse gradients, and betas that a program computes, need stock's own op."""
        groups = self._param_groups if self._group_of else [{}]
        if _modes.is_dynamic() and not any(self._option(group, "lazy_mode") for group in groups):
            return {}
        sparse = _modes.are_sparse(grads)
        return {
            param.name: position
            for position, param in enumerate(params)
            if sparse[position] or any(self._is_fed(self._group(param), n) for n in NUMBERS)
        }

    def _stock_update(
        self, param: Tensor, grad: Tensor, learning_rate: Tensor, found_inf: Any
    ) -> None:
        rate = paddle.cast(learning_rate, math_type(param)) * self._lr_scale(param)
        stock: Any = copy.copy(self)
        for name in (*NUMBERS, "lazy_mode"):
            setattr(stock, f"_{name}", self._option(self._group(param), name))
        stock._create_param_lr, stock.type = lambda _: rate, "adam"
        # Not stock's adamw op, which crashes on a sparse gradient on the CPU.
        if self._decoupled and (decay := self._kernel_decay(param)):
            kept = 1 - rate * decay
            if not _modes.is_dynamic() and isinstance(found_inf, _modes.TENSOR_TYPES):
                kept += rate * decay * paddle.cast(found_inf, rate.dtype)
            for weight in (param, self._state.master(param)):
                if weight is not None:
                    paddle.assign(weight * paddle.cast(kept, weight.dtype), weight)
        block = paddle.static.default_main_program().global_block()
        paddle.optimizer.Adam._append_optimize_op(stock, block, (param, grad))
