"""Halves the bytes of a thin matrix's codes, which would take as many as its packets.

They travel in runs of 64: the run's largest code, a step, and then half a byte for each code, which
says how many steps it lies under the largest. That is exact while a run's units span 128 times.
"""

from __future__ import annotations

import numpy as np
import paddle

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index

RUN = 64
PACKED_RUN = 2 + RUN // 2
# A matrix is thin if it has fewer elements than this for each code.
THIN = 16
# The last half byte stands for the code 0.
_MOST_STEPS, _ZERO = 14, 15
# Of a unit that is not 0: see CodeOfMeanSquare in units.h.
_SMALLEST_CODE = 8


def runs_of(numels: Index, columns: Index, offsets: Index) -> Index:
    """Where the runs start among the codes, for matrices whose own start at `offsets`. Rows and
    columns have units of different sizes, so no run has both."""
    rows = numels // columns.clip(1)
    starts: list[int] = []
    for i in ((columns > 0) & (THIN * (rows + columns) > numels)).nonzero()[0]:
        for first, count in ((offsets[i], rows[i]), (offsets[i] + rows[i], columns[i])):
            starts += range(first, first + count - RUN + 1, RUN)
    return np.array(starts, np.int64)


class Runs:
    """Takes runs out of the side information and puts them back, in dynamic mode."""

    def __init__(self, starts: Index, size: int, world_size: int) -> None:
        """Both parts are padded, so that every rank's share is whole words and whole runs."""
        in_runs = (starts[:, None] + np.arange(RUN)).ravel()
        others = np.delete(np.arange(size), in_runs)
        # The padding repeats the last byte, and is dropped again.
        others = np.pad(others, (0, -len(others) % (2 * world_size)), "edge")
        in_runs = np.pad(in_runs, (0, -len(in_runs) % (RUN * world_size)), "edge")
        order = np.concatenate([others, in_runs])
        self._sections = [len(others), len(in_runs)]
        self._order = storage.upload(order)
        self._back = storage.upload(np.unique(order, return_index=True)[1])

    def split(self, side_info: Tensor) -> list[Tensor]:
        """Returns the other bytes, and the runs."""
        ordered = paddle.index_select(side_info.astype("int32"), self._order)
        return [part.astype("uint8") for part in paddle.split(ordered, self._sections)]

    def join(self, others: Tensor, runs: Tensor) -> Tensor:
        ordered = paddle.concat([others, runs]).astype("int32")
        return paddle.index_select(ordered, self._back).astype("uint8")


def packed(runs: Tensor) -> Tensor:
    codes = runs.astype("int32").reshape([-1, RUN])
    is_zero, largest = codes == 0, codes.max(axis=1, keepdim=True)
    below = (largest - codes).masked_fill(is_zero, 0)
    step = ((below.max(axis=1, keepdim=True) + _MOST_STEPS - 1) // _MOST_STEPS).clip(min=1)
    steps = (below + step // 2) // step
    low, high = paddle.split(steps.masked_fill(is_zero, _ZERO), 2, axis=1)
    return paddle.concat([largest, step, low + 16 * high], axis=1).astype("uint8").flatten()


def unpacked(message: Tensor) -> Tensor:
    rows = message.astype("int32").reshape([-1, PACKED_RUN])
    largest, step, pairs = paddle.split(rows, [1, 1, RUN // 2], axis=1)
    steps = paddle.concat([pairs % 16, pairs // 16], axis=1)
    return (
        (largest - step * steps)
        .clip(min=_SMALLEST_CODE)
        .masked_fill(steps == _ZERO, 0)
        .astype("uint8")
        .flatten()
    )
