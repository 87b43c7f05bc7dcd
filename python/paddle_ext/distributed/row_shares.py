"""How a vocabulary matrix's squared norm is spread over its rows.

A word's row gets a large gradient now and then, and its residual is sent over the following steps.
One `rho` for the whole matrix would give Adam's v too little at first, and too much afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed import layout
from paddle_ext.distributed.pipeline import Pipeline
from paddle_ext.distributed.side_info import SideInfoLayout, measure_workspace
from paddle_ext.distributed.stats import Counters
from paddle_ext.distributed.topology import Route

_FEWEST_ROWS = 2**14


def is_vocabulary(shape: Sequence[int]) -> bool:
    """Beside shorter rows, one more byte for each would cost too much."""
    return len(shape) == 2 and shape[0] >= _FEWEST_ROWS and shape[0] >= shape[1] >= layout.BLOCK


class RowShares:
    def __init__(self, grads: list[Tensor], route: Route) -> None:
        """The gradients must still be this rank's own."""
        self._grads = grads
        self._rows, self._columns = np.array([grad.shape for grad in grads], np.int64).T
        self._side = SideInfoLayout(route, self._rows + self._columns, 0)
        self._own = self._measure()

    def rhos(self, true_norms: Sequence[float], counters: Counters) -> list[Array]:
        """Collective, once no bucket is under way and the gradients are decoded. Divides each true
        squared norm among the rows as the ranks' own squares are, and that by the decoded ones."""
        (shared,) = Pipeline([self._side.share(self._own)], counters).finish()
        counters.add(self._side.traffic())
        squares = zip(self._squares(shared.packed), self._squares(self._measure()), strict=True)
        return [
            np.divide(
                norm**2 * own, own.sum() * mean, np.ones_like(own), where=own.sum() * mean > 0
            )
            for norm, (own, mean) in zip(true_norms, squares, strict=True)
        ]

    def _measure(self) -> Tensor:
        """The units of a gradient with no residual are its rows' root mean squares."""
        count, numel = len(self._grads), int(self._rows @ self._columns)
        return _ops.measure_(
            grad=self._grads,
            step=[storage.scratch([1], "int64")] * count,
            side_info=self._side.room(),
            workspace=measure_workspace(numel, int(self._columns.sum()), count),
            first_slot=[0] * count,
            columns=self._columns,
            unit_offset=self._side.unit_offsets,
        )[0]

    def _squares(self, packed: Tensor) -> list[Array]:
        """Each row's squared norm. See UnitOfCode in funcs/units.h."""
        codes = packed.numpy().astype(np.int32)
        units = np.ldexp((2.0 + codes % 2) * (codes > 0), codes // 2 - 65)
        places = zip(self._side.unit_offsets, self._rows, self._columns, strict=True)
        return [columns * units[first : first + rows] ** 2 for first, rows, columns in places]
