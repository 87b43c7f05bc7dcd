"""The ranks that share a loss: what they agree on, and how their rows travel."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext._paddle import storage, views
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._comm.consistency import first_difference
from paddle_ext.distributed._comm.groups import open_channel
from paddle_ext.distributed._comm.watchdog import Call

# A saved program holds a place in this list, so it can only grow at its end.
WIRE_DTYPES = ("float16", "bfloat16", "float32")
_FLOATING = (*WIRE_DTYPES, "float64")


class Request(NamedTuple):
    # None for this rank alone.
    group: Any
    wire_dtype: str | None
    # Whether the image features, the text features and the scale need gradients.
    wanted: list[bool]


class Alone:
    """One rank's pairs, which go nowhere."""

    size, first_pair, boost = 1, 0, 1.0

    def __init__(self, image: Tensor, request: Request) -> None:
        self.pairs: int = image.shape[0]
        self.wanted = request.wanted

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows in rank order, in a new tensor."""
        return rows.clone()

    def deal(self, rows: Tensor) -> Tensor:
        """From a row for each pair to this rank's pairs, as `[size, own pairs, ...]`."""
        return rows.unsqueeze(0)

    def total(self, x: Tensor) -> Tensor:
        return x

    def on_wire(self, text: Tensor, math_dtype: str) -> Tensor:
        return text.astype(math_dtype)


class Peers(Alone):
    """Making one is collective, and raises on every rank if any rank's input is unfit."""

    def __init__(self, image: Tensor, text: Tensor, scale: Tensor, request: Request) -> None:
        self._channel = open_channel(request.group)
        self._wire = request.wire_dtype or storage.dtype_of(text)
        ranks, fault = request.group.ranks, _fault(image, text, scale)
        reports = self._channel.gather_json(
            fault or self._report(image, text, scale, request), Call.LOSS
        )
        for rank, report in zip(ranks, reports, strict=True):
            if isinstance(report, str):
                raise ValueError(f"On rank {rank}, {report}")
        facts, self._counts, scales, peaks, wanted = zip(*reports, strict=True)
        # Unlike machines may round an exp() apart. A NaN shows in the loss.
        if max(scales) - min(scales) > 1e-3 * abs(max(scales)):
            facts = tuple(f | {"logit_scale": s} for f, s in zip(facts, scales, strict=True))
        if difference := first_difference(list(facts), ranks):
            raise ValueError(difference)
        self.size, self.pairs, self._most = len(ranks), sum(self._counts), max(self._counts)
        self.first_pair = sum(self._counts[: self._channel.rank])
        self.wanted = list(map(any, zip(*wanted, strict=True)))
        # No text's gradient exceeds this bound, so boosted it can't overflow float16.
        bound = (self._most + 1) * max(peaks)
        self.boost = 2.0 ** (15 - math.frexp(bound)[1]) if 1e-30 < bound < 1e30 else 1.0

    def _report(self, image: Tensor, text: Tensor, scale: Tensor, request: Request) -> Any:
        facts = {
            "the width": image.shape[1],
            "the image features' type": storage.dtype_of(image),
            "the text features' type": storage.dtype_of(text),
            "wire_dtype": self._wire,
        }
        narrow = self._wire == "float16" and image.shape[0]
        peak = image.astype("float32").abs().max().item() if narrow else 0
        return facts, image.shape[0], scale.astype("float64").item(), peak, request.wanted

    def gather(self, rows: Tensor) -> Tensor:
        gathered = self._channel.all_gather(self._padded(rows))()
        if min(self._counts) == self._most:
            return gathered
        starts = range(0, self.size * self._most, self._most)
        parts = zip(starts, self._counts, strict=True)
        return paddle.concat([views.rows(gathered, start, start + n) for start, n in parts if n])

    def deal(self, rows: Tensor) -> Tensor:
        if min(self._counts) < self._most:
            edges = itertools.pairwise([0, *itertools.accumulate(self._counts)])
            rows = paddle.concat([self._padded(rows[start:end]) for start, end in edges])
        dealt = self._channel.all_to_all(rows)().reshape_([self.size, self._most, *rows.shape[1:]])
        own = self._counts[self._channel.rank]
        return dealt if own == self._most else dealt[:, :own]

    def total(self, x: Tensor) -> Tensor:
        """Summed on the host and in rank order, so that every rank gets the same bits."""
        rows = self._channel.gather_bytes(x.numpy().view(np.uint8)).view(np.float64)
        return paddle.to_tensor(sum(rows), place=x.place)

    def on_wire(self, text: Tensor, math_dtype: str) -> Tensor:
        return text.astype(self._wire)

    def _padded(self, rows: Tensor) -> Tensor:
        """Collectives need equal sizes."""
        if rows.shape[0] == self._most:
            return rows.contiguous()
        padding = paddle.zeros([self._most - rows.shape[0], *rows.shape[1:]], rows.dtype)
        return paddle.concat([rows, padding]) if rows.shape[0] else padding


def meet(image: Tensor, text: Tensor, scale: Tensor, request: Request) -> Alone:
    if request.group is None and (fault := _fault(image, text, scale)):
        raise ValueError(fault)
    peers = Alone(image, request) if request.group is None else Peers(image, text, scale, request)
    if not peers.pairs:
        raise ValueError(f"image_features has the shape {image.shape}, and no rank has a pair.")
    return peers


def _fault(image: Tensor, text: Tensor, scale: Tensor) -> str | None:
    for name, x in (("image_features", image), ("text_features", text), ("logit_scale", scale)):
        if storage.dtype_of(x) not in _FLOATING:
            return f"{name} must be of a floating type, but is {storage.dtype_of(x)}."
    if len(image.shape) != 2 or image.shape != text.shape or not image.shape[1]:
        return (
            "image_features and text_features must have the same shape [pairs, width], but have "
            f"{list(image.shape)} and {list(text.shape)}."
        )
    if math.prod(scale.shape) != 1:
        return f"logit_scale must hold one number, but has the shape {list(scale.shape)}."
    return None
