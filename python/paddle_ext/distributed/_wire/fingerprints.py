"""Tells from 64 sums of each tensor whether it has changed, or has only been multiplied."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._wire.codec import CHUNK

SUMS = 64
# What a few multiplications may leave, relative to a tensor's norm.
_ROUNDING = {paddle.float16: 2**-9, paddle.bfloat16: 2**-7}
_ROUNDING_OF_SUMS = 2**-14
_SMALLEST_FLOAT16 = 2**-24


def table(tensors: Sequence[Tensor], **check: Any) -> Tensor:
    """A row for each. `check` may be `found` and `limit`, to check the range in the same pass."""
    chunks = sum(tensor.size for tensor in tensors) // CHUNK + len(tensors)
    return _ops.fingerprint_(
        x=tensors,
        sums=storage.scratch([len(tensors), SUMS], "float32"),
        workspace=storage.scratch([SUMS * chunks], "float32"),
        key=storage.scratch([1], "int64"),
        **check,
    )[0]


def of(tensors: Sequence[Tensor], **check: Any) -> Array:
    """The table, on the host."""
    return table(tensors, **check).numpy().astype(float) if tensors else np.zeros((0, SUMS))


def norms(prints: Array) -> Array:
    """Estimates of the tensors' own."""
    return np.sqrt(np.square(prints).sum(axis=1))


def pooled(prints: Iterable[Array]) -> Array:
    """A sketch of all these tensors at once, in half as many sums."""
    return np.reshape([np.zeros(SUMS), *prints], (-1, SUMS // 2)).sum(axis=0)


def multiples(before: Array, tensors: Sequence[Tensor], dtypes: Sequence[Any]) -> Array:
    """What each tensor has been multiplied by since it gave `before`, or NaN if it has changed in
    another way. It has been stored in the given type."""
    now = of(tensors)
    with np.errstate(all="ignore"):
        factors = (now * before).sum(axis=1) / np.square(before).sum(axis=1)
        factors[~before.any(axis=1)] = 1
        rounding = np.array([_ROUNDING.get(dtype, _ROUNDING_OF_SUMS) for dtype in dtypes])
        factors[abs(factors - 1) < rounding / 4] = 1
        slack = rounding * norms(now)
        for i in (i for i, dtype in enumerate(dtypes) if dtype == paddle.float16):
            slack[i] += _SMALLEST_FLOAT16 * tensors[i].size ** 0.5
        return np.where(norms(now - factors[:, None] * before) <= slack, factors, np.nan)
