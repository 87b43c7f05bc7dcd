"""Cuts entries into buckets, and keeps the plans that one step can leave to the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._paddle import modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._comm.mesh import Mesh
from paddle_ext.distributed._comm.pipeline import Links, Stages
from paddle_ext.distributed._comm.replicas import Replicas
from paddle_ext.distributed._core import layout, metadata
from paddle_ext.distributed._core.bucket import Bucket, PlanContext, Table, Work
from paddle_ext.distributed._core.codec import DENSE, Precision, blocks_of
from paddle_ext.distributed._core.entries import Entries, Residuals
from paddle_ext.distributed._core.layout import Placement
from paddle_ext.distributed._core.sharded import ReduceScatter
from paddle_ext.distributed._options import Options
from paddle_ext.distributed._stats import Counters

# With so many buckets, one can be encoded while the last one travels.
_PARTS = 4
# The last bucket of a backward pass can't be hidden, so more are better until messages get short.
EARLY_PARTS = 8


class Measured(NamedTuple):
    """This is one rank's metadata, which is None where there are neither scales nor sketches."""

    plan: Plan
    metadata: Tensor | None


class Plan:
    def __init__(
        self,
        table: Table,
        positions: Index,
        sketched: int,
        bucket_numel: int | None,
        seed: int,
        counters: Counters,
    ) -> None:
        """The first `sketched` entries get a sketch. Without a `bucket_numel`, all entries that can
        share a bucket do."""
        mesh = table.placements[positions[0]].mesh if len(positions) else Mesh()
        meshes = [mesh.sharding.mesh, mesh] if mesh.sharding else [mesh]
        levels = [link for one in meshes for link in Links(one, counters).levels]
        counts, numels = table.code_counts[positions], table.numels[positions]
        packed_columns = table.columns[positions] * table.packs_scales[positions]
        runs = metadata.run_starts(numels, packed_columns, counts)
        sketches = table.sketch_lengths[positions[:sketched]]
        self._metadata = metadata.Metadata(sketches, counts, runs, levels)
        self.context = PlanContext(table, positions, self._metadata, seed, counters)
        # Whether `measure` reads every gradient, and so can also check their range.
        self.reads_all = sketched == len(positions) > 0
        # In a sharded job, these take the gradients to their owners first.
        self.scatters: list[ReduceScatter] = []
        # These are exchanged among the replicas.
        self.buckets: list[Bucket] = []
        # How many elements travel with each number of bits.
        self.numel_by_bits = Counter[int]()
        kinds = table.kinds[positions]
        for kind in dict.fromkeys(kinds.tolist()):
            self._add((kinds == kind).nonzero()[0], bucket_numel)

    def _add(self, index: Index, bucket_numel: int | None) -> None:
        table, positions = self.context.table, self.context.positions
        first = table.placements[positions[index[0]]]
        mesh = first.mesh
        self.numel_by_bits[first.encoding.codec.bits] += int(table.numels[positions[index]].sum())
        if mesh.sharding:
            self.scatters.append(ReduceScatter(self.context, index, bucket_numel))
            index = self.scatters[-1].own if mesh.across else index[:0]
        numels, first_shards = table.numels[positions[index]], table.first_shards[positions[index]]
        limit = int(numels.sum())
        if bucket_numel is not None:
            limit = layout.bucket_limit(limit, mesh.world_size, bucket_numel, _PARTS)
        for cut in layout.cuts(numels, limit):
            slots = layout.round_robin(numels[cut], first_shards[cut], mesh.world_size)
            self.buckets.append(Bucket(self.context, index[cut], slots, mesh))

    def measure(self, grads: TensorList, skip_update: Tensor = None, **check: Any) -> Measured:
        """With `found` and `limit`, a plan that `reads_all` checks the range in the same pass."""
        if not self._metadata.size:
            return Measured(self, None)
        own = storage.scratch([self._metadata.size], "uint8")
        for bucket in [*(x for scatter in self.scatters for x in scatter.measured), *self.buckets]:
            own = bucket.measure(grads, own, skip_update, **check)
        return Measured(self, own)

    def share(self, grads: TensorList, own: Measured, skip_update: Tensor = None) -> Stages:
        """Returns the `Work`, whose metadata is the same on every rank."""
        shared = None
        if self._metadata.size:
            shared = yield from self._metadata.all_reduce(own.metadata)
        return Work(self, grads, shared, skip_update)


@dataclass
class _Kept:
    """All this holds for one version of the entries. Each plan has what it was made for."""

    version: int
    placements: list[Placement] = field(default_factory=list)
    table: tuple[object, Table | None] = None, None
    # There is one for each group of entries.
    plans: dict[Any, tuple[object, Plan]] = field(default_factory=dict)
    early_plans: tuple[object, Sequence[tuple[Index, Plan]]] = None, ()


class Planner:
    def __init__(
        self, entries: Entries, residuals: Residuals, replicas: Replicas, options: Options
    ) -> None:
        self._entries, self._residuals = entries, residuals
        self._replicas, self._options = replicas, options
        self._last = _Kept(entries.version)

    def forget(self) -> None:
        """A plan holds the residuals, so it must go when they are replaced."""
        self._last = _Kept(self._entries.version)

    @property
    def _kept(self) -> _Kept:
        if self._last.version != self._entries.version:
            self.forget()
        return self._last

    @property
    def placements(self) -> list[Placement]:
        """An entry's first shard follows from the entries before it, so the shards fill evenly."""
        if placements := self._kept.placements:
            return placements
        numels = [entry.numel for entry in self._entries]
        lengths = layout.sketch_lengths(numels, [numels[i] for i in self._entries.trainable])
        blocks: dict[tuple[bool, Mesh], int] = {}
        for entry, numel, length in zip(self._entries, numels, lengths, strict=True):
            encoding, mesh = entry.encoding, self._replicas.of_group(entry.group).mesh
            if entry.is_local:
                encoding, mesh = encoding.dense(), Mesh()
            kind = encoding.codec == DENSE, mesh
            first = blocks.get(kind, 0) % mesh.world_size
            placements.append(Placement(encoding, mesh, first, entry.shape, entry.owner, length))
            blocks[kind] = blocks.get(kind, 0) + blocks_of(numel)
        return placements

    def make_state(self, positions: Index) -> None:
        placements = self.placements
        for position in positions.tolist():
            self._residuals.fit(position, placements[position])

    def last_plan(self, positions: Index, precision: Precision) -> Plan | None:
        """Returns it if it was made for the same. A program's variables are new each time."""
        made_for, plan = self._kept.plans.get(self._group_of(positions), (None, None))
        return plan if made_for == (positions.tobytes(), precision) and modes.is_dynamic() else None

    def plan(self, positions: Index, shared: int, precision: Precision) -> Plan:
        """The first `shared` entries are not local. Their state is made if it is missing."""
        if plan := self.last_plan(positions, precision):
            return plan
        made_for, table = self._kept.table
        codecs = replace(precision, has_sketches=False)
        if not (table and made_for == codecs and table.has_state[positions].all()):
            if made_for != codecs:
                # A sharded job's fallback frees the residuals that they hold.
                self._kept.plans.clear()
                self._kept.early_plans = None, ()
            table = self._table(positions, precision)
            self._kept.table = (codecs, table) if modes.is_dynamic() else (None, None)
        sketched = shared * precision.has_sketches
        plan = self._plan(table, positions, sketched, self._options.bucket_numel)
        self._kept.plans[self._group_of(positions)] = (positions.tobytes(), precision), plan
        return plan

    def _group_of(self, positions: Index) -> Any:
        return self._entries[positions[0]].group if len(positions) else None

    def early_cuts(self, positions: Index) -> list[slice]:
        """Returns the runs of these that would each travel as one during a backward pass."""
        placements = list(map(self.placements.__getitem__, positions.tolist()))
        numels, mesh = np.array([one.numel for one in placements], np.int64), self._replicas.mesh
        ranks = mesh.outermost.world_size
        size = layout.bucket_limit(
            int(numels.sum()), ranks, self._options.bucket_numel, EARLY_PARTS
        )
        if mesh.sharding:
            owners = np.array([one.owner for one in placements], np.int64)
            return list(layout.even_cuts(numels, owners, ranks, size))
        return list(layout.cuts(numels, size))

    def early_plans(
        self, positions: Index, precision: Precision, mesh: Mesh
    ) -> Sequence[tuple[Index, Plan]]:
        """Returns each of those runs with its plan, which uses the given mesh."""
        made_for = positions.tobytes(), precision
        if self._kept.early_plans[0] != made_for:
            table = self._table(positions, precision, mesh=mesh)
            runs = [positions[cut] for cut in self.early_cuts(positions)]
            plans = [
                self._plan(table, run, len(run) * precision.has_sketches, None) for run in runs
            ]
            self._kept.early_plans = made_for, list(zip(runs, plans, strict=True))
        return self._kept.early_plans[1]

    def _table(self, positions: Index, precision: Precision, **changes: Any) -> Table:
        needed, placements = set(positions.tolist()), []
        for position, usual in enumerate(self.placements):
            usual = replace(usual, falls_back=precision.falls_back)
            if position in needed or self._residuals.of(position):
                self._residuals.fit(position, usual)
            encoding = precision.encoding(position, usual.encoding)
            placements.append(replace(usual, encoding=encoding, **changes))
        return Table(placements, list(map(self._residuals.of, range(len(placements)))))

    def _plan(self, table: Table, positions: Index, sketched: int, limit: int | None) -> Plan:
        return Plan(table, positions, sketched, limit, self._options.seed, self._replicas.counters)
