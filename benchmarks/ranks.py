"""Real ranks, started once by Paddle's launcher, that run the functions sent to them."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any

from paddle_ext import _launch as launch

_START_SECONDS = 120


class RankError(Exception):
    """A rank raised, died or took too long."""


class Ranks:
    def __init__(self, connections: list[Connection], folder: Path) -> None:
        self._connections, self._folder = connections, folder
        self.size = len(connections)
        self.broken = False

    def run(self, function: Callable[..., Any], *args: Any, timeout: float = 100) -> list[Any]:
        """Every rank's result. The function must be importable."""
        self.broken = True
        for connection in self._connections:
            connection.send((function, args))
        results: dict[Any, Any] = {}
        while waiting := [c for c in self._connections if c not in results]:
            ready: list[Any] = wait(waiting, timeout)
            if not ready:
                raise RankError(f"No answer in {timeout} s:\n{launch.log_tails(self._folder)}")
            for connection in ready:
                try:
                    failure, results[connection] = connection.recv()
                except (EOFError, ConnectionResetError):
                    failure = f"A rank died:\n{launch.log_tails(self._folder, 40)}"
                if failure:
                    raise RankError(failure)
        self.broken = False
        return [results[connection] for connection in self._connections]


@contextlib.contextmanager
def start(ranks_per_node: int, hosts: Sequence[Any] = ()) -> Iterator[Ranks]:
    """On 127.0.0.1, or with one launcher on each of the hosts from `benchmarks.hosts`."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(folder / "socket"))
        server.listen(64)
        server.settimeout(1)
        script = [__file__, str(folder / "socket"), *sys.path]
        launchers = []
        if not hosts:
            arguments = [*launch.command(ranks_per_node, folder), *script]
            launchers.append(
                stack.enter_context(launch.started(arguments, folder / "launcher.log"))
            )
        for node, host in enumerate(hosts):
            job = ["--nnodes", str(len(hosts)), "--rank", str(node)]
            job += ["--master", f"{hosts[0].address}:29400"]
            arguments = [*host.prefix, *launch.command(ranks_per_node, folder, host.address), *job]
            log = folder / f"launcher{node}.log"
            launcher = launch.started([*arguments, *script], log, host.interface)
            launchers.append(stack.enter_context(launcher))
        connections: dict[int, Connection] = {}
        deadline = time.monotonic() + _START_SECONDS
        while len(connections) < ranks_per_node * max(1, len(hosts)):
            if time.monotonic() > deadline or any(one.poll() is not None for one in launchers):
                raise RankError(f"The ranks did not start:\n{launch.log_tails(folder)}")
            with contextlib.suppress(TimeoutError):
                connection = stack.enter_context(Connection(server.accept()[0].detach()))
                connections[connection.recv()] = connection
        yield Ranks([connections[rank] for rank in sorted(connections)], folder)


def _serve(address: str) -> None:
    with Client(address) as connection, contextlib.suppress(EOFError):
        connection.send(int(os.environ["PADDLE_TRAINER_ID"]))
        while True:
            function, args = connection.recv()
            try:
                connection.send((None, function(*args)))
            except BaseException:
                connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    _serve(sys.argv[1])
