"""Finds the address at which the other nodes reach this one.

A dense NCCL job needs only the first node's address. So nothing has yet tested the launcher's
addresses for the others, which are often 127.0.1.1.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence

import paddle.distributed as dist
import psutil

from paddle_ext._paddle import process_groups

_INTERFACE = "GLOO_SOCKET_IFNAME"


def launcher_host() -> str:
    return dist.ParallelEnv().current_endpoint.rpartition(":")[0]


def own_address() -> str:
    """It is the named interface's, or else the launcher's, or else on the route to the master."""
    if name := os.environ.get(_INTERFACE):
        if not (found := _by_interface().get(name)):
            raise ValueError(
                f"{_INTERFACE} is {name!r}, but no such interface has an IPv4 address."
            )
        return found[0]
    if not _is_loopback(address := socket.gethostbyname(launcher_host())):
        return address
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        # This only looks the route up, and sends nothing.
        route.connect((process_groups.master_host(), 1))
        return route.getsockname()[0]


def check_reachable(addresses: Sequence[str], ranks: Sequence[int]) -> None:
    hidden = [rank for rank, one in zip(ranks, addresses, strict=True) if _is_loopback(one)]
    if 0 < len(hidden) < len(ranks):
        raise RuntimeError(
            f"Rank {hidden[0]} knows its node only as {addresses[ranks.index(hidden[0])]}, which "
            f"the other nodes can't reach. On that node, set {_INTERFACE} to the network's "
            "interface, or give --master as an IP address."
        )


@contextlib.contextmanager
def gloo_at_own_address() -> Iterator[None]:
    """A GPU job needs no interface for Gloo, whose own choice is often the loopback."""
    address = own_address()
    names = [name for name, own in _by_interface().items() if address in own]
    if chooses := bool(names) and _INTERFACE not in os.environ:
        os.environ[_INTERFACE] = names[0]
    try:
        yield
    finally:
        if chooses:
            del os.environ[_INTERFACE]


def _by_interface() -> dict[str, list[str]]:
    return {
        name: [one.address for one in own if one.family == socket.AF_INET]
        for name, own in psutil.net_if_addrs().items()
    }


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
