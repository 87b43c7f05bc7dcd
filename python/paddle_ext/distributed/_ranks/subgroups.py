"""Makes the groups of a two-level or overlapped exchange, and ends them.

Paddle's new_group needs every rank of the job, and on Gloo reads stale addresses from the shared
store. A store for each group has neither fault.
"""

from __future__ import annotations

import socket
import weakref
from typing import Any

from paddle_ext import _library
from paddle_ext._paddle import process_groups
from paddle_ext.distributed._ranks.channel import (
    TIMEOUT_SECONDS,
    Channel,
    open_channel,
    stop_thread,
)

# Far above the ids that Paddle hands out, whose count must stay equal on all ranks.
_next_id = 1 << 20
# A group costs sockets and threads, so optimizers share it. It ends when the last one is collected.
_shared: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
# By the id of the group that it serves.
_stores: dict[int, Any] = {}


def join(parent: Channel, members: list[int], host: str, shared: bool) -> Channel:
    """Collective among the parent's ranks, each of which names the members of its own group."""
    global _next_id
    backend, ranks = parent.group.backend.lower(), [parent.group.ranks[i] for i in members]
    kept = _shared.get((backend, *ranks)) if shared else None
    kept_ids, next_ids = zip(*parent.gather_json([kept and kept.id, _next_id]), strict=True)
    # The collector runs at other times on other ranks, which may have dropped the group already.
    if kept and len(set(kept_ids)) == 1:
        return open_channel(kept)
    rank, group_id = members.index(parent.rank), max(next_ids)
    _next_id = group_id + 1
    # The leader listens first, since a refused client sleeps for 3 s. No store waits for others.
    store, address = _listen(host) if rank == 0 else (None, None)
    address = parent.gather_json(address)[members[0]]
    _stores[group_id] = store or process_groups.new_store(
        address[0], address[1], False, TIMEOUT_SECONDS
    )
    group = process_groups.new_group(backend, _stores[group_id], rank, ranks, group_id)
    weakref.finalize(group, _release, group_id, backend).atexit = False
    if shared:
        _shared[(backend, *ranks)] = group
    channel = open_channel(group)
    # NCCL connects at the first collective. Later, ranks might reach two new groups in two orders.
    channel.gather_json(None)
    return channel


def close(channel: Any) -> None:
    """Of a group that is not shared."""
    group, channel.group = channel.group, None
    if group:
        _release(group.id, group.backend.lower())


def _release(group_id: int, backend: str) -> None:
    if group_id in _stores:
        stop_thread(group_id)
        _library.release_group(group_id, backend == "gloo")
        del _stores[group_id]


def _listen(host: str) -> tuple[Any, tuple[str, int]]:
    """A store takes only a port's number, and aborts the process if another has got there first.

    So the port stays reserved, on every address as the store needs it, until the store listens.
    """
    with socket.socket() as reservation:
        reservation.bind(("", 0))
        # Set after the bind, so that the kernel has picked a port that no socket shares.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        address = host, reservation.getsockname()[1]
        return process_groups.new_store(*address, True, TIMEOUT_SECONDS), address
