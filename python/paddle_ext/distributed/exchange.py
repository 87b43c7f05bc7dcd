"""Takes buckets through encode, all-to-all, reduce and all-gather, several at a time."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

from paddle_ext import _modes, _ops
from paddle_ext._modes import Tensor
from paddle_ext.distributed.channel import Pending
from paddle_ext.distributed.layout import Bucket, Share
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

    @property
    def _columns(self) -> int:
        # At least one, because an empty collective crashes Gloo.
        return max(1, -(-self.bucket.end_slot // self.route.world_size))

    def traffic(self) -> Traffic:
        nodes, per_node = self.route.nodes, self.route.ranks_per_node
        row = self._columns * self.codec.packet_bytes
        dense_row = self._columns * DENSE.packet_bytes
        return Traffic(
            across=2 * (nodes - 1) * row,
            within=(per_node - 1) * nodes * (dense_row + row),
            dense=2 * (nodes - 1) * 4 * self.bucket.numel // self.route.world_size,
        )

    def travel(self, grads: list[Tensor], skip: Tensor | None) -> Journey:
        """Returns the packets of the mean gradient, the same on every rank."""
        within, across = (
            channel if channel is None or _modes.is_dynamic() else ProgramChannel(channel)
            for channel in (self.route.within, self.route.across)
        )
        first = DENSE if within else self.codec
        packets, _ = first.encode(
            grad=grads,
            residual=None if within else self.up_residuals,
            step=self.steps,
            packets=self._room(self.route.world_size, first),
            skip_update=skip,
            first_slot=self.bucket.first_slots,
            seed=self.seed,
        )
        if within:
            received = yield within.all_to_all(packets)
            packets = self._reduce(received, self.route.node_share, self.up_residuals, skip)
        if across:
            received = yield across.all_to_all(packets)
            packets = self._reduce(received, self.route.own_share, self.down_residuals, skip)
            packets = yield across.all_gather(packets)
        if within:
            packets = yield within.all_gather(packets)
        return packets

    def _room(self, rows: int, codec: Codec) -> Tensor:
        return _modes.scratch([rows, self._columns, codec.packet_bytes], "uint8")

    def _reduce(
        self, received: Tensor, share: Share, residuals: list[Tensor] | None, skip: Tensor | None
    ) -> Tensor:
        packets, _ = self.codec.reduce(
            received=received,
            residual=residuals,
            step=self.steps,
            packets=self._room(share.rows, self.codec),
            skip_update=skip,
            first_slot=self.bucket.first_slots,
            numel=self.bucket.numels,
            first_row=share.first_row,
            world_size=share.world_size,
            seed=self.seed,
        )
        return packets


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
