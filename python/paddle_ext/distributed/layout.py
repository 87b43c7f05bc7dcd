"""Which rank owns which block, and how tensors are grouped into buckets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from paddle_ext._modes import Array

BLOCK = 256
# A rank's packets for this many elements take 35 KB, beside which a message's headers are small.
_WORTH_A_MESSAGE = 2**20
_BUCKETS_TO_OVERLAP = 4


def blocks_of(numel: int) -> int:
    return -(-numel // BLOCK)


def masked_row_numel(shape: Sequence[int]) -> int:
    """The length of a matrix's rows, or 0 where no block holds parts of several."""
    return shape[1] if len(shape) == 2 and shape[0] > 1 and shape[1] % BLOCK else 0


@dataclass(frozen=True)
class Share:
    """The rows of a bucket that a rank reduces, out of `world_size`."""

    first_row: int
    rows: int
    world_size: int

    def shape(self, numel: int) -> tuple[int, int, int]:
        """The shape of a tensor's residual in this share."""
        return (self.rows, -(-blocks_of(numel) // self.world_size), BLOCK)

    def _blocks(self, numel: int, first_slot: int) -> Array:
        rows, turns, _ = self.shape(numel)
        first = (self.first_row + np.arange(rows) - first_slot) % self.world_size
        return first[:, None] + self.world_size * np.arange(turns)

    def _padded(self, numel: int) -> Array:
        return np.zeros((self.shape(numel)[1] * self.world_size, BLOCK), np.float32)

    def take(self, whole: Array, first_slot: int) -> Array:
        padded = self._padded(whole.size)
        padded.reshape(-1)[: whole.size] = whole.reshape(-1)
        return padded[self._blocks(whole.size, first_slot)]

    def spread(self, part: Array, numel: int, first_slot: int) -> Array:
        """The flat tensor that has `part` in this share, and zeros elsewhere."""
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

    def columns(self, world_size: int) -> int:
        # At least one, because an empty collective crashes Gloo.
        return max(1, -(-self.end_slot // world_size))

    def mask_offsets(self, row_numels: Sequence[int], world_size: int, packet: int) -> list[int]:
        """Where each tensor's masks start in a row of the bucket, and then where the last end."""
        offsets = [self.columns(world_size) * packet]
        for numel, width in zip(self.numels, row_numels, strict=True):
            rows = width and -(-BLOCK // width) + bool(BLOCK % width)
            offsets.append(offsets[-1] + -(-blocks_of(numel) // world_size) * -(-rows // 8))
        return offsets


def split(
    numels: Sequence[int], first_rows: Sequence[int], world_size: int, bucket_numel: int
) -> list[Bucket]:
    """Groups whole tensors. Each starts in its own row, so its blocks keep their owners."""
    if world_size > 1:
        share = max(sum(numels) // _BUCKETS_TO_OVERLAP, world_size * _WORTH_A_MESSAGE)
        bucket_numel = min(bucket_numel, share)
    buckets: list[Bucket] = []
    for position, (numel, row) in enumerate(zip(numels, first_rows, strict=True)):
        if not buckets or (numel and buckets[-1].numel + numel > bucket_numel):
            buckets.append(Bucket())
        bucket = buckets[-1]
        first_slot = bucket.end_slot + (row - bucket.end_slot) % world_size
        bucket.positions.append(position)
        bucket.numels.append(numel)
        bucket.first_slots.append(first_slot)
        bucket.end_slot = first_slot + blocks_of(numel)
        bucket.numel += numel
    return buckets
