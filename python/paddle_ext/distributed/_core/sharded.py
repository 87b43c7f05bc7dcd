"""The two collectives of sharding stage 1, where each tensor has one owner.

Gradients are reduce-scattered to their owners, and the deltas of the weights are all-gathered.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage, views
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._comm import pipeline
from paddle_ext.distributed._comm.channel import all_of
from paddle_ext.distributed._comm.mesh import Mesh, ShardingGroup
from paddle_ext.distributed._comm.pipeline import Link, Links, Pipeline, Stages
from paddle_ext.distributed._core import layout
from paddle_ext.distributed._core.bucket import Bucket, Consume, PlanContext, Work
from paddle_ext.distributed._core.codec import BLOCK, DENSE, Codec
from paddle_ext.distributed._core.layout import UP, Columns, Slots
from paddle_ext.distributed._stats import Counters

# Each collective needs rotations of its own, since it encodes what another has decoded.
_SCATTER_SEED, _GATHER_SEED = 1 << 40, 1 << 41
# With so many buckets, one can be encoded or decoded while another travels.
PARTS = 4


def _buckets(slots: Slots, rows: int, bucket_numel: int | None) -> list[Columns]:
    """Without a `bucket_numel`, there is one."""
    limit = rows * slots.row_length * BLOCK
    if bucket_numel is not None:
        limit = layout.bucket_limit(int(slots.numels.sum()), rows, bucket_numel, PARTS)
    return list(layout.columns(slots, rows, limit))


class _Encoded(NamedTuple):
    """This rank encodes the tensors at these places of the plan, with these arguments."""

    places: Index
    arguments: dict[str, Any]

    def encode(self, grads: TensorList, *, packets: Tensor, **given: Any) -> None:
        if len(self.places):
            slots = views.elements(packets, 0, [1, math.prod(packets.shape[:2]), packets.shape[2]])
            _ops.encode_(grad=grads.take(self.places), packets=slots, **self.arguments, **given)


class ReduceScatter:
    """It serves those of a plan's entries that share a codec. An owner's own gradient is exact."""

    def __init__(self, context: PlanContext, index: Index, bucket_numel: int | None) -> None:
        table, positions = context.table, context.positions[index]
        first = table.placements[positions[0]]
        assert first.mesh.sharding
        self._context, self._index, self._codec = context, index, first.encoding.codec
        self._group, self._has_replicas = first.mesh.sharding, first.mesh.across is not None
        self._links = Links(self._group.mesh, context.counters)
        self._owners = np.array([table.placements[position].owner for position in positions])
        is_own = self._owners == self._group.all.rank
        is_sent = np.array(list(map(self._group.is_counterpart, self._owners)))
        # These go on to the replicas, if there are any, whose buckets measure and count them.
        self.own = index[is_own]
        # This rank gets its node's mean of these.
        self._of_node = index[is_own | is_sent]
        measured = [is_sent, ~(is_own | is_sent), is_own & (not self._has_replicas)]
        self.measured = [self._alone(index[chosen]) for chosen in measured if chosen.any()]
        is_counted = is_own & (self._has_replicas or self._codec != DENSE)
        self._uncounted = table.state["step"].take(positions[~is_counted])
        nodes, numel = self._group.mesh.nodes, int(table.numels[positions].sum())
        self._dense_bytes = (nodes - 1) * 4 * numel // self._group.all.size
        # There is a row for this rank, and one for each of its counterparts.
        order = (is_own | is_sent).nonzero()[0]
        order = order[self._owners[order].argsort(kind="stable")]
        rows = np.array(list(map(self._group.node_of, self._owners[order])), np.int64)
        self._slots = layout.by_owner(table.numels[positions[order]], rows)
        self._used = layout.used_lengths(self._slots, nodes)
        self._buckets = [
            (
                columns,
                self._to_encode(index[order], columns.starting & is_sent[order], first.falls_back),
                self._to_decode(index[order], columns.ending & is_own[order]),
            )
            for columns in _buckets(self._slots, nodes, bucket_numel)
        ]

    def _alone(self, index: Index) -> Bucket:
        numels = self._context.table.numels[self._context.positions[index]]
        return Bucket(self._context, index, layout.round_robin(numels, 0 * numels, 1), Mesh())

    def _to_encode(self, index: Index, chosen: Any, falls_back: bool) -> _Encoded:
        table, positions = self._context.table, self._context.positions[index[chosen]]
        arguments = {
            "residual": None if falls_back else table.state[UP].take(positions),
            "step": table.state["step"].take(positions),
            "first_slot": self._slots.first[chosen],
            "columns": table.columns[positions],
            "unit_offset": self._context.metadata.code_offsets[index[chosen]],
            "bits": self._codec.bits,
            "seed": self._context.seed ^ _SCATTER_SEED,
        }
        return _Encoded(index[chosen], arguments)

    def _to_decode(self, index: Index, chosen: Any) -> Bucket | None:
        """The decoded packets of the other nodes are added to this node's own gradient."""
        if not chosen.any():
            return None
        numels, first, length = self._slots
        nodes, seed = self._group.mesh.nodes, self._context.seed ^ _SCATTER_SEED
        slots = Slots(numels[chosen], first[chosen] % length, length)
        arrival = {"sources": nodes, "keep": 1 / nodes, "seed": seed}
        return Bucket(self._context, index[chosen], slots, Mesh(), arrival)

    def run(self, work: Work, consume: Consume) -> None:
        """Gives `consume` the group's mean of the entries that this rank owns. If the owners have
        replicas, or nothing is encoded, that mean is left in the gradients instead."""
        grads, counters = work.grads.take(self._index), self._context.counters
        counters.count_dense(self._dense_bytes)
        if self._codec == DENSE:
            pipeline.run(_means(Link(self._group.all, counters), self._owners, grads), counters)
        elif self in work.arrived:
            ((*_, decoded),) = self._buckets
            self._decode(decoded, work.arrived[self], work, consume)
        else:
            if within := self._links.within:
                pipeline.run(_means(within, self._owners % within.size, grads), counters)
            Pipeline(list(self._stages(work, consume)), counters).finish()
        for step in self._uncounted:
            paddle.increment(step)

    def _stages(self, work: Work, consume: Consume) -> Iterator[Stages]:
        """What arrives takes the place of what was sent."""
        across, packets = self._links.across, self._room()
        assert across

        def stages(columns: Columns, encoded: _Encoded, decoded: Bucket | None) -> Stages:
            encoded.encode(work.grads, packets=packets, **work.arguments)
            if layout.are_even(self._used):
                stretch = packets[:, columns.begin : columns.end].contiguous()
                received = yield across.all_to_all(stretch)
            else:
                rows = [columns.of_row(packets, *row) for row in enumerate(self._used.tolist())]
                received = yield across.all_to_all_uneven(rows)
                received = received.reshape([across.size, -1, self._codec.packet_bytes])
            packets[:, columns.begin : columns.begin + received.shape[1]] = received
            self._decode(decoded, packets, work, consume)

        return (stages(*bucket) for bucket in self._buckets)

    def send_early(self, work: Work) -> Stages:
        """Sends a deferred work's one bucket, whose rows are even. Returns what `run` decodes."""
        ((_, encoded, _),) = self._buckets
        across, grads, sent = self._links.across, work.grads, self._room()
        assert across
        if within := self._links.within:
            # The script may yet add to its gradients, so the node's mean is taken in copies.
            grads = TensorList(map(paddle.assign, grads))
            yield from _means(within, self._owners % within.size, grads.take(self._index))
            # A part of a TensorList would keep all the copies alive until the step.
            kept, means = self._of_node, list(grads.take(self._of_node))
            work.later(lambda own: list(map(paddle.assign, means, own.take(kept))))
        encode = functools.partial(encoded.encode, packets=sent, **work.arguments)
        encode(grads=grads, writes_residual=False)
        if encoded.arguments["residual"]:
            work.later(functools.partial(encode, writes_packets=False))
        del grads
        return (yield across.all_to_all(sent))

    def _room(self) -> Tensor:
        """This rank's own row stays empty, and decodes as zeros."""
        shape = [self._group.mesh.nodes, self._slots.row_length, self._codec.packet_bytes]
        return storage.scratch(shape, "uint8")

    def _decode(self, own: Bucket | None, packets: Tensor, work: Work, consume: Consume) -> None:
        if own and self._has_replicas:
            own.decode(packets, work, counts_step=False)
        elif own:
            consume(own, packets, work)


def _means(link: Link, owners: Index, grads: TensorList) -> Stages:
    """It works in place, to take no memory. Dividing first keeps float16 from overflowing."""
    _ops.rescale_(x=grads, factor=paddle.full([len(grads)], 1 / link.size, "float32"))
    yield all_of([link.sum_at(*pair) for pair in zip(owners.tolist(), grads, strict=True)])


class AllGather:
    """It takes weights, or their deltas, from their owners to all ranks."""

    def __init__(self, mesh: Mesh, seed: int, bucket_numel: int, counters: Counters) -> None:
        assert mesh.sharding
        self._group, self._replicas, self._counters = mesh.sharding, mesh.across, counters
        self._seed, self._bucket_numel = seed ^ _GATHER_SEED, bucket_numel

    def add_deltas(
        self,
        codec: Codec,
        owners: Sequence[int],
        weights: TensorList,
        targets: TensorList,
        masks: Sequence[Tensor | None],
        step: int,
    ) -> None:
        """Every rank, the owner too, adds the decoded deltas to its weights. `targets` are those of
        the weights that this rank owns. Where there is a mask, only the weights in it move."""
        group, links = self._group, Links(self._group.mesh, self._counters)
        # The links gather the rows in this order.
        rows = np.array(
            [group.place_in_node(r) * group.mesh.nodes + group.node_of(r) for r in owners]
        )
        order = rows.argsort(kind="stable")
        numels = np.array([math.prod(weights[i].shape) for i in order], np.int64)
        # An owner that has nothing gets no row.
        _, firsts, rows = np.unique(rows[order], return_index=True, return_inverse=True)
        row_owners = np.array(owners)[order][firsts].tolist()
        slots = layout.by_owner(numels, rows)
        used = layout.used_lengths(slots, len(row_owners))
        is_even = len(row_owners) == group.all.size and layout.are_even(used)
        is_own = np.array(owners)[order] == group.all.rank
        has_mask = np.array([masks[i] is not None for i in order])
        length, width = slots.row_length, codec.packet_bytes
        own_row = storage.scratch([1, length, width], "uint8")
        packets = storage.scratch([len(row_owners), length, width], "uint8")
        # A new seed in each step saves a count for each tensor.
        table, steps = _step_counts(len(weights), str(weights[0].place))
        table.zero_()
        given: dict[str, Any] = {"bits": codec.bits, "seed": self._seed ^ step}

        def encode(chosen: Index) -> None:
            own = deltas_of(targets.take(is_own.cumsum()[chosen] - 1), weights.take(order[chosen]))
            first = slots.first[chosen] % length
            _ops.encode_(
                grad=own, step=steps.take(chosen), packets=own_row, first_slot=first, **given
            )

        def decode(chosen: Index, into: Sequence[Tensor], keep: float) -> None:
            _ops.decode_(
                grad=into,
                keep=keep,
                packets=views.elements(packets, 0, [1, len(row_owners) * length, width]),
                step=steps.take(chosen),
                first_slot=slots.first[chosen],
                numel=numels[chosen],
                first_shard=0,
                world_size=1,
                **given,
            )

        def stages(columns: Columns) -> Stages:
            if len(starting := (columns.starting & is_own).nonzero()[0]):
                encode(starting)
            stretch = np.s_[:, columns.begin : columns.end]
            if is_even:
                packets[stretch] = yield from links.all_gather(own_row[stretch].contiguous())
            else:
                by_owner = {
                    owner: columns.of_row(packets, row, int(used[row]))
                    for row, owner in enumerate(row_owners)
                    if used[row] > columns.begin
                }
                if (own := by_owner.get(group.all.rank)) is not None:
                    paddle.assign(columns.of_row(own_row, 0, columns.begin + own.shape[0]), own)
                yield from _broadcasts(group, links, by_owner)
            if len(plain := (columns.ending & ~has_mask).nonzero()[0]):
                decode(plain, weights.take(order[plain]), keep=1.0)
            # These go one at a time, since each needs room for its delta.
            for place in (columns.ending & has_mask).nonzero()[0]:
                weight = weights[order[place]]
                delta = storage.scratch(weight.shape, "bfloat16")
                decode(np.array([place]), [delta], keep=0.0)
                _ops.keep_marked_(x=[delta], marks=[masks[order[place]]])
                # Paddle can't add tensors of two types.
                _ops.difference_(x=[weight], y=[negated(delta)], gap=[weight])

        buckets = _buckets(slots, len(row_owners), self._bucket_numel)
        Pipeline(list(map(stages, buckets)), self._counters).finish()

    def copy(self, owners: Sequence[int], weights: Sequence[Tensor]) -> None:
        """All ranks of the sharding group get the weights that the owners hold."""
        pipeline.run(
            _copies(Link(self._group.all, self._counters), owners, weights), self._counters
        )

    def copy_from_first_replica(self, owners: Sequence[int], weights: Sequence[Tensor]) -> None:
        """All ranks get the weights that the first sharding group's owners hold."""
        self.copy(owners, weights)
        if self._replicas:
            link = Link(self._replicas, self._counters)
            pipeline.run(_copies(link, [0] * len(weights), weights), self._counters)

    def count_dense(self, weights: Sequence[Tensor]) -> None:
        size = sum(math.prod(weight.shape) * weight.element_size() for weight in weights)
        self._counters.count_dense((self._group.mesh.nodes - 1) * size // self._group.all.size)


@functools.lru_cache(8)
def _step_counts(count: int, _device: str) -> tuple[Tensor, TensorList]:
    """Returns a table, and a view of each number. Making so many tensors in each step is slow."""
    table = storage.scratch([count], "int64")
    return table, TensorList(views.elements(table, i, [1]) for i in range(count))


def _broadcasts(group: ShardingGroup, links: Links, by_owner: Mapping[int, Tensor]) -> Stages:
    """Each owner's packets go to its counterparts, and from those to the rest of their nodes."""
    place = group.place_in_node(group.all.rank)
    crossing = [owner for owner in by_owner if group.place_in_node(owner) == place]
    if links.across:
        roots = list(map(group.node_of, crossing))
        yield from _copies(links.across, roots, [by_owner[owner] for owner in crossing])
    if links.within:
        roots = list(map(group.place_in_node, by_owner))
        yield from _copies(links.within, roots, list(by_owner.values()))


def _copies(link: Link, roots: Sequence[int], tensors: Sequence[Tensor]) -> Stages:
    yield all_of([link.spread_from(*pair) for pair in zip(roots, tensors, strict=True)])


def deltas_of(targets: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """They take half the memory in bfloat16, which rounds far less than the codec."""
    deltas = [storage.empty(weight.shape, paddle.bfloat16, weight.place) for weight in weights]
    _ops.difference_(x=targets, y=weights, gap=deltas)
    return deltas


def negated(tensor: Tensor) -> Tensor:
    """It works in place, on any floating type."""
    _ops.rescale_(x=[tensor], factor=paddle.full([1], -1, "float32"))
    return tensor
