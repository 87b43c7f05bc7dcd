"""A sharded job's up leg: gradients go to their owners.

Every owner has one row of packets. The rows are equally long, since Gloo needs that.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._ranks.channel import all_of
from paddle_ext.distributed._ranks.stats import Counters
from paddle_ext.distributed._ranks.topology import Route
from paddle_ext.distributed._wire import buckets
from paddle_ext.distributed._wire.buckets import Table
from paddle_ext.distributed._wire.codec import DENSE
from paddle_ext.distributed._wire.links import Link, Links
from paddle_ext.distributed._wire.ownership import UP
from paddle_ext.distributed._wire.pipeline import Stages
from paddle_ext.distributed._wire.transfer import Feedback, Flight, Transfer

# Each leg needs rotations of its own, since it encodes what another has decoded.
_UP_SEED = 1 << 40


class Scatter:
    """The up leg of the tensors that share a codec. An owner's own gradient is not encoded."""

    def __init__(
        self,
        table: Table,
        index: Index,
        positions: Index,
        offsets: Index,
        transfer_of: Callable[[Index, Route], Transfer],
        seed: int,
        counters: Counters,
    ) -> None:
        """`positions` lead into `index` and the codes' `offsets`, and `index` into the table."""
        placements = [table.placements[row] for row in index[positions]]
        route, self._codec = placements[0].route, placements[0].encoding.codec
        assert route.owners
        self._owners, self._counters = route.owners, counters
        self._links = Links(route.owners.route, counters)
        self._positions, self._roots = positions, np.array([one.owner for one in placements])
        is_own = self._roots == route.owners.all.rank
        is_sent = np.array(list(map(route.owners.is_counterpart, self._roots)))
        self.own, self._has_replicas = positions[is_own], route.across is not None

        def flat(chosen: Index) -> list[Transfer]:
            return [transfer_of(positions[chosen], Route())] if chosen.any() else []

        # Between replicas, the plan's own transfers measure and count this rank's tensors.
        self._arriving = flat(is_own)
        self.transfers = [] if self._has_replicas or self._codec == DENSE else self._arriving
        self.measured = flat(is_sent) + flat(~(is_own | is_sent))
        self.measured += [] if self._has_replicas else self._arriving
        is_counted = is_own & (self._has_replicas or self._codec != DENSE)
        self._uncounted = table.state["step"].take(index[positions[~is_counted]])
        numel, nodes = int(table.numels[index[positions]].sum()), route.owners.route.nodes
        self._dense_bytes = (nodes - 1) * 4 * numel // route.owners.all.size
        for transfer in self._arriving:
            transfer.arrival = {"sources": nodes, "keep": 1 / nodes, "seed": seed ^ _UP_SEED}
        # The rows are those of this rank and its counterparts.
        order = (is_own | is_sent).nonzero()[0]
        order = order[self._roots[order].argsort(kind="stable")]
        rows = np.array(list(map(route.owners.node_of, self._roots[order])), np.int64)
        slots, self._length = buckets.side_by_side(table.numels[index[positions[order]]], rows)
        self._sent = positions[order[is_sent[order]]]
        sent = index[self._sent]
        self._arguments: dict[str, Any] = {
            "residual": None if placements[0].is_careful else table.state[UP].take(sent),
            "step": table.state["step"].take(sent),
            "first_slot": slots[is_sent[order]],
            "columns": table.columns[sent],
            "unit_offset": offsets[self._sent],
            "bits": self._codec.bits,
            "seed": seed ^ _UP_SEED,
        }

    def __call__(self, flight: Flight) -> Stages:
        """Leaves the sharding group's mean in this rank's gradients, or in packets for its sink."""
        grads = flight.grads.take(self._positions)
        self._counters.dense_bytes += self._dense_bytes
        if self._codec == DENSE:
            yield from _means(Link(self._owners.all, self._counters, False), self._roots, grads)
        else:
            if within := self._links.within:
                yield from _means(within, self._roots % within.size, grads)
            received = yield from self._swapped(flight)
            for transfer in self._arriving if self._has_replicas else ():
                # Feedback that is never applied leaves the step uncounted.
                transfer.decode(received, replace(flight, feedback=Feedback()), into_gradients=True)
            flight.early.update(dict.fromkeys(self.transfers, received))
        for step in self._uncounted:
            paddle.increment(step)

    def _swapped(self, flight: Flight) -> Stages:
        """This rank's own row stays empty, and decodes as zeros."""
        across, width = self._links.across, self._codec.packet_bytes
        assert across
        packets = storage.scratch([1, across.size * self._length, width], "uint8")
        if len(self._sent):
            given = self._arguments | flight.arguments()
            _ops.encode_(grad=flight.grads.take(self._sent), packets=packets, **given)
        return (yield across.all_to_all(packets.reshape([across.size, self._length, width])))


def _means(link: Link, roots: Index, grads: TensorList) -> Stages:
    """In place, so that it takes no memory. Dividing first keeps float16 from overflowing."""
    _ops.rescale_(x=grads, factor=paddle.full([len(grads)], 1 / link.size, "float32"))
    yield all_of([link.sum_at(*pair) for pair in zip(roots.tolist(), grads, strict=True)])
