"""Cuts tensors into buckets, and shares their side information before any of them is encoded.

That is one tensor of bytes: first the sketches, then each matrix's codes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._ranks.stats import Counters
from paddle_ext.distributed._ranks.topology import Route
from paddle_ext.distributed._wire import buckets, narrow
from paddle_ext.distributed._wire.buckets import Table
from paddle_ext.distributed._wire.links import Links
from paddle_ext.distributed._wire.pipeline import Stages
from paddle_ext.distributed._wire.scatter import Scatter
from paddle_ext.distributed._wire.side_info import all_reduce
from paddle_ext.distributed._wire.transfer import Flight, Transfer

# So that one bucket can be encoded while the last one travels.
_PARTS = 4


class Measured(NamedTuple):
    """One rank's side information. It is None where there are neither units nor sketches."""

    plan: Plan
    side_info: Tensor | None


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
        route = table.placements[index[0]].route if len(index) else Route()
        routes = [route.owners.route, route] if route.owners else [route]
        self._levels = [link for one in routes for link in Links(one, counters).levels]
        self._world_size = math.prod(link.size for link in self._levels)
        self._sketched = int(np.count_nonzero(table.is_shared[index])) if sketch else 0
        # The range is checked in the sketch's pass.
        self.checks = self._sketched == len(index) > 0
        self._sketch_ends = table.sums[index[: self._sketched]].cumsum()
        self._sketch_bytes = 2 * int(self._sketch_ends.max(initial=0))
        ends = table.codes[index].cumsum() + self._sketch_bytes
        offsets, size = ends - table.codes[index], int(ends[-1]) if len(ends) else 0
        # So that every rank's part is whole 16-bit words.
        self._size = size + -size % (2 * self._world_size)
        starts = narrow.runs_of(
            table.numels[index], table.columns[index] * table.narrows[index], offsets
        )
        self._runs = narrow.Runs(starts, self._size, self._world_size) if len(starts) else None

        def transfer_of(positions: Index, route: Route | None = None) -> Transfer:
            rows = index[positions]
            world_size = (route or table.placements[rows[0]].route).world_size
            bucket = buckets.bucket_of(
                positions, table.numels[rows], table.first_shards[rows], world_size
            )
            return Transfer(bucket, table, rows, self._sketch_ends, offsets, seed, counters, route)

        self.transfers: list[Transfer] = []
        self._measured: list[Transfer] = []
        self._scatters: list[Scatter] = []
        for positions in table.by_kind(index):
            route = table.placements[index[positions[0]]].route
            if route.owners:
                scatter = Scatter(table, index, positions, offsets, transfer_of, seed, counters)
                self._scatters.append(scatter)
                self.transfers += scatter.transfers
                self._measured += scatter.measured
                positions = scatter.own if route.across else positions[:0]
            numels = table.numels[index[positions]]
            limit = int(numels.sum())
            if bucket_numel is not None:
                limit = buckets.bucket_limit(limit, route.world_size, bucket_numel, _PARTS)
            transfers = [transfer_of(positions[cut]) for cut in buckets.cuts(numels, limit)]
            self.transfers += transfers
            self._measured += transfers

    def measure(self, grads: TensorList, skip_update: Tensor = None, **check: Any) -> Measured:
        """`check` may be `found` and `limit`, to check the range in the same pass if `checks`."""
        side_info = storage.scratch([self._size], "uint8") if self._size else None
        for transfer in self._measured if self._size else ():
            side_info = transfer.measure(grads, side_info, skip_update, **check)
        return Measured(self, side_info)

    def share(
        self, params: TensorList, grads: TensorList, own: Measured, skip_update: Tensor = None
    ) -> Stages:
        """Returns the `Flight`, whose side information is the same on every rank."""
        side_info, true_norm = own.side_info, None
        if self._size:
            side_info = yield from all_reduce(
                side_info, self._sketch_bytes, self._runs, self._levels
            )
        if self._sketched:
            (true_norm,) = _ops.sketch_norm_(
                side_info=side_info,
                true_norm=storage.scratch([self._sketched], "float32"),
                ranks=self._world_size,
                sketch_ends=self._sketch_ends,
            )
        shared = side_info, true_norm, skip_update
        return Flight(params, grads, self.transfers, *shared, self._scatters)
