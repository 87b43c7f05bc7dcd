"""A sketch is 64 sums of a tensor's elements, under random signs that all ranks share.

It is linear, and estimates the tensor's norm. It also tells whether the tensor has changed, or has
only been multiplied.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import gradients, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._core.codec import CHUNK

SUMS = 64
# A few multiplications may leave so much, relative to a tensor's norm.
_ROUNDING = {paddle.float16: 2**-9, paddle.bfloat16: 2**-7}
_ROUNDING_OF_SUMS = 2**-14
_SMALLEST_FLOAT16 = 2**-24


def table(tensors: Sequence[Tensor], **more: Any) -> Tensor:
    """Returns a row for each tensor. With `found` and `limit`, the pass also checks the range, and
    with `marks` and `counts` it adds to masks."""
    tensors = TensorList.of(tensors)
    chunks = int(tensors.facts().numel.sum()) // CHUNK + len(tensors)
    return _ops.fingerprint_(
        x=tensors,
        sums=storage.scratch([len(tensors), SUMS], "float32"),
        workspace=storage.scratch([SUMS * chunks], "float32"),
        **more,
    )[0]


def reading(tensors: Sequence[Tensor], **more: Any) -> Reading:
    return Reading(table(tensors, **more) if tensors else storage.scratch([0, SUMS], "float32"))


def of(tensors: Sequence[Tensor]) -> Array:
    """Returns the table on the host."""
    return reading(tensors).array


def digest(tensors: Sequence[Tensor]) -> int:
    return zlib.crc32(of(gradients.plain(tensors, tensors)).tobytes())


def norms(sketches: Array) -> Array:
    return np.sqrt(np.square(sketches).sum(axis=1))


def norms_on_device(sketches: Tensor) -> Tensor:
    return sketches.astype("float64").square().sum(axis=1).sqrt()


def pooled(sketches: Array) -> Array:
    """Returns one sketch of all these tensors, in half as many sums."""
    return sketches.reshape(-1, SUMS // 2).sum(axis=0)


def pooled_norm_on_device(sketches: Tensor) -> Tensor:
    return norms_on_device(sketches.astype("float64").reshape([-1, SUMS // 2]).sum(0, keepdim=True))


def ratios(true: Tensor, decoded: Tensor) -> Tensor:
    """Divides true norms by decoded ones. A decoded norm of 0 gives 1."""
    return paddle.where(decoded > 0, true / decoded, paddle.ones_like(decoded))


def multiples(before: Tensor, tensors: Sequence[Tensor], dtypes: Sequence[Any]) -> Tensor:
    """Finds on the device what each tensor has been multiplied by since it gave `before`, or NaN if
    it has changed in another way. It has been stored in the given type."""
    now, before = table(tensors).astype("float64"), before.astype("float64")
    ones, squares = paddle.ones([len(tensors)], "float64"), before.square().sum(axis=1)
    factors = paddle.where(squares == 0, ones, (now * before).sum(axis=1) / squares)
    rounding = storage.constant(np.array([_ROUNDING.get(x, _ROUNDING_OF_SUMS) for x in dtypes]))
    factors = paddle.where((factors - 1).abs() < rounding / 4, ones, factors)
    slack = rounding * norms_on_device(now)
    if paddle.float16 in dtypes:
        pairs = zip(tensors, dtypes, strict=True)
        sizes = np.array([int(x.size) * (dtype == paddle.float16) for x, dtype in pairs])
        slack += storage.constant(_SMALLEST_FLOAT16 * np.sqrt(sizes))
    is_multiple = norms_on_device(now - factors.unsqueeze(1) * before) <= slack
    return paddle.where(is_multiple, factors, ones * np.nan)
