"""All-reduces the side information: the sketches add up, and the units are averaged.

Paddle's own has one operation for a whole tensor, and an order of sums that we can't fix.
"""

from __future__ import annotations

from typing import NamedTuple

import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._wire import narrow
from paddle_ext.distributed._wire.links import Link
from paddle_ext.distributed._wire.pipeline import Stages


class _Parts(NamedTuple):
    """The bytes that travel as they are, which begin with any sketches, and the runs of codes."""

    plain: Tensor
    runs: Tensor | None

    def message(self, shares: int) -> Tensor:
        """Each of its equal shares has a share of both."""
        if self.runs is None:
            return self.plain
        both = self.plain, narrow.packed(self.runs)
        return paddle.concat([part.reshape([shares, -1]) for part in both], axis=1).flatten()

    def read(self, received: Tensor, shares: int) -> _Parts:
        """Of shares like those of `message`, which are joined in the ranks' order."""
        if self.runs is None:
            return _Parts(received, None)
        plain, runs = self.plain.shape[0], self.runs.shape[0] // narrow.RUN * narrow.PACKED_RUN
        rows = received.reshape([-1, (plain + runs) // shares])
        plain_rows, run_rows = paddle.split(rows, [plain // shares, runs // shares], axis=1)
        return _Parts(plain_rows.flatten(), narrow.unpacked(run_rows))

    def combined(self, sources: int, sketch_bytes: int) -> _Parts:
        runs = None if self.runs is None else _combined(self.runs, sources, 0)
        return _Parts(_combined(self.plain, sources, sketch_bytes), runs)


def all_reduce(
    side_info: Tensor, sketch_bytes: int, runs: narrow.Runs | None, levels: list[Link]
) -> Stages:
    if runs is None:
        return (yield from _all_reduce(_Parts(side_info, None), sketch_bytes, levels)).plain
    parts = yield from _all_reduce(_Parts(*runs.split(side_info)), sketch_bytes, levels)
    return runs.join(*parts)


def _all_reduce(own: _Parts, sketch_bytes: int, levels: list[Link]) -> Stages:
    if not levels:
        return own
    link = levels[0]
    if link.size == 2 and len(levels) == 1:
        return own.read((yield link.all_gather(own.message(1))), 1).combined(2, sketch_bytes)
    sketch_bytes -= link.rank * own.plain.shape[0] // link.size
    received = own.read((yield link.all_to_all(own.message(link.size))), link.size)
    share = yield from _all_reduce(
        received.combined(link.size, sketch_bytes), sketch_bytes, levels[1:]
    )
    return share.read((yield link.all_gather(share.message(1))), 1)


def _combined(received: Tensor, sources: int, sketch_bytes: int) -> Tensor:
    room = storage.scratch([received.shape[0] // sources], "uint8")
    return _ops.combine_(received=received, side_info=room, sketch_bytes=sketch_bytes)[0]
