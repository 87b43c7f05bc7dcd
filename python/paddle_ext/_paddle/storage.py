"""Makes, reads and writes the tensors that hold state, in any mode."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import unique_name
from paddle.base.data_feeder import convert_dtype
from paddle.base.layer_helper import LayerHelper

from paddle_ext._paddle import devices, modes, versions
from paddle_ext._paddle.modes import Array, Tensor


def dtype_of(tensor: Tensor | Array) -> str:
    return dtype_name(tensor.dtype)


def dtype_name(dtype: Any) -> str:
    name = str(dtype) if isinstance(dtype, np.dtype) else convert_dtype(dtype)
    # NumPy has no bfloat16, so Paddle spells it uint16.
    return "bfloat16" if name == "uint16" else name


def new_state(
    name: str, shape: Sequence[int], dtype: str, start: float | Sequence[int] = 0
) -> Tensor:
    """A tensor that lasts from step to step. It starts as the values, or filled with one."""
    is_one = not isinstance(start, Sequence)
    if modes.is_dynamic() or modes.is_converting():
        with modes.lasting():
            tensor = paddle.full(shape, start, dtype) if is_one else paddle.to_tensor(start, dtype)
        tensor.name = f"{name}_0"
        return tensor
    initializers = paddle.nn.initializer
    initializer = (
        initializers.Constant(start) if is_one else initializers.Assign(np.array(start, dtype))
    )
    name = unique_name.generate(name)
    if not modes.is_legacy():
        return paddle.pir.core.create_persistable_value(
            dtype, list(shape), name, initializer=initializer
        )
    helper = LayerHelper("state")
    variable = helper.create_global_variable(
        name=name, persistable=True, dtype=dtype, shape=shape, belong_to_optimizer=True
    )
    helper.set_variable_initializer(variable, initializer)
    return variable


def scratch(shape: Sequence[int], dtype: str) -> Tensor:
    """Zeros that last for one step."""
    if modes.is_dynamic():
        return _C_ops.full(shape, 0, versions.kernel_dtype(dtype), devices.current())
    return paddle.zeros(shape, dtype)


def upload(array: Array, place: Any = None) -> Tensor:
    """A copy, in dynamic mode. `paddle.to_tensor` takes ten times as long for a small one."""
    return paddle.base.core.eager.Tensor(value=array, place=place or devices.current())


def constant(array: Array) -> Tensor:
    """In dynamic mode, and never to be written. An upload waits for a GPU, so it is made once."""
    return _uploaded(array.tobytes(), array.dtype, array.shape, str(devices.current()))


@functools.lru_cache(256)
def _uploaded(raw: bytes, dtype: Any, shape: tuple[int, ...], _device: str) -> Tensor:
    return upload(np.frombuffer(raw, dtype).reshape(shape))


def rows(table: Tensor, index: Array) -> Tensor:
    """In dynamic mode: those at these places, which may be the table itself."""
    is_all = np.array_equal(index, np.arange(table.shape[0]))
    return table if is_all else _C_ops.index_select(table, constant(index), 0)


def empty(shape: Sequence[int], dtype: Any, device: Any) -> Tensor:
    """In dynamic mode."""
    return _C_ops.empty(shape, dtype, device)


def has_memory(tensor: Tensor) -> bool:
    """In dynamic mode. Sharding and lazy layers leave parameters without."""
    return tensor._is_initialized()


def _storage(state: Tensor) -> Any:
    if isinstance(state, paddle.Tensor):
        return state.get_tensor()
    variable = paddle.static.global_scope().find_var(state.name)
    if variable is None:
        raise RuntimeError(f"{state.name} has no value yet: run the startup program first.")
    return variable.get_tensor()


def read(state: Tensor) -> Array:
    return state.numpy() if isinstance(state, paddle.Tensor) else np.array(_storage(state))


def write(state: Tensor, value: Array) -> None:
    storage = _storage(state)
    if value.size:
        storage.set(np.asarray(value, order="C"), devices.concrete(storage._place()))


def from_host(array: Array) -> Tensor | Array:
    """An array in the form that a state_dict holds. It takes no memory on a GPU."""
    return paddle.to_tensor(array, place=paddle.CPUPlace()) if modes.is_dynamic() else array


def exported(state: Tensor) -> Tensor | Array:
    """What a state_dict holds: the tensor itself, or a copy of a program's variable."""
    return state if isinstance(state, paddle.Tensor) else read(state)


@paddle.no_grad()
def is_stale(master: Tensor, param: Tensor) -> Tensor:
    """True where a master weight no longer rounds to its weight."""
    rounded = paddle.cast(paddle.cast(master, param.dtype), "float32")
    return paddle.not_equal(rounded, paddle.cast(param, "float32"))


@paddle.no_grad()
def refresh_master(master: Tensor, param: Tensor) -> None:
    weight = paddle.cast(param, "float32")
    paddle.assign(paddle.where(is_stale(master, param), weight, master), master)
