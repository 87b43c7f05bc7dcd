"""Moves several buckets through a mesh's collectives, so that computing and travel overlap."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._comm.channel import Channel, Pending
from paddle_ext.distributed._comm.mesh import Mesh
from paddle_ext.distributed._comm.program import ProgramChannel
from paddle_ext.distributed._stats import Counters

# A generator that yields each collective that it starts, and is sent the result.
Stages = Generator[Pending, Tensor, Any]


class Link:
    """A link runs a channel's collectives in any mode, and counts their bytes.

    It carries uint8 tensors, unless a call gives another `item_bytes`.
    """

    def __init__(self, channel: Channel, counters: Counters, is_within: bool = False) -> None:
        self._channel, self._counters, self._is_within = channel, counters, is_within
        self.size, self.rank = channel.size, channel.rank

    def all_to_all(self, tensor: Tensor, item_bytes: int = 1) -> Pending:
        self._count(math.prod(tensor.shape) // self.size * item_bytes)
        return self._in_this_mode().all_to_all(tensor)

    def all_to_all_uneven(self, parts: Sequence[Tensor]) -> Pending:
        others = [part for rank, part in enumerate(parts) if rank != self.rank]
        self._counters.count_sent(sum(math.prod(part.shape) for part in others), self._is_within)
        return self._channel.all_to_all_uneven(parts)

    def all_gather(self, tensor: Tensor, item_bytes: int = 1) -> Pending:
        self._count(math.prod(tensor.shape) * item_bytes)
        return self._in_this_mode().all_gather(tensor)

    def sum_at(self, root: int, tensor: Tensor) -> Pending:
        share = tensor.size * tensor.element_size() // self.size
        # Gloo first scatters the sums over all ranks, and then gathers them at the root.
        self._count(share if self._channel.is_on_gpu else share + share // self.size)
        return self._channel.sum_at(root, tensor)

    def spread_from(self, root: int, tensor: Tensor) -> Pending:
        self._count(tensor.size * tensor.element_size() // self.size)
        return self._channel.spread_from(root, tensor)

    def _in_this_mode(self) -> Channel | ProgramChannel:
        return self._channel if modes.is_dynamic() else ProgramChannel(self._channel)

    def _count(self, bytes_to_each: int) -> None:
        self._counters.count_sent((self.size - 1) * bytes_to_each, self._is_within)


class Links:
    """A mesh has a link for each of its levels."""

    def __init__(self, mesh: Mesh, counters: Counters) -> None:
        self.within = mesh.within and Link(mesh.within, counters, is_within=True)
        self.across = mesh.across and Link(mesh.across, counters)
        # From the inside out.
        self.levels = [link for link in (self.within, self.across) if link]

    def all_gather(self, shard: Tensor, item_bytes: int = 1) -> Stages:
        """Returns all owners' shards, in order."""
        for link in reversed(self.levels):
            shard = yield link.all_gather(shard, item_bytes)
        return shard

    def all_to_all(self, whole: Tensor, item_bytes: int) -> Stages:
        """Returns this rank's shard of every rank's flat tensor."""
        if self.within and self.across:
            whole = yield self.within.all_to_all(whole, item_bytes)
            whole = whole.reshape([self.within.size, self.across.size, -1])
            whole = whole.transpose([1, 0, 2]).flatten()
        return (yield self.across.all_to_all(whole, item_bytes)) if self.across else whole


def run(stages: Stages, counters: Counters) -> Any:
    """Runs one generator to its end, and returns its result."""
    return Pipeline([stages], counters).result(0)


class Pipeline:
    """It starts a bucket, then moves each earlier one a stage on, and so on. That never depends
    on timing, so all ranks start their collectives alike."""

    def __init__(self, buckets: Sequence[Stages], counters: Counters) -> None:
        self._buckets, self._counters = buckets, counters
        # By the number of each bucket that has ended.
        self._results: dict[int, Any] = {}
        self._ready = 0
        self._moves = self._all_moves()
        self._can_move: Callable[[], bool] | None = lambda: True

    def can_advance(self, ready: int) -> bool:
        """Says whether a move needs no waiting, now that so many buckets may start."""
        self._ready = ready
        return self._can_move is not None and self._can_move()

    def advance(self) -> None:
        """Goes as far as it can without waiting."""
        while self.can_advance(self._ready):
            self._can_move = next(self._moves, None)

    def result(self, number: int) -> Any:
        """Waits for a bucket to end, and returns what its stages return. The later ones go on."""
        while number not in self._results:
            self._can_move = next(self._moves, None)
        self._ready = len(self._buckets)
        self.advance()
        return self._results[number]

    def finish(self) -> list[Any]:
        return list(map(self.result, range(len(self._buckets))))

    def _may_start(self, number: int) -> bool:
        return number < self._ready

    def _all_moves(self) -> Iterator[Callable[[], bool]]:
        """Yields, before each move, a test of whether it can be made at once."""
        under_way: list[tuple[int, Pending | None]] = []
        started = 0
        while started < len(self._buckets) or under_way:
            if started < len(self._buckets):
                yield functools.partial(self._may_start, started)
                under_way.insert(0, (started, None))
                started += 1
            moved: list[tuple[int, Pending | None]] = []
            for number, pending in under_way:
                arrived = None
                if pending:
                    yield pending.is_done
                    with self._counters.timing("wait"):
                        arrived = pending()
                try:
                    moved.append((number, self._buckets[number].send(arrived)))
                except StopIteration as end:
                    self._results[number] = end.value
            under_way = moved
