"""Which shard a block lies in, and how tensors are grouped into buckets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from paddle_ext._paddle.modes import Array

BLOCK = 256
# The `bits` of a gradient that is not compressed.
DENSE = 32
CODEC_NAMES = {1: "binary", 2: "ternary", 4: "4-bit", DENSE: "dense"}
# A rank's packets for this many elements take 35 KB, beside which a message's headers are small.
_WORTH_A_MESSAGE = 2**20
_BUCKETS_TO_OVERLAP = 4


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
    positions: list[int] = field(default_factory=list)
    numels: list[int] = field(default_factory=list)
    first_slots: list[int] = field(default_factory=list)
    end_slot: int = 0
    numel: int = 0

    def shard_length(self, world_size: int) -> int:
        # At least one packet, because an empty collective crashes Gloo.
        return max(1, -(-self.end_slot // world_size))


def split(
    numels: Sequence[int], first_shards: Sequence[int], world_size: int, bucket_numel: int
) -> list[Bucket]:
    """Groups whole tensors. Each starts in its own shard, so its blocks keep their owners."""
    if world_size > 1:
        quarter = max(sum(numels) // _BUCKETS_TO_OVERLAP, world_size * _WORTH_A_MESSAGE)
        bucket_numel = min(bucket_numel, quarter)
    buckets: list[Bucket] = []
    for position, (numel, shard) in enumerate(zip(numels, first_shards, strict=True)):
        if not buckets or (numel and buckets[-1].numel + numel > bucket_numel):
            buckets.append(Bucket())
        bucket = buckets[-1]
        first_slot = bucket.end_slot + (shard - bucket.end_slot) % world_size
        bucket.positions.append(position)
        bucket.numels.append(numel)
        bucket.first_slots.append(first_slot)
        bucket.end_slot = first_slot + blocks_of(numel)
        bucket.numel += numel
    return buckets
