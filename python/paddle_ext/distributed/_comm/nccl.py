"""Collectives between GPUs. The host waits for them only by asking, so that it can give up.

Paddle's own wait ignores its time-out, and its reads hold the GIL while the GPU is stuck.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext._paddle import devices, process_groups, storage, streams
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._comm import watchdog
from paddle_ext.distributed._comm.channel import Channel, Pending, after

# NCCL chooses its algorithm by a message's size, and connects each one when it is first used.
_FIRST_BYTES = 2**4, 2**20
# By their task, the tensors of the collectives that no stream has been told to wait for.
_in_flight: dict[Any, tuple[Tensor, ...]] = {}
# By a group's id: the last task that one has been, and the group's ranks.
_awaited: dict[int, tuple[Any, Sequence[int]]] = {}
_connected: set[int] = set()
_watched_reads: weakref.WeakValueDictionary[str, _WatchedReads] = weakref.WeakValueDictionary()


class _WatchedReads:
    """The channels share one. While it lives, a read from the GPU first polls its stream."""

    def __init__(self, device: Any) -> None:
        self._patches = Patches()
        streams.before_reads(self._patches, device, functools.partial(_idle, device))
        weakref.finalize(self, self._patches.remove)
        _watched_reads["all"] = self


class NcclChannel(Channel):
    is_on_gpu = True

    def __init__(self, group: Any, hosts_of: Callable[[NcclChannel], Channel]) -> None:
        """`hosts_of` gives a channel between the same ranks' hosts, and may be collective."""
        super().__init__(group, streams.own_gpu())
        self._hosts_of = hosts_of
        self._reads = _watched_reads.get("all") or _WatchedReads(self.device)

    def connect(self) -> None:
        if self.group.id in _connected:
            return
        # NCCL allocates for itself, and can't have what Paddle keeps in reserve.
        paddle.device.cuda.empty_cache()
        for size in _FIRST_BYTES:
            with devices.on(self.device):
                message = storage.scratch([self.size, -(-size // self.size)], "uint8")
            self.all_to_all(message)(), self.all_gather(message[0])()
        drain()
        _connected.add(self.group.id)

    def gather_bytes(self, message: Array, interruptible: bool = False) -> Array:
        """Through the GPUs it would wait for all their queued work, and leave them idle."""
        return self._hosts_of(self).gather_bytes(message, interruptible)

    def gather_bytes_by_gpu(self, message: Array) -> Array:
        """It needs only NCCL's ring, and so no connection between each pair of ranks."""
        return super().gather_bytes(message)

    def _on_device(self, start: Callable[[Tensor], Pending], tensor: Tensor) -> Pending:
        pending = super()._on_device(start, tensor)
        # Only a copy back to the host makes it wait.
        return Pending(pending.result) if devices.is_at(tensor, self.device) else pending

    def _all_to_all(self, tensor: Tensor) -> Pending:
        out = self._room(tensor, 1)
        task = dist.alltoall_single(
            out_tensor=out, in_tensor=tensor, group=self.group, sync_op=False
        )
        return self._pending(task, out, tensor)

    def all_to_all_uneven(self, parts: Sequence[Tensor]) -> Pending:
        tensor, own = paddle.concat(list(parts)), parts[self.rank]
        out = self._room(own, self.size)
        task = dist.alltoall_single(
            out_tensor=out,
            in_tensor=tensor,
            in_split_sizes=[part.shape[0] for part in parts],
            out_split_sizes=[own.shape[0]] * self.size,
            group=self.group,
            sync_op=False,
        )
        return self._pending(task, out, tensor)

    def _all_gather(self, tensor: Tensor) -> Pending:
        out = self._room(tensor, self.size)
        task = process_groups.start(self.group, "all_gather_into_tensor", out, tensor)
        return self._pending(task, out, tensor)

    def _in_place(self, method: str, tensor: Tensor, *arguments: Any) -> Pending:
        task = process_groups.start(self.group, method, tensor, *arguments)
        return Pending(self._pending(task, tensor).result)

    def _run(self, method: str, *arguments: Any, interruptible: bool = False) -> None:
        pending = self._pending(process_groups.start(self.group, method, *arguments), *arguments)
        watchdog.wait(_asking(pending.is_done), self.group.ranks, interruptible)
        pending()

    def _pending(self, task: Any, out: Tensor, *others: Any) -> Pending:
        """Paddle would reuse a freed output's memory while NCCL still writes it, so the tensors
        stay even if an error makes the caller drop them."""
        _in_flight[task], group_id, ranks = (out, *others), self.group.id, self.group.ranks

        def wait() -> None:
            task.wait()
            _in_flight.pop(task, None)
            _awaited[group_id] = task, ranks

        return Pending(after(wait, out).result, task.is_completed)


def drain() -> None:
    """Waits for the link, once a step's work is queued. The GPU still has that work to do, and a
    script that would be stuck in its next copy is stuck here instead."""
    while _awaited:
        task, ranks = _awaited.popitem()[1]
        if not task.is_completed():
            watchdog.wait(_asking(task.is_completed), ranks, True)


def forget(group_id: int) -> None:
    _connected.discard(group_id)
    _awaited.pop(group_id, None)


def _idle(device: Any) -> None:
    """Comes before a read from the GPU, whose stream may be waiting for any rank."""
    if not (is_idle := paddle.device.current_stream(device).query)():
        watchdog.wait_to_read(_asking(is_idle))


def _asking(is_done: Callable[[], bool]) -> Callable[[float], bool]:
    def within(seconds: float) -> bool:
        start = time.monotonic()
        while not (done := is_done()) and (waited := time.monotonic() - start) < seconds:
            time.sleep(waited / 100)
        return done

    return within
