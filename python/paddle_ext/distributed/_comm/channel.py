"""The seam between the exchange and Paddle's collectives. `gloo.py` and `nccl.py` fill it in.

Gloo aborts the process when ranks send messages of different sizes. So every call that a script can
make starts with `Channel.begin`, whose message has one size and names the call.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_ext._paddle import devices, process_groups, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._comm import watchdog
from paddle_ext.distributed._comm.watchdog import Call


@dataclass(frozen=True)
class Pending:
    """A collective has been started. Calling this waits for it, and returns the result."""

    result: Callable[[], Tensor]
    # Whether the host would go on at once. On a GPU only the current stream waits.
    is_done: Callable[[], bool] = lambda: True

    def __call__(self) -> Tensor:
        return self.result()


def all_of(started: list[Pending]) -> Pending:
    return Pending(lambda: [one() for one in started], lambda: all(x.is_done() for x in started))


# The first message of every call. All are one size, since Gloo aborts on sizes that differ. The
# `exchange` tells one optimizer's step from another's, and the rest is the caller's to fill.
HEADER = np.dtype(
    [("call", "u1"), ("flags", "u1"), ("exchange", "<u2"), ("first", "<u4"), ("value", "<u8")]
)


class Channel:
    """A channel runs collectives on a group of two or more ranks."""

    is_on_gpu = False

    def __init__(self, group: Any, device: Any) -> None:
        """The backend crashes on a tensor that is anywhere but on its `device`."""
        self.group, self.device = group, device
        self.size: int = group.nranks
        self.rank: int = group.rank

    def connect(self) -> None:
        """All ranks do now what the backend would put off until a collective needs it."""

    def all_to_all(self, tensor: Tensor) -> Pending:
        """Rank k gets the k-th part of the first axis from each rank, in rank order."""
        return self._on_device(self._all_to_all, tensor)

    def all_to_all_uneven(self, parts: Sequence[Tensor]) -> Pending:
        """Rank k gets the k-th part of each rank, joined along the first axis in rank order. That
        axis may differ between the parts, but not between the ranks, and must not be empty."""
        raise NotImplementedError

    def all_gather(self, tensor: Tensor) -> Pending:
        """Joins the ranks' tensors along the first axis."""
        return self._on_device(self._all_gather, tensor)

    def sum_at(self, root: int, tensor: Tensor) -> Pending:
        """The root gets the sum in place. What the other tensors then hold is not defined."""
        return self._in_place("reduce", tensor, root, process_groups.SUM)

    def spread_from(self, root: int, tensor: Tensor) -> Pending:
        """Every rank gets the root's values in place."""
        return self._in_place("broadcast", tensor, root)

    def _in_place(self, method: str, tensor: Tensor, *arguments: Any) -> Pending:
        raise NotImplementedError

    def _all_to_all(self, tensor: Tensor) -> Pending:
        raise NotImplementedError

    def _all_gather(self, tensor: Tensor) -> Pending:
        raise NotImplementedError

    def _run(self, method: str, *arguments: Any, interruptible: bool = False) -> None:
        """Runs a collective whose result the host needs."""
        raise NotImplementedError

    def _on_device(self, start: Callable[[Tensor], Pending], tensor: Tensor) -> Pending:
        """The result comes back to where the tensor was."""
        pending, home = start(devices.moved(tensor, self.device)), tensor.place
        return Pending(lambda: devices.moved(pending(), home), pending.is_done)

    def _room(self, tensor: Tensor, copies: int) -> Tensor:
        shape = [copies * tensor.shape[0], *tensor.shape[1:]]
        return storage.empty(shape, tensor.dtype, self.device)

    def _from_host(self, array: Array) -> Tensor:
        return storage.upload(array, self.device)

    def gather_bytes(self, message: Array, interruptible: bool = False) -> Array:
        """Returns every rank's message. The messages must be equally long, and not empty."""
        tensor = self._from_host(message[None])
        out = self._room(tensor, self.size)
        self._run("all_gather_into_tensor", out, tensor, interruptible=interruptible)
        return out.numpy()

    def begin(self, call: Call, interruptible: bool = True, **fields: int) -> Array:
        """Returns every rank's HEADER. Raises on every rank unless all are in the same call."""
        watchdog.begin(call, self.group.ranks)
        own = np.zeros(1, HEADER)
        for name, value in {"call": call, **fields}.items():
            own[name] = value
        headers = self.gather_bytes(own.view(np.uint8), interruptible).view(HEADER)[:, 0]
        places = list(zip(headers["call"].tolist(), headers["exchange"].tolist(), strict=True))
        if len(set(places)) > 1:
            raise RuntimeError(_different_calls(places, self.group.ranks))
        return headers

    def gather_ragged(self, message: bytes, call: Call, interruptible: bool = True) -> list[bytes]:
        """Returns every rank's message. They may differ in length."""
        lengths = self.begin(call, interruptible, value=len(message))["value"]
        if not lengths.any():
            return [b""] * self.size
        padded = self.gather_bytes(np.frombuffer(message.ljust(lengths.max()), np.uint8))
        return [one[:length].tobytes() for one, length in zip(padded, lengths, strict=True)]

    def gather_json(self, value: Any, call: Call = Call.SETUP) -> list[Any]:
        return list(map(json.loads, self.gather_ragged(json.dumps(value).encode(), call)))

    def broadcast(self, array: Array) -> Array:
        """Returns the first rank's array. It travels as bytes, since Gloo lacks some types."""
        tensor = self._from_host(np.frombuffer(array.tobytes(), np.uint8))
        self._run("broadcast", tensor, 0)
        return tensor.numpy().view(array.dtype).reshape(array.shape)

    def total(self, array: Array) -> Array:
        if not array.size:
            return array
        tensor = self._from_host(array)
        self._run("all_reduce", tensor, process_groups.SUM)
        return tensor.numpy()


def _different_calls(places: list[tuple[int, int]], ranks: list[int]) -> str:
    """`places` has each rank's call and the number of its exchange."""
    found: dict[tuple[int, int], list[int]] = {}
    for place, rank in zip(places, ranks, strict=True):
        found.setdefault(place, []).append(rank)
    one_call = len({call for call, _ in found}) == 1
    said = (
        f"{watchdog.name_ranks(there)} in {Call(call).describe()}"
        + f" of optimizer {number}" * one_call
        for (call, number), there in found.items()
    )
    return (
        f"The ranks are in different calls: {'; '.join(said)}. Every rank must make these calls in "
        "the same order, so each needs the same number of batches."
    )


def after(wait: Callable[[], Any], out: Tensor) -> Pending:
    def result() -> Tensor:
        wait()
        return out

    return Pending(result)
