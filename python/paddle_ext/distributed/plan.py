"""A step's tensors in buckets, which travel several at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed import layout
from paddle_ext.distributed.pipeline import Pipeline, Stages
from paddle_ext.distributed.side_info import SideInfo, SideInfoLayout
from paddle_ext.distributed.stats import Counters, Traffic
from paddle_ext.distributed.table import Table
from paddle_ext.distributed.topology import Route
from paddle_ext.distributed.transfer import Transfer

# So that one bucket can be encoded while the last one travels.
_PARTS = 4


class Measured(NamedTuple):
    """One rank's side information."""

    plan: Plan
    packed: Tensor | None


class Plan:
    def __init__(
        self,
        table: Table,
        index: Index,
        sketch: bool,
        bucket_numel: int | None,
        seed: int,
        counters: Counters,
    ) -> None:
        """For the table's rows at `index`, with the local tensors last. Without a `bucket_numel`,
        all that can share a bucket do."""
        self._counters = counters
        route = table.placements[index[0]].route if len(index) else Route()
        # Whether any tensor's mean is over several ranks.
        self.is_shared = route.across is not None
        sketched = int(np.count_nonzero(table.is_shared[index])) if sketch else 0
        self._side = SideInfoLayout(route, table.codes[index], sketched)
        # The check is made in the sketch's pass.
        self.checks = sketched == len(index) > 0
        self.transfers: list[Transfer] = []
        for positions in table.by_kind(index):
            rows = index[positions]
            numels, world_size = table.numels[rows], table.placements[rows[0]].route.world_size
            limit = int(numels.sum())
            if bucket_numel is not None:
                limit = layout.bucket_limit(limit, world_size, bucket_numel, _PARTS)
            for cut in layout.cuts(numels, limit):
                shards = table.first_shards[rows[cut]]
                bucket = layout.bucket_of(positions[cut], numels[cut], shards, world_size)
                self.transfers.append(Transfer(bucket, table, rows[cut], self._side, seed))
        self.traffic = sum((one.traffic() for one in self.transfers), Traffic())
        self.side_traffic = self._side.traffic()

    def measure_own(self, grads: TensorList, skip_update: Tensor | None, **check: Any) -> Measured:
        """`check` may be `found` and `limit`, to check the range in the same pass if `checks`."""
        packed = self._side.room()
        for transfer in () if packed is None else self.transfers:
            packed = transfer.measure(grads, packed, skip_update, **check)
        return Measured(self, packed)

    def sharing(self, own: Measured) -> Stages:
        """Returns the side information, which is the same on every rank."""
        if own.packed is None:
            return SideInfo(None, None)
        return (yield from self._side.share(own.packed))

    def measure(
        self, grads: Sequence[Tensor], skip_update: Tensor | None, own: Measured | None = None
    ) -> SideInfo:
        """Collective. `own` saves the pass over the gradients, if it is of this plan."""
        if own is None or own.plan is not self:
            own = self.measure_own(TensorList.of(grads), skip_update)
        (side,) = Pipeline([self.sharing(own)], self._counters).finish()
        self._counters.add(self.side_traffic)
        if side.packed is not None:
            self._counters.true_norms = side.true_norm
        return side

    def send(self, stages: Iterable[Stages]) -> None:
        """Collective."""
        Pipeline(list(stages), self._counters).finish()
        self._counters.add(self.traffic)
