"""Which rank owns which blocks of a tensor, and so which of its residuals it holds.

Among replicas, the blocks are dealt out in turn. Under sharding, Fleet gives a tensor one owner.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_ext._paddle.modes import Array
from paddle_ext.distributed._ranks.topology import Route
from paddle_ext.distributed._wire.codec import BLOCK, DENSE, Encoding, blocks_of

UP, DOWN = RESIDUALS = ("up_residual", "down_residual")
_FEWEST_TOKENS = 2**14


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

    @classmethod
    def of_node(cls, route: Route) -> Shards:
        """What this rank encodes on its node's behalf."""
        first = route.nodes * (route.within.rank if route.within else 0)
        return cls(first, route.nodes, route.world_size)

    @classmethod
    def owned(cls, route: Route) -> Shards:
        first = cls.of_node(route).first + (route.across.rank if route.across else 0)
        return cls(first, 1, route.world_size)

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


@dataclass(frozen=True)
class Placement:
    encoding: Encoding
    route: Route
    # Where the tensor's first block lies.
    first_shard: int
    shape: tuple[int, ...]
    # The rank of its sharding group that updates it, if the route has owners.
    owner: int = 0
    # The length of its sketch.
    sums: int = 64
    # Whether it is for a careful exchange, which leaves no residual.
    is_careful: bool = False

    @property
    def is_sent_to_owner(self) -> bool:
        return self.route.owners is not None and self.owner != self.route.owners.all.rank

    @property
    def residual_type(self) -> str:
        """bfloat16 rounds far less than the codec, and a sharded job is short of memory."""
        return "bfloat16" if self.is_sent_to_owner else "float32"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def unit_columns(self) -> int:
        """0 if the tensor has no units."""
        wanted = self.encoding.units and self.encoding.codec != DENSE
        return matrix_columns(self.shape) if wanted else 0

    @property
    def tokens(self) -> int:
        """The length of a vocabulary matrix's longer axis, or else 0. Beside under a block's
        elements, one more byte for each token would cost too much."""
        if not (self.encoding.by_tokens and self.unit_columns and len(self.shape) == 2):
            return 0
        width, tokens = sorted(self.shape)
        return tokens if width >= BLOCK and tokens >= _FEWEST_TOKENS else 0

    def residuals(self) -> tuple[str, ...]:
        # A sharded job needs that memory for a careful exchange's larger packets.
        if self.encoding.codec == DENSE or (self.is_careful and self.is_sent_to_owner):
            return ()
        if (owners := self.route.owners) and (self.is_sent_to_owner or not self.route.across):
            return (UP,) if owners.is_counterpart(self.owner) else ()
        return RESIDUALS if self.route.has_down_leg or self.encoding.sends_direction else (UP,)

    def _shards(self, name: str) -> Shards | None:
        """Any state but the up residual is the owner's. None means the whole tensor."""
        if name != UP:
            return Shards.owned(self.route)
        return Shards.of_node(self.route) if self.route.within else None

    def shape_of(self, name: str) -> tuple[int, ...]:
        shards = self._shards(name)
        return shards.shape(self.numel) if shards else self.shape

    def spread(self, name: str, held: Array) -> Array:
        """This rank's state in the parameter's shape, with zeros where other ranks hold it."""
        if shards := self._shards(name):
            held = shards.spread(held, self.numel, self.first_shard)
        return held.reshape(self.shape)

    def take(self, name: str, whole: Array) -> Array:
        shards = self._shards(name)
        return shards.take(whole, self.first_shard) if shards else whole
