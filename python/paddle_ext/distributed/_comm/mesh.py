"""Which ranks exchange gradients, and how they sit on nodes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist

from paddle_ext._paddle import fleet, process_groups
from paddle_ext.distributed._comm import addresses, groups
from paddle_ext.distributed._comm.channel import Channel
from paddle_ext.distributed._comm.groups import open_channel


@dataclass(frozen=True)
class Mesh:
    """Packets travel over these channels. With none, they stay on this rank."""

    # This one is compressed. On one node, it joins all ranks.
    across: Channel | None = None
    # This one is dense, among the ranks of one node out of several.
    within: Channel | None = None
    # Whether its groups were made for it alone.
    is_private: bool = False
    # Where stage 1 is compressed, a gradient first goes to its owner in this group.
    sharding: ShardingGroup | None = None

    @property
    def nodes(self) -> int:
        return self.across.size if self.across else 1

    @property
    def ranks_per_node(self) -> int:
        return self.within.size if self.within else 1

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def gpu(self) -> Any:
        """It is None unless the packets travel between GPUs."""
        return self.across.device if self.across and self.across.is_on_gpu else None

    @property
    def outermost(self) -> Mesh:
        """A gradient first crosses between the nodes on this mesh."""
        return self.sharding.mesh if self.sharding else self

    @property
    def encodes_mean(self) -> bool:
        """Two nodes just swap their packets, for the same bytes, and so encode only once."""
        return self.nodes > 2

    def close(self) -> None:
        if self.is_private:
            for channel in filter(None, (self.across, self.within)):
                groups.close(channel)
        if self.sharding:
            self.sharding.mesh.close()

    def keep(self) -> None:
        """A program names its groups by id, and may outlive its optimizer."""
        _in_programs.add(self)


_in_programs: set[Mesh] = set()
# It has the node of each rank of a hybrid job.
_nodes: list[str] = []


@dataclass(frozen=True)
class ShardingGroup:
    """An owner goes by its rank in this group, and a node's owners are consecutive."""

    all: Channel
    mesh: Mesh

    def node_of(self, owner: int) -> int:
        return owner // self.mesh.ranks_per_node

    def place_in_node(self, owner: int) -> int:
        return owner % self.mesh.ranks_per_node

    def is_counterpart(self, owner: int) -> bool:
        """Says whether this rank sends its node's packets to that owner, on another node."""
        own = self.all.rank
        return owner != own and self.place_in_node(owner) == self.place_in_node(own)


@dataclass(frozen=True)
class Peers:
    """This rank works with these others."""

    # The ranks that hold the same parameters, if there are others.
    replicas: Channel | None = None
    # The ranks that take or skip a step together: in a hybrid job, all of them.
    voters: Channel | None = None

    @property
    def replica_ranks(self) -> list[int] | None:
        return list(self.replicas.group.ranks) if self.replicas else None

    def replica_places(self) -> list[int]:
        """Says where the replicas stand among the voters."""
        if self.voters is None:
            return [0]
        ranks = self.replica_ranks or [dist.get_rank()]
        return [self.voters.group.ranks.index(rank) for rank in ranks]


def check_group(group: Any) -> None:
    if group is not None and not isinstance(group, process_groups.Group):
        raise TypeError(f"group must be a paddle.distributed Group, but is {group!r}.")
    if group is not None and dist.get_rank() not in group.ranks:
        raise ValueError(f"group has the ranks {group.ranks}, but this is rank {dist.get_rank()}.")


def batch_group(group: Any) -> Any:
    """Returns the ranks whose examples make up one batch, or None if this is the only one."""
    if dist.get_world_size() == 1:
        return None
    group = group or fleet.batch_group() or process_groups.world()
    return group if group.nranks > 1 else None


def spans_nodes(group: Any) -> bool:
    """All ranks of the job call this, each with its own group. Says whether any group does."""
    world = open_channel(process_groups.world())
    _nodes[:] = world.gather_json(_node())
    return any(world.gather_json(len({_nodes[rank] for rank in group.ranks}) > 1))


def crosses_nodes(ranks: Sequence[int]) -> bool:
    """Says whether traffic among these ranks of a hybrid job uses the links that we compress."""
    return len(set(_nodes)) <= 1 or len({_nodes[rank] for rank in ranks}) > 1


def compresses_sharding() -> bool:
    """All ranks call this. A sharding group inside one of several nodes stays dense."""
    if not fleet.is_sharded():
        return False
    return spans_nodes(fleet.sharding_group()) or len(set(_nodes)) == 1


def find_peers(group: Any, is_sharded: bool = False, all_vote: bool = False) -> Peers:
    """Where the sharding is compressed, its ranks count among the replicas."""
    if dist.get_world_size() == 1:
        return Peers()
    world, hybrid = process_groups.world(), fleet.data_parallel_group()
    if is_sharded:
        voters = open_channel(world)
        if hybrid.nranks * fleet.sharding_group().nranks == world.nranks:
            return Peers(voters, voters)
        if hybrid.nranks == 1:
            return Peers(open_channel(fleet.sharding_group()), voters)
        return Peers(groups.join(voters, fleet.replica_ranks(), shared=True), voters)
    if hybrid is not None and hybrid.nranks == world.nranks:
        hybrid = None
    group = group or hybrid or world
    replicas = open_channel(group) if group.nranks > 1 else None
    if not (all_vote or (hybrid and group.ranks == hybrid.ranks)):
        return Peers(replicas, replicas)
    voters = open_channel(world)
    _nodes[:] = voters.gather_json(_node())
    return Peers(replicas, voters)


def find_sharded_mesh(ranks_per_node: int | None, shared: bool) -> Mesh:
    """All ranks call this. From its owner, a gradient goes to the replicas in one level."""
    sharding, data = open_channel(fleet.sharding_group()), fleet.data_parallel_group()
    group = ShardingGroup(sharding, find_mesh(sharding, ranks_per_node, shared))
    if across := open_channel(data) if data.nranks > 1 else None:
        across.connect()
    return Mesh(across, sharding=group)


def find_group_mesh(owners: Channel, ranks_per_node: int | None, shared: bool) -> Mesh:
    """All ranks of a group of experts call this. They sit on the nodes of their sharding group."""
    node = _own_node(open_channel(fleet.sharding_group()), ranks_per_node)
    return Mesh(sharding=ShardingGroup(owners, _by_nodes(owners, node, shared)))


def find_mesh(replicas: Channel | None, ranks_per_node: int | None, shared: bool = True) -> Mesh:
    """All replicas call this, once they agree on `ranks_per_node`. Unless its groups are `shared`,
    the mesh must be closed."""
    if replicas is None:
        return Mesh()
    return _by_nodes(replicas, _own_node(replicas, ranks_per_node), shared)


def _own_node(replicas: Channel, ranks_per_node: int | None) -> str:
    if ranks_per_node is None:
        return _node()
    if replicas.size % ranks_per_node:
        raise ValueError(
            f"ranks_per_node is {ranks_per_node}, which does not divide the group's "
            f"{replicas.size} ranks."
        )
    return str(replicas.rank // ranks_per_node)


def _by_nodes(replicas: Channel, node: str, shared: bool) -> Mesh:
    members: dict[str, list[int]] = {}
    for rank, name in enumerate(replicas.gather_json(node)):
        members.setdefault(name, []).append(rank)
    sizes = {len(ranks) for ranks in members.values()}
    if len(sizes) > 1:
        warnings.warn(
            f"The nodes have unequal numbers of ranks ({sorted(sizes)}), so every rank sends its "
            "own packets between nodes.",
            stacklevel=2,
        )
    if len(sizes) > 1 or len(members) in (1, replicas.size):
        replicas.connect()
        return Mesh(replicas)
    local_rank = members[node].index(replicas.rank)
    counterparts = [ranks[local_rank] for ranks in members.values()]
    within = _join(replicas, members[node], shared)
    return Mesh(_join(replicas, counterparts, shared), within, not shared)


def _join(parent: Channel, members: list[int], shared: bool) -> Channel:
    """It connects at once, since later the ranks might reach two new groups in two orders."""
    channel = groups.join(parent, members, shared)
    channel.connect()
    return channel


def _node() -> str:
    local_rank = int(os.environ.get("PADDLE_LOCAL_RANK", dist.get_rank()))
    return f"{addresses.launcher_host()} {dist.get_rank() - local_rank}"


def private_copy(mesh: Mesh) -> Mesh:
    """All ranks make the same mesh again, in groups that no other collectives use.

    Those may run in a backward pass too, and in another order against ours on each rank.
    """
    if mesh.is_private:
        return mesh
    across, within = (
        channel and _join(channel, list(range(channel.size)), shared=False)
        for channel in (mesh.across, mesh.within)
    )
    group = mesh.sharding and ShardingGroup(mesh.sharding.all, private_copy(mesh.sharding.mesh))
    return Mesh(across, within, is_private=True, sharding=group)
