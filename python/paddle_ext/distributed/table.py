"""What an exchange knows about its tensors, by columns, so that a plan can pick rows at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed.placement import RESIDUALS, Placement


class Table:
    def __init__(
        self,
        placements: Sequence[Placement],
        states: Sequence[Mapping[str, Tensor]],
        is_shared: Sequence[bool],
    ) -> None:
        self.placements, self.is_shared = placements, np.array(is_shared, bool)
        rows = [(one.numel, one.first_shard, one.unit_columns) for one in placements]
        self.numels, self.first_shards, self.columns = np.array(rows, np.int64).reshape(-1, 3).T
        # The number of a matrix's row and column codes.
        self.codes = np.where(self.columns, self.columns + self.numels // self.columns.clip(1), 0)
        # A step count stands in for a residual that a tensor lacks, and is never picked.
        self.state = {
            name: TensorList(state.get(name, state["step"]) for state in states)
            for name in ("step", *RESIDUALS)
        }
        kinds: dict[object, int] = {}
        numbers = [kinds.setdefault((one.encoding, one.route), len(kinds)) for one in placements]
        self._kinds, self._kind_count = np.array(numbers, np.int64), len(kinds)

    def by_kind(self, index: Index) -> Iterator[Index]:
        """The positions in `index` of each set of tensors that can share a bucket."""
        if self._kind_count == 1 and len(index):
            yield np.arange(len(index))
            return
        kinds = self._kinds[index]
        for kind in dict.fromkeys(kinds.tolist()):
            yield (kinds == kind).nonzero()[0]
