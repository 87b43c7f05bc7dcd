"""Keeps the codec's noise out of elements that get no gradient on any rank, such as pruned weights.

A tensor that has such elements has a mask, with a bit for each element that has had a gradient. The
ranks tell each other of new bits, so nothing travels while the zeros stay where they are. The bits
lie in int32 words, as funcs/marks.h describes.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._comm.replicas import Replicas
from paddle_ext.distributed._core import sketch
from paddle_ext.distributed._core.codec import BLOCK, DENSE, blocks_of
from paddle_ext.distributed._core.entries import Entries
from paddle_ext.distributed._core.plan import Planner
from paddle_ext.distributed._core.vote import Step

# It has the places of a mask's words that have changed, and the bits that have. None stands for a
# mask whose bits are all set.
Change = tuple[Array, Array] | None
_ALL_SET = -1


def words_of(numel: int) -> int:
    return blocks_of(numel) * BLOCK // 32


def add_nonzero(
    tensors: Sequence[Tensor], masks: Sequence[Tensor] | None, skip: Tensor = None
) -> Reading:
    """Sets the bits of the elements that are not zero. A tensor's row says how many bits have been
    set, and how many are still clear. Without `masks`, it only counts a sample."""
    counts = storage.scratch([len(tensors), 2], "int64")
    return Reading(_ops.mark_nonzero_(x=tensors, marks=masks, counts=counts, skip_update=skip)[1])


def of_nonzero(tensor: Tensor) -> Tensor:
    mask = storage.scratch([words_of(int(tensor.size))], "int32")
    add_nonzero([tensor], [mask])
    return mask


def packed(changes: Iterable[Change]) -> bytes:
    """Gives for each mask how many words have changed, the gaps between them, and their bits."""
    parts: list[Sequence[int] | Array] = []
    for one in changes:
        parts += [[len(one[0])], np.diff(one[0], prepend=0), one[1]] if one else [[_ALL_SET]]
    return zlib.compress(np.concatenate(parts).astype("<i4").tobytes())


def unpacked(message: bytes) -> Iterator[Change]:
    numbers = np.frombuffer(zlib.decompress(message), "<i4")
    while len(numbers):
        count = max(int(numbers[0]), 0)
        gaps, words = numbers[1:][:count], numbers[1 + count :][:count]
        yield None if numbers[0] == _ALL_SET else (gaps.cumsum(), words)
        numbers = numbers[1 + 2 * count :]


class GradientMasks:
    def __init__(
        self, entries: Entries, replicas: Replicas, planner: Planner, masks_all_zeros: bool
    ) -> None:
        """Without `masks_all_zeros`, only matrices in which some weights are zero get a mask."""
        self._entries, self._replicas, self._planner = entries, replicas, planner
        self._masks_all_zeros = masks_all_zeros
        # By an entry's position: this rank's mask, and on the host the one that all ranks have.
        self._masks: dict[int, Tensor] = {}
        self.agreed: dict[int, Array] = {}
        self._looked_at: set[int] = set()
        self._grown: set[int] = set()
        self._pruned: set[int] = set()
        self._sample: _Sample | None = None
        # The entries of the last look, with a row of counts for each.
        self._counts: tuple[list[int], Reading] | None = None

    def look(self, positions: Index, grads: TensorList, is_out_of_range: Tensor) -> None:
        """Adds this rank's gradients to its masks, unless the flag on the device is set."""
        self._count_sample()
        self._counts = self._add(_among(positions, grads, self._masks.keys()), is_out_of_range)

    def look_and_sketch(self, positions: Index, grads: TensorList, **check: Any) -> Reading:
        """Adds them whatever they are, in the pass that sketches them."""
        self._count_sample()
        self._counts = None
        if (marks := self.of(positions)) is None:
            return sketch.reading(grads, **check)
        counts = storage.scratch([len(grads), 2], "int64")
        sketches = sketch.reading(grads, marks=marks, counts=counts, **check)
        self._counts = positions.tolist(), Reading(counts)
        return sketches

    def take_back(self, positions: Set[int]) -> None:
        """These gradients are out of range, and a NaN must not keep a bit."""
        for position in self._masks.keys() & positions:
            self._masks[position] = storage.upload(self.agreed[position])
        if self._counts:
            own, counts = self._counts
            counts.array[np.isin(own, list(positions))] = 0

    def _count_sample(self) -> None:
        shared = self._entries.shared
        if self._sample is None or not np.array_equal(self._sample.shared, shared):
            # A sharded job needs no sample, and stage 3 keeps no weights to take one from.
            in_parts = {id(entry.param) for entry in self._entries if entry.part}
            wholes = [i for i in shared.tolist() if id(self._entries[i].param) not in in_parts]
            wanted = np.array(list(filter(self._may_be_pruned, wholes)), np.int64)
            self._sample = _Sample(shared, wanted, self._entries.params.take(wanted))
        self._sample.count()

    def note_write(self, position: int) -> None:
        """The script has written to this entry. Any weight that it has made zero is pruned."""
        entry, before = self._entries[position], self._masks.get(position)
        nonzero = storage.scratch([words_of(entry.numel)], "int32")
        _, zeros = add_nonzero([entry.weights()], [nonzero]).array[0]
        if zeros and (before is None or paddle.count_nonzero(before & ~nonzero).item()):
            self._pruned.add(position)

    def flags(self) -> tuple[set[int], set[int]]:
        """Returns the grown and the pruned entries after a look, for the vote."""
        assert self._sample
        self._pruned |= self._sample.newly_pruned()
        for position, (added, _) in _rows(self._counts):
            if not added:
                continue
            self._grown.add(position)
            # Training that keeps a fixed number of weights drops some when it grows others.
            if added > self._entries[position].numel // BLOCK and self._sample.has_zeros(position):
                self._pruned.add(position)
        return self._grown, self._pruned

    def agree(self, step: Step) -> None:
        """All ranks call this, and get the bits that any has set."""
        changed, flags = step.flags.grown | step.flags.pruned, step.flags
        new = set(step.positions.tolist()) - self._looked_at if self._masks_all_zeros else set()
        grads = _among(
            step.positions[: step.shared], step.grads, (changed | new) - flags.non_finite
        )
        self._looked_at.update(grads, step.positions[step.shared :].tolist())
        if not (grads := {i: grad for i, grad in grads.items() if self._is_encoded(i)}):
            return
        for position in grads.keys() & (flags.pruned | new):
            self._start(position, position in flags.pruned)
        # Another group of experts may have set a flag for an entry that has no mask here.
        counts = _rows(self._add({i: grad for i, grad in grads.items() if i in self._masks}))
        own = {position: self._change(position) for position, (_, clear) in counts if clear}
        messages = self._replicas.gather_bytes(packed(map(own.get, grads)))
        ranks = self._replicas.peers.replica_ranks or [0]
        for position, *changes in zip(grads, *map(unpacked, messages), strict=True):
            if group := self._entries[position].group:
                changes = [changes[ranks.index(rank)] for rank in group.ranks]
            self._merge(position, changes)

    def of(self, positions: Index, but: Set[int] = frozenset()) -> TensorList | None:
        """Returns the masks, with an empty one for an entry that has none, or None if none has."""
        wanted, own = self._masks.keys() - but, positions.tolist()
        if wanted.isdisjoint(own):
            return None
        empty = storage.scratch([0], "int32")
        return TensorList(self._masks[i] if i in wanted else empty for i in own)

    def masked(self, positions: Index, but: Set[int] = frozenset()) -> Index:
        """Says where the entries that have a mask stand among these."""
        wanted = list(self._masks.keys() - but)
        return np.isin(positions, wanted).nonzero()[0] if wanted else positions[:0]

    def apply(self, positions: Iterable[int], tensors: Sequence[Tensor]) -> None:
        """Each tensor has the shape of its entry, and keeps only the elements in its mask."""
        if tensors:
            _ops.keep_marked_(x=tensors, marks=[self._masks[position] for position in positions])

    def forget(self, positions: Sequence[int]) -> None:
        for known in (self._looked_at, self._grown, self._pruned):
            known.difference_update(positions)
        for position in self._masks.keys() & positions:
            del self._masks[position], self.agreed[position]
        self._sample = None

    def load(self, position: int, mask: Array | None) -> None:
        self._looked_at.add(position)
        if mask is not None:
            self.agreed[position], self._masks[position] = mask.copy(), storage.upload(mask)

    def _is_encoded(self, position: int) -> bool:
        return self._planner.placements[position].encoding.codec != DENSE

    def _may_be_pruned(self, position: int) -> bool:
        entry = self._entries[position]
        if self._replicas.mesh.sharding or not storage.has_memory(entry.param):
            return False
        return self._is_encoded(position) and (self._masks_all_zeros or len(entry.shape) > 1)

    def _add(
        self, tensors: dict[int, Tensor], skip: Tensor = None
    ) -> tuple[list[int], Reading] | None:
        if not tensors:
            return None
        masks = [self._masks[position] for position in tensors]
        return list(tensors), add_nonzero(list(tensors.values()), masks, skip)

    def _start(self, position: int, is_pruned: bool) -> None:
        """A pruned tensor keeps only the bits of the weights that are left."""
        entry, before = self._entries[position], self._masks.get(position)
        self.agreed[position] = np.zeros(words_of(entry.numel), np.int32)
        self._masks[position] = storage.upload(self.agreed[position])
        if is_pruned:
            self._add({position: entry.weights()})
        if before is not None:
            self._masks[position] &= before

    def _change(self, position: int) -> Change:
        words, agreed = self._masks[position].numpy(), self.agreed[position]
        (places,) = (words != agreed).nonzero()
        return places, (words ^ agreed)[places]

    def _merge(self, position: int, changes: list[Change]) -> None:
        self._grown.discard(position)
        self._pruned.discard(position)
        if (agreed := self.agreed.get(position)) is None:
            return
        is_new = not agreed.any()
        for places, words in filter(None, changes):
            agreed[places] |= words
        if not all(changes) or (is_new and self._scales_keep_zeros(position, agreed)):
            del self._masks[position], self.agreed[position]
        else:
            self._masks[position] = storage.upload(agreed)

    def _scales_keep_zeros(self, position: int, mask: Array) -> bool:
        """They do if all zeros are whole rows and columns, as an embedding's are."""
        placement = self._planner.placements[position]
        if not placement.columns:
            return False
        bits = np.unpackbits(mask.view(np.uint8).reshape(-1, 1, BLOCK // 8), 1, bitorder="little")
        matrix = bits.reshape(-1)[: placement.numel].reshape(-1, placement.columns).view(bool)
        if not matrix.any():
            return False
        return bool(np.count_nonzero(matrix) == matrix.any(0).sum() * matrix.any(1).sum())


class _Sample:
    """It counts the zeros in a sample of each tensor. Training makes none, so a script has."""

    def __init__(self, shared: Index, positions: Index, params: TensorList) -> None:
        self.shared, self._positions, self._params = shared, positions, params
        # The counts at the last step, and at the last time that there were more than ever.
        self._zeros, self._most = np.zeros((2, len(params)), np.int64)
        self._was_blank = np.zeros(len(params), bool)

    def count(self) -> None:
        self._counts = add_nonzero(self._params, None) if self._params else None

    def newly_pruned(self) -> set[int]:
        if self._counts is None:
            return set()
        others, zeros = self._counts.array.astype(np.int64).T
        is_pruned = (others > 0) & (zeros > np.maximum(self._zeros, self._most))
        # The first update of a tensor of zeros leaves some, where the decoded mean is exactly 0.
        self._most = np.where(is_pruned | self._was_blank & (others > 0), zeros, self._most)
        self._zeros, self._was_blank = zeros, others == 0
        return set(self._positions[is_pruned].tolist())

    def has_zeros(self, position: int) -> bool:
        return bool(self._zeros[self._positions == position].any())


def _among(positions: Index, grads: TensorList, wanted: Set[int]) -> dict[int, Tensor]:
    if not wanted:
        return {}
    return {i: grad for i, grad in zip(positions.tolist(), grads, strict=False) if i in wanted}


def _rows(counts: tuple[list[int], Reading] | None) -> Iterable[tuple[int, Array]]:
    return zip(counts[0], counts[1].array, strict=True) if counts else ()
