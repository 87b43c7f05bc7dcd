"""Keeps a sharded job's exact weights at their owners, and the replicas close to them.

All ranks compute with the same *replica* of a weight. Its owner sends the *gap* between the exact
weight and the replica, so what the codec loses is part of the next gap, and needs no residual.
"""

from __future__ import annotations

import functools
import threading
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Protocol

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import devices, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange import zeros
from paddle_ext.distributed._exchange.replicas import Replicas
from paddle_ext.distributed._ranks import nccl
from paddle_ext.distributed._ranks.serving import Server
from paddle_ext.distributed._wire import fingerprints
from paddle_ext.distributed._wire.codec import DENSE, Codec
from paddle_ext.distributed._wire.pipeline import Pipeline
from paddle_ext.distributed._wire.scatter import Gather


class Part(Protocol):
    @property
    def param(self) -> Tensor:
        """The replica."""

    @property
    def owner(self) -> int: ...


class ExactWeights:
    def __init__(self, replicas: Replicas, parts: Sequence[Part], seed: int) -> None:
        """Collective. A part goes by its place among the parts."""
        owners = replicas.route.owners
        assert owners
        self._replicas, self._parts, self._rank = replicas, parts, owners.all.rank
        self._gather = Gather(owners, seed, replicas.counters)
        # The fingerprints of the replicas, as the last step has left them.
        self._left: dict[int, bytes] = {}
        # The replicas that are not exact, and for those that this rank owns, what they lack.
        self._lagging: set[int] = set()
        self._exact: dict[int, Tensor] = {}
        self._gaps: dict[int, Tensor] = {}
        # Where this rank shows the exact weights: the replica, and their fingerprint.
        self._aside: dict[int, tuple[Array, bytes]] = {}
        # Where a script has changed the exact weights that it was shown.
        self._replaced: set[int] = set()
        # Those that this step sends exactly.
        self._changed: set[int] = set()
        # Exact weights and gaps on the host, since a GPU's stream may be waiting for the very rank
        # that asks. They change only while `_is_updated` is clear.
        self._served: dict[int, tuple[Tensor, Tensor]] = {}
        self._is_updated = threading.Event()
        self._server = Server(owners.all, self._answer)

    # A step.

    def begin(self, updated: Set[int], exact: Mapping[int, Tensor]) -> None:
        """Collective. Brings this rank's `exact` weights up to date with what the script has made
        of the replicas. Those that it changes travel exactly, so that it next sees exact ones."""
        self.put_back()
        places = sorted(updated | self._lagging)
        prints = self._prints(places)
        self._changed = {i for i in places if self._left.get(i, prints[i]) != prints[i]}
        # Once that has returned, no rank is still fetching.
        if any(self._replicas.agreement.apart(zlib.crc32(b"".join(prints.values())), 0)):
            self._changed = set(places)
        self._is_updated.clear()
        for i, own in (self._exact | dict(exact)).items():
            if i in self._replaced or i not in self._lagging:
                paddle.assign(self._parts[i].param, own)
            elif prints[i] != self._left[i]:
                paddle.assign(_followed(self._parts[i].param, own, self._gaps[i]), own)
        self._replaced.clear()

    def end(self, codecs: Mapping[int, Codec], exact: Mapping[int, Tensor]) -> None:
        """Collective. `codecs` are those of the updated parts."""
        self._exact |= exact
        self._gather.count_dense([self._parts[i].param for i in codecs])
        encoded = [i for i in codecs if codecs[i] != DENSE and i not in self._changed]
        self._send_exactly(sorted({*codecs, *self._lagging} - {*encoded}))
        if encoded:
            self._send_gaps(encoded, codecs[encoded[0]])
        self._lagging, self._left = set(encoded), self._prints(list(codecs))
        self._find_gaps()
        nccl.drain()
        host = functools.partial(devices.moved, device=paddle.CPUPlace())
        self._served = {i: (host(own), host(self._gaps[i])) for i, own in self._exact.items()}
        self._is_updated.set()

    def _send_gaps(self, places: list[int], codec: Codec) -> None:
        weights = TensorList(self._parts[i].param for i in places)
        exact = {n: self._exact[i] for n, i in enumerate(places) if i in self._exact}
        marks = zeros.lasting_zeros(self._replicas, weights, exact)
        roots = [self._parts[i].owner for i in places]
        stages = self._gather.encoded(codec, roots, weights, self._find_gaps())
        Pipeline([stages], self._replicas.counters).finish()
        if marks:
            _ops.keep_marked_(x=[weights[n] for n in marks], marks=list(marks.values()))

    def _send_exactly(self, places: list[int]) -> None:
        parts = [self._parts[i] for i in places]
        for i in self._exact.keys() & places:
            paddle.assign(self._exact.pop(i), self._parts[i].param)
            self._gaps.pop(i, None)
        stages = self._gather.exactly([one.owner for one in parts], [one.param for one in parts])
        Pipeline([stages], self._replicas.counters).finish()

    def _find_gaps(self) -> list[Tensor]:
        for i in self._exact.keys() - self._gaps.keys():
            self._gaps[i] = storage.scratch(self._exact[i].shape, "bfloat16")
        own = sorted(self._exact)
        if gaps := [self._gaps[i] for i in own]:
            replicas = [self._parts[i].param for i in own]
            _ops.difference_(x=[self._exact[i] for i in own], y=replicas, gap=gaps)
        return gaps

    def _prints(self, places: Sequence[int]) -> dict[int, bytes]:
        rows = fingerprints.of([self._parts[i].param for i in places])
        return {i: row.tobytes() for i, row in zip(places, rows, strict=True)}

    def settle(self) -> None:
        """Collective. All replicas become exact."""
        self.begin(set(), {})
        self.end({}, {})

    # Between the steps, on any ranks.

    def hidden(self, places: Iterable[int]) -> list[int]:
        """Those whose exact weights this rank does not have."""
        return [
            i
            for i in places
            if i in self._lagging and not (i in self._aside or i in self._replaced)
        ]

    def show(self, hidden: list[int]) -> None:
        """Puts the exact weights in these replicas' place."""
        # So that the ranks don't all ask one owner at once.
        hidden.sort(key=lambda i: (self._parts[i].owner < self._rank, self._parts[i].owner))
        for i, found in self._prints(hidden).items():
            replica = (param := self._parts[i].param).numpy()
            exact = self._fetch(i, False, replica)
            if found != self._left[i]:
                exact = _followed(param, exact, self._fetch(i, True, replica))
            paddle.assign(exact, param)
            self._aside[i] = replica, self._prints([i])[i]

    def put_back(self) -> None:
        """Before this rank computes again, since other ranks may not have looked."""
        for i, found in self._prints(list(self._aside)).items():
            replica, shown = self._aside.pop(i)
            if found == shown:
                paddle.assign(storage.upload(replica), self._parts[i].param)
            else:
                self._replaced.add(i)

    def _fetch(self, place: int, is_gap: bool, like: Array) -> Tensor:
        # Paddle takes uint16 for bfloat16.
        dtype = np.dtype(np.uint16) if is_gap else like.dtype
        size = like.size * dtype.itemsize
        raw = self._server.fetch(self._parts[place].owner, 2 * place + is_gap, size)
        return storage.upload(np.frombuffer(raw, dtype).reshape(like.shape))

    def _answer(self, number: int) -> bytes:
        self._is_updated.wait()
        return self._served[number // 2][number % 2].numpy().tobytes()

    def close(self) -> None:
        self._is_updated.set()
        self._server.close()


def _followed(now: Tensor, exact: Tensor, gap: Tensor) -> Tensor:
    """The exact weights, after a script has changed their replica into `now`. What it has written
    is taken as it is, and what it has left alone stays exact."""
    _ops.difference_(x=[exact], y=[now], gap=[new_gap := storage.scratch(gap.shape, "bfloat16")])
    wide = "float64" if now.dtype == paddle.float64 else "float32"
    given, is_moved = now.astype(wide), new_gap.astype(wide) != gap.astype(wide)
    # Loaded weights may equal their replica here and there, by chance.
    if 2 * (is_moved & (given != 0)).astype("int64").sum() > now.size:
        return now.clone()
    return paddle.where(is_moved | (given == 0), given, exact.astype(wide)).astype(now.dtype)
