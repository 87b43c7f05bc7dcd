"""Says which rank owns which blocks of a tensor, and where the blocks lie among the packets.

A bucket's packets have a row for each owner. Among replicas, the blocks go to the owners in a round
robin. Under sharding stage 1, Fleet gives each tensor one owner, in whose row it lies.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paddle_ext._paddle import views
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import Index
from paddle_ext._shapes import matrix_columns
from paddle_ext.distributed._comm.mesh import Mesh
from paddle_ext.distributed._core.codec import BLOCK, DENSE, Encoding, blocks_of

# What a rank has yet to send to the owners, and what an owner has yet to send to all.
UP, DOWN = RESIDUALS = ("up_residual", "down_residual")
_FEWEST_TOKENS = 2**14
_LEAST_FILL = 0.9
# A rank's packets for this many elements take 35 KB, beside which a message's headers are small.
_WORTH_A_MESSAGE = 2**20


@dataclass(frozen=True)
class Shards:
    """A shard is the blocks that one replica owns. These are some of the `world_size` shards."""

    first: int
    count: int
    world_size: int

    @classmethod
    def of_node(cls, mesh: Mesh) -> Shards:
        """This rank encodes these on its node's behalf."""
        first = mesh.nodes * (mesh.within.rank if mesh.within else 0)
        return cls(first, mesh.nodes, mesh.world_size)

    @classmethod
    def owned(cls, mesh: Mesh) -> Shards:
        first = cls.of_node(mesh).first + (mesh.across.rank if mesh.across else 0)
        return cls(first, 1, mesh.world_size)

    def shape(self, numel: int) -> tuple[int, int, int]:
        """Returns the shape of a tensor's state in these shards."""
        return (self.count, -(-blocks_of(numel) // self.world_size), BLOCK)

    def take(self, whole: Array, first_shard: int) -> Array:
        padded = self._padded(whole.size)
        padded.reshape(-1)[: whole.size] = whole.reshape(-1)
        return padded[self._blocks(whole.size, first_shard)]

    def spread(self, part: Array, numel: int, first_shard: int) -> Array:
        """Returns the flat tensor that has `part` in these shards, and zeros elsewhere."""
        padded = self._padded(numel)
        padded[self._blocks(numel, first_shard)] = part
        return padded.reshape(-1)[:numel]

    def _blocks(self, numel: int, first_shard: int) -> Array:
        first = (self.first + np.arange(self.count) - first_shard) % self.world_size
        return first[:, None] + self.world_size * np.arange(self.shape(numel)[1])

    def _padded(self, numel: int) -> Array:
        return np.zeros((self.shape(numel)[1] * self.world_size, BLOCK), np.float32)


@dataclass(frozen=True)
class Placement:
    """It says how an entry travels, and so which state this rank holds for it."""

    encoding: Encoding
    mesh: Mesh
    # The shard of its first block.
    first_shard: int
    shape: tuple[int, ...]
    # The rank that updates it, if the mesh has a sharding group.
    owner: int = 0
    sketch_length: int = 64
    # Whether it is for an exchange that falls back to 4 bits, and so leaves no residual.
    falls_back: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        """It is 0 unless the tensor has row and column scales."""
        is_wanted = self.encoding.has_scales and self.encoding.codec != DENSE
        return matrix_columns(self.shape) if is_wanted else 0

    @property
    def tokens(self) -> int:
        """It is the length of a vocabulary matrix's longer axis, or else 0. Beside under a block's
        elements, one more byte for each token would cost too much."""
        if not (self.encoding.by_tokens and self.columns and len(self.shape) == 2):
            return 0
        width, tokens = sorted(self.shape)
        return tokens if width >= BLOCK and tokens >= _FEWEST_TOKENS else 0

    @property
    def _is_sent_to_owner(self) -> bool:
        return self.mesh.sharding is not None and self.owner != self.mesh.sharding.all.rank

    def residuals(self) -> tuple[str, ...]:
        # A sharded job needs that memory for a fallback's larger packets.
        if self.encoding.codec == DENSE or (self.falls_back and self._is_sent_to_owner):
            return ()
        if (sharding := self.mesh.sharding) and (self._is_sent_to_owner or not self.mesh.across):
            return (UP,) if sharding.is_counterpart(self.owner) else ()
        return RESIDUALS if self.mesh.encodes_mean or self.encoding.sends_direction else (UP,)

    def state_shapes(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Returns each state's shape and type."""
        # bfloat16 rounds far less than the codec, and a sharded job is short of memory.
        dtype = "bfloat16" if self._is_sent_to_owner else "float32"
        residuals = {name: (self.shape_of(name), dtype) for name in self.residuals()}
        return {"step": ((1,), "int64"), **residuals}

    def shape_of(self, name: str) -> tuple[int, ...]:
        shards = self._shards(name)
        return shards.shape(self.numel) if shards else self.shape

    def spread(self, name: str, held: Array) -> Array:
        """Returns this rank's state in the entry's shape, with zeros where other ranks hold it."""
        if shards := self._shards(name):
            held = shards.spread(held, self.numel, self.first_shard)
        return held.reshape(self.shape)

    def take(self, name: str, whole: Array) -> Array:
        shards = self._shards(name)
        return shards.take(whole, self.first_shard) if shards else whole

    def _shards(self, name: str) -> Shards | None:
        """Any state but the up residual is the owner's. None means the whole tensor."""
        if name != UP:
            return Shards.owned(self.mesh)
        return Shards.of_node(self.mesh) if self.mesh.within else None


def sketch_lengths(numels: Sequence[int], trainable: Sequence[int]) -> list[int]:
    """A short sketch gives a noisier norm, so it is only for a model of many small tensors. There
    full ones would add over 3% to the bytes, and the errors of many norms cancel in the whole."""
    if len(trainable) < 16 or sum(trainable) >= 2**15 * len(trainable):
        return [64] * len(numels)
    return [16 if numel < 2**12 else 32 if numel < 2**13 else 64 for numel in numels]


class Slots(NamedTuple):
    """Each block of some tensors has a slot for its packet."""

    numels: Index
    # The slot of each tensor's first block.
    first: Index
    # How many packets each owner's row has. An empty collective would crash Gloo.
    row_length: int


def round_robin(numels: Index, first_shards: Index, world_size: int) -> Slots:
    """Slot `s` lies in the row `s % world_size`. Each tensor starts in its own first shard, so its
    blocks keep their owners in any bucket."""
    taken = blocks = -(-numels // BLOCK)
    if world_size > 1:
        ends = np.concatenate([[0], (first_shards + blocks)[:-1]])
        taken = blocks + (first_shards - ends) % world_size
    end_slots = taken.cumsum()
    return Slots(numels, end_slots - blocks, max(1, -(-int(end_slots[-1]) // world_size)))


def by_owner(numels: Index, rows: Index) -> Slots:
    """Slot `s` lies in the row `s // row_length`. The tensors must be sorted by their rows, which
    are padded to one length, since Gloo needs that."""
    blocks = -(-numels // BLOCK)
    starts = blocks.cumsum() - blocks
    starts -= starts[rows.searchsorted(rows)]
    length = int((starts + blocks).max(initial=1))
    return Slots(numels, rows * length + starts, length)


def used_lengths(slots: Slots, row_count: int) -> Index:
    """Says how many packets each row from `by_owner` has before its padding."""
    lengths, (rows, starts) = np.zeros(row_count, np.int64), divmod(slots.first, slots.row_length)
    np.maximum.at(lengths, rows, starts + -(-slots.numels // BLOCK))
    return lengths


def are_even(lengths: Index) -> bool:
    """Such rows travel padded, in one collective. Whole tensors may leave them far from even, and
    Muon's sharder gives most ranks none."""
    return bool(lengths.mean() >= _LEAST_FILL * lengths.max())


def bucket_limit(numel: int, world_size: int, bucket_numel: int, parts: int) -> int:
    """Cuts a model into `parts` that can overlap, unless their messages would be too short."""
    if world_size == 1:
        return bucket_numel
    return min(bucket_numel, max(numel // parts, world_size * _WORTH_A_MESSAGE))


def cuts(numels: Index, limit: int) -> Iterator[slice]:
    """Yields runs of whole tensors, with at most `limit` elements unless one tensor has more."""
    ends, begin, before = numels.cumsum(), 0, 0
    while begin < len(numels):
        end = int(ends.searchsorted(max(before + limit, ends[begin]), "right"))
        yield slice(begin, end)
        begin, before = end, int(ends[end - 1])


def even_cuts(numels: Index, owners: Index, owner_count: int, least: int) -> Iterator[slice]:
    """Yields runs of at least so many elements that load all owners alike. In any other run, some
    nodes' links would stand idle. The last may be shorter, and is left out if it is uneven."""
    loads, total, longest, begin = Counter[int](), 0, 0, 0
    for end, (numel, owner) in enumerate(zip(numels.tolist(), owners.tolist(), strict=True)):
        is_enough = total >= least and total / owner_count >= _LEAST_FILL * longest
        # A tensor that about fits under the longest row takes the place of padding.
        if is_enough and loads[owner] + numel / 2 > longest:
            yield slice(begin, end)
            loads, total, longest, begin = Counter(), 0, 0, end
        loads[owner] += numel
        total, longest = total + numel, max(longest, loads[owner])
    if total / owner_count >= _LEAST_FILL * longest > 0:
        yield slice(begin, len(numels))


class Columns(NamedTuple):
    """A sharded job's bucket is the same stretch of every row, so that buckets add no padding."""

    begin: int
    end: int
    # Masks of the tensors whose first block it has, and of those whose last block it has.
    starting: Array
    ending: Array

    def of_row(self, packets: Tensor, row: int, used: int) -> Tensor:
        """Returns a view of the row's packets in this bucket, or of one if it has only padding."""
        _, length, width = packets.shape
        count = max(min(self.end, used) - self.begin, 1)
        return views.elements(packets, (row * length + self.begin) * width, [count, width])


def columns(slots: Slots, row_count: int, limit: int) -> Iterator[Columns]:
    """Cuts rows from `by_owner` into buckets of about `limit` elements, where some tensor ends."""
    starts = slots.first % slots.row_length
    ends = starts + -(-slots.numels // BLOCK)
    borders = np.unique([0, *ends, slots.row_length])
    for cut in cuts(np.diff(borders) * BLOCK * row_count, limit):
        begin, end = int(borders[cut.start]), int(borders[cut.stop])
        yield Columns(
            begin, end, (begin <= starts) & (starts < end), (begin < ends) & (ends <= end)
        )
