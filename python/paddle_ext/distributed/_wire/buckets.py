"""Groups tensors into buckets, and gives each block its slot in one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._wire.codec import BLOCK
from paddle_ext.distributed._wire.ownership import RESIDUALS, Placement

# A rank's packets for this many elements take 35 KB, beside which a message's headers are small.
_WORTH_A_MESSAGE = 2**20


class Table:
    """What is known of an exchange's tensors, by columns, so that a plan picks rows at once."""

    def __init__(
        self,
        placements: Sequence[Placement],
        states: Sequence[Mapping[str, Tensor]],
        is_shared: Sequence[bool],
    ) -> None:
        self.placements, self.is_shared = placements, np.array(is_shared, bool)
        rows = [(one.numel, one.first_shard, one.unit_columns, one.tokens) for one in placements]
        columns = np.array(rows, np.int64).reshape(-1, 4).T
        self.numels, self.first_shards, self.columns, self.tokens = columns
        # A matrix has a code for each row, each column and each token.
        units = np.where(self.columns, self.columns + self.numels // self.columns.clip(1), 0)
        self.codes = units + self.tokens
        self.narrows = np.array([one.encoding.narrows for one in placements], bool)
        self.sums = np.array([one.sums for one in placements], np.int64)
        # A step count stands in for a residual that a tensor lacks, and is never picked.
        self.state = {
            name: TensorList(state.get(name, state["step"]) for state in states)
            for name in ("step", *RESIDUALS)
        }
        kinds: dict[object, int] = {}
        numbers = [kinds.setdefault((one.encoding, one.route), len(kinds)) for one in placements]
        self._kinds, self._kind_count = np.array(numbers, np.int64), len(kinds)

    def by_kind(self, index: Index) -> Iterator[Index]:
        """The positions in `index` of each set of tensors that can share a bucket."""
        if self._kind_count == 1 and len(index):
            yield np.arange(len(index))
            return
        kinds = self._kinds[index]
        for kind in dict.fromkeys(kinds.tolist()):
            yield (kinds == kind).nonzero()[0]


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


def side_by_side(numels: Index, rows: Index) -> tuple[Index, int]:
    """For tensors sorted by their rows of packets: their first slots, and a row's length."""
    blocks = (numels + BLOCK - 1) // BLOCK
    starts = blocks.cumsum() - blocks
    starts -= starts[rows.searchsorted(rows)]
    length = int((starts + blocks).max(initial=1))
    return rows * length + starts, length


def bucket_of(positions: Index, numels: Index, first_shards: Index, world_size: int) -> Bucket:
    """Each tensor starts in its own shard, so its blocks keep their owners in any bucket."""
    slots = blocks = (numels + BLOCK - 1) // BLOCK
    if world_size > 1:
        ends = np.concatenate([[0], (first_shards + blocks)[:-1]])
        slots = blocks + (first_shards - ends) % world_size
    end_slots = slots.cumsum()
    return Bucket(positions, numels, end_slots - blocks, int(end_slots[-1]), int(numels.sum()))
