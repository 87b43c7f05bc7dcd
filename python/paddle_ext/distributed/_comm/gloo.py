"""Collectives between hosts."""

from __future__ import annotations

import atexit
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from paddle_ext import _library
from paddle_ext._paddle import process_groups, views
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._comm import watchdog
from paddle_ext.distributed._comm.channel import Channel, Pending, after

# Gloo's all-gather sends each part as two messages, whose headers outweigh a small part.
_SMALL_BYTES = 2**14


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
        if not self._is_small(message.nbytes):
            return super().gather_bytes(message, interruptible)
        copies = self._from_host(np.repeat(message[None], self.size, axis=0))
        return self._all_to_all(copies, interruptible)().numpy()

    def _all_gather(self, tensor: Tensor) -> Pending:
        if self._is_small(tensor.size * tensor.element_size()):
            return self._all_to_all(paddle.concat([tensor] * self.size))
        out = self._room(tensor, self.size)
        return self._start([("all_gather_into_tensor", out, tensor)], out)

    def _is_small(self, part_bytes: int) -> bool:
        return self.size > 2 and part_bytes <= _SMALL_BYTES

    def _all_to_all(self, tensor: Tensor, interruptible: bool = False) -> Pending:
        """Gloo has none. Every rank must make equally many calls, since they are numbered."""
        out, size = self._room(tensor, 1), tensor.shape[0] // self.size

        def part(whole: Tensor, rank: int) -> Tensor:
            return views.rows(whole, rank * size, (rank + 1) * size)

        if self.size % 2:
            return self._start(
                [("scatter_tensor", part(out, root), tensor, root) for root in range(self.size)],
                out,
                interruptible,
            )
        calls: list[tuple[Any, ...]] = []
        if self.size == 2:
            # Unlike a send and then a receive, this uses both directions of the link at once.
            calls.append(("all_gather_into_tensor", out, part(tensor, 1 - self.rank)))
        for peer in _tournament(self.rank, self.size) if self.size > 2 else ():
            pair = [("send", part(tensor, peer), peer), ("recv", part(out, peer), peer)]
            calls += pair if self.rank < peer else reversed(pair)
        arrived = self._start(calls, out, interruptible)

        def with_own_part() -> Tensor:
            arrived()
            paddle.assign(part(tensor, self.rank), part(out, self.rank))
            return out

        return Pending(with_own_part, arrived.is_done)

    def _start(
        self, calls: list[tuple[Any, ...]], out: Tensor, interruptible: bool = False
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
