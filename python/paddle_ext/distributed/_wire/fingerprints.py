"""Tells from 64 sums of each tensor whether it has changed, or has only been multiplied."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext.distributed._wire.codec import CHUNK

SUMS = 64
# What a few multiplications may leave, relative to a tensor's norm.
_ROUNDING = {paddle.float16: 2**-9, paddle.bfloat16: 2**-7}
_ROUNDING_OF_SUMS = 2**-14
_SMALLEST_FLOAT16 = 2**-24


def table(tensors: Sequence[Tensor], **check: Any) -> Tensor:
    """A row for each. `check` may be `found` and `limit`, to check the range in the same pass."""
    # `Tensor.size` goes through NumPy, and is ten times as slow.
    chunks = sum(math.prod(tensor.shape) for tensor in tensors) // CHUNK + len(tensors)
    return _ops.fingerprint_(
        x=tensors,
        sums=storage.scratch([len(tensors), SUMS], "float32"),
        workspace=storage.scratch([SUMS * chunks], "float32"),
        key=storage.scratch([1], "int64"),
        **check,
    )[0]


def reading(tensors: Sequence[Tensor], **check: Any) -> Reading:
    return Reading(table(tensors, **check) if tensors else storage.scratch([0, SUMS], "float32"))


def of(tensors: Sequence[Tensor]) -> Array:
    """The table, on the host."""
    return reading(tensors).array


def norms(prints: Array) -> Array:
    """Estimates of the tensors' own."""
    return np.sqrt(np.square(prints).sum(axis=1))


def norms_on_device(prints: Tensor) -> Tensor:
    """In float64."""
    return prints.astype("float64").square().sum(axis=1).sqrt()


def pooled(prints: Iterable[Array]) -> Array:
    """A sketch of all these tensors at once, in half as many sums."""
    return np.reshape([np.zeros(SUMS), *prints], (-1, SUMS // 2)).sum(axis=0)


def pooled_norm(prints: Tensor) -> Tensor:
    """That sketch's, on the device."""
    return norms_on_device(prints.astype("float64").reshape([-1, SUMS // 2]).sum(0, keepdim=True))


def multiples(before: Tensor, tensors: Sequence[Tensor], dtypes: Sequence[Any]) -> Tensor:
    """On the device: what each tensor has been multiplied by since it gave `before`, or NaN if it
    has changed in another way. It has been stored in the given type."""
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
