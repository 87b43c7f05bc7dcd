"""Sends a sharded job's updates from their owners to all ranks.

The parameters are the model, and are the same on all ranks. An owner's optimizer updates a *target*
in their place, which is the parameter plus the residual that earlier steps have not yet sent. The
owner then encodes the *delta* from the parameter to the target, and all ranks decode and add it.
Between two steps, the target's memory holds the residual, negated so that one op restores it.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._comm.replicas import Replicas
from paddle_ext.distributed._comm.watchdog import Call
from paddle_ext.distributed._core import masks, sketch
from paddle_ext.distributed._core.codec import DENSE
from paddle_ext.distributed._core.entries import Entries
from paddle_ext.distributed._core.sharded import AllGather, deltas_of, negated
from paddle_ext.distributed._options import Options

_NO_CHANGE = np.zeros(0, np.int64), np.zeros(0, np.int32)
# The entries' weights, by their positions.
Parts = Mapping[int, Tensor]


@dataclass(frozen=True)
class Target:
    """This rank's optimizer updates it in place of an entry that the rank owns."""

    position: int
    values: Tensor
    find_gradient: Callable[[], Tensor]


class Saved(NamedTuple):
    """A checkpoint has this for an entry. The first two are None unless this rank owns it."""

    residual: Tensor | Array | None
    sketch: Array | None
    mask: Tensor | Array | None


class Weights:
    def __init__(self, entries: Entries, replicas: Replicas, options: Options) -> None:
        self._entries, self._replicas, self._options = entries, replicas, options
        self._masks = _DeltaMasks(entries)
        # The rest is for the entries that this rank owns. A step takes their residuals out.
        self._residuals: dict[int, Tensor] = {}
        # The weights' sketch as the last step has left it, which is a row of a table.
        self._left: dict[int, tuple[Reading, int]] = {}
        # The script had written to these when this step began.
        self._written: set[int] = set()

    def written(self, positions: Iterable[int]) -> list[int]:
        """Returns those that this rank owns, and that the script has changed since their step."""
        own = [position for position in positions if position in self._left]
        sketches = sketch.of([self._entries[position].weights() for position in own])
        return [i for i, now in zip(own, sketches, strict=True) if self._is_written(i, now)]

    def _last_sketch(self, position: int) -> Array:
        table, row = self._left[position]
        return table.array[row]

    def _is_written(self, position: int, now: Array) -> bool:
        return position in self._left and now.tobytes() != self._last_sketch(position).tobytes()

    def begin(self, parts: Parts, targets: Sequence[Target]) -> set[int]:
        """All ranks fill their targets. Returns those that the script has written to."""
        sketches: dict[int, Array] = {}
        own = [target.position for target in targets]
        for replicas, of_group in self._by_group(parts):
            sketches |= self._make_equal(replicas, of_group)
        self._written = {i for i in own if self._is_written(i, sketches[i])}
        self._follow_writes(parts, sketches)
        for target in targets:
            if target.position not in self._residuals:
                paddle.assign(parts[target.position], target.values)
        if owing := {
            one.position: one.values for one in targets if one.position in self._residuals
        }:
            residuals = list(map(self._residuals.pop, owing))
            _ops.difference_(x=[parts[i] for i in owing], y=residuals, gap=list(owing.values()))
        return self._written

    def _by_group(self, parts: Parts) -> Iterator[tuple[Replicas, Parts]]:
        positions = np.array(list(parts), np.int64)
        for index in self._entries.by_group(positions):
            replicas = self._replicas.of_group(self._entries[positions[index[0]]].group)
            yield replicas, {position: parts[position] for position in positions[index].tolist()}

    def _make_equal(self, replicas: Replicas, parts: Parts) -> dict[int, Array]:
        """Where the ranks have written different values, the owner's win, as in the dense job.
        Returns the weights' sketches."""
        sketches = sketch.of(list(parts.values()))
        if not replicas.has_same(Call.STEP, zlib.crc32(sketches.tobytes())):
            own = np.array([zlib.crc32(row.tobytes()) for row in sketches], "<u4")
            by_rank = replicas.gather_bytes(own.tobytes())
            is_same = np.all([np.frombuffer(theirs, "<u4") == own for theirs in by_rank], axis=0)
            differing = np.array(list(parts))[~is_same].tolist()
            self._all_gather(replicas).copy_from_first_replica(*self._with_owners(parts, differing))
            sketches = sketch.of(list(parts.values()))
        return dict(zip(parts, sketches, strict=True))

    def _follow_writes(self, parts: Parts, sketches: Mapping[int, Array]) -> None:
        """A residual outlasts a small write, such as a clamp in every step. It is dropped after one
        that outweighs it, such as a load, and wherever the script has written a zero."""
        residuals = [self._residuals[position] for position in self._written]
        lengths = sketch.norms(sketch.of(residuals))
        for position, residual, length in zip(self._written, residuals, lengths, strict=True):
            if np.linalg.norm(sketches[position] - self._last_sketch(position)) < length:
                _ops.keep_marked_(x=[residual], marks=[masks.of_nonzero(parts[position])])
            else:
                del self._residuals[position]

    def end(self, parts: Parts, targets: Sequence[Target]) -> None:
        """Turns each target into a residual, which is all that the parameter lacks of it."""
        if targets:
            values = [target.values for target in targets]
            _ops.difference_(x=[parts[one.position] for one in targets], y=values, gap=values)
        self._residuals |= {target.position: target.values for target in targets}

    def send(self, parts: Parts, targets: Sequence[Target], falls_back: bool, step: int) -> None:
        """All ranks call this after the update."""
        for replicas, of_group in self._by_group(parts):
            own = [target for target in targets if target.position in of_group]
            self._send(replicas, of_group, own, falls_back, step)
        table = sketch.reading([parts[target.position] for target in targets])
        self._left |= {target.position: (table, row) for row, target in enumerate(targets)}

    def _send(
        self, replicas: Replicas, parts: Parts, targets: list[Target], falls_back: bool, step: int
    ) -> None:
        """The entries that are not dense share one codec."""
        all_gather = self._all_gather(replicas)
        all_gather.count_dense(list(parts.values()))
        codecs = {i: self._entries[i].encoding.codec_of_deltas(falls_back) for i in parts}
        for target in targets:
            if codecs[target.position] == DENSE:
                paddle.assign(target.values, parts[target.position])
        all_gather.copy(*self._with_owners(parts, [i for i in parts if codecs[i] == DENSE]))
        if encoded := [position for position in parts if codecs[position] != DENSE]:
            sent = [target for target in targets if codecs[target.position] != DENSE]
            for target in sent:
                self._look_for_still_weights(parts[target.position], target)
            self._masks.agree(replicas, encoded)
            values = TensorList(target.values for target in sent)
            own_masks = list(map(self._masks.of, encoded))
            owners, weights = self._with_owners(parts, encoded)
            all_gather.add_deltas(codecs[encoded[0]], owners, weights, values, own_masks, step)

    def _look_for_still_weights(self, weights: Tensor, target: Target) -> None:
        position = target.position
        is_new = position not in self._left
        if is_new or position in self._written or self._masks.of(position) is not None:
            (delta,) = deltas_of([target.values], [weights])
            self._masks.look(position, weights, target.find_gradient(), delta, is_new)

    def _with_owners(self, parts: Parts, positions: list[int]) -> tuple[list[int], TensorList]:
        return [self._entries[i].owner for i in positions], TensorList(parts[i] for i in positions)

    def _all_gather(self, replicas: Replicas) -> AllGather:
        options = self._options
        return AllGather(replicas.mesh, options.seed, options.bucket_numel, replicas.counters)

    # Checkpoints.

    def saved(self, position: int) -> Saved:
        mask = self._masks.of(position)
        if position not in self._left or position not in self._residuals:
            return Saved(None, None, mask)
        return Saved(negated(self._residuals[position].clone()), self._last_sketch(position), mask)

    def load(self, position: int, saved: Saved) -> None:
        """The entry must have been forgotten."""
        if saved.residual is not None and saved.sketch is not None:
            self._residuals[position] = negated(storage.upload(saved.residual))
            self._left[position] = Reading(storage.upload(saved.sketch[None])), 0
        if saved.mask is not None:
            self._masks.load(position, saved.mask)

    def forget(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._residuals.pop(position, None)
            self._left.pop(position, None)
            self._masks.forget(position)


class _DeltaMasks:
    """They keep the codec's noise out of weights that stand still, such as pruned ones.

    For an entry that has such weights, all ranks hold a mask of those that may move. The owner adds
    a weight when it has a delta, or when it has a gradient and is not zero. A delta alone would not
    do: half-precision weights take their first step one by one, and each new bit has to travel.
    """

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._masks: dict[int, Tensor] = {}
        # For the entries that this rank has looked at in this step: the bits that change, how many
        # words have such bits, and the counts of the new mask.
        self._found: dict[int, tuple[Tensor, Reading, Reading]] = {}

    def of(self, position: int) -> Tensor | None:
        return self._masks.get(position)

    def look(
        self, position: int, weights: Tensor, grad: Tensor, delta: Tensor, is_new: bool
    ) -> None:
        """Finds the mask of an entry that this rank owns. A weight that is zero loses its bit."""
        nonzero, before = masks.of_nonzero(weights), self.of(position)
        if before is None and not is_new:
            after = nonzero
        elif before is None:
            after = masks.of_nonzero(grad) & nonzero
        else:
            after = (masks.of_nonzero(grad) | before) & nonzero
        counts = masks.add_nonzero([delta], [after])
        changes = after if before is None else after ^ before
        self._found[position] = changes, Reading(paddle.count_nonzero(changes)), counts

    def agree(self, replicas: Replicas, positions: Sequence[int]) -> None:
        """All ranks call this, and get the masks that the owners have found."""
        group = replicas.mesh.sharding
        assert group
        by_owner: list[list[int]] = [[] for _ in range(group.all.size)]
        for position in positions:
            by_owner[self._entries[position].owner].append(position)
        messages = replicas.gather_bytes(self._message(by_owner[group.all.rank]))
        by_rank = dict(zip(replicas.peers.replica_ranks or (), messages, strict=True))
        for rank, theirs in zip(group.all.group.ranks, by_owner, strict=True):
            if by_rank[rank]:
                for position, change in zip(theirs, masks.unpacked(by_rank[rank]), strict=True):
                    self._apply(position, change)

    def _message(self, own: list[int]) -> bytes:
        """It is empty in most steps."""
        changes = [self._change(*self._found[i]) if i in self._found else None for i in own]
        self._found.clear()
        as_before = [_NO_CHANGE if position in self._masks else None for position in own]
        is_same = all(now is before for now, before in zip(changes, as_before, strict=True))
        return b"" if is_same else masks.packed(changes)

    @staticmethod
    def _change(bits: Tensor, changed_words: Reading, counts: Reading) -> masks.Change:
        _, clear = counts.array[0]
        if not clear:
            return None
        if not changed_words.array.item():
            return _NO_CHANGE
        places = paddle.nonzero(bits).flatten()
        return places.numpy(), paddle.index_select(bits, places).numpy()

    def _apply(self, position: int, change: masks.Change) -> None:
        if change is None:
            self.forget(position)
            return
        if position not in self._masks:
            words = masks.words_of(self._entries[position].numel)
            self._masks[position] = storage.scratch([words], "int32")
        if len(change[0]):
            own, (places, bits) = self._masks[position], map(storage.upload, change)
            own.index_put_((places,), paddle.index_select(own, places) ^ bits)

    def load(self, position: int, mask: Array) -> None:
        self._masks[position] = storage.upload(mask)

    def forget(self, position: int) -> None:
        self._masks.pop(position, None)
