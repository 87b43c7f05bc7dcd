"""Gives each tensor its owners, and keeps the plans that one step can leave to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from paddle_ext._paddle import fleet, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._exchange.checkpoints import Layout
from paddle_ext.distributed._exchange.job import Options, Source
from paddle_ext.distributed._exchange.replicas import Replicas
from paddle_ext.distributed._exchange.residuals import Residuals
from paddle_ext.distributed._ranks.topology import Route
from paddle_ext.distributed._wire import buckets
from paddle_ext.distributed._wire.buckets import Table
from paddle_ext.distributed._wire.codec import DENSE, Encoding, blocks_of
from paddle_ext.distributed._wire.ownership import Placement
from paddle_ext.distributed._wire.plan import Plan

# The last bucket of a backward pass can't be hidden, so more are better until messages get short.
_EARLY_PARTS = 8


@dataclass(frozen=True)
class Recipe:
    """How one exchange's tensors travel, beyond their encodings."""

    # Whether the true norms are estimated.
    sketch: bool = False
    # Whether all go at 4 bits or more, and leave no residual.
    care: bool = False
    # The ids of the tensors that go at 4 bits in any case, and of those that go as float32 now.
    four_bit: frozenset[int] = frozenset()
    unfit: frozenset[int] = frozenset()

    def encoding(self, key: int, usual: Encoding) -> Encoding:
        if key in self.unfit:
            return usual.dense()
        return usual.four_bit() if self.care or key in self.four_bit else usual

    def placement(self, key: int, usual: Placement) -> Placement:
        encoding = self.encoding(key, usual.encoding)
        return replace(usual, encoding=encoding, is_careful=self.care)

    @property
    def codecs(self) -> object:
        return self.care, self.four_bit, self.unfit


def sketch_lengths(params: Sequence[Tensor], trainable: Sequence[Tensor]) -> list[int]:
    """A short sketch gives a noisier norm, so it is only for a model of many small tensors. There
    full ones would add over 3% to the bytes, and the errors of many norms cancel in the whole."""
    count, total = len(trainable), sum(math.prod(param.shape) for param in trainable)
    if count < 16 or total >= 2**15 * count:
        return [64] * len(params)
    numels = (math.prod(param.shape) for param in params)
    return [16 if numel < 2**12 else 32 if numel < 2**13 else 64 for numel in numels]


@dataclass
class _Kept:
    # How often the ranks had compared their parameters.
    comparisons: int
    # By a parameter's id.
    placements: dict[int, Placement] = field(default_factory=dict)
    # The parameters that have state, and their table under some codecs.
    table: tuple[TensorList, Table, object] | None = None
    # Each with what it was made for.
    plan: tuple[object, Plan | None] = None, None
    early_plans: tuple[object, Sequence[tuple[TensorList, Plan]]] = None, ()


class Planner:
    def __init__(
        self, source: Source, residuals: Residuals, replicas: Replicas, options: Options
    ) -> None:
        self._source, self._residuals = source, residuals
        self._replicas, self._options = replicas, options
        self._last = _Kept(0)

    def forget(self) -> None:
        """The plans hold the residuals."""
        self._last = _Kept(self._replicas.comparisons)

    @property
    def _kept(self) -> _Kept:
        if self._last.comparisons != self._replicas.comparisons:
            self.forget()
        return self._last

    def placement(self, param: Tensor) -> Placement:
        """A tensor's first shard follows from the tensors before it, so the shards fill evenly."""
        placements = self._kept.placements
        if id(param) not in placements:
            self._replicas.connect()
            slots: dict[tuple[bool, Route], int] = {}
            members = self._source.params()
            sketches = sketch_lengths(members, self._replicas.trainable)
            for member, sums in zip(members, sketches, strict=True):
                encoding, route = self._source.encoding(member), self._replicas.route
                if fleet.is_local(member):
                    encoding, route = encoding.dense(), Route()
                kind = encoding.codec == DENSE, route
                slot, shape = slots.get(kind, 0), tuple(member.shape)
                first, owner = slot % route.world_size, self._source.sharding_rank(member)
                placements[id(member)] = Placement(encoding, route, first, shape, owner, sums)
                slots[kind] = slot + blocks_of(math.prod(shape))
        return placements[id(param)]

    def layout(self) -> Layout:
        self._replicas.connect()
        return Layout.of(self._replicas.route, map(self.placement, self._source.params()))

    def last_plan(self, params: TensorList, recipe: Recipe) -> Plan | None:
        """If it was for these. A program's variables are new Python objects each time."""
        made_for, plan = self._kept.plan
        return plan if made_for == (params.words, recipe) and modes.is_dynamic() else None

    def plan(self, params: TensorList, recipe: Recipe) -> Plan:
        """Makes the state that is missing."""
        if plan := self.last_plan(params, recipe):
            return plan
        kept = self._kept
        if not modes.is_dynamic():
            return self._plan(self._table(params, recipe), np.arange(len(params)), recipe)
        if not kept.table or kept.table[2] != recipe.codecs or kept.table[0].find(params) is None:
            self._residuals.fit(params, self.placement)
            members = TensorList(filter(self._residuals.of, self._source.params()))
            self._residuals.fit(
                members, lambda p: replace(self.placement(p), is_careful=recipe.care)
            )
            kept.table = members, self._table(members, recipe), recipe.codecs
        index = kept.table[0].find(params)
        assert index is not None
        plan = self._plan(kept.table[1], index, recipe)
        kept.plan = (params.words, recipe), plan
        return plan

    def early_cuts(self, params: Sequence[Tensor]) -> list[slice]:
        """The runs of these that would each travel as one during a backward pass."""
        known = map(self._kept.placements.get, map(id, params))
        placements = (one or self.placement(p) for one, p in zip(known, params, strict=True))
        numels = np.array([math.prod(one.shape) for one in placements], np.int64)
        sizes = int(numels.sum()), self._replicas.route.world_size, self._options.bucket_numel
        return list(buckets.cuts(numels, buckets.bucket_limit(*sizes, _EARLY_PARTS)))

    def early_plans(
        self, params: TensorList, recipe: Recipe, route: Route
    ) -> Sequence[tuple[TensorList, Plan]]:
        """One for each of those runs."""
        if self._kept.early_plans[0] != (params.words, recipe):
            self._residuals.fit(params, self.placement)
            table, rows = self._table(params, recipe, route=route), np.arange(len(params))
            cuts = [rows[cut] for cut in self.early_cuts(params)]
            plans = [(params.take(cut), self._plan(table, cut, recipe, True)) for cut in cuts]
            self._kept.early_plans = (params.words, recipe), plans
        return self._kept.early_plans[1]

    def _table(self, params: Sequence[Tensor], recipe: Recipe, **changes: Any) -> Table:
        placements = [
            replace(recipe.placement(id(p), self.placement(p)), **changes) for p in params
        ]
        is_shared = [not fleet.is_local(param) for param in params]
        return Table(placements, list(map(self._residuals.of, params)), is_shared)

    def _plan(self, table: Table, index: Index, recipe: Recipe, as_one: bool = False) -> Plan:
        limit = None if as_one else self._options.bucket_numel
        return Plan(table, index, recipe.sketch, limit, self._options.seed, self._replicas.counters)
