"""The loss in a static program: one op, which hands its tensors back to Python in every run."""

from __future__ import annotations

import paddle

from paddle_ext._paddle import callback, devices, ops
from paddle_ext._paddle.direct import OpSpec, Slot
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._comm import groups
from paddle_ext.nn._peers import WIRE_DTYPES, Request
from paddle_ext.nn._solution import math_dtype, solve

_NAMES = ("image", "text", "scale", "loss", "image_slope", "text_slope", "scale_slope", "turn")
_OP = OpSpec(
    "paddle_ext_contrastive",
    -1,
    tuple(Slot(name, is_list=False, optional=False) for name in _NAMES),
    ("group", "wire", "wanted"),
    tuple((f"{name}_out", index) for index, name in enumerate(_NAMES) if index >= 3),
)
_NONE = -1


def append(image: Tensor, text: Tensor, scale: Tensor, request: Request) -> list[Tensor]:
    """What `solve` will return when the program runs."""
    dtype = math_dtype(image, text)
    # PIR aborts on a custom op that writes a tensor with no axes.
    loss, by_scale = paddle.zeros([1], dtype), paddle.zeros([1], dtype)
    # In PIR, zeros_like prints a warning.
    results = loss, 0 * paddle.cast(image, dtype), 0 * paddle.cast(text, dtype), by_scale
    attrs = (
        _NONE if request.group is None else request.group.id,
        WIRE_DTYPES.index(request.wire_dtype) if request.wire_dtype else _NONE,
        sum(wanted << bit for bit, wanted in enumerate(request.wanted)),
    )
    loss, *slopes, _ = ops.run_op(_OP, (image, text, scale, *results, ops.turn(_OP.name)), attrs)
    return [loss.reshape([]), *slopes]


def _run(tensors: callback.Tensors, group_id: int, wire: int, wanted: int) -> None:
    group = None if group_id == _NONE else groups.by_id(group_id)
    bits = [bool(wanted >> bit & 1) for bit in range(3)]
    request = Request(group, None if wire == _NONE else WIRE_DTYPES[wire], bits)
    with tensors as (image, text, scale, *targets):
        for result, target in zip(solve(image, text, scale, request), targets, strict=True):
            if result is not None:
                devices.overwrite(target, result)


callback.register(_OP, _run)
