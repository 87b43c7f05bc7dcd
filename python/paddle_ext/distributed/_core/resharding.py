"""Takes residuals into a checkpoint, and out of one into a job of any size.

A rank *holds* some blocks of a residual. *Spread*, they have the parameter's shape, with zeros
where other ranks hold it.
"""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._comm import consistency
from paddle_ext.distributed._comm.mesh import Mesh
from paddle_ext.distributed._comm.replicas import Replicas
from paddle_ext.distributed._comm.watchdog import Call
from paddle_ext.distributed._core import migrations
from paddle_ext.distributed._core.layout import DOWN, RESIDUALS, UP, Placement, Shards

LAYOUT = "paddle_ext_layout"
# Returns a saved array of one parameter, given its name and shape, or raises a ValueError.
Reader = Callable[[str, tuple[int, ...]], Array]


class Layout(NamedTuple):
    """It says whose residuals a checkpoint holds. It is stored as an int32 tensor."""

    format_version: int
    world_size: int
    ranks_per_node: int
    shard: int
    # Of every tensor's first shard, which depends on the order of the parameters.
    digest: int

    @classmethod
    def of(cls, mesh: Mesh, placements: Iterable[Placement]) -> Layout:
        """An expert's part counts by its size, which depends on the size of its group."""
        numbers = [x.numel if _is_in_other_group(x, mesh) else x.first_shard for x in placements]
        shards = np.array(numbers, "<i8")
        digest, own = zlib.crc32(shards.tobytes()) >> 8, Shards.owned(mesh).first
        if group := mesh.sharding:
            size, own = mesh.world_size * group.all.size, own * group.all.size + group.all.rank
            return cls(migrations.FORMAT, size, group.mesh.ranks_per_node, own, digest)
        return cls(migrations.FORMAT, mesh.world_size, mesh.ranks_per_node, own, digest)

    @classmethod
    def read(cls, state_dict: Mapping[str, Any], key: str) -> Layout:
        numbers = np.asarray(state_dict[key]).reshape(-1).tolist()
        migrations.check_readable(numbers, key)
        return cls(*numbers)

    def stored(self) -> Tensor | Array:
        return storage.from_host(np.array(self, np.int32))

    def matches(self, other: Layout) -> bool:
        """Says whether both are the same rank's, in like jobs."""
        return self[1:] == other[1:]

    def loads_whole_in(self, ours: Layout) -> bool:
        return self.world_size <= 1 or self.matches(ours)


def _is_in_other_group(placement: Placement, mesh: Mesh) -> bool:
    return placement.mesh.sharding not in (None, mesh.sharding)


CONSOLIDATED = Layout(migrations.FORMAT, 0, 0, 0, 0)


def warn_of_other_ranks() -> None:
    warnings.warn(
        "The checkpoint is another rank's, or from a job of another size, so this rank's residuals "
        "start from zero. That costs about one step's gradient. To resume exactly, save "
        "state_dict() on every rank.",
        stacklevel=3,
    )


def spread(placement: Placement, state: Mapping[str, Tensor], name: str) -> Array:
    if name not in state:
        return np.zeros(placement.shape, np.float32)
    return placement.spread(name, storage.read(state[name]))


def consolidated(
    replicas: Replicas, placement: Placement, state: Mapping[str, Tensor], names: Iterable[str]
) -> dict[str, Array]:
    """All ranks call this, and get what stands for all their state of these names, spread."""
    parts = {name: spread(placement, state, name) for name in names}
    if UP in parts:
        # Every node will owe the whole up residual, so that their mean does.
        parts[UP] = parts[UP] / placement.mesh.nodes
    # Where both residuals are parts of the gradient, one can carry the other.
    if DOWN in parts and not placement.encoding.sends_direction:
        parts[UP] = parts[UP] + parts.pop(DOWN)
    # Arithmetic turns an array of no dimensions into a number.
    parts = {name: np.asarray(part) for name, part in parts.items()}
    # The ranks agree on step counts, but not on which unused state they have made.
    has_stepped = placement.mesh.across and storage.read(state["step"]).item()
    channel = replicas.peers.replicas if has_stepped else None
    return consistency.totals(channel, Call.CONSOLIDATE, parts)


def read_spread(read: Reader, name: str, placement: Placement, theirs: Layout) -> Array:
    """Reads state that was saved as it was held, by this rank or by a single process."""
    if theirs.world_size == 1:
        placement = replace(placement, mesh=Mesh(), first_shard=0)
    return placement.spread(name, read(name, placement.shape_of(name)))


def saved_residuals(
    read: Reader, has_down: bool, placement: Placement, theirs: Layout, are_spread: bool
) -> dict[str, Array]:
    """Spreads those of a checkpoint that loads whole. `placement` has the encoding it had."""
    if not (names := placement.residuals()):
        return {}
    needs_down = are_spread or placement.encoding.sends_direction
    needs_down |= DOWN in names and theirs.world_size > 1
    if theirs.matches(CONSOLIDATED):
        needs_down, are_spread = False, True
    return {
        name: read(name, placement.shape)
        if are_spread
        else read_spread(read, name, placement, theirs)
        for name in (RESIDUALS if has_down or needs_down else [UP])
    }


def held(owed: Mapping[str, Array], placement: Placement, theirs: Layout) -> dict[str, Array]:
    """Takes this rank's residuals from spread ones, which are both parts of the gradient."""
    owed = dict(owed)
    keeps_down = placement.mesh.encodes_mean and not placement.encoding.sends_direction
    if DOWN in owed and not (keeps_down and theirs.world_size > 1):
        # Only this rank's node will send it, so it must count for all nodes.
        nodes = theirs.world_size // theirs.ranks_per_node
        owed[UP] = owed[UP] + nodes * owed.pop(DOWN)
    return {name: placement.take(name, np.asarray(x, np.float32)) for name, x in owed.items()}
