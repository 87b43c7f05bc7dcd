"""Runs one of our ops, or appends it to a program.

In PIR it is a custom op on lists, declared in place, which keeps its writes through pruning and
passes. In the legacy IR it takes single tensors, since a list op fails when translated to PIR.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core
from paddle.base.layer_helper import LayerHelper

from paddle_ext._paddle import direct, modes
from paddle_ext._paddle.direct import OpSpec
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import TensorList


def run_op(op: OpSpec, inputs: Sequence[Any], attrs: Sequence[Any]) -> Any:
    """Runs or appends an op, and returns what later ops should read its outputs from."""
    for slot, given in zip(op.inputs, inputs, strict=True):
        # Paddle aborts the process on an empty list.
        if (not slot.optional) if given is None else (slot.is_list and not len(given)):
            raise ValueError(f"{op.name}: {slot.name} must hold a tensor, but is {given!r}.")
    if modes.is_dynamic():
        direct.call(op, inputs, attrs)
        return tuple([inputs[index] for _, index in op.outputs])
    inputs = [list(one) if isinstance(one, TensorList) else one for one in inputs]
    carried = list(map(_carried, attrs))
    if not modes.is_legacy():
        return _append_pir(op, inputs, carried)
    _append_legacy(op, inputs, carried)
    return tuple(inputs[index] for _, index in op.outputs)


def _carried(attr: Any) -> Any:
    # A program's custom ops can't carry a double, except as text.
    if isinstance(attr, float):
        return repr(attr)
    return attr if isinstance(attr, int) else list(map(int, attr))


def _append_pir(op: OpSpec, inputs: Sequence[Any], attrs: Sequence[Any]) -> tuple[Any, ...]:
    # The results come as one flat list, which leaves out the optional ones that are absent.
    flat = iter(_C_ops._run_custom_op(op.name, *inputs, *attrs))
    outputs: list[Any] = []
    for _, index in op.outputs:
        if inputs[index] is None:
            outputs.append(None)
        else:
            is_list = op.inputs[index].is_list
            outputs.append([next(flat) for _ in inputs[index]] if is_list else next(flat))
    return tuple(outputs)


def _append_legacy(op: OpSpec, inputs: Sequence[Any], attrs: Sequence[Any]) -> None:
    """Appends one op for each item of the lists."""
    given = {i: tensors for i, tensors in enumerate(inputs) if tensors is not None}
    count = max(len(tensors) if op.inputs[i].is_list else 1 for i, tensors in given.items())

    def named(name: str, index: int) -> str:
        return f"{name}@OPTIONAL" if op.inputs[index].optional else name

    for item in range(count):
        one = {
            i: tensors[item] if op.inputs[i].is_list else tensors for i, tensors in given.items()
        }
        LayerHelper(op.name).append_op(
            type=f"{op.name}_legacy",
            inputs={named(op.inputs[i].name, i): tensor for i, tensor in one.items()},
            outputs={named(name, i): one[i] for name, i in op.outputs if i in one},
            attrs={
                name: value[item : item + 1] if _is_by_tensor(name, value) else value
                for name, value in zip(op.attrs, attrs, strict=True)
            },
            stop_gradient=True,
        )


def _is_by_tensor(attr: str, value: Any) -> bool:
    """A list of `_ends` lays out one tensor, and any other has an item for each."""
    return isinstance(value, list) and not attr.endswith("_ends")


def turn(op_name: str) -> Tensor:
    """The last input of an op that also writes it, so that such ops run in the order of making."""
    if modes.is_legacy():
        block = modes.program().current_block()
        ops = (op for op in reversed(block.ops) if op.type == f"{op_name}_legacy")
        turns = (block.var(op.input("turn")[0]) for op in ops)
    else:
        block = core.pir.get_current_insertion_point().block()
        ops = (op for op in reversed(block.ops) if op.name() == f"custom_op.{op_name}_")
        turns = (op.results()[-1] for op in ops)
    last = next(turns, None)
    return paddle.zeros([1]) if last is None else last


def set_attribute(legacy_op: Any, name: str, value: Any) -> None:
    legacy_op._set_attr(name, value)


def remove(legacy_block: Any, index: int) -> None:
    legacy_block._remove_op(index, sync=False)


def registered_kernels() -> dict[str, Any]:
    """The keys of each kernel in PHI's registry."""
    return core._get_registered_phi_kernels()
