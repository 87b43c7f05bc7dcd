"""Cuts the flat ranges that sharding gives a rank into tensors that have rows and columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle_ext import _shapes
from paddle_ext._paddle import gradients, views
from paddle_ext._paddle.modes import Tensor


@dataclass(frozen=True, eq=False)
class Part:
    """A part is consecutive elements of a parameter, with one owner, that travel as a tensor."""

    whole: Tensor
    start: int
    shape: tuple[int, ...]
    # The owner goes by its rank in the group. None stands for the sharding group.
    owner: int = 0
    group: Any = None

    def weights(self) -> Tensor:
        """The view is new each time, since a script may give a parameter other memory."""
        return views.elements(self.whole, self.start, self.shape)


class Range(NamedTuple):
    """One rank updates these elements of a parameter. It may end in padding."""

    whole: Tensor
    begin: int
    end: int
    owner: int = 0
    group: Any = None

    def parts(self) -> list[Part]:
        shape = tuple(self.whole.shape)
        end = min(self.end, math.prod(shape))
        if not _shapes.is_stack(shape):
            pieces = list(cut(self.begin, end, _shapes.row_length(shape)))
        elif self.group is None:
            # Checkpoints count these parts, so the whole matrices of a stack stay together.
            found = cut(self.begin, end, _shapes.row_length(shape))
            pieces = [(start, _as_stack(piece, shape)) for start, piece in found]
        else:
            size = shape[1] * shape[2]
            pieces = [
                piece
                for first in range(self.begin // size * size, end, size)
                for piece in cut(max(self.begin, first), min(end, first + size), shape[2])
            ]
        return [Part(self.whole, *piece, self.owner, self.group) for piece in pieces]


def _as_stack(piece: tuple[int, ...], stack: tuple[int, ...]) -> tuple[int, ...]:
    return (piece[0], *stack[1:]) if len(piece) == 2 and stack[0] > 1 else piece


def cut(begin: int, end: int, columns: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yields the start and shape of a range's whole rows, and of what lies before and after."""
    first = min(end, -(-begin // columns) * columns) if columns else end
    last = max(first, end // columns * columns) if columns else end
    if begin < first:
        yield begin, (first - begin,)
    if first < last:
        yield first, ((last - first) // columns, columns)
    if last < end:
        yield last, (end - last,)


class OwnParts:
    """It has this rank's parts, where only the traffic between the replicas is compressed."""

    def __init__(self, find_ranges: Callable[[], Iterable[tuple[str, Range]]]) -> None:
        """Each range comes with the name of the tensor that the optimizer has for it."""
        self._find_ranges = find_ranges
        self._parts: dict[str, list[Part]] = {}

    def parts(self) -> dict[str, list[Part]]:
        """It is empty while a pipeline has yet to hand over its buffers."""
        if not self._parts:
            self._parts = {name: one.parts() for name, one in self._find_ranges()}
        return self._parts

    def gradients(self, slices: list[Tensor]) -> dict[Part, Tensor]:
        """Returns a view for each part of those slices that have a gradient."""
        found: dict[Part, Tensor] = {}
        for one, grad in zip(slices, gradients.of(slices), strict=True):
            if grad is not None:
                parts = self.parts()[one.name]
                found |= {x: views.elements(grad, x.start - parts[0].start, x.shape) for x in parts}
        return found
