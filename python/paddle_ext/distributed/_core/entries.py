"""The table of the tensors that an exchange sends, and of their residuals.

Everything else in the core addresses a tensor by its position in this table.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import fleet, gradients, views
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.parts import Part
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._core.codec import Encoding
from paddle_ext.distributed._core.layout import RESIDUALS, Placement


@dataclass(frozen=True, eq=False)
class Entry:
    """An entry is a whole parameter, or under sharding stage 1 a part of one."""

    param: Tensor
    encoding: Encoding
    part: Part | None = None
    # False for one that each rank has so far kept to itself, in which the replicas may differ.
    is_averaged: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape if self.part else tuple(self.param.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def owner(self) -> int:
        """Where stage 1 is compressed, this rank of its group updates it."""
        return self.part.owner if self.part else 0

    @property
    def group(self) -> Any:
        """It is None unless the entry travels in a group of its own, as a sharded expert does."""
        return self.part.group if self.part else None

    @property
    def is_local(self) -> bool:
        """Each rank has its own, as it has of an expert that has no replicas."""
        return not self.part and fleet.is_local(self.param)

    def weights(self) -> Tensor:
        return self.part.weights() if self.part else self.param

    def is_like(self, other: Entry) -> bool:
        return (
            self.param is other.param
            and self.part is other.part
            and (self.encoding, self.is_averaged) == (other.encoding, other.is_averaged)
        )


class Entries:
    """The replicas have their shared entries in the same order. The table grows at its end."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._params: TensorList | None = None
        self._groups: Index | None = None
        # It changes whenever what has been worked out from the table no longer holds.
        self.version = 0
        # As of the last comparison: the entries that are not local, and those that a rank trains.
        self.shared: Index = np.zeros(0, np.int64)
        self.trainable: Index = self.shared
        # So many entries have been compared, unless the ranks must compare all again.
        self._compared: int | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, position: int) -> Entry:
        return self._entries[position]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def put(self, position: int, entry: Entry) -> None:
        """Replaces an entry, or adds one at the end."""
        if position == len(self) or not entry.is_like(self[position]):
            self._entries[position : position + 1] = [entry]
            self._params = self._groups = None
            self.version += 1

    @property
    def params(self) -> TensorList:
        if self._params is None:
            self._params = TensorList(entry.param for entry in self)
        return self._params

    def gradients(self, positions: Index) -> TensorList:
        """Returns what these entries' parameters hold now, with zeros where they hold nothing."""
        params = self.params.take(positions)
        held = zip(params, gradients.of(params), strict=True)
        wholes = gradients.plain(params, [gradients.zeros(p) if g is None else g for p, g in held])
        parts = (self[position].part for position in positions.tolist())
        return TensorList(
            views.elements(grad, part.start, part.shape) if part else grad
            for grad, part in zip(wholes, parts, strict=True)
        )

    def by_group(self, positions: Index) -> list[Index]:
        """Says where each group's entries stand among these. All ranks have one order of groups."""
        if self._groups is None:
            numbers: dict[Any, int] = {}
            found = [numbers.setdefault(entry.group, len(numbers)) for entry in self]
            self._groups = np.array(found, np.int64)
        groups = self._groups[positions]
        return [(groups == number).nonzero()[0] for number in np.unique(groups)]

    def note_comparison(self, shared: Index, trainable: Index) -> None:
        self.shared, self.trainable, self._compared = shared, trainable, len(self)
        self.version += 1

    def compare_again(self) -> None:
        """Makes the ranks compare their entries at the next step."""
        self._compared = None

    def are_compared(self, positions: Index) -> bool:
        return self._compared is not None and bool(positions.max(initial=-1) < self._compared)


class Residuals:
    """An entry's state is its "step" count and its residuals, or nothing before its first step."""

    def __init__(
        self, entries: Entries, kept_by: Callable[[Tensor], dict[str, Tensor]] | None
    ) -> None:
        """`kept_by` finds a parameter's state, if the caller makes it and keeps it with its own."""
        self._entries, self._kept_by = entries, kept_by
        self._states: dict[int, dict[str, Tensor]] = {}
        # The loss scale that is in an entry's residuals, unless it is 1.
        self._loss_scales: dict[int, float] = {}

    def of(self, position: int) -> dict[str, Tensor]:
        if self._kept_by:
            return self._kept_by(self._entries[position].param)
        return self._states.get(position, {})

    def fit(self, position: int, placement: Placement) -> None:
        """Makes the state that this placement needs, and frees what it doesn't."""
        if not self._kept_by:
            held = self.of(position)
            self._states[position] = {
                name: held[name] if name in held else paddle.zeros(shape, dtype)
                for name, (shape, dtype) in placement.state_shapes().items()
            }

    def forget(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._states.pop(position, None)
            self._loss_scales.pop(position, None)

    def drop(self, positions: Iterable[int]) -> None:
        """Sets the residuals to zero."""
        if held := [tensor for position in positions for tensor in self._residuals_of(position)]:
            _ops.rescale_(x=held, factor=paddle.zeros([len(held)], "float32"))

    def follow(self, positions: Index, loss_scale: float) -> None:
        """A residual is part of a gradient, so it must carry the same loss scale."""
        if loss_scale == 1 and not self._loss_scales:
            return
        for position in positions.tolist():
            before = self._loss_scales.pop(position, 1.0)
            if loss_scale != 1:
                self._loss_scales[position] = loss_scale
            if before != loss_scale:
                for residual in self._residuals_of(position):
                    residual.scale_(loss_scale / before)

    def unscaled(self, position: int) -> dict[str, Tensor]:
        """Returns the state with its residuals in float32, and without the loss scale."""
        state, scale = dict(self.of(position)), self._loss_scales.get(position, 1.0)
        for name in state.keys() & RESIDUALS:
            if state[name].dtype != paddle.float32:
                state[name] = state[name].astype("float32")
            if scale != 1:
                state[name] = state[name] / scale
        return state

    def _residuals_of(self, position: int) -> list[Tensor]:
        return [tensor for name, tensor in self.of(position).items() if name in RESIDUALS]


class Sent(NamedTuple):
    param: Tensor
    # None in two levels, where a rank encodes part of its node's mean, and not its own gradient.
    grad: Tensor | None
    up_residual: Tensor


class Observer(Protocol):
    """A gradient monitor looks at the residuals before and after each exchange of its subject's."""

    subject: Any

    def around(
        self, sent: list[Sent], loss_scale: float
    ) -> contextlib.AbstractContextManager[None]: ...


# A monitor may be made before the exchange or after it.
observers: weakref.WeakSet[Observer] = weakref.WeakSet()


def observers_of(subjects: list[Any]) -> list[Observer]:
    return [observer for observer in list(observers) if observer.subject in subjects]
