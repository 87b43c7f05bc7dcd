"""Paddle's process groups and stores, below what `paddle.distributed` offers."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import paddle.distributed as dist
from paddle.base import core
from paddle.distributed import collective, parallel
from paddle.distributed.communication.group import Group, _GroupManager

__all__ = ["SUM", "Group"]

SUM = core.ReduceOp.SUM


def world() -> Any:
    if not dist.is_initialized():
        dist.init_parallel_env()
    return collective._get_default_group()


def after_joining(tell: Callable[[Any], None]) -> None:
    """`init_parallel_env` calls it with the job's store."""
    set_store = parallel._set_default_store

    def set_and_tell(store: Any) -> None:
        set_store(store)
        tell(store)

    parallel._set_default_store = set_and_tell


def by_id(group_id: int) -> Any:
    """None unless Paddle has made the group."""
    return _GroupManager.group_map_by_id.get(group_id)


def master_host() -> str:
    """The job's store listens there. `init_parallel_env` looks in these places, in this order."""
    if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        return os.environ["MASTER_ADDR"]
    endpoint = os.environ.get("PADDLE_MASTER") or dist.ParallelEnv().trainer_endpoints[0]
    return endpoint.rpartition(":")[0]


def job_store() -> Any:
    return core.create_or_get_global_tcp_store()


def new_store(host: str, port: int, listens: bool, timeout_seconds: int) -> Any:
    """It waits for no other rank."""
    return core.TCPStore(host, port, listens, 1, timeout_seconds)


def new_group(backend: str, store: Any, rank: int, ranks: list[int], group_id: int) -> Any:
    """Only its own ranks take part, and Paddle does not list it."""
    name = f"paddle_ext_{group_id}"
    made = collective._new_process_group_impl(
        backend, store, rank, len(ranks), name, None, group_id
    )
    return Group(rank, group_id, ranks, made, name)


def shut_down(group: Any) -> None:
    """Collective. Frees an NCCL group's memory, which older releases of Paddle have no call for."""
    if hasattr(group.process_group, "shutdown"):
        group.process_group.shutdown()


def start(group: Any, method: str, *arguments: Any, waits: bool = False) -> Any:
    """Calls a collective of the backend, and returns its task."""
    # This one has a last argument of its own, which would put it on the stream that computes.
    last = (waits, False) if method == "gather" else (waits,)
    return getattr(group.process_group, method)(*arguments, *last)
