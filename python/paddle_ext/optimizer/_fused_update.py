"""Hands each bucket's packets to an optimizer's own op, which never writes the mean to memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index
from paddle_ext.distributed._core import Bucket, Step, Work
from paddle_ext.optimizer._groups import Batch
from paddle_ext.optimizer._roster import Selection


class PlacedBatch(NamedTuple):
    """One op can update these among a bucket's tensors."""

    batch: Batch
    # These arguments say where they lie in the bucket.
    places: dict[str, Any]
    # It says where they stand in the work's tables.
    rows: Index


class Delivery(NamedTuple):
    """An optimizer needs this beside a bucket's packets."""

    bucket: Bucket
    work: Work
    batches: list[PlacedBatch]
    learning_rate: Tensor
    # A table like the true norms, or None.
    clip_factor: Tensor | None


class Deliveries:
    """It makes those of one step."""

    def __init__(
        self, step: Step, selection: Selection, rate: Tensor, factors: Mapping[Work, Tensor]
    ) -> None:
        self._positions, self._selection = step.positions, selection
        self._rate, self._factors = rate, factors

    def of(self, bucket: Bucket, work: Work) -> Delivery:
        selection = self._selection
        if bucket not in selection.kept:
            rows = selection.index[_places(work.positions[bucket.index], self._positions)]
            selection.kept[bucket] = [
                PlacedBatch(batch, bucket.places(batch.positions), bucket.index[batch.positions])
                for batch in selection.roster.batches(rows)
            ]
        factor = self._factors.get(work) if bucket.is_sketched else None
        return Delivery(bucket, work, selection.kept[bucket], self._rate, factor)


def _places(some: Index, among: Index) -> Index:
    order = among.argsort()
    return order[np.searchsorted(among, some, sorter=order)]
