"""A sharded job's two legs: gradients go up to their owners, and changes of weights come down.

Every owner has one row of packets. The rows are equally long, since Gloo needs that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._ranks.channel import Pending
from paddle_ext.distributed._ranks.stats import Counters
from paddle_ext.distributed._ranks.topology import Owners, Route
from paddle_ext.distributed._wire import buckets
from paddle_ext.distributed._wire.buckets import Table
from paddle_ext.distributed._wire.codec import DENSE, Codec
from paddle_ext.distributed._wire.links import Link, Links
from paddle_ext.distributed._wire.ownership import UP
from paddle_ext.distributed._wire.pipeline import Stages
from paddle_ext.distributed._wire.transfer import Feedback, Flight, Transfer

# Each leg needs rotations of its own, since it encodes what another has decoded.
_UP_SEED, _DOWN_SEED = 1 << 40, 1 << 41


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
    yield _all([link.sum_at(*pair) for pair in zip(roots.tolist(), grads, strict=True)])


def _all(started: list[Pending]) -> Pending:
    return Pending(lambda: [one() for one in started], lambda: all(x.is_done() for x in started))


class Gather:
    """The down leg. Every rank, the owner too, adds the decoded changes to its weights."""

    def __init__(self, owners: Owners, seed: int, counters: Counters) -> None:
        self._owners, self._seed, self._counters = owners, seed ^ _DOWN_SEED, counters
        self._links, self._steps = Links(owners.route, counters), 0

    def encoded(
        self, codec: Codec, roots: Sequence[int], weights: TensorList, changes: Sequence[Tensor]
    ) -> Stages:
        """`changes` are those of the weights that this rank owns, in their order."""
        owners, numels = self._owners, np.array([weight.size for weight in weights], np.int64)
        # The order in which the links gather.
        rows = np.array(
            [owners.place_in_node(r) * owners.route.nodes + owners.node_of(r) for r in roots]
        )
        order = rows.argsort(kind="stable")
        slots, length = buckets.side_by_side(numels[order], rows[order])
        packets = storage.scratch([1, length, codec.packet_bytes], "uint8")
        self._steps += 1
        # A new seed in each step saves a count for each tensor.
        given: dict[str, Any] = {"bits": codec.bits, "seed": self._seed ^ self._steps}
        steps = [storage.scratch([1], "int64") for _ in weights]
        if changes:
            own = slots[np.array(roots)[order] == owners.all.rank] % length
            _ops.encode_(
                grad=changes, step=steps[: len(own)], packets=packets, first_slot=own, **given
            )
        packets = yield from self._links.gathered(packets)
        _ops.decode_(
            packets=packets.reshape([1, -1, codec.packet_bytes]),
            grad=weights.take(order),
            step=steps,
            first_slot=slots,
            numel=numels[order],
            first_shard=0,
            world_size=1,
            keep=1.0,
            **given,
        )

    def exactly(self, roots: Sequence[int], weights: Sequence[Tensor]) -> Stages:
        """All ranks get the weights that the owners hold."""
        link = Link(self._owners.all, self._counters, False)
        yield _all([link.spread_from(*pair) for pair in zip(roots, weights, strict=True)])

    def count_dense(self, weights: Sequence[Tensor]) -> None:
        size = sum(weight.size * weight.element_size() for weight in weights)
        self._counters.dense_bytes += (self._owners.route.nodes - 1) * size // self._owners.all.size
