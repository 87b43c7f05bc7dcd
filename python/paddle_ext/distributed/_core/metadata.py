"""The ranks share a work's metadata before they encode any of it.

That is one tensor of bytes: first the sketches, and then a one-byte code for each row, column and
token scale. Paddle's all-reduce has one operation for a whole tensor, and an order of sums that we
can't fix, so this module has its own.

A thin matrix's codes would take as many bytes as its packets, so they travel in runs of 64: the
run's largest code, a step, and then half a byte for each code, which says how many steps it lies
under the largest. That is exact while a run's scales span no more than 128 times.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index
from paddle_ext.distributed._comm.pipeline import Link, Stages

RUN = 64
PACKED_RUN = 2 + RUN // 2
# A matrix is thin if it has fewer elements than this for each code.
_THIN = 16
# The last half byte stands for the code 0.
_MOST_STEPS, _ZERO = 14, 15
# A scale that is not 0 has at least this code: see CodeOfMeanSquare in units.h.
_SMALLEST_CODE = 8


class Metadata:
    """It says where each tensor's metadata lies, and all-reduces the whole."""

    def __init__(
        self, sketch_lengths: Index, code_counts: Index, runs: Index, levels: list[Link]
    ) -> None:
        """The tensors that have a sketch come first. `runs` comes from `run_starts`."""
        self._levels, self._world_size = levels, math.prod(link.size for link in levels)
        self.sketch_ends = sketch_lengths.cumsum()
        self._sketch_bytes = 2 * int(sketch_lengths.sum())
        self.code_offsets = self._sketch_bytes + code_counts.cumsum() - code_counts
        size = self._sketch_bytes + int(code_counts.sum())
        # Every rank's share must be whole 16-bit words.
        self.size = size + -size % (2 * self._world_size)
        starts = self._sketch_bytes + runs
        self._runs = _Runs(starts, self.size, self._world_size) if len(runs) else None

    def all_reduce(self, own: Tensor) -> Stages:
        """Adds the ranks' sketches up, and averages their scales."""
        if self._runs is None:
            return (yield from _all_reduce(_Parts(own), self._sketch_bytes, self._levels)).plain
        parts = yield from _all_reduce(self._runs.split(own), self._sketch_bytes, self._levels)
        return self._runs.join(parts)

    def true_norms(self, shared: Tensor) -> Tensor | None:
        """Estimates the norm of each sketched tensor's mean gradient."""
        if not len(self.sketch_ends):
            return None
        return _ops.sketch_norm_(
            side_info=shared,
            true_norm=storage.scratch([len(self.sketch_ends)], "float32"),
            ranks=self._world_size,
            sketch_ends=self.sketch_ends,
        )[0]


def run_starts(numels: Index, columns: Index, code_counts: Index) -> Index:
    """Says where the runs start among the codes. `columns` is 0 for a tensor that may have none.
    Rows and columns have scales of different sizes, so no run has both."""
    rows, offsets = numels // columns.clip(1), code_counts.cumsum() - code_counts
    starts: list[int] = []
    for i in ((columns > 0) & (_THIN * (rows + columns) > numels)).nonzero()[0]:
        for first, count in ((offsets[i], rows[i]), (offsets[i] + rows[i], columns[i])):
            starts += range(first, first + count - RUN + 1, RUN)
    return np.array(starts, np.int64)


class _Parts(NamedTuple):
    """The plain bytes, which begin with any sketches, travel as they are. The runs are packed."""

    plain: Tensor
    runs: Tensor | None = None

    def message(self, shares: int) -> Tensor:
        """Each of its equal shares has a share of both parts."""
        if self.runs is None:
            return self.plain
        both = self.plain, packed(self.runs)
        return paddle.concat([part.reshape([shares, -1]) for part in both], axis=1).flatten()

    def read(self, received: Tensor, shares: int) -> _Parts:
        """Takes apart shares like those of `message`, which are joined in the ranks' order."""
        if self.runs is None:
            return _Parts(received)
        plain, runs = self.plain.shape[0], self.runs.shape[0] // RUN * PACKED_RUN
        rows = received.reshape([-1, (plain + runs) // shares])
        plain_rows, run_rows = paddle.split(rows, [plain // shares, runs // shares], axis=1)
        return _Parts(plain_rows.flatten(), unpacked(run_rows))

    def combined(self, sources: int, sketch_bytes: int) -> _Parts:
        runs = None if self.runs is None else _combined(self.runs, sources, 0)
        return _Parts(_combined(self.plain, sources, sketch_bytes), runs)


def _all_reduce(own: _Parts, sketch_bytes: int, levels: list[Link]) -> Stages:
    if not levels:
        return own
    link = levels[0]
    if link.size == 2 and len(levels) == 1:
        return own.read((yield link.all_gather(own.message(1))), 1).combined(2, sketch_bytes)
    sketch_bytes -= link.rank * own.plain.shape[0] // link.size
    received = own.read((yield link.all_to_all(own.message(link.size))), link.size)
    share = received.combined(link.size, sketch_bytes)
    share = yield from _all_reduce(share, sketch_bytes, levels[1:])
    return share.read((yield link.all_gather(share.message(1))), 1)


def _combined(received: Tensor, sources: int, sketch_bytes: int) -> Tensor:
    room = storage.scratch([received.shape[0] // sources], "uint8")
    return _ops.combine_(received=received, side_info=room, sketch_bytes=sketch_bytes)[0]


class _Runs:
    """It takes the runs out of the metadata and puts them back, in dynamic mode."""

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

    def split(self, metadata: Tensor) -> _Parts:
        ordered = paddle.index_select(metadata.astype("int32"), self._order)
        return _Parts(*(part.astype("uint8") for part in paddle.split(ordered, self._sections)))

    def join(self, parts: _Parts) -> Tensor:
        ordered = paddle.concat(list(parts)).astype("int32")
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
    codes = (largest - step * steps).clip(min=_SMALLEST_CODE).masked_fill(steps == _ZERO, 0)
    return codes.astype("uint8").flatten()
