"""The sketches and units of a step, which all ranks share before they encode.

They lie in one tensor of bytes: first the sketches, then each matrix's row and column codes.
"""

from __future__ import annotations

from typing import NamedTuple

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index
from paddle_ext.distributed.channel import Channel
from paddle_ext.distributed.pipeline import Stages
from paddle_ext.distributed.program_channel import in_this_mode
from paddle_ext.distributed.stats import Traffic
from paddle_ext.distributed.topology import Route

SKETCH_BYTES = 128


class SideInfo(NamedTuple):
    # None if the step has neither units nor sketches.
    packed: Tensor | None
    # The norm of each sketched tensor's mean gradient, estimated.
    true_norm: Tensor | None


def measure_workspace(numel: int, columns: int, tensors: int) -> Tensor:
    """For tensors of so many elements and columns in all: see MeasureWorkspace in side_info.h."""
    return storage.scratch([numel // 32 + columns + 64 * tensors], "float32")


class SideInfoLayout:
    def __init__(self, route: Route, codes: Index, sketched: int) -> None:
        """`codes` counts each tensor's codes. The first `sketched` tensors get a sketch."""
        self.sketched, self._route = sketched, route
        ends = codes.cumsum() + sketched * SKETCH_BYTES
        self.unit_offsets, size = ends - codes, int(ends[-1]) if len(ends) else 0
        # So that every rank's part is whole 16-bit words.
        self._size = size + -size % (2 * self._route.world_size)

    def room(self) -> Tensor | None:
        return storage.scratch([self._size], "uint8") if self._size else None

    def traffic(self) -> Traffic:
        nodes, per_node = self._route.nodes, self._route.ranks_per_node
        shard = self._size // self._route.world_size
        return Traffic(2 * (nodes - 1) * shard, 2 * (per_node - 1) * nodes * shard)

    def share(self, packed: Tensor) -> Stages:
        """Returns the `SideInfo`."""
        channels = [channel for channel in (self._route.within, self._route.across) if channel]
        packed = yield from _all_reduce(packed, self.sketched * SKETCH_BYTES, channels)
        if not self.sketched:
            return SideInfo(packed, None)
        room, ranks = storage.scratch([self.sketched], "float32"), self._route.world_size
        return SideInfo(packed, *_ops.sketch_norm_(side_info=packed, true_norm=room, ranks=ranks))


def _all_reduce(packed: Tensor, sketch_bytes: int, channels: list[Channel]) -> Stages:
    """Paddle's own has one operation for a whole tensor, and an order of sums that we can't fix."""
    if not channels:
        return packed
    channel, size = in_this_mode(channels[0]), packed.shape[0]

    def combined(received: Tensor, size: int, sketch_bytes: int) -> Tensor:
        room = storage.scratch([size], "uint8")
        return _ops.combine_(received=received, side_info=room, sketch_bytes=sketch_bytes)[0]

    if channel.size == 2 and len(channels) == 1:
        return combined((yield channel.all_gather(packed)), size, sketch_bytes)
    size //= channel.size
    sketch_bytes -= channel.rank * size
    part = combined((yield channel.all_to_all(packed)), size, sketch_bytes)
    part = yield from _all_reduce(part, sketch_bytes, channels[1:])
    return (yield channel.all_gather(part))
