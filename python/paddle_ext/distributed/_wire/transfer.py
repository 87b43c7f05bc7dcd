"""What happens to one bucket: it is measured, goes up to its owners, comes down, and is decoded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._ranks.stats import Counters
from paddle_ext.distributed._ranks.topology import Route
from paddle_ext.distributed._wire.buckets import Bucket, Table
from paddle_ext.distributed._wire.codec import CHUNK, DENSE, Codec
from paddle_ext.distributed._wire.links import Links
from paddle_ext.distributed._wire.ownership import RESIDUALS, Shards
from paddle_ext.distributed._wire.pipeline import Stages


class Feedback:
    """Changes to residuals, put off until it is known that the step is taken."""

    def __init__(self) -> None:
        self._changes: list[Callable[[TensorList], Any]] = []

    def later(self, change: Callable[[TensorList], Any]) -> None:
        self._changes.append(change)

    def copy_of(self, residuals: TensorList) -> TensorList:
        """To work on. Only step counts and an owner's residuals are small enough for that."""
        copies = TensorList(map(paddle.assign, residuals))
        self.later(lambda _: list(map(paddle.assign, copies, residuals)))
        return copies

    def apply(self, grads: TensorList) -> None:
        """The gradients must still be this rank's own."""
        for change in self._changes:
            change(grads)


@dataclass(eq=False)
class Flight:
    """Tensors of a step that are measured together, and whose buckets then travel together."""

    params: TensorList
    grads: TensorList
    transfers: list[Transfer]
    side_info: Tensor | None
    # A table: the norm of each sketched tensor's mean gradient, estimated.
    true_norm: Tensor | None
    # In a program, whether the step is skipped is known only when it runs.
    skip_update: Tensor | None
    # In a sharded job, what takes the gradients to their owners before the transfers.
    scatters: Sequence[Callable[[Flight], Stages]] = ()
    # What it owes its residuals, until it is known that its step is taken.
    feedback: Feedback | None = None
    # What has arrived already: by a scatter, or of a flight that left before the vote.
    early: dict[Transfer, Tensor] = field(default_factory=dict)

    def arguments(self) -> dict[str, Any]:
        return {"side_info": self.side_info, "skip_update": self.skip_update}


class Sizes(NamedTuple):
    """Of a bucket's decoded mean. Each is None where nothing was measured to compare it with."""

    # A table like the true norms, in which the bucket has filled its own places.
    decoded_norm: Tensor = None
    # The root of rho for each token of the bucket's vocabulary matrices.
    token_roots: Tensor = None


class Transfer:
    def __init__(
        self,
        bucket: Bucket,
        table: Table,
        rows: Index,
        sketch_ends: Index,
        code_offsets: Index,
        seed: int,
        counters: Counters,
        route: Route | None = None,
    ) -> None:
        """`rows` lead into the table, and the bucket's positions into its flight's own lists. A
        `route` is taken in place of the tensors' own."""
        self.bucket, self._seed, first = bucket, seed, table.placements[rows[0]]
        self.encoding, self._route = first.encoding, (route := route or first.route)
        self._links, self._owned = Links(route, counters), Shards.owned(route)
        self._sketch_ends, self._sketched = sketch_ends, len(sketch_ends)
        self.is_sketched = bool(bucket.positions[0] < self._sketched)
        # What a ring all-reduce of float32 would send between the nodes.
        self.dense_bytes = 2 * (route.nodes - 1) * 4 * bucket.numel // route.world_size
        self._steps = table.state["step"].take(rows)
        self._up, self._down = (
            table.state[name].take(rows) if name in first.residuals() else None
            for name in RESIDUALS
        )
        columns, self.tokens = table.columns[rows], table.tokens[rows]
        self._all_columns, self._all_tokens = int(columns.sum()), int(self.tokens.sum())
        self._lists = {"first_slot": bucket.first_slots}
        if self._all_columns:
            self._lists |= {"columns": columns, "unit_offset": code_offsets[bucket.positions]}
        self._places: dict[str, Any] = {**self._lists, "step": self._steps, "seed": seed}
        self.first_tokens = np.where(self.tokens, self.tokens.cumsum() - self.tokens, -1)
        self._by_tokens: dict[str, Any] = {}
        # In floats: see Vocabulary::Workspace in vocabulary.h.
        self._token_room = 0
        if self._all_tokens:
            self._by_tokens = {"first_token": self.first_tokens}
            self._token_room = (
                int(bucket.numels[self.tokens > 0].sum()) // 64 + 2 * self._all_tokens
            )

    def places(self, members: Index) -> dict[str, Any]:
        """The arguments that tell an op where some of the bucket's tensors lie."""
        if len(members) == len(self._steps):
            return self._places
        chosen = {name: values[members] for name, values in self._lists.items()}
        return {**chosen, "step": self._steps.take(members), "seed": self._seed}

    @functools.cached_property
    def arrival(self) -> dict[str, Any]:
        """The arguments that tell an op how to read the mean from what the down leg returns."""
        reduced = self._route.has_down_leg
        return {"reduced": reduced, "sources": 1 if reduced else self._route.nodes}

    def measure(self, grads: TensorList, side_info: Tensor, skip: Tensor, **check: Any) -> Tensor:
        """Adds this rank's sketches and codes to the side information."""
        if not (self.is_sketched or self._all_columns):
            return side_info
        # See MeasureWorkspace in side_info.h.
        room = self.bucket.numel // 32 + self._all_columns + 64 * len(self._steps)
        return _ops.measure_(
            grad=grads.take(self.bucket.positions),
            up_residual=self._up,
            down_residual=None if self.encoding.sends_direction else self._down,
            side_info=side_info,
            workspace=storage.scratch([room + self._token_room], "float32"),
            skip_update=skip,
            index=self.bucket.positions if self.is_sketched else (),
            sketch_ends=self._sketch_ends,
            own_shard=self._owned.first,
            node_shards=self._route.nodes if self._route.within else 0,
            world_size=self._route.world_size,
            **self._places,
            **self._by_tokens,
            **check,
        )[0]

    def up_leg(self, flight: Flight) -> Stages:
        """Encodes, and returns what all nodes have sent of this rank's shard. Two nodes that need
        no owner return their own packets, which the down leg swaps."""
        within, across = self._links.within, self._links.across
        # In two levels, the node's mean is taken densely, and then encoded part by part.
        codec, up = (DENSE, None) if within else (self.encoding.codec, self._up)
        room = self._room(self._route.world_size, codec)
        given = {"residual": up, "packets": room, "bits": codec.bits, **flight.arguments()}

        def encode(grads: TensorList, **half: Any) -> Tensor:
            own = grads.take(self.bucket.positions)
            return _ops.encode_(grad=own, **half, **given, **self._places)[0]

        packets = encode(flight.grads, writes_residual=not flight.feedback)
        if flight.feedback and up:
            flight.feedback.later(functools.partial(encode, writes_packets=False))
        if within:
            received = yield within.all_to_all(packets)
            packets = self._reduced(received, flight, Shards.of_node(self._route), self._up)
        if across and (self.encoding.sends_direction or self._route.has_down_leg):
            packets = yield across.all_to_all(packets)
        return packets

    def mean(self, received: Tensor, flight: Flight) -> Tensor:
        """The owner's part, where it sends the mean gradient down."""
        if not self._route.has_down_leg:
            return received
        return self._reduced(received, flight, self._owned, self._down)

    def down_leg(self, packets: Tensor) -> Stages:
        """Returns packets that are the same on every rank."""
        return self._links.gathered(packets)

    def decode(self, packets: Tensor, flight: Flight, into_gradients: bool) -> Sizes:
        own = flight.grads.take(self.bucket.positions) if into_gradients else None
        # Decoding counts the step, and feedback that is put off needs the count that it had.
        steps = flight.feedback.copy_of(self._steps) if flight.feedback else self._steps
        found = self._decoded(packets, flight, grad=own, step=steps, first_shard=0, **self.arrival)
        return self._sizes(flight, *found)

    def sizes_at_owner(self, received: Tensor, flight: Flight) -> Stages:
        """Returns the `Sizes` of the whole mean, of which this rank has received one shard."""
        shard = {"first_shard": self._owned.first, "sources": self._route.nodes}
        norms, squares = self._decoded(received, flight, **shard)
        if self._route.across:
            norms = yield from self._links.gathered(norms, 4)
            norms = paddle.cast(self._over_owners(norms).square().sum(axis=0).sqrt(), "float32")
        if self._route.across and squares is not None:
            squares = self._over_owners((yield from self._links.dealt(squares, 4))).sum(axis=0)
            squares = yield from self._links.gathered(paddle.cast(squares, "float32"), 4)
        return self._sizes(flight, norms, squares)

    def owners_arguments(self, received: Tensor, shards: Shards | None = None) -> dict[str, Any]:
        """Those of an op that turns what has been received into packets to send on."""
        shards = shards or self._owned
        return {
            "received": received,
            "packets": self._room(shards.count, self.encoding.codec),
            "bits": self.encoding.codec.bits,
            "first_shard": shards.first,
            "world_size": shards.world_size,
        }

    def _over_owners(self, parts: Tensor) -> Tensor:
        """Sorted, so that tied weights get the same bits whichever ranks own their blocks."""
        parts = parts.reshape([self._route.world_size, -1])
        return paddle.sort(paddle.cast(parts, "float64"), axis=0)

    def _reduced(
        self, received: Tensor, flight: Flight, shards: Shards, residual: TensorList | None
    ) -> Tensor:
        if flight.feedback and residual:
            residual = flight.feedback.copy_of(residual)
        given = self.owners_arguments(received, shards) | flight.arguments() | self._places
        return _ops.reduce_(residual=residual, numel=self.bucket.numels, **given)[0]

    def _decoded(self, packets: Tensor, flight: Flight, **given: Any) -> tuple[Tensor, Tensor]:
        """Returns the tensors' norms, and the tokens' squared ones."""
        if self.is_sketched:
            room = self.bucket.numel // CHUNK + len(self._steps) + self._token_room // 2
            given |= {
                "decoded_norm": storage.scratch([self._sketched], "float32"),
                "workspace": storage.scratch([room], "float64"),
                "index": self.bucket.positions,
            }
        if tokens := self._all_tokens + -self._all_tokens % self._route.world_size:
            given["token_squares"] = storage.scratch([tokens], "float32")
        given = flight.arguments() | self._places | self._by_tokens | given
        sizes: dict[str, Any] = {"numel": self.bucket.numels, "world_size": self._route.world_size}
        return _ops.decode_(packets=packets, bits=self.encoding.codec.bits, **sizes | given)[2:4]

    def _sizes(self, flight: Flight, norms: Tensor, token_squares: Tensor) -> Sizes:
        if token_squares is None:
            return Sizes(norms)
        given: dict[str, Any] = flight.arguments() | self._lists | self._by_tokens
        given |= {"step": self._steps, "numel": self.bucket.numels, "index": self.bucket.positions}
        roots = _ops.token_rho_(token_squares=token_squares, true_norm=flight.true_norm, **given)
        return Sizes(norms, *roots)

    def _room(self, shards: int, codec: Codec) -> Tensor:
        length = self.bucket.shard_length(self._route.world_size)
        return storage.scratch([shards, length, codec.packet_bytes], "uint8")
