"""One bucket's stages: measure, encode, all-to-all, reduce, all-gather and decode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed import layout
from paddle_ext.distributed.layout import DENSE, Bucket, Shards
from paddle_ext.distributed.pipeline import Stages
from paddle_ext.distributed.placement import RESIDUALS
from paddle_ext.distributed.program_channel import in_this_mode
from paddle_ext.distributed.side_info import SideInfo, SideInfoLayout, measure_workspace
from paddle_ext.distributed.stats import Traffic
from paddle_ext.distributed.table import Table

# Stands in for the reduce op. It is given that op's `received`, `packets`, `first_shard` and
# `world_size`, and returns the packets that it has filled.
Owner = Callable[..., Stages]

# Sums over a tensor keep one number for each chunk of this many elements.
_CHUNK = 32 * layout.BLOCK


class Feedback:
    """Changes to residuals, put off until it is known that the step is taken."""

    def __init__(self) -> None:
        self._changes: list[Callable[[TensorList], Any]] = []

    def later(self, change: Callable[[TensorList], Any]) -> None:
        self._changes.append(change)

    def copy_of(self, residuals: TensorList) -> TensorList:
        """To work on. Only an owner's residuals are small enough for that."""
        copies = TensorList(map(paddle.assign, residuals))
        self.later(lambda _: list(map(paddle.assign, copies, residuals)))
        return copies

    def apply(self, grads: TensorList) -> None:
        """The gradients must still be this rank's own."""
        for change in self._changes:
            change(grads)


class Transfer:
    def __init__(
        self, bucket: Bucket, table: Table, rows: Index, side: SideInfoLayout, seed: int
    ) -> None:
        """`rows` lead into the table, and the bucket's positions into the step's own lists."""
        self.bucket, self._seed, first = bucket, seed, table.placements[rows[0]]
        self.encoding, self.route = first.encoding, first.route
        self._sketched = side.sketched
        self.is_sketched = bool(bucket.positions[0] < side.sketched)
        self._steps = table.state["step"].take(rows)
        self._up, self._down = (
            table.state[name].take(rows) if name in first.residuals() else None
            for name in RESIDUALS
        )
        columns = table.columns[rows]
        self._all_columns = int(columns.sum())
        self._lists = {"first_slot": bucket.first_slots}
        if self._all_columns:
            self._lists |= {"columns": columns, "unit_offset": side.unit_offsets[bucket.positions]}
        self._places: dict[str, Any] = {**self._lists, "step": self._steps, "seed": seed}

    def places(self, members: Index) -> dict[str, Any]:
        """The arguments that tell an op where some of the bucket's tensors lie."""
        if len(members) == len(self._steps):
            return self._places
        chosen = {name: values[members] for name, values in self._lists.items()}
        return {**chosen, "step": self._steps.take(members), "seed": self._seed}

    @functools.cached_property
    def arrival(self) -> dict[str, Any]:
        """The arguments that tell an op how to read the mean from what `travel` returns."""
        reduced = self.route.has_down_leg
        sources = 1 if reduced else self.route.nodes
        return {"bits": self.encoding.bits, "reduced": reduced, "sources": sources}

    def traffic(self) -> Traffic:
        nodes, per_node = self.route.nodes, self.route.ranks_per_node
        length = self.bucket.shard_length(self.route.world_size)
        shard, dense = (length * layout.packet_bytes(bits) for bits in (self.encoding.bits, DENSE))
        sources = 1 if self.encoding.sends_direction else self.arrival["sources"]
        norms = 4 * self._sketched * (self.encoding.sends_direction and self._up is not None)
        return Traffic(
            across=(nodes - 1) * (2 * shard + norms),
            within=(per_node - 1) * nodes * (dense + sources * shard + norms),
            dense=2 * (nodes - 1) * 4 * self.bucket.numel // self.route.world_size,
        )

    def measure(
        self, grads: TensorList, packed: Tensor, skip_update: Tensor, **check: Any
    ) -> Tensor:
        """Adds this rank's sketches and units to the side information."""
        if not (self.is_sketched or self._all_columns):
            return packed
        return _ops.measure_(
            grad=grads.take(self.bucket.positions),
            up_residual=self._up,
            down_residual=None if self.encoding.sends_direction else self._down,
            side_info=packed,
            workspace=measure_workspace(self.bucket.numel, self._all_columns, len(self._steps)),
            skip_update=skip_update,
            index=self.bucket.positions if self.is_sketched else (),
            own_shard=self.route.own_shard.first,
            node_shards=self.route.nodes if self.route.within else 0,
            world_size=self.route.world_size,
            **self._places,
            **check,
        )[0]

    def travel(
        self,
        grads: TensorList,
        side: SideInfo,
        skip: Tensor,
        owner: Owner | None = None,
        feedback: Feedback | None = None,
    ) -> Stages:
        """Returns packets that are the same on every rank: the mean gradient's, or what `owner`
        makes of it. With `feedback`, no residual changes yet."""
        route, bits = self.route, self.encoding.bits
        within, across = (one and in_this_mode(one) for one in (route.within, route.across))
        common = {"side_info": side.packed, "skip_update": skip, **self._places}

        def reduce(received: Tensor, shards: Shards, residual: TensorList | None) -> Tensor:
            arguments = self._reducing(received, shards) | common
            residual = feedback.copy_of(residual) if feedback and residual else residual
            return _ops.reduce_(
                residual=residual, numel=self.bucket.numels, bits=bits, **arguments
            )[0]

        # In two levels, the node's mean is taken densely, and then encoded part by part.
        first = DENSE if within else bits
        up, room = None if within else self._up, self._room(route.world_size, first)

        def encode(grads: TensorList, **half: Any) -> Tensor:
            own = grads.take(self.bucket.positions)
            return _ops.encode_(grad=own, residual=up, packets=room, bits=first, **half, **common)[
                0
            ]

        packets = encode(grads, writes_residual=not feedback)
        if feedback and up:
            feedback.later(functools.partial(encode, writes_packets=False))
        if within:
            packets = reduce((yield within.all_to_all(packets)), route.node_shards, self._up)
        if across and (owner or route.has_down_leg):
            packets = yield across.all_to_all(packets)
        if owner:
            packets = yield from owner(**self._reducing(packets, route.own_shard))
        elif route.has_down_leg:
            packets = reduce(packets, route.own_shard, self._down)
        return (yield from self._gathered(packets))

    def decode(
        self, packets: Tensor, side: SideInfo, skip: Tensor, grads: TensorList | None
    ) -> Tensor | None:
        """Writes the mean into the step's `grads`, if they are given. Returns its norms, in a table
        like the true ones, if the bucket has those."""
        own = grads and grads.take(self.bucket.positions)
        return self._decode(packets, side, skip, grad=own, first_shard=0, **self.arrival)

    def mean_norms(self, received: Tensor, side: SideInfo, skip: Tensor) -> Stages:
        """For an owner: returns the norms of the whole mean, of which it has received one shard."""
        shard = {"first_shard": self.route.own_shard.first, "sources": self.route.nodes}
        norms = self._decode(received, side, skip, bits=self.encoding.bits, **shard)
        if not self.route.across:
            return norms
        norms = (yield from self._gathered(norms)).reshape([self.route.world_size, -1])
        # Sorted, so that tied weights get the same bits whichever ranks own their blocks.
        squares = paddle.sort(paddle.cast(norms, "float64"), axis=0).square()
        return paddle.cast(squares.sum(axis=0).sqrt(), "float32")

    def _decode(self, packets: Tensor, side: SideInfo, skip: Tensor, **arguments: Any) -> Any:
        if self.is_sketched:
            chunks = self.bucket.numel // _CHUNK + len(self._steps)
            arguments |= {
                "decoded_norm": storage.scratch([self._sketched], "float32"),
                "workspace": storage.scratch([chunks], "float64"),
                "index": self.bucket.positions,
            }
        return _ops.decode_(
            packets=packets,
            side_info=side.packed,
            skip_update=skip,
            numel=self.bucket.numels,
            world_size=self.route.world_size,
            **arguments,
            **self._places,
        )[2]

    def _gathered(self, part: Tensor) -> Stages:
        for channel in filter(None, (self.route.across, self.route.within)):
            part = yield in_this_mode(channel).all_gather(part)
        return part

    def _room(self, shards: int, bits: int) -> Tensor:
        length = self.bucket.shard_length(self.route.world_size)
        return storage.scratch([shards, length, layout.packet_bytes(bits)], "uint8")

    def _reducing(self, received: Tensor, shards: Shards) -> dict[str, Any]:
        return {
            "received": received,
            "packets": self._room(shards.count, self.encoding.bits),
            "first_shard": shards.first,
            "world_size": shards.world_size,
        }
