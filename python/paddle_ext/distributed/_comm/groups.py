"""Opens channels on Paddle's groups, and makes and ends groups of our own.

Paddle's new_group needs every rank of the job, and on Gloo reads stale addresses from the shared
store. A store for each group has neither fault.
"""

from __future__ import annotations

import json
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle.distributed as dist

from paddle_ext import _library
from paddle_ext._paddle import process_groups
from paddle_ext.distributed._comm import addresses, gloo, nccl, watchdog
from paddle_ext.distributed._comm.channel import Channel
from paddle_ext.distributed._comm.gloo import GlooChannel
from paddle_ext.distributed._comm.nccl import NcclChannel

# Far above the ids that Paddle hands out, whose count must stay equal on all ranks.
_next_id = 1 << 20
# What is added to an NCCL group's id, to give that of its hosts' group.
OF_HOSTS = 1 << 30
# An IPv4 address and a port take fewer in JSON.
_ADDRESS_BYTES = 32
# Those that have had a channel, by id. Paddle does not know of the ones that we have made.
_opened: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# A group costs sockets and threads, so optimizers share it. It ends when the last one is collected.
_shared: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
# By the id of the group that each serves.
_stores: dict[int, Any] = {}
_hosts: dict[int, Channel] = {}


def by_id(group_id: int) -> Any:
    """Returns the group that a program names."""
    if group := _opened.get(group_id) or process_groups.by_id(group_id):
        return group
    raise ValueError(
        f"This program was built for the group {group_id}, which this process has not joined: "
        "call init_parallel_env in dynamic mode, or build the program again."
    )


def open_channel(group: Any) -> Channel:
    """Returns a channel that runs its collectives at once."""
    _opened[group.id] = group
    return GlooChannel(group) if group.backend.lower() == "gloo" else NcclChannel(group, _hosts_of)


def _hosts_of(channel: NcclChannel) -> Channel:
    """Returns a Gloo channel among the same ranks, which all of them make at the first call."""

    def gather(address: Any) -> list[Any]:
        message = np.frombuffer(json.dumps(address).encode().ljust(_ADDRESS_BYTES), np.uint8)
        return [json.loads(one.tobytes()) for one in channel.gather_bytes_by_gpu(message)]

    if (group := channel.group).id not in _hosts:
        with addresses.gloo_at_own_address():
            made = _new_group("gloo", group.id + OF_HOSTS, group.ranks, gather)
        _hosts[group.id] = open_channel(made)
    return _hosts[group.id]


def join(parent: Channel, members: list[int], shared: bool) -> Channel:
    """All of the parent's ranks call this, and each names the members of its own group."""
    global _next_id
    backend, ranks = parent.group.backend.lower(), [parent.group.ranks[i] for i in members]
    kept = _shared.get((backend, *ranks)) if shared else None
    kept_ids, next_ids = zip(*parent.gather_json([kept and kept.id, _next_id]), strict=True)
    # The collector runs at other times on other ranks, which may have dropped the group already.
    if kept and len(set(kept_ids)) == 1:
        return open_channel(kept)
    _next_id = (group_id := max(next_ids)) + 1

    def gather(address: Any) -> list[Any]:
        return list(map(parent.gather_json(address).__getitem__, members))

    group = _new_group(backend, group_id, ranks, gather)
    weakref.finalize(group, _release, group_id, backend).atexit = False
    if shared:
        _shared[(backend, *ranks)] = group
    return open_channel(group)


def _new_group(
    backend: str, group_id: int, ranks: list[int], gather: Callable[[Any], list[Any]]
) -> Any:
    """`gather` is collective, and turns this rank's address into those of all the group's."""
    rank, host = ranks.index(dist.get_rank()), addresses.own_address()
    # The leader listens first, since a refused client sleeps for 3 s. No store waits for others.
    store, address = _listen(host) if rank == 0 else (None, (host, 0))
    hosts, ports = zip(*gather(address), strict=True)
    addresses.check_reachable(hosts, ranks)
    _stores[group_id] = store or process_groups.new_store(
        hosts[0], ports[0], False, watchdog.TIMEOUT_SECONDS
    )
    return process_groups.new_group(backend, _stores[group_id], rank, ranks, group_id)


def close(channel: Any) -> None:
    """All ranks end a group that is not shared. NCCL's end waits for the other ranks, so it is
    left out after an error, and when the process is ending anyway."""
    group, channel.group = channel.group, None
    if not group:
        return
    goes_on = threading.main_thread().is_alive() and not sys.exc_info()[0]
    if channel.is_on_gpu and goes_on and not watchdog.is_out_of_step():
        nccl.drain()
        process_groups.shut_down(group)
    _release(group.id, group.backend.lower())


def _release(group_id: int, backend: str) -> None:
    if _hosts.pop(group_id, None):
        _release(group_id + OF_HOSTS, "gloo")
    if group_id in _stores:
        gloo.stop_thread(group_id)
        nccl.forget(group_id)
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
        return process_groups.new_store(*address, True, watchdog.TIMEOUT_SECONDS), address
