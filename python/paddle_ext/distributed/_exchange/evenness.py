"""Finds the small and thin matrices that can do without units, whose codes would weigh on them.

Units keep a block's noise out of its small elements. They are of no use to a matrix in which few
elements are much smaller than their block, but an embedding or an output layer needs them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from paddle_ext._paddle.modes import Array
from paddle_ext.distributed._wire.codec import BLOCK
from paddle_ext.distributed._wire.transfer import Flight

# With fewer elements for each code, the codes add over a half to the packets of 1 bit. Wider
# matrices keep theirs: a small Transformer's attention learns more slowly without them.
_THIN = 16
# An element is drowned if its unit is under this share of its block's. A fourth of them may be.
_DROWNED, _MOST_DROWNED = 1 / 8, 1 / 4
# A matrix is judged in the first steps, since its gradient may begin as zeros, as LoRA's does. Its
# evenness may end later, which shows only once it has had units for a while: until then its
# residual is even.
_STEPS_WITH_UNITS, _EVERY = 10, 500


@dataclass
class Evenness:
    """Of one optimizer's matrices, by their ids. All ranks judge the same codes."""

    even: set[int] = field(default_factory=set)
    # These keep their units for good.
    uneven: set[int] = field(default_factory=set)

    def without_units(self, step: int) -> set[int]:
        return self.even if step < _EVERY or step % _EVERY >= _STEPS_WITH_UNITS else set()

    def wants(self, key: int, step: int) -> bool:
        """Whether to judge this matrix's units, if they have travelled."""
        return is_due(step) and key not in self.uneven

    def judge(self, key: int, codes: Array, columns: int) -> None:
        if not codes.any():
            return
        # Only units keep a row that has no gradient from moving.
        if codes.all() and _share_drowned(codes, columns) <= _MOST_DROWNED:
            self.even.add(key)
        else:
            self.keep_units(key)

    def keep_units(self, key: int) -> None:
        self.even.discard(key)
        self.uneven.add(key)


def is_due(step: int) -> bool:
    return step < _STEPS_WITH_UNITS or step % _EVERY == _STEPS_WITH_UNITS - 1


def thin_matrices(flight: Flight) -> Iterator[tuple[int, slice, int]]:
    """Those that have units: each one's id, where its codes lie in the side information, and its
    number of columns."""
    numels, columns, offsets = flight.matrices
    codes = columns + numels // columns.clip(1)
    for i in ((columns > 0) & (_THIN * codes > numels)).nonzero()[0]:
        place = slice(offsets[i], offsets[i] + codes[i])
        yield int(flight.params.addresses[i]), place, int(columns[i])


def _share_drowned(codes: Array, columns: int) -> float:
    # See UnitOfCode in units.h. These products are exact, so all machines find the same.
    units = np.ldexp(1 + codes % 2 / 2, codes.astype(int) // 2 - 64)
    squares = np.square(np.outer(units[:-columns], units[-columns:])).ravel()
    sizes = np.diff(starts := np.arange(0, len(squares), BLOCK), append=len(squares))
    means = np.repeat(np.add.reduceat(squares, starts) / sizes, sizes)
    return float(np.mean(squares < _DROWNED**2 * means))
