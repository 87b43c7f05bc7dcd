"""Which shard a block lies in, and how tensors are grouped into buckets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_ext._paddle.modes import Array
from paddle_ext._paddle.tensor_list import Index

BLOCK = 256
# The `bits` of a gradient that is not compressed.
DENSE = 32
CODEC_NAMES = {1: "binary", 2: "ternary", 4: "4-bit", DENSE: "dense"}
# A rank's packets for this many elements take 35 KB, beside which a message's headers are small.
_WORTH_A_MESSAGE = 2**20


def blocks_of(numel: int) -> int:
    return -(-numel // BLOCK)


def packet_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + (0 if bits == DENSE else 2)


def matrix_columns(shape: Sequence[int]) -> int:
    """A tensor is a matrix of its first axis by the rest, leading 1s aside. 0 for a vector."""
    axes = list(itertools.dropwhile(lambda size: size == 1, shape))
    return math.prod(axes[1:]) if len(axes) > 1 and axes[0] else 0


@dataclass(frozen=True)
class Shards:
    """Some of a bucket's `world_size` shards."""

    first: int
    count: int
    world_size: int

    def shape(self, numel: int) -> tuple[int, int, int]:
        """The shape of a tensor's state in these shards."""
        return (self.count, -(-blocks_of(numel) // self.world_size), BLOCK)

    def _blocks(self, numel: int, first_slot: int) -> Array:
        first = (self.first + np.arange(self.count) - first_slot) % self.world_size
        return first[:, None] + self.world_size * np.arange(self.shape(numel)[1])

    def _padded(self, numel: int) -> Array:
        return np.zeros((self.shape(numel)[1] * self.world_size, BLOCK), np.float32)

    def take(self, whole: Array, first_slot: int) -> Array:
        padded = self._padded(whole.size)
        padded.reshape(-1)[: whole.size] = whole.reshape(-1)
        return padded[self._blocks(whole.size, first_slot)]

    def spread(self, part: Array, numel: int, first_slot: int) -> Array:
        """The flat tensor that has `part` in these shards, and zeros elsewhere."""
        padded = self._padded(numel)
        padded[self._blocks(numel, first_slot)] = part
        return padded.reshape(-1)[:numel]


@dataclass
class Bucket:
    # Where each tensor stands in the list that was split.
    positions: Index
    numels: Index
    first_slots: Index
    end_slot: int
    numel: int

    def shard_length(self, world_size: int) -> int:
        # At least one packet, because an empty collective crashes Gloo.
        return max(1, -(-self.end_slot // world_size))


def bucket_limit(numel: int, world_size: int, bucket_numel: int, parts: int) -> int:
    """Cuts a model into `parts` that can overlap, unless their messages would be too short."""
    if world_size == 1:
        return bucket_numel
    return min(bucket_numel, max(numel // parts, world_size * _WORTH_A_MESSAGE))


def cuts(numels: Index, limit: int) -> Iterator[slice]:
    """Runs of whole tensors, each with at most `limit` elements unless one tensor has more."""
    ends, begin, before = numels.cumsum(), 0, 0
    while begin < len(numels):
        end = int(ends.searchsorted(max(before + limit, ends[begin]), "right"))
        yield slice(begin, end)
        begin, before = end, int(ends[end - 1])


def bucket_of(positions: Index, numels: Index, first_shards: Index, world_size: int) -> Bucket:
    """Each tensor starts in its own shard, so its blocks keep their owners in any bucket."""
    slots = blocks = (numels + BLOCK - 1) // BLOCK
    if world_size > 1:
        ends = np.concatenate([[0], (first_shards + blocks)[:-1]])
        slots = blocks + (first_shards - ends) % world_size
    end_slots = slots.cumsum()
    return Bucket(positions, numels, end_slots - blocks, int(end_slots[-1]), int(numels.sum()))
