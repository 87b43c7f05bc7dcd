"""Stochastic average gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from paddle_ext import _arguments, _ops
from paddle_ext._paddle import modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.optimizer import _memory
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._decay import CoupledDecay, Group
from paddle_ext.optimizer._extensible import ExtensibleOptimizer
from paddle_ext.optimizer._groups import Batch
from paddle_ext.optimizer._state import ITEM_SIZES, StateSpec, math_type

_HISTORY_TYPES = ("float32", "bfloat16", "int8")
_INT8_BLOCK = 256


class ASGD(ExtensibleOptimizer):
    r"""Stochastic average gradient (Schmidt, Le Roux and Bach, 2013).

    A drop-in for ``paddle.optimizer.ASGD``. It is **not** PyTorch's ``ASGD``, which averages the
    parameters. It remembers the last gradient of each of :math:`n` batches, and steps along their
    mean. With :math:`i` the batch's slot and :math:`k` the number of slots filled so far:

    .. math::

        g \leftarrow \nabla f_i(x) + \lambda x, \quad d \leftarrow d - y_i + g, \quad
        y_i \leftarrow g, \quad x \leftarrow x - \eta \, d / k

    Args:
        learning_rate: A number, a scheduler, or a tensor that is read at every step. Each gradient
            acts for ``batch_num`` steps, so the rate must shrink as ``batch_num`` grows: for a
            neural network, start from plain SGD's rate divided by ``batch_num``.
        batch_num: The number of batches in an epoch, or fewer to save memory. It is **not** the
            batch size. The history takes ``batch_num`` copies of the model.
        parameters: Tensors, or groups as dicts. A group may set ``learning_rate`` (a multiplier),
            ``weight_decay``, ``grad_clip``, ``batch_num`` and ``history_dtype``.
        weight_decay: A number for L2 decay, or a regularizer. It enters the history with the
            gradient.
        grad_clip: Applied before the weight decay.
        multi_precision: Keep float32 master weights for half parameters.
        name: A prefix for the names of the state.
        history_dtype: ``"bfloat16"`` halves a float32 history and ``"int8"`` quarters it. By
            default it has the type of the parameter, or of its master weight.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import ASGD
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = ASGD(0.01, batch_num=3, parameters=model.parameters())
        >>> batches = paddle.randn([3, 8, 4])
        >>> for i in (2, 0, 1):
        ...     model(batches[i]).square().mean().backward()
        ...     optimizer.set_batch_index(i)
        ...     optimizer.step()
        ...     optimizer.clear_grad()
    """

    _state_names = ("d", "y", "m", "y_scale", "filled")
    _counter = "m"
    _d_acc_str, _y_acc_str, _m_acc_str = _state_names[:3]

    def __init__(
        self,
        learning_rate: Any = 0.001,
        batch_num: int = 1,
        parameters: Any = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        multi_precision: bool = False,
        name: str | None = None,
        *,
        history_dtype: Any = None,
    ) -> None:
        self._n = _checked_batch_num(batch_num)
        self._history_dtype = _checked_history_dtype(history_dtype)
        self._batch_index: Tensor | None = None
        super().__init__(
            *(learning_rate, parameters, weight_decay, grad_clip, multi_precision, name),
            CoupledDecay(self),
        )
        self.type = "asgd"
        self._check_memory([p for p in self._groups.known.values() if not p.stop_gradient])

    def set_batch_index(self, i: Any) -> None:
        """Ties the coming steps to slot ``i`` of the history, until the next call.

        Without it the slot follows the step count, which is right only if the batches come in the
        same order in every epoch. Shuffle the order of the batches, but keep their contents.

        Args:
            i: An int from 0 to ``batch_num - 1``. In a static program, a fed integer variable,
                given before ``minimize``.
        """
        if not modes.is_dynamic():
            self._batch_index = self._fed_index(i)
            return
        if isinstance(i, paddle.Tensor) and i.size == 1:
            i = i.item()
        slots = min(group.get("batch_num", self._n) for group in self._groups.all())
        index = _arguments.integer("The batch index", i, 0, slots - 1)
        self._batch_index = paddle.full([1], index, "int64")

    def _fed_index(self, i: Any) -> Tensor:
        if self._program is not None:
            raise RuntimeError("In a static program, call set_batch_index before minimize.")
        if not isinstance(i, modes.TENSOR_TYPES) or storage.dtype_of(i) not in ("int32", "int64"):
            raise TypeError(f"A static batch index must be a fed integer variable, but is {i!r}.")
        return paddle.cast(i, "int64")

    def _check_options(self, group: Group) -> None:
        _checked_batch_num(group.get("batch_num", 1))
        _checked_history_dtype(group.get("history_dtype"))

    def _history(self, param: Tensor) -> StateSpec:
        group = self._groups.of(param)
        batch_num = int(group.get("batch_num", self._n))
        dtype = _checked_history_dtype(group.get("history_dtype", self._history_dtype))
        default = "float32" if self._state.wants_master(param) else storage.dtype_of(param)
        hint = f" (batch_num={batch_num}, history_dtype={dtype!r})"
        return StateSpec("y", (batch_num, *param.shape), dtype or default, hint=hint)

    def _filled(self, param: Tensor) -> StateSpec:
        return StateSpec("filled", (self._history(param).shape[0] + 1,), "int32", optional=True)

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        history = self._history(param)
        specs = [
            StateSpec("d", tuple(param.shape), math_type(param)),
            history,
            StateSpec("m", (1,), "int64"),
        ]
        if history.dtype == "int8":
            blocks = math.ceil(math.prod(param.shape) / _INT8_BLOCK)
            specs.append(StateSpec("y_scale", (history.shape[0], blocks), "float32"))
        if self._batch_index is not None or "filled" in self._state.of(param):
            specs.append(self._filled(param))
        return specs

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, Saved]
    ) -> dict[str, list[StateSpec]]:
        specs = super()._specs_to_load(state_dict, saved)
        for name, entry in saved.items():
            filled = self._filled(self._groups.known[name])
            if "filled" in entry.values and filled not in specs[name]:
                if self._state_is_in_program():
                    raise ValueError(
                        f"The checkpoint has {entry.keys['filled']!r}, so it was trained with "
                        "set_batch_index; this program was built without it."
                    )
                specs[name].append(filled)
        return specs

    def _check_memory(self, params: Sequence[Tensor]) -> None:
        histories = [self._history(param) for param in params if not self._state.of(param)]
        needed = sum(math.prod(y.shape) * ITEM_SIZES.get(y.dtype, 0) for y in histories)
        if needed and needed > (available := _memory.available_bytes()):
            raise MemoryError(
                f"ASGD's history needs {needed / 2**30:,.1f} GiB with "
                f"batch_num={max(y.shape[0] for y in histories)}, but {available / 2**30:,.1f} GiB "
                'are free. Lower batch_num, or pass history_dtype="bfloat16" (half of float32) '
                'or "int8" (a quarter).'
            )

    def _create_state(self, params: Sequence[Tensor]) -> None:
        self._check_memory(params)
        super()._create_state(params)

    def _update(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        rate: Tensor,
        skip_update: Tensor | None,
    ) -> None:
        selection = self._select(params, self._batch_index is None)
        grads = self._groups.regularized(
            params, self._groups.clipped(params, grads), selection.unfused
        )
        grads = TensorList.of(grads)
        for batch in selection.batches:
            self._update_batch(batch, grads.take(batch.positions), rate, skip_update)

    def _update_batch(
        self, batch: Batch, grads: Sequence[Tensor], rate: Tensor, skip_update: Tensor | None
    ) -> None:
        _ops.asgd_(
            grad=grads,
            learning_rate=rate,
            batch_index=self._batch_index,
            skip_update=skip_update,
            **batch.arguments(),
            **batch.state_among(self._state_names),
        )


def _checked_batch_num(value: Any) -> int:
    if value is None:
        raise ValueError("batch_num must not be None.")
    return _arguments.integer("batch_num", value, 1, 2**31 - 2)


def _checked_history_dtype(value: Any) -> str | None:
    if value is None:
        return None
    # str(paddle.int8) is "paddle.int8".
    name = str(value).lower().removeprefix("paddle.")
    if name not in _HISTORY_TYPES:
        raise ValueError(
            f"history_dtype must be None or one of {_HISTORY_TYPES}, but is {value!r}."
        )
    return name
