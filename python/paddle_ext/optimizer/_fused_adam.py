"""What Adam and AdamW share: stock's state, and one op for many parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import ClassVar

import paddle

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer, gradients, modes, storage
from paddle_ext._paddle.any_optimizer import option
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.optimizer._adam_options import NUMBERS, POWERS, numbers
from paddle_ext.optimizer._decay import DecoupledDecay, Group
from paddle_ext.optimizer._extensible import ExtensibleOptimizer
from paddle_ext.optimizer._groups import Batch
from paddle_ext.optimizer._state import HALF_TYPES, StateSpec, math_type

_MOMENTS = ("moment1", "moment2", "moment2_max")
# Where stock starts a beta's power when that beta is a tensor.
_STOCKS_STARTS = {"beta1": 0.9, "beta2": 0.999}


class FusedAdam(ExtensibleOptimizer):
    """Comes before the stock class among the bases."""

    _state_names = (*_MOMENTS, *POWERS.values())
    _counter = "beta1_pow_acc"
    _group_options: ClassVar[tuple[str, ...]] = (*NUMBERS, "lazy_mode")
    _amsgrad: bool
    _use_lowprecision_moment = False

    def _fed(self, group: Group) -> list[str]:
        """The options that are a program's variables, whose values are unknown yet."""
        values = ((name, option(self, group, name)) for name in NUMBERS)
        return [name for name, value in values if modes.is_variable(value)]

    def _check_options(self, group: Group) -> None:
        numbers(self, group, [name for name in NUMBERS if name not in self._fed(group)])

    def _stays_sparse(self, param: Tensor) -> bool:
        """A regularizer's term is dense, and the CPU can't add it to a sparse half gradient."""
        group = self._groups.of(param)
        is_half = storage.dtype_of(param) in HALF_TYPES
        is_dense = is_half and self._groups.decay.regularizer(param, group) is not None
        return bool(option(self, group, "lazy_mode")) and not is_dense

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        dtype = storage.dtype_of(param) if self._use_lowprecision_moment else math_type(param)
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

    def _update(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        rate: Tensor,
        skip_update: Tensor | None,
    ) -> None:
        selection = self._select(params)
        batches, unfused = selection.batches, selection.unfused
        # Every group's options are checked before any parameter moves.
        for group in {id(batch.group): batch.group for batch in batches[1:]}.values():
            self._check_options(group)
        grads = self._groups.clipped(params, grads)
        if apart := self._updated_apart(params, grads):
            batches = selection.roster.batches(selection.index, leave_out=list(apart.values()))
            unfused = sorted({*unfused, *apart.values()})
        grads = TensorList.of(self._groups.regularized(params, grads, unfused))
        for batch in batches:
            self._run_kernel(batch, grads.take(batch.positions), rate, skip_update)
        for i in apart.values():
            (batch,) = self._groups.batches([params[i]], self._state)
            # A coupled decay has joined the gradient by now.
            batch.weight_decay *= self._is_decoupled
            self._update_batch(batch, [grads[i]], rate, skip_update)

    @property
    def _is_decoupled(self) -> bool:
        return isinstance(self._groups.decay, DecoupledDecay)

    def _updated_apart(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, int]:
        """The kernel takes neither lazy sparse gradients nor betas that a program computes."""
        if not any(
            option(self, group, "lazy_mode") or self._fed(group) for group in self._groups.all()
        ):
            return {}
        sparse = gradients.are_sparse(grads)
        return {
            param.name: position
            for position, param in enumerate(params)
            if sparse[position] or self._fed(self._groups.of(param))
        }

    def _run_kernel(
        self, batch: Batch, grads: Sequence[Tensor], rate: Tensor, skip_update: Tensor | None
    ) -> None:
        state = batch.state_among(self._state_names)
        _ops.adam_(
            grad=grads,
            learning_rate=rate,
            skip_update=skip_update,
            decoupled=self._is_decoupled,
            **{name.removesuffix("_acc"): own for name, own in state.items()},
            **batch.arguments(),
            **numbers(self, batch.group),
        )

    def _update_batch(
        self, batch: Batch, grads: Sequence[Tensor], rate: Tensor, skip_update: Tensor | None
    ) -> None:
        """Of one parameter, whatever its gradient and its betas."""
        (param,), (grad,), (is_sparse,) = batch.params, grads, gradients.are_sparse(grads)
        if not (is_sparse or self._fed(batch.group)):
            self._run_kernel(batch, grads, rate, skip_update)
            return
        rate = paddle.cast(rate, math_type(param)) * batch.lr_scale
        # Not by stock's adamw op, which crashes on a sparse gradient on the CPU.
        if batch.weight_decay:
            self._decay(param, rate * batch.weight_decay, skip_update)
        if modes.is_dynamic() and storage.dtype_of(param) in HALF_TYPES:
            self._update_rows(replace(batch, lr_scale=1.0, weight_decay=0.0), grad, rate)
            return
        self._state.refresh_master(param)
        own = {name: option(self, batch.group, name) for name in (*NUMBERS, "lazy_mode")}
        any_optimizer.run_stock_adam(self, rate, (param, grad), **own)

    def _decay(self, param: Tensor, share: Tensor, skip_update: Tensor | None) -> None:
        if skip_update is not None:
            share = share * (1 - paddle.cast(skip_update, share.dtype))
        self._state.refresh_master(param)
        master = self._state.master(param)
        decayed = paddle.cast(param if master is None else master, share.dtype) * (1 - share)
        paddle.assign(paddle.cast(decayed, param.dtype), param)
        if master is not None:
            paddle.assign(decayed, master)

    def _update_rows(self, batch: Batch, grad: Tensor, rate: Tensor) -> None:
        """Runs the kernel on copies of the gradient's rows. Stock's op lacks the half types."""
        rows, sums = gradients.merged_rows(grad)
        moments = batch.state_among(_MOMENTS)
        wholes = [batch.params, batch.masters or (), *moments.values()]
        parts = [TensorList(paddle.index_select(x, rows) for x in tensors) for tensors in wholes]
        state = batch.state | dict(zip(moments, parts[2:], strict=True))
        self._run_kernel(
            replace(batch, params=parts[0], masters=parts[1] or None, state=state),
            [sums],
            rate,
            None,
        )
        for whole, part in zip(chain(*wholes), chain(*parts), strict=True):
            whole.detach().index_put_((rows,), part)
