"""Tensors that share part of another's memory, in dynamic mode.

Paddle's `_slice` leaks 64 bytes a call, and indexing copies under `FLAGS_use_stride_kernel=0`.
"""

import math
from collections.abc import Sequence

from paddle_ext import _library
from paddle_ext._paddle.modes import Tensor


def elements(whole: Tensor, first: int, shape: Sequence[int]) -> Tensor:
    """Consecutive elements of a contiguous tensor, in this shape."""
    if not (whole.is_contiguous() and 0 <= first <= math.prod(whole.shape) - math.prod(shape)):
        raise ValueError(f"A tensor of shape {whole.shape} has no view {shape} at {first}.")
    view = whole.detach()
    _library.narrow(view, first, shape)
    return view


def rows(whole: Tensor, begin: int, end: int) -> Tensor:
    _, *row = whole.shape
    return elements(whole, begin * math.prod(row), [end - begin, *row])
