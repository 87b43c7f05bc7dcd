"""Brings small tables from a device to the host, all at once, since each read leaves a GPU idle."""

from __future__ import annotations

import itertools
import math
import weakref

import numpy as np
import paddle

from paddle_ext._paddle.modes import Array, Tensor

_unread: list[weakref.ref[Reading]] = []


class Reading:
    """A tensor's numbers, in float64. They are read when the first of all readings is needed, so
    make one as soon as its kernel is queued, and use it as late as you can."""

    def __init__(self, tensor: Tensor) -> None:
        """Nothing may write to the tensor afterwards."""
        self.tensor, self.found = tensor, list[Array]()
        _unread.append(weakref.ref(self))

    @property
    def array(self) -> Array:
        if not self.found:
            _read([one for alive in _unread if (one := alive()) and not one.found])
            _unread.clear()
        return self.found[0]


def _read(readings: list[Reading]) -> None:
    for _, group in itertools.groupby(readings, lambda one: one.tensor.place.is_gpu_place()):
        own = list(group)
        # Older releases of Paddle can't join tensors that are all empty.
        parts = [x.tensor.astype("float64").reshape([-1]) for x in own if 0 not in x.tensor.shape]
        flat = paddle.concat(parts).numpy() if parts else np.zeros(0)
        ends = np.cumsum([math.prod(one.tensor.shape) for one in own])
        for one, part in zip(own, np.split(flat, ends[:-1]), strict=True):
            one.found.append(part.reshape(one.tensor.shape))
