"""Takes buckets through encode, all-to-all, reduce and all-gather, several at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from paddle_ext import _modes, _ops
from paddle_ext._modes import Tensor
from paddle_ext.distributed.channel import Pending
from paddle_ext.distributed.layout import Bucket
from paddle_ext.distributed.program_channel import ProgramChannel
from paddle_ext.distributed.topology import Route


@dataclass(frozen=True)
class Codec:
    name: str
    packet_bytes: int
    encode: Callable[..., Any]
    reduce: Callable[..., Any]


DENSE = Codec("dense", 1024, _ops.dense_encode_, _ops.dense_reduce_)
BINARY = Codec("binary", 34, _ops.binary_encode_, _ops.binary_reduce_)
TERNARY = Codec("ternary", 66, _ops.ternary_encode_, _ops.ternary_reduce_)

# Yields each collective that it starts, and is sent the result.
Journey = Generator[Pending, Tensor, Any]
# Fills the packets of this rank's share, given the arguments of a reduce op that name the share.
Owner = Callable[..., Tensor]


@dataclass(frozen=True)
class Traffic:
    """Bytes that one rank sends."""

    across: int = 0
    within: int = 0
    # What a ring all-reduce of float32 would send in place of `across`.
    dense: int = 0

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(
            self.across + other.across, self.within + other.within, self.dense + other.dense
        )

    def __mul__(self, steps: int) -> Traffic:
        return Traffic(self.across * steps, self.within * steps, self.dense * steps)


@dataclass(frozen=True)
class Shipment:
    """A bucket with all that its exchange needs."""

    bucket: Bucket
    codec: Codec
    route: Route
    seed: int
    steps: list[Tensor]
    up_residuals: list[Tensor] | None
    down_residuals: list[Tensor] | None
    # For each tensor, the length of the rows that get masks, or 0.
    row_numels: list[int]

    @functools.cached_property
    def _mask_offsets(self) -> list[int]:
        world_size, packet = self.route.world_size, self.codec.packet_bytes
        return self.bucket.mask_offsets(self.row_numels, world_size, packet)

    def _columns(self, codec: Codec) -> int:
        if codec is DENSE:
            return self.bucket.columns(self.route.world_size)
        return -(-self._mask_offsets[-1] // codec.packet_bytes)

    def places(self, members: Sequence[int]) -> dict[str, Any]:
        """The arguments that tell an op where some of the bucket's tensors lie."""
        places = {"first_slot": self.bucket.first_slots}
        if any(self.row_numels):
            places |= {"row_numel": self.row_numels, "mask_offset": self._mask_offsets}
        chosen = {name: [values[i] for i in members] for name, values in places.items()}
        return chosen | {"step": [self.steps[i] for i in members], "seed": self.seed}

    @functools.cached_property
    def _all_places(self) -> dict[str, Any]:
        return self.places(range(len(self.steps)))

    def traffic(self) -> Traffic:
        nodes, per_node = self.route.nodes, self.route.ranks_per_node
        row, dense_row = (self._columns(c) * c.packet_bytes for c in (self.codec, DENSE))
        return Traffic(
            across=2 * (nodes - 1) * row,
            within=(per_node - 1) * nodes * (dense_row + row),
            dense=2 * (nodes - 1) * 4 * self.bucket.numel // self.route.world_size,
        )

    def travel(self, grads: list[Tensor], skip: Tensor | None, owner: Owner | None) -> Journey:
        """Returns packets that are the same on every rank: the mean gradient's, or what `owner`
        makes of it."""
        within, across = (
            channel if channel is None or _modes.is_dynamic() else ProgramChannel(channel)
            for channel in (self.route.within, self.route.across)
        )
        first = DENSE if within else self.codec
        packets, _ = first.encode(
            grad=grads,
            residual=None if within else self.up_residuals,
            packets=self._room(self.route.world_size, first),
            skip_update=skip,
            **self._all_places,
        )
        if within:
            received = yield within.all_to_all(packets)
            packets = self._mean(self.up_residuals, **self._share(received, True, skip))
        if across:
            packets = yield across.all_to_all(packets)
        if across or owner:
            reduce = owner or functools.partial(self._mean, self.down_residuals)
            packets = reduce(**self._share(packets, False, skip))
        if across:
            packets = yield across.all_gather(packets)
        if within:
            packets = yield within.all_gather(packets)
        return packets

    def _room(self, rows: int, codec: Codec) -> Tensor:
        return _modes.scratch([rows, self._columns(codec), codec.packet_bytes], "uint8")

    def _share(self, received: Tensor, in_node: bool, skip: Tensor | None) -> dict[str, Any]:
        share = self.route.node_share if in_node else self.route.own_share
        return {
            "received": received,
            "packets": self._room(share.rows, self.codec),
            "skip_update": skip,
            "first_row": share.first_row,
            "world_size": share.world_size,
        }

    def _mean(self, residuals: list[Tensor] | None, **share: Any) -> Tensor:
        numels = self.bucket.numels
        return self.codec.reduce(residual=residuals, numel=numels, **share, **self._all_places)[0]


def interleave(journeys: Iterable[Journey]) -> None:
    """Starts a journey, then moves each earlier one a stage on, so that work and travel overlap.

    The order never depends on timing, so all ranks start their collectives alike.
    """
    waiting = list(journeys)[::-1]
    under_way: list[tuple[Journey, Pending]] = []
    while waiting or under_way:
        if waiting:
            under_way.insert(0, (waiting.pop(), lambda: None))
        moved = []
        for journey, pending in under_way:
            try:
                moved.append((journey, journey.send(pending())))
            except StopIteration:
                continue
        under_way = moved
