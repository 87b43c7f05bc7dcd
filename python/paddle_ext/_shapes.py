"""Says how a tensor is read as a matrix."""

import itertools
import math
from collections.abc import Sequence

# A convolution's kernel is narrower than this, and an expert's matrix is not.
_NARROWEST_MATRIX = 32


def row_length(shape: Sequence[int]) -> int:
    """A row has the elements at one place of the first axis, leading 1s aside. A vector gives 0."""
    axes = list(itertools.dropwhile(lambda size: size == 1, shape))
    return math.prod(axes[1:]) if len(axes) > 1 and axes[0] else 0


def is_stack(shape: Sequence[int]) -> bool:
    """Says whether it is several matrices, as the experts of a mixture are."""
    return len(shape) == 3 and shape[0] > 0 and min(shape[1:]) >= _NARROWEST_MATRIX


def matrix_columns(shape: Sequence[int]) -> int:
    """A stack's matrices lie one below the other, so that each has row scales of its own."""
    return shape[-1] if is_stack(shape) else row_length(shape)
