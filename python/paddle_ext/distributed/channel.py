"""The seam between the exchange and Paddle's collectives: Gloo and NCCL."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import _library
from paddle_ext._paddle import views
from paddle_ext._paddle.modes import Array, Tensor

# Waits for a collective that has been started, and returns its result.
Pending = Callable[[], Tensor]

# As long as Paddle waits on NCCL.
TIMEOUT_SECONDS = 30 * 60
# Gloo's all-gather sends each part as two messages, whose headers outweigh a small part.
_SMALL_BYTES = 2**14


@functools.cache
def _gloo_thread() -> ThreadPoolExecutor:
    """Gloo has no asynchronous calls. One thread keeps them in the same order on every rank."""
    return ThreadPoolExecutor(1, "paddle_ext_gloo")


def stop_gloo_thread() -> None:
    """The next collective starts it again."""
    _gloo_thread().shutdown()
    _gloo_thread.cache_clear()


def open_channel(group: Any) -> Channel:
    """A channel that runs its collectives at once."""
    return GlooChannel(group) if group.backend.lower() == "gloo" else Channel(group)


class Channel:
    """Collectives on a group of two or more ranks, as NCCL has them."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.size: int = group.nranks
        self.rank: int = group.rank

    def all_to_all(self, tensor: Tensor) -> Pending:
        """Rank k gets the k-th part of the first axis from each rank, in rank order."""
        out = paddle.empty_like(tensor)
        task = dist.alltoall_single(
            out_tensor=out, in_tensor=tensor, group=self.group, sync_op=False
        )
        return _after(task.wait, out, tensor)

    def all_gather(self, tensor: Tensor) -> Pending:
        """Joins the ranks' tensors along the first axis."""
        out = self._room_to_gather(tensor)
        task = self.group.process_group.all_gather_into_tensor(out, tensor, False)
        return _after(task.wait, out, tensor)

    def _room_to_gather(self, tensor: Tensor) -> Tensor:
        return paddle.empty([self.size * tensor.shape[0], *tensor.shape[1:]], tensor.dtype)

    def gather_bytes(self, message: Array) -> Array:
        """Every rank's message. The messages must be equally long, and not empty."""
        tensor = paddle.to_tensor(message[None])
        out = self._room_to_gather(tensor)
        # On NCCL, only `wait` is sure to make the computing stream wait for the collective's.
        self.group.process_group.all_gather_into_tensor(out, tensor, True).wait()
        return out.numpy()

    def gather_json(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        sizes = self.gather_bytes(np.array([len(text)], np.int64).view(np.uint8)).view(np.int64)
        texts = self.gather_bytes(np.frombuffer(text.ljust(sizes.max()), np.uint8))
        return [json.loads(one.tobytes()) for one in texts]

    def broadcast(self, array: Array) -> Array:
        """The first rank's array. It travels as bytes, since Gloo lacks some types."""
        tensor = paddle.to_tensor(np.frombuffer(array.tobytes(), np.uint8))
        self.group.process_group.broadcast(tensor, 0, True).wait()
        return tensor.numpy().view(array.dtype).reshape(array.shape)

    def total(self, array: Array) -> Array:
        if not array.size:
            return array
        tensor = paddle.to_tensor(array)
        dist.all_reduce(tensor, group=self.group)
        return tensor.numpy()


class GlooChannel(Channel):
    def __init__(self, group: Any) -> None:
        super().__init__(group)
        _library.set_gloo_timeout(group.id, TIMEOUT_SECONDS)

    def gather_bytes(self, message: Array) -> Array:
        if self._is_small(message.nbytes):
            return self._small_all_gather(paddle.to_tensor(message[None]))().numpy()
        return super().gather_bytes(message)

    def all_gather(self, tensor: Tensor) -> Pending:
        if self._is_small(tensor.size * tensor.element_size()):
            return self._small_all_gather(tensor)
        out = self._room_to_gather(tensor)
        return self._start([("all_gather_into_tensor", out, tensor)], out)

    def _is_small(self, part_bytes: int) -> bool:
        return self.size > 2 and part_bytes <= _SMALL_BYTES

    def _small_all_gather(self, tensor: Tensor) -> Pending:
        return self.all_to_all(paddle.concat([tensor] * self.size))

    def all_to_all(self, tensor: Tensor) -> Pending:
        """Gloo has none. Every rank must make equally many calls, since they are numbered."""
        out, size = paddle.empty_like(tensor), tensor.shape[0] // self.size

        def part(whole: Tensor, rank: int) -> Tensor:
            return views.rows(whole, rank * size, (rank + 1) * size)

        if self.size % 2:
            return self._start(
                [("scatter_tensor", part(out, root), tensor, root) for root in range(self.size)],
                out,
            )
        calls: list[tuple[Any, ...]] = []
        if self.size == 2:
            # Unlike a send and then a receive, this uses both directions of the link at once.
            calls.append(("all_gather_into_tensor", out, part(tensor, 1 - self.rank)))
        for peer in _tournament(self.rank, self.size) if self.size > 2 else ():
            pair = [("send", part(tensor, peer), peer), ("recv", part(out, peer), peer)]
            calls += pair if self.rank < peer else reversed(pair)
        arrived = self._start(calls, out)

        def with_own_part() -> Tensor:
            arrived()
            paddle.assign(part(tensor, self.rank), part(out, self.rank))
            return out

        return with_own_part

    def _start(self, calls: list[tuple[Any, ...]], out: Tensor) -> Pending:
        def run() -> None:
            for method, *arguments in calls:
                getattr(self.group.process_group, method)(*arguments, True)

        return _after(_gloo_thread().submit(run).result, out)


def _after(wait: Callable[[], Any], out: Tensor, *in_flight: Tensor) -> Pending:
    def result(keep_alive: tuple[Tensor, ...] = in_flight) -> Tensor:
        wait()
        return out

    return result


def _tournament(rank: int, size: int) -> list[int]:
    """A rank's partner in each round of a round robin among an even number of ranks."""
    last = size - 1
    if rank == last:
        return list(range(last))
    return [last if i == rank else (2 * i - rank) % last for i in range(last)]
