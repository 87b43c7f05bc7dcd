"""A sharded job's down leg: the deltas of the weights go from their owners to all ranks.

Every owner has one row of packets. The rows are equally long, since Gloo needs that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._ranks.channel import all_of
from paddle_ext.distributed._ranks.stats import Counters
from paddle_ext.distributed._ranks.topology import Route
from paddle_ext.distributed._wire import buckets
from paddle_ext.distributed._wire.codec import Codec
from paddle_ext.distributed._wire.links import Link, Links
from paddle_ext.distributed._wire.pipeline import Stages

# This leg needs rotations of its own, since it encodes what another has decoded.
_DOWN_SEED = 1 << 41


class Gather:
    def __init__(self, route: Route, seed: int, counters: Counters) -> None:
        assert route.owners
        self._owners, self._replicas = route.owners, route.across
        self._seed, self._counters = seed ^ _DOWN_SEED, counters

    def encoded(
        self,
        codec: Codec,
        roots: Sequence[int],
        weights: TensorList,
        deltas: Sequence[Tensor],
        marks: Sequence[Tensor | None],
        step: int,
    ) -> Stages:
        """Every rank, the owner too, adds the decoded deltas to its weights. `deltas` are those of
        the weights that this rank owns. Where there are marks, only marked weights move."""
        owners = self._owners
        numels = np.array([math.prod(weight.shape) for weight in weights], np.int64)
        # The order in which the links gather.
        rows = np.array(
            [owners.place_in_node(r) * owners.route.nodes + owners.node_of(r) for r in roots]
        )
        order = rows.argsort(kind="stable")
        slots = np.empty_like(order)
        slots[order], length = buckets.side_by_side(numels[order], rows[order])
        packets = storage.scratch([1, length, codec.packet_bytes], "uint8")
        # A new seed in each step saves a count for each tensor.
        given: dict[str, Any] = {"bits": codec.bits, "seed": self._seed ^ step}
        steps = TensorList(storage.scratch([1], "int64") for _ in weights)
        if deltas:
            own = (np.array(roots) == owners.all.rank).nonzero()[0]
            first = slots[own] % length
            _ops.encode_(
                grad=deltas, step=steps.take(own), packets=packets, first_slot=first, **given
            )
        packets = yield from Links(owners.route, self._counters).gathered(packets)
        given |= {"packets": packets.reshape([1, -1, codec.packet_bytes])}
        given |= {"first_shard": 0, "world_size": 1}

        def decode(index: Index, into: Sequence[Tensor], keep: float) -> None:
            places: dict[str, Any] = {"first_slot": slots[index], "numel": numels[index]}
            _ops.decode_(grad=into, step=steps.take(index), keep=keep, **places, **given)

        has_marks = np.array([marks[i] is not None for i in order])
        if len(plain := order[~has_marks]):
            decode(plain, weights.take(plain), keep=1.0)
        # One at a time, since each needs room for its delta.
        for i in order[has_marks]:
            delta = storage.scratch(weights[i].shape, "bfloat16")
            decode(np.array([i]), [delta], keep=0.0)
            _ops.keep_marked_(x=[delta], marks=[marks[i]])
            add_negating([weights[i]], [delta], [weights[i]])

    def exactly(self, roots: Sequence[int], weights: Sequence[Tensor]) -> Stages:
        """All ranks of the sharding group get the weights that the owners hold."""
        link = Link(self._owners.all, self._counters, False)
        yield all_of([link.spread_from(*pair) for pair in zip(roots, weights, strict=True)])

    def from_first_replica(self, roots: Sequence[int], weights: Sequence[Tensor]) -> Stages:
        """All ranks get the weights that the first sharding group's owners hold."""
        yield from self.exactly(roots, weights)
        if self._replicas:
            link = Link(self._replicas, self._counters, False)
            yield all_of([link.spread_from(0, weight) for weight in weights])

    def count_dense(self, weights: Sequence[Tensor]) -> None:
        size = sum(math.prod(weight.shape) * weight.element_size() for weight in weights)
        self._counters.dense_bytes += (self._owners.route.nodes - 1) * size // self._owners.all.size


def add_negating(first: Sequence[Tensor], second: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
    """Adds tensors of any floating types, which Paddle can't. `second` is left negated."""
    _ops.rescale_(x=second, factor=paddle.full([len(second)], -1, "float32"))
    _ops.difference_(x=first, y=second, gap=sums)
