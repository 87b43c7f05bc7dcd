"""Two hosts on one machine: network namespaces joined by a veth pair. Needs root and iproute2."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

import psutil


def _run(*arguments: str) -> str:
    return subprocess.run(arguments, check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    interface: str = "wire"

    @property
    def prefix(self) -> list[str]:
        return ["ip", "netns", "exec", self.namespace]

    def ip(self, *arguments: str) -> str:
        return _run("ip", "-n", self.namespace, *arguments)

    def bytes_sent(self, interface: str | None = None) -> int:
        (link,) = json.loads(self.ip("-s", "-j", "link", "show", interface or self.interface))
        return int(link["stats64"]["tx"]["bytes"])

    def use_large_frames(self) -> None:
        """They keep the kernel's share of the two cores small, as a real card does."""
        self.ip("link", "set", self.interface, "gso_max_segs", "44")

    def limit(self, rate: str) -> None:
        shaper = ["root", "tbf", "rate", rate, "burst", "128kb", "latency", "50ms"]
        _run(*self.prefix, "tc", "qdisc", "replace", "dev", self.interface, *shaper)


def own_bytes_sent() -> int:
    """For a process that runs on one of the hosts."""
    return int(psutil.net_io_counters(pernic=True)[Host.interface].bytes_sent)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[Host]]:
    # 198.18.0.0/15 is set aside for benchmarks, and nothing routes out of these namespaces.
    hosts = [Host(f"paddle-ext-{os.getpid()}-{i}", f"198.18.0.{i + 1}") for i in range(2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _run("ip", "netns", "add", host.namespace)
            stack.callback(_run, "ip", "netns", "delete", host.namespace)
        peer = ["peer", "name", hosts[1].interface, "netns", hosts[1].namespace]
        hosts[0].ip("link", "add", hosts[0].interface, "type", "veth", *peer)
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", host.interface)
            # One frame at a time, as on a real wire, so that every header is counted.
            host.ip("link", "set", host.interface, "gso_max_segs", "1", "up")
            host.ip("link", "set", "lo", "up")
        yield hosts
