"""A bucket's tensors are measured, go to their owners, come back to all ranks, and are decoded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._comm.mesh import Mesh
from paddle_ext.distributed._comm.pipeline import Links, Stages
from paddle_ext.distributed._core.codec import CHUNK, DENSE, Codec
from paddle_ext.distributed._core.layout import DOWN, RESIDUALS, UP, Placement, Shards, Slots
from paddle_ext.distributed._core.metadata import Metadata
from paddle_ext.distributed._core.sketch import SUMS
from paddle_ext.distributed._stats import Counters

if TYPE_CHECKING:
    from paddle_ext.distributed._core.plan import Plan
    from paddle_ext.distributed._core.sharded import ReduceScatter


class Table:
    """It has the entries' placements and states as columns, so that a plan picks rows at once."""

    def __init__(
        self, placements: Sequence[Placement], states: Sequence[Mapping[str, Tensor]]
    ) -> None:
        self.placements = placements
        rows = [(x.numel, x.first_shard, x.columns, x.tokens, x.sketch_length) for x in placements]
        columns = np.array(rows, np.int64).reshape(-1, 5).T
        self.numels, self.first_shards, self.columns, self.tokens, self.sketch_lengths = columns
        # A matrix has a code for each row, each column and each token.
        scales = np.where(self.columns, self.columns + self.numels // self.columns.clip(1), 0)
        self.code_counts = scales + self.tokens
        self.packs_scales = np.array([one.encoding.packs_scales for one in placements], bool)
        self.has_state = np.array([bool(state) for state in states], bool)
        # Some step count stands in for state that an entry lacks, and is never picked.
        filler = next((state["step"] for state in states if state), None)
        self.state = {
            name: TensorList(state.get(name, filler) for state in states)
            for name in ("step", *RESIDUALS)
        }
        kinds: dict[object, int] = {}
        numbers = [kinds.setdefault((one.encoding, one.mesh), len(kinds)) for one in placements]
        # Only entries of one kind can share a bucket.
        self.kinds = np.array(numbers, np.int64)


@dataclass(frozen=True)
class PlanContext:
    """All buckets of a plan share this. A bucket's `index` leads into the positions."""

    table: Table
    positions: Index
    metadata: Metadata
    seed: int
    counters: Counters


class Work:
    """A work is the exchange of one plan's gradients, once the ranks have shared their metadata.

    A work that is deferred changes no state until it is committed. To abort it, drop it.
    """

    def __init__(
        self, plan: Plan, grads: TensorList, metadata: Tensor | None, skip_update: Tensor | None
    ) -> None:
        self.plan, self.positions, self.grads = plan, plan.context.positions, grads
        # A table of the norm of each sketched tensor's mean gradient.
        self.true_norm = plan.context.metadata.true_norms(metadata)
        # In a program, whether the step is skipped is known only when it runs.
        self.skip_update = skip_update
        self.arguments: dict[str, Any] = {"side_info": metadata, "skip_update": skip_update}
        self._changes: list[Callable[[TensorList], Any]] | None = None
        # If it has left before the vote, these packets have arrived already.
        self.arrived: dict[Bucket | ReduceScatter, Tensor] = {}

    @property
    def is_deferred(self) -> bool:
        return self._changes is not None

    def defer(self) -> None:
        self._changes = []

    def later(self, change: Callable[[TensorList], Any]) -> None:
        """`change` will be given this rank's gradients."""
        assert self._changes is not None
        self._changes.append(change)

    def writable(self, state: TensorList) -> TensorList:
        """A deferred work writes to a copy. Only step counts and an owner's residuals are small
        enough for that."""
        if not self.is_deferred:
            return state
        copies = TensorList(map(paddle.assign, state))
        self.later(lambda _: list(map(paddle.assign, copies, state)))
        return copies

    def note_arrival(self, bucket: Bucket | ReduceScatter, packets: Tensor) -> None:
        self.arrived[bucket] = packets

    def hold(self, grads: TensorList) -> None:
        """A work that waits must not keep alive what Paddle may replace or free."""
        self.grads = grads

    def commit(self, own: TensorList) -> None:
        """`own` are the gradients that this rank has encoded."""
        changes, self._changes = self._changes or [], None
        for change in changes:
            change(own)


class DecodedNorms(NamedTuple):
    """Each is None where nothing was measured to compare it with."""

    # A table like the true norms, in which a bucket has filled its own places.
    decoded_norm: Tensor = None
    # The root of rho for each token of the bucket's vocabulary matrices.
    token_roots: Tensor = None


class Bucket:
    def __init__(
        self,
        context: PlanContext,
        index: Index,
        slots: Slots,
        mesh: Mesh,
        arrival: Mapping[str, Any] | None = None,
    ) -> None:
        """`arrival` tells an op how to read the mean from the packets, if they do not come from
        this bucket's own all-gather."""
        table, positions = context.table, context.positions[index]
        first = table.placements[positions[0]]
        self.index, self.slots, self.mesh, self.encoding = index, slots, mesh, first.encoding
        self.links, self.owned = Links(mesh, context.counters), Shards.owned(mesh)
        sources = 1 if mesh.encodes_mean else mesh.nodes
        self.arrival = arrival or {"reduced": mesh.encodes_mean, "sources": sources}
        self._seed, self._numel = context.seed, int(slots.numels.sum())
        # A ring all-reduce of float32 would send this much between the nodes.
        self.dense_bytes = 2 * (mesh.nodes - 1) * 4 * self._numel // mesh.world_size
        self._sketch_ends = context.metadata.sketch_ends
        self.is_sketched = bool(index[0] < len(self._sketch_ends))
        self._steps = table.state["step"].take(positions)
        self._up, self._down = (
            table.state[name].take(positions) if name in first.residuals() else None
            for name in (UP, DOWN)
        )
        columns, self.tokens = table.columns[positions], table.tokens[positions]
        self._all_columns, self._all_tokens = int(columns.sum()), int(self.tokens.sum())
        self._lists = {"first_slot": slots.first}
        if self._all_columns:
            self._lists |= {"columns": columns, "unit_offset": context.metadata.code_offsets[index]}
        self._places: dict[str, Any] = {**self._lists, "step": self._steps, "seed": self._seed}
        self.first_tokens = np.where(self.tokens, self.tokens.cumsum() - self.tokens, -1)
        self._by_tokens: dict[str, Any] = {}
        # In floats: see Vocabulary::Workspace in vocabulary.h.
        self._token_room = 0
        if self._all_tokens:
            self._by_tokens = {"first_token": self.first_tokens}
            self._token_room = int(slots.numels[self.tokens > 0].sum()) // 64 + 2 * self._all_tokens

    def places(self, members: Index) -> dict[str, Any]:
        """Returns the arguments that tell an op where some of the bucket's tensors lie."""
        if len(members) == len(self._steps):
            return self._places
        chosen = {name: values[members] for name, values in self._lists.items()}
        return {**chosen, "step": self._steps.take(members), "seed": self._seed}

    def measure(self, grads: TensorList, metadata: Tensor, skip: Tensor, **check: Any) -> Tensor:
        """Adds this rank's sketches and scales to the metadata."""
        if not (self.is_sketched or self._all_columns):
            return metadata
        # See MeasureWorkspace in side_info.h.
        room = self._numel // 32 + self._all_columns + 64 * len(self._steps)
        return _ops.measure_(
            grad=grads.take(self.index),
            up_residual=self._up,
            down_residual=None if self.encoding.sends_direction else self._down,
            side_info=metadata,
            workspace=storage.scratch([room + self._token_room], "float32"),
            skip_update=skip,
            index=self.index if self.is_sketched else (),
            sketch_ends=self._sketch_ends,
            own_shard=self.owned.first,
            node_shards=self.mesh.nodes if self.mesh.within else 0,
            world_size=self.mesh.world_size,
            **self._places,
            **self._by_tokens,
            **check,
        )[0]

    def reduce_scatter(self, work: Work) -> Stages:
        """Encodes, and returns what all nodes have sent of this rank's shard. Two nodes that need
        no owner return their own packets, which the all-gather swaps."""
        within, across = self.links.within, self.links.across
        if within:
            # The node's mean is taken densely, and then each of its ranks encodes a part.
            received = yield within.all_to_all(self._encode(work, DENSE, None))
            packets = self._reduce(received, work, Shards.of_node(self.mesh), self._up)
        else:
            packets = self._encode(work, self.encoding.codec, self._up)
        if across and (self.encoding.sends_direction or self.mesh.encodes_mean):
            packets = yield across.all_to_all(packets)
        return packets

    def mean(self, received: Tensor, work: Work) -> Tensor:
        """Returns the packets of the mean gradient in this rank's shard."""
        if not self.mesh.encodes_mean:
            return received
        return self._reduce(received, work, self.owned, self._down)

    def all_gather(self, packets: Tensor) -> Stages:
        """Returns packets that are the same on every rank."""
        return self.links.all_gather(packets)

    def decode(
        self,
        packets: Tensor,
        work: Work,
        *,
        counts_step: bool = True,
        marks: TensorList | None = None,
        sums: Tensor = None,
    ) -> DecodedNorms:
        """Writes the mean into the gradients, where their masks allow it. `sums` is a table with a
        row for each of the work's entries, and gets the sketches of what has been written."""
        # Decoding counts the step, and a deferred encode needs the count that it had.
        steps = work.writable(self._steps)
        if not counts_step:
            steps = TensorList(map(paddle.assign, steps))
        given = {"grad": work.grads.take(self.index), "step": steps, "marks": marks, "sums": sums}
        found = self.squares(packets, work, first_shard=0, **given, **self.arrival)
        return self.norms_from(work, *found)

    def decoded_norms(self, packets: Tensor, work: Work) -> DecodedNorms:
        """Only measures the mean, for an op that will decode it again."""
        return self.norms_from(work, *self.squares(packets, work, first_shard=0, **self.arrival))

    def squares(self, packets: Tensor, work: Work, **given: Any) -> tuple[Tensor, Tensor]:
        """Runs `decode_`, and returns the tensors' norms and the tokens' squared norms."""
        chunks, room = self._numel // CHUNK + len(self._steps), 0
        if self.is_sketched:
            room += chunks + self._token_room // 2
            given["decoded_norm"] = storage.scratch([len(self._sketch_ends)], "float32")
        if given.get("sums") is not None:
            room += chunks * SUMS // 2
        if room:
            given |= {"workspace": storage.scratch([room], "float64"), "index": self.index}
        if tokens := self._all_tokens + -self._all_tokens % self.mesh.world_size:
            given["token_squares"] = storage.scratch([tokens], "float32")
        return _ops.decode_(
            packets=packets,
            bits=self.encoding.codec.bits,
            numel=self.slots.numels,
            world_size=self.mesh.world_size,
            **work.arguments | self._places | self._by_tokens | given,
        )[2:4]

    def norms_from(self, work: Work, norms: Tensor, token_squares: Tensor) -> DecodedNorms:
        if token_squares is None:
            return DecodedNorms(norms)
        given: dict[str, Any] = work.arguments | self._lists | self._by_tokens
        given |= {"step": self._steps, "numel": self.slots.numels, "index": self.index}
        roots = _ops.token_rho_(token_squares=token_squares, true_norm=work.true_norm, **given)
        return DecodedNorms(norms, *roots)

    def reduce_arguments(self, received: Tensor, shards: Shards) -> dict[str, Any]:
        """Returns those of an op that turns what has been received into packets to send on."""
        return {
            "received": received,
            "packets": self._room(shards.count, self.encoding.codec),
            "bits": self.encoding.codec.bits,
            "first_shard": shards.first,
            "world_size": shards.world_size,
        }

    def _encode(self, work: Work, codec: Codec, residual: TensorList | None) -> Tensor:
        room = self._room(self.mesh.world_size, codec)
        given = {"residual": residual, "packets": room, "bits": codec.bits, **work.arguments}

        def encode(grads: TensorList, **half: Any) -> Tensor:
            return _ops.encode_(grad=grads.take(self.index), **half, **given, **self._places)[0]

        if work.is_deferred and residual:
            work.later(functools.partial(encode, writes_packets=False))
        return encode(work.grads, writes_residual=not work.is_deferred)

    def _reduce(
        self, received: Tensor, work: Work, shards: Shards, residual: TensorList | None
    ) -> Tensor:
        given = self.reduce_arguments(received, shards) | work.arguments | self._places
        residual = residual and work.writable(residual)
        return _ops.reduce_(residual=residual, numel=self.slots.numels, **given)[0]

    def _room(self, rows: int, codec: Codec) -> Tensor:
        return storage.scratch([rows, self.slots.row_length, codec.packet_bytes], "uint8")


# It takes a bucket's mean, as packets that are the same on every rank.
Consume = Callable[[Bucket, Tensor, Work], None]
# It turns what an owner has received into the packets that it sends to all.
AtOwner = Callable[[Bucket, Tensor, Work], Stages]
