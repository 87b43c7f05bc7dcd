"""Marks have a bit for each element of a tensor, in int32 words. funcs/marks.h has the layout."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext.distributed._wire.codec import BLOCK, blocks_of

# The places of a tensor's words that have changed, and the bits that have. None stands for a tensor
# whose elements all have their mark.
News = tuple[Array, Array] | None
_ALL_MARKED = -1


def words_of(tensor: Tensor) -> int:
    """How many int32 numbers its marks take."""
    return blocks_of(int(tensor.size)) * BLOCK // 32


def add_nonzero(
    tensors: Sequence[Tensor], marks: Sequence[Tensor] | None, skip: Tensor = None
) -> Reading:
    """Marks the elements that are not zero. A tensor's row says how many have got their mark, and
    how many have none. Without `marks`, it only counts a sample."""
    counts = storage.scratch([len(tensors), 2], "int64")
    return Reading(_ops.mark_nonzero_(x=tensors, marks=marks, counts=counts, skip_update=skip)[1])


def of_nonzero(tensor: Tensor) -> Tensor:
    marks = storage.scratch([words_of(tensor)], "int32")
    add_nonzero([tensor], [marks])
    return marks


def packed(all_news: Iterable[News]) -> bytes:
    """For each tensor: how many words have changed, the gaps between them, and their bits."""
    parts: list[Sequence[int] | Array] = []
    for one in all_news:
        parts += [[len(one[0])], np.diff(one[0], prepend=0), one[1]] if one else [[_ALL_MARKED]]
    return zlib.compress(np.concatenate(parts).astype("<i4").tobytes())


def unpacked(message: bytes) -> Iterator[News]:
    numbers = np.frombuffer(zlib.decompress(message), "<i4")
    while len(numbers):
        count = max(int(numbers[0]), 0)
        gaps, words = numbers[1:][:count], numbers[1 + count :][:count]
        yield None if numbers[0] == _ALL_MARKED else (gaps.cumsum(), words)
        numbers = numbers[1 + 2 * count :]
