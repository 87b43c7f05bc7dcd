"""How a parameter's gradient travels, and which of its residuals this rank holds."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._paddle.modes import Array
from paddle_ext.distributed import layout
from paddle_ext.distributed.layout import DENSE, Shards
from paddle_ext.distributed.topology import Route

UP, DOWN = RESIDUALS = ("up_residual", "down_residual")
FORMAT_VERSION = 1
LAYOUT = "paddle_ext_layout"


@dataclass(frozen=True)
class Encoding:
    bits: int
    # Whether a matrix is sent in its units, as an update that divides by past gradients needs.
    units: bool = False
    # Whether a block's owner sends an update's direction down, in place of the mean gradient.
    sends_direction: bool = False


@dataclass(frozen=True)
class Placement:
    encoding: Encoding
    route: Route
    # Where the tensor's first block lies.
    first_shard: int
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def unit_columns(self) -> int:
        """0 if the tensor has no units."""
        wanted = self.encoding.units and self.encoding.bits != DENSE
        return layout.matrix_columns(self.shape) if wanted else 0

    def residuals(self) -> tuple[str, ...]:
        if self.encoding.bits == DENSE:
            return ()
        return RESIDUALS if self.route.has_down_leg or self.encoding.sends_direction else (UP,)

    def _shards(self, name: str) -> Shards | None:
        """Any state but the up residual is the owner's. None means the whole tensor."""
        if name != UP:
            return self.route.own_shard
        return self.route.node_shards if self.route.within else None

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


class Layout(NamedTuple):
    """Whose residuals a checkpoint holds. It is stored as an int32 tensor."""

    format_version: int
    world_size: int
    ranks_per_node: int
    shard: int
    # Of every tensor's first shard, which depends on the order of the parameters.
    digest: int

    @classmethod
    def of(cls, route: Route, placements: Iterable[Placement]) -> Layout:
        shards = np.array([placement.first_shard for placement in placements], "<i8")
        digest = zlib.crc32(shards.tobytes()) >> 8
        own = route.own_shard.first
        return cls(FORMAT_VERSION, route.world_size, route.ranks_per_node, own, digest)

    @classmethod
    def read(cls, state_dict: Mapping[str, Any], key: str) -> Layout:
        numbers = np.asarray(state_dict[key]).reshape(-1).tolist()
        if numbers[:1] != [FORMAT_VERSION] or len(numbers) != len(cls._fields):
            raise ValueError(
                f"The checkpoint's {key!r} is {numbers}, but this paddle-ext reads only format "
                f"version {FORMAT_VERSION}: upgrade it."
            )
        return cls(*numbers)


CONSOLIDATED = Layout(FORMAT_VERSION, 0, 0, 0, 0)
OTHER_RANKS_RESIDUALS = (
    "The checkpoint is another rank's, or from a job of another size, so this rank's residuals "
    "start from zero. That costs about one step's gradient. To resume exactly, save state_dict() "
    "on every rank."
)
