"""Collectives between hosts."""

from __future__ import annotations

import atexit
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from paddle_ext import _library
from paddle_ext._paddle import process_groups, views
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._comm import watchdog
from paddle_ext.distributed._comm.channel import Channel, Pending, after

# Gloo's all-gather is a ring, with a round for each rank. A result of up to this size is instead
# gathered at the first rank, in one round, and then sent down a tree.
_SMALL_BYTES = 2**16


class _GlooThread:
    """Gloo has no asynchronous calls. One thread keeps a group's in the same order on every rank.

    It is a daemon, unlike an executor's, so that a process can end while it waits for a rank.
    """

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(None, self._serve, "paddle_ext_gloo", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while task := self.tasks.get():
            task()
            # It holds tensors and a group.
            del task

    def stop(self) -> None:
        self.tasks.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(1)


# By a group's id.
_threads: dict[int, _GlooThread] = defaultdict(_GlooThread)


def stop_thread(group_id: int) -> None:
    """The group's next collective starts it again."""
    if thread := _threads.pop(group_id, None):
        thread.stop()


def stop_threads() -> None:
    watchdog.stop_watchdog()
    for group_id in list(_threads):
        stop_thread(group_id)


@atexit.register
def _stop_threads_at_exit() -> None:
    """A thread that comes back from Paddle while Python is ending aborts the process. After the
    link has been down, the watchdog's call to the store may be the last thing still under way."""
    watchdog.stop_watchdog(is_final=True)
    stop_threads()


class GlooChannel(Channel):
    def __init__(self, group: Any) -> None:
        super().__init__(group, paddle.CPUPlace())
        _library.set_gloo_timeout(group.id, watchdog.TIMEOUT_SECONDS)

    def _run(self, method: str, *arguments: Any, interruptible: bool = False) -> None:
        self._start([(method, *arguments)], None, interruptible)()

    def _in_place(self, method: str, tensor: Tensor, *arguments: Any) -> Pending:
        return self._start([(method, tensor, *arguments)], tensor)

    def gather_bytes(self, message: Array, interruptible: bool = False) -> Array:
        return self._all_gather(self._from_host(message[None]), interruptible)().numpy()

    def _all_gather(self, tensor: Tensor, interruptible: bool = False) -> Pending:
        out = self._room(tensor, self.size)
        if self.size == 2 or tensor.size * tensor.element_size() * self.size > _SMALL_BYTES:
            return self._start([("all_gather_into_tensor", out, tensor)], out, interruptible)
        calls = [("gather", tensor, self._parts(out), 0), ("broadcast", out, 0)]
        return self._start(calls, out, interruptible)

    def all_to_all_uneven(self, parts: Sequence[Tensor]) -> Pending:
        out = self._room(parts[self.rank], self.size)
        calls = [
            ("gather", part, self._parts(out) if root == self.rank else [part] * self.size, root)
            for root, part in enumerate(parts)
        ]
        return self._start(calls, out)

    def _parts(self, whole: Tensor) -> list[Tensor]:
        size = whole.shape[0] // self.size
        return [views.rows(whole, rank * size, (rank + 1) * size) for rank in range(self.size)]

    def _all_to_all(self, tensor: Tensor) -> Pending:
        """Gloo has none. Every rank must make equally many calls, since they are numbered."""
        out = self._room(tensor, 1)
        sent, received = self._parts(tensor), self._parts(out)
        if self.size % 2:
            scatters = [("scatter_tensor", one, tensor, root) for root, one in enumerate(received)]
            return self._start(scatters, out)
        calls: list[tuple[Any, ...]] = []
        if self.size == 2:
            # Unlike a send and then a receive, this uses both directions of the link at once.
            calls.append(("all_gather_into_tensor", out, sent[1 - self.rank]))
        for peer in _tournament(self.rank, self.size) if self.size > 2 else ():
            pair = [("send", sent[peer], peer), ("recv", received[peer], peer)]
            calls += pair if self.rank < peer else reversed(pair)
        arrived = self._start(calls, out)

        def with_own_part() -> Tensor:
            arrived()
            paddle.assign(sent[self.rank], received[self.rank])
            return out

        return Pending(with_own_part, arrived.is_done)

    def _start(
        self, calls: Sequence[tuple[Any, ...]], out: Tensor, interruptible: bool = False
    ) -> Pending:
        group, done, errors = self.group, threading.Event(), list[Exception]()

        def run() -> None:
            try:
                for method, *arguments in calls:
                    process_groups.start(group, method, *arguments, waits=True)
            except Exception as error:
                errors.append(error)
            done.set()

        def wait() -> None:
            watchdog.wait(done.wait, group.ranks, interruptible)
            for error in errors:
                raise watchdog.lose(error) from error

        _threads[group.id].tasks.put(run)
        return Pending(after(wait, out), done.is_set)


def _tournament(rank: int, size: int) -> list[int]:
    """A rank's partner in each round of a round robin among an even number of ranks."""
    last = size - 1
    if rank == last:
        return list(range(last))
    return [last if i == rank else (2 * i - rank) % last for i in range(last)]
