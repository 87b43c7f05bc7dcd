"""The parameters that have state, sorted into batches once, of which each step takes a part."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from paddle_ext._paddle import gradients
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.optimizer._decay import coefficient
from paddle_ext.optimizer._groups import Batch, Groups
from paddle_ext.optimizer._state import State


class Roster:
    def __init__(self, groups: Groups, state: State, params: Sequence[Tensor], also: Any) -> None:
        """`also` is whatever else the state depends on."""
        self.params, self._groups = TensorList(params), groups
        self._batches = groups.batches(params, state)
        # Each parameter's batch, and its place there.
        self._batch, self._place = np.zeros((2, len(params)), np.int64)
        for number, batch in enumerate(self._batches):
            self._batch[batch.positions] = number
            self._place[batch.positions] = np.arange(len(batch.positions))
        self._is_unfused = np.array([groups.decay.needs_ops(p, groups.of(p)) for p in params], bool)
        self._attributes = gradients.attributes(params)
        self._regularizers = list(
            filter(None, {id(x): x for x in self._own("regularizer")}.values())
        )
        self._rates = list(map(copy.copy, self._own("optimize_attr")))
        self._signature = self._current_signature(also)

    def _own(self, name: str) -> list[Any]:
        return list(map(dict.get, self._attributes, repeat(name)))

    def _current_signature(self, also: Any) -> list[Any]:
        return [
            also,
            self._groups.digest,
            self._groups.decay.signature(self.params),
            self._own("regularizer"),
            list(map(coefficient, self._regularizers)),
        ]

    def is_current(self, also: Any) -> bool:
        """Whether no name, type or option has changed."""
        return (
            self._own("optimize_attr") == self._rates
            and self._current_signature(also) == self._signature
        )

    def batches(self, index: Index, leave_out: Sequence[int] = ()) -> list[Batch]:
        """Of the parameters at `index`, into which the positions and `leave_out` lead."""
        positions, first = np.arange(len(index)), np.empty(len(self.params), np.int64)
        # A shared weight that is listed twice still takes one step.
        first[index[::-1]] = positions[::-1]
        counts = first[index] == positions
        if leave_out:
            counts &= ~np.isin(index, index[leave_out])
        positions = positions[counts]
        if len(self._batches) == 1:
            parts = [positions]
        else:
            numbers = self._batch[index[positions]]
            ends = np.bincount(numbers, minlength=len(self._batches)).cumsum().tolist()
            positions = positions[numbers.argsort(kind="stable")]
            parts = [positions[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]
        return [
            batch.take(self._place[index[part]], part)
            for batch, part in zip(self._batches, parts, strict=True)
            if len(part)
        ]

    def unfused(self, index: Index) -> list[int]:
        """The positions of parameters whose regularizer is not the kernels' own L2 decay."""
        return self._is_unfused[index].nonzero()[0].tolist()


class Selection:
    """A step's part of the roster. It must be quick to make, since a mixture of experts has another
    set in every step."""

    def __init__(self, roster: Roster, index: Index) -> None:
        self.roster, self.index, self.unfused = roster, index, roster.unfused(index)
        # What a user has worked out from it, for as long as the key lives.
        self.kept: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def batches(self) -> list[Batch]:
        return self.roster.batches(self.index)
