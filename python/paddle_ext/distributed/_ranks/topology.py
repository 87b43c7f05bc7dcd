"""Which ranks exchange gradients, and how they sit on nodes."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist

from paddle_ext._paddle import fleet, process_groups
from paddle_ext.distributed._ranks import groups
from paddle_ext.distributed._ranks.channel import Channel
from paddle_ext.distributed._ranks.groups import open_channel


@dataclass(frozen=True)
class Route:
    """The channels that packets take. With neither, they stay on this rank."""

    # Compressed. On one node, it joins all ranks.
    across: Channel | None = None
    # Dense, among the ranks of one node out of several.
    within: Channel | None = None
    # Whether its groups were made for it alone.
    is_private: bool = False
    # In a job that compresses its sharding: the way to the owners, which a gradient takes first.
    owners: Owners | None = None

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
        """The one that its packets travel between, or None."""
        return self.across.device if self.across and self.across.is_on_gpu else None

    @property
    def outermost(self) -> Route:
        """The one that crosses between the nodes first."""
        return self.owners.route if self.owners else self

    @property
    def has_down_leg(self) -> bool:
        """Two nodes swap their packets, for the same bytes, and so encode only once."""
        return self.nodes > 2

    def close(self) -> None:
        for channel in filter(None, (self.across, self.within)) if self.is_private else ():
            groups.close(channel)
        if self.owners:
            self.owners.route.close()

    def keep(self) -> None:
        """For a program, which names its groups by id and may outlive its optimizer."""
        _in_programs.add(self)


_in_programs: set[Route] = set()


@dataclass(frozen=True)
class Owners:
    """A sharding group. An owner goes by its rank in it, and a node's owners are consecutive."""

    all: Channel
    route: Route

    def node_of(self, owner: int) -> int:
        return owner // self.route.ranks_per_node

    def place_in_node(self, owner: int) -> int:
        return owner % self.route.ranks_per_node

    def is_counterpart(self, owner: int) -> bool:
        """Whether this rank sends its node's packets to that owner, which is on another node."""
        own = self.all.rank
        return owner != own and self.place_in_node(owner) == self.place_in_node(own)


@dataclass(frozen=True)
class Peers:
    """The ranks that this one works with."""

    # The ranks that hold the same parameters, if there are others.
    replicas: Channel | None
    # The ranks that take or skip a step together: in a hybrid job, all of them.
    voters: Channel | None

    @property
    def replica_ranks(self) -> list[int] | None:
        return list(self.replicas.group.ranks) if self.replicas else None

    def replica_places(self) -> list[int]:
        """Where the replicas stand among the voters."""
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
    """The ranks whose examples make up one batch, or None if this is the only one."""
    if dist.get_world_size() == 1:
        return None
    group = group or fleet.batch_group() or process_groups.world()
    return group if group.nranks > 1 else None


def compresses_sharding() -> bool:
    """Collective. A sharding group inside one of several nodes has a fast link, and stays dense."""
    if not fleet.is_sharded():
        return False
    nodes = open_channel(process_groups.world()).gather_json(_node())
    spans = (len({nodes[rank] for rank in ranks}) > 1 for ranks in fleet.sharding_groups())
    return len(set(nodes)) == 1 or any(spans)


def find_peers(group: Any, is_sharded: bool = False) -> Peers:
    """Where the sharding is compressed, its ranks count among the replicas."""
    if dist.get_world_size() == 1:
        return Peers(None, None)
    world, hybrid = process_groups.world(), fleet.data_parallel_group()
    if is_sharded:
        voters, ranks = open_channel(world), fleet.replica_ranks()
        if len(ranks) == world.nranks:
            return Peers(voters, voters)
        if hybrid.nranks == 1:
            return Peers(open_channel(fleet.sharding_group()), voters)
        return Peers(groups.join(voters, ranks, shared=True), voters)
    if hybrid is not None and hybrid.nranks == world.nranks:
        hybrid = None
    group = group or hybrid or world
    replicas = open_channel(group) if group.nranks > 1 else None
    return Peers(
        replicas, open_channel(world) if hybrid and group.ranks == hybrid.ranks else replicas
    )


def find_sharded_route(ranks_per_node: int | None, shared: bool) -> Route:
    """Collective. After the owners, a gradient goes among their replicas in one level."""
    sharding, data = open_channel(fleet.sharding_group()), fleet.data_parallel_group()
    owners = Owners(sharding, find_route(sharding, ranks_per_node, shared))
    if across := open_channel(data) if data.nranks > 1 else None:
        across.connect()
    return Route(across, owners=owners)


def find_route(replicas: Channel | None, ranks_per_node: int | None, shared: bool = True) -> Route:
    """Collective, and the replicas must already agree on `ranks_per_node`. Unless its groups are
    `shared`, the route must be closed."""
    if replicas is None:
        return Route()
    node = _node()
    if ranks_per_node is not None:
        if replicas.size % ranks_per_node:
            raise ValueError(
                f"ranks_per_node is {ranks_per_node}, which does not divide the group's "
                f"{replicas.size} ranks."
            )
        node = str(replicas.rank // ranks_per_node)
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
        return Route(replicas)
    local_rank = members[node].index(replicas.rank)
    counterparts = [ranks[local_rank] for ranks in members.values()]
    within = groups.join(replicas, members[node], shared)
    return Route(groups.join(replicas, counterparts, shared), within, not shared)


def _node() -> str:
    local_rank = int(os.environ.get("PADDLE_LOCAL_RANK", dist.get_rank()))
    return f"{groups.own_host()} {dist.get_rank() - local_rank}"


def apart(route: Route) -> Route:
    """Collective. The same route, in groups that no other collectives use.

    Those may run in a backward pass too, and in another order against ours on each rank.
    """
    if route.is_private:
        return route
    across, within = (
        channel and groups.join(channel, list(range(channel.size)), shared=False)
        for channel in (route.across, route.within)
    )
    return Route(across, within, is_private=True)
