"""The seam between the exchange and Paddle's collectives: Gloo and NCCL."""

from __future__ import annotations

import atexit
import functools
import json
import queue
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import _library
from paddle_ext._paddle import devices, process_groups, storage, views
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._ranks import waiting
from paddle_ext.distributed._ranks.waiting import Call


@dataclass(frozen=True)
class Pending:
    """A collective that has been started. Calling it waits, and returns the result."""

    result: Callable[[], Tensor]
    # Whether the call would return at once. On NCCL only the stream ever waits.
    is_done: Callable[[], bool] = lambda: True

    def __call__(self) -> Tensor:
        return self.result()


# As long as Paddle waits on NCCL.
TIMEOUT_SECONDS = 30 * 60
# Gloo's all-gather sends each part as two messages, whose headers outweigh a small part.
_SMALL_BYTES = 2**14

# The first message of every call. All are one size, since Gloo aborts on sizes that differ. The
# `owner` tells one optimizer's step from another's, and the last three are the caller's to fill.
HEADER = np.dtype(
    [("call", "u1"), ("flags", "u1"), ("owner", "<u2"), ("replica_set", "<u4"), ("value", "<u8")]
)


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
    waiting.stop_watchdog()
    for group_id in list(_threads):
        stop_thread(group_id)


@atexit.register
def _stop_threads_at_exit() -> None:
    """A thread that comes back from Paddle while Python is ending aborts the process. After the
    link has been down, the watchdog's call to the store may be the last thing still under way."""
    waiting.stop_watchdog(is_final=True)
    stop_threads()


# Those that have had a channel, by id. Paddle does not know of the ones that we have made.
_groups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# By their task, the tensors of NCCL's collectives that nothing has waited for.
_in_flight: dict[Any, tuple[Tensor, ...]] = {}


def group_of(group_id: int) -> Any:
    """The group that a program names."""
    if group := _groups.get(group_id) or process_groups.by_id(group_id):
        return group
    raise ValueError(
        f"This program was built for the group {group_id}, which this process has not joined: "
        "call init_parallel_env in dynamic mode, or build the program again."
    )


def open_channel(group: Any) -> Channel:
    """A channel that runs its collectives at once."""
    _groups[group.id] = group
    return GlooChannel(group) if group.backend.lower() == "gloo" else Channel(group)


class Channel:
    """Collectives on a group of two or more ranks, as NCCL has them."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.size: int = group.nranks
        self.rank: int = group.rank

    @functools.cached_property
    def _device(self) -> Any:
        """The backend crashes on a tensor that is anywhere else."""
        return paddle.CUDAPlace(dist.ParallelEnv().device_id)

    def all_to_all(self, tensor: Tensor) -> Pending:
        """Rank k gets the k-th part of the first axis from each rank, in rank order."""
        return self._on_device(self._all_to_all, tensor)

    def all_gather(self, tensor: Tensor) -> Pending:
        """Joins the ranks' tensors along the first axis."""
        return self._on_device(self._all_gather, tensor)

    def sum_at(self, root: int, tensor: Tensor) -> Pending:
        """In place. What the other ranks' tensors then hold is not defined."""
        return self._in_place("reduce", tensor, root, process_groups.SUM)

    def spread_from(self, root: int, tensor: Tensor) -> Pending:
        """In place."""
        return self._in_place("broadcast", tensor, root)

    def _in_place(self, method: str, tensor: Tensor, *arguments: Any) -> Pending:
        task = process_groups.start(self.group, method, tensor, *arguments)
        return _after(_held(task, tensor), tensor)

    def _on_device(self, start: Callable[[Tensor], Pending], tensor: Tensor) -> Pending:
        """The result comes back to where the tensor was."""
        pending, home = start(devices.moved(tensor, self._device)), tensor.place
        return Pending(lambda: devices.moved(pending(), home), pending.is_done)

    def _all_to_all(self, tensor: Tensor) -> Pending:
        out = self._room(tensor, 1)
        task = dist.alltoall_single(
            out_tensor=out, in_tensor=tensor, group=self.group, sync_op=False
        )
        return _after(_held(task, out, tensor), out)

    def _all_gather(self, tensor: Tensor) -> Pending:
        out = self._room(tensor, self.size)
        task = process_groups.start(self.group, "all_gather_into_tensor", out, tensor)
        return _after(_held(task, out, tensor), out)

    def _room(self, tensor: Tensor, copies: int) -> Tensor:
        shape = [copies * tensor.shape[0], *tensor.shape[1:]]
        return storage.empty(shape, tensor.dtype, self._device)

    def _from_host(self, array: Array) -> Tensor:
        return storage.upload(array, self._device)

    def _run(self, method: str, *arguments: Any, interruptible: bool = False) -> None:
        """A collective whose result the host needs."""
        task = process_groups.start(self.group, method, *arguments)
        wait = _held(task, *arguments)

        def is_done(seconds: float) -> bool:
            start = time.monotonic()
            while (
                not (done := task.is_completed()) and (waited := time.monotonic() - start) < seconds
            ):
                time.sleep(waited / 100)
            return done

        waiting.wait(is_done, self.group.ranks, interruptible)
        # On NCCL, only `wait` is sure to make the computing stream wait for the collective's.
        wait()

    def gather_bytes(self, message: Array, interruptible: bool = False) -> Array:
        """Every rank's message. The messages must be equally long, and not empty."""
        tensor = self._from_host(message[None])
        out = self._room(tensor, self.size)
        self._run("all_gather_into_tensor", out, tensor, interruptible=interruptible)
        return out.numpy()

    def begin(self, call: Call, interruptible: bool = True, **fields: int) -> Array:
        """Returns every rank's HEADER. Raises on every rank unless all are in the same call."""
        waiting.begin(call, self.group.ranks)
        own = np.zeros(1, HEADER)
        for name, value in {"call": call, **fields}.items():
            own[name] = value
        headers = self.gather_bytes(own.view(np.uint8), interruptible).view(HEADER)[:, 0]
        places = list(zip(headers["call"].tolist(), headers["owner"].tolist(), strict=True))
        if len(set(places)) > 1:
            raise RuntimeError(_different_calls(places, self.group.ranks))
        return headers

    def gather_ragged(self, message: bytes, call: Call, interruptible: bool = True) -> list[bytes]:
        """Every rank's message. They may differ in length, but one must not be empty."""
        lengths = self.begin(call, interruptible, value=len(message))["value"]
        padded = self.gather_bytes(np.frombuffer(message.ljust(lengths.max()), np.uint8))
        return [one[:length].tobytes() for one, length in zip(padded, lengths, strict=True)]

    def gather_json(self, value: Any, call: Call = Call.SETUP) -> list[Any]:
        return list(map(json.loads, self.gather_ragged(json.dumps(value).encode(), call)))

    def broadcast(self, array: Array) -> Array:
        """The first rank's array. It travels as bytes, since Gloo lacks some types."""
        tensor = self._from_host(np.frombuffer(array.tobytes(), np.uint8))
        self._run("broadcast", tensor, 0)
        return tensor.numpy().view(array.dtype).reshape(array.shape)

    def total(self, array: Array) -> Array:
        if not array.size:
            return array
        tensor = self._from_host(array)
        self._run("all_reduce", tensor, process_groups.SUM)
        return tensor.numpy()


class GlooChannel(Channel):
    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self._device = paddle.CPUPlace()
        _library.set_gloo_timeout(group.id, TIMEOUT_SECONDS)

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
            waiting.wait(done.wait, group.ranks, interruptible)
            for error in errors:
                raise waiting.lose(error) from error

        _threads[group.id].tasks.put(run)
        return Pending(_after(wait, out), done.is_set)


def _different_calls(places: list[tuple[int, int]], ranks: list[int]) -> str:
    """`places` has each rank's call and its owner."""
    found: dict[tuple[int, int], list[int]] = {}
    for place, rank in zip(places, ranks, strict=True):
        found.setdefault(place, []).append(rank)
    one_call = len({call for call, _ in found}) == 1
    said = (
        f"{waiting.name_ranks(there)} in {Call(call).describe()}"
        + f" of optimizer {owner}" * one_call
        for (call, owner), there in found.items()
    )
    return (
        f"The ranks are in different calls: {'; '.join(said)}. Every rank must make these calls in "
        "the same order, so each needs the same number of batches."
    )


def _held(task: Any, *tensors: Tensor) -> Callable[[], None]:
    """Returns the wait. Paddle would reuse a freed output's memory while NCCL still writes it, so
    the tensors stay even if an error makes the caller drop them."""
    _in_flight[task] = tensors

    def wait() -> None:
        task.wait()
        _in_flight.pop(task, None)

    return wait


def _after(wait: Callable[[], Any], out: Tensor) -> Pending:
    def result() -> Tensor:
        wait()
        return out

    return Pending(result)


def _tournament(rank: int, size: int) -> list[int]:
    """A rank's partner in each round of a round robin among an even number of ranks."""
    last = size - 1
    if rank == last:
        return list(range(last))
    return [last if i == rank else (2 * i - rank) % last for i in range(last)]
