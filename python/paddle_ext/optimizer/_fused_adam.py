"""What Adam and AdamW share: stock's state, and one op for many parameters."""

from __future__ import annotations

import copy
from typing import Any

import paddle

from paddle_ext import _ops
from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext.optimizer._adam_options import NUMBERS, POWERS, numbers, option
from paddle_ext.optimizer._decay import DecoupledDecay, Group
from paddle_ext.optimizer._resumable import ResumableOptimizer
from paddle_ext.optimizer._state import StateSpec, math_type

_MOMENTS = ("moment1", "moment2", "moment2_max")
# Where stock starts a beta's power when that beta is a tensor.
_STOCKS_STARTS = {"beta1": 0.9, "beta2": 0.999}


class FusedAdam(ResumableOptimizer):
    """Comes before the stock class among the bases."""

    _state_names = (*_MOMENTS, *POWERS.values())
    _counter = "beta1_pow_acc"
    _amsgrad: bool
    _use_lowprecision_moment = False

    def _fed(self, group: Group) -> list[str]:
        """The options that are a program's variables, whose values are unknown yet."""
        values = ((name, option(self, group, name)) for name in NUMBERS)
        return [name for name, value in values if modes.is_variable(value)]

    def _check_options(self, group: Group) -> None:
        numbers(self, group, [name for name in NUMBERS if name not in self._fed(group)])

    def _is_lazy(self, param: Tensor) -> bool:
        return bool(option(self, self._groups.of(param), "lazy_mode"))

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        dtype = modes.dtype_of(param) if self._use_lowprecision_moment else math_type(param)
        moments = _MOMENTS if self._amsgrad else _MOMENTS[:2]
        specs = [StateSpec(name, tuple(param.shape), dtype) for name in moments]
        for beta, name in POWERS.items():
            value = option(self, self._groups.of(param), beta)
            start = _STOCKS_STARTS[beta] if isinstance(value, modes.TENSOR_TYPES) else float(value)
            specs.append(StateSpec(name, (1,), math_type(param), start=start))
        return specs

    def _is_half_in_stock(self, name: str) -> bool:
        is_power = name in POWERS.values()
        return self._use_lowprecision_moment and is_power and not self._multi_precision

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        """Fleet's sharding makes the state ahead of the first step."""
        self._create_state(parameters["params"] if isinstance(parameters, dict) else parameters)

    def _optimize(self, params: list[Tensor], grads: list[Tensor], found_inf: Any) -> bool:
        skipped, skip_update = modes.known_now(found_inf)
        if skipped:
            return True
        grads = modes.densified(params, grads, self._is_lazy)
        learning_rate = self._rate_tensor(self._checked_rates())
        batches, unfused = self._plan(params)
        if for_stock := self._left_to_stock(params, grads):
            batches = self._groups.batches(params, self._state, leave_out=for_stock)
            unfused = sorted({*unfused, *for_stock.values()})
        options = [numbers(self, batch.group) for batch in batches]
        grads = self._groups.regularized(params, self._groups.clipped(params, grads), unfused)
        for batch, own_numbers in zip(batches, options, strict=True):
            _ops.adam_(
                grad=[grads[position] for position in batch.positions],
                learning_rate=learning_rate,
                skip_update=skip_update,
                decoupled=isinstance(self._groups.decay, DecoupledDecay),
                **{name.removesuffix("_acc"): own for name, own in batch.state.items()},
                **batch.arguments(),
                **own_numbers,
            )
        for position in for_stock.values():
            self._stock_update(params[position], grads[position], learning_rate, skip_update)
        return False

    def _left_to_stock(self, params: list[Tensor], grads: list[Tensor]) -> dict[str, int]:
        """Lazy sparse gradients, and betas that a program computes, need stock's own op."""
        if not any(
            option(self, group, "lazy_mode") or self._fed(group) for group in self._groups.all()
        ):
            return {}
        sparse = modes.are_sparse(grads)
        return {
            param.name: position
            for position, param in enumerate(params)
            if sparse[position] or self._fed(self._groups.of(param))
        }

    def _stock_update(
        self, param: Tensor, grad: Tensor, learning_rate: Tensor, skip_update: Tensor | None
    ) -> None:
        rate = paddle.cast(learning_rate, math_type(param)) * self._groups.lr_scale(param)
        stock: Any = copy.copy(self)
        for name in (*NUMBERS, "lazy_mode"):
            setattr(stock, f"_{name}", option(self, self._groups.of(param), name))
        stock._create_param_lr, stock.type = lambda _: rate, "adam"
        # Not stock's adamw op, which crashes on a sparse gradient on the CPU.
        is_decoupled = isinstance(self._groups.decay, DecoupledDecay)
        if is_decoupled and (decay := self._groups.weight_decay(param)):
            kept = 1 - rate * decay
            if skip_update is not None:
                kept += rate * decay * paddle.cast(skip_update, rate.dtype)
            for weight in (param, self._state.master(param)):
                if weight is not None:
                    paddle.assign(weight * paddle.cast(kept, weight.dtype), weight)
        block = paddle.static.default_main_program().global_block()
        paddle.optimizer.Adam._append_optimize_op(stock, block, (param, grad))
