"""Keeps the codec's noise out of elements that get no gradient on any rank, such as pruned weights.

A tensor that has such elements is *watched*: each element that has had a gradient has a mark.
The ranks tell each other of new marks, so nothing travels while the zeros stay where they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange.marks import News, add_nonzero, packed, unpacked, words_of
from paddle_ext.distributed._exchange.replicas import Replicas, Step
from paddle_ext.distributed._wire.codec import BLOCK, DENSE
from paddle_ext.distributed._wire.ownership import Placement


class Zeros:
    def __init__(
        self, replicas: Replicas, placement: Callable[[Tensor], Placement], watches_all: bool
    ) -> None:
        """Without `watches_all`, only matrices in which some weights are zero are watched."""
        self._replicas, self._placement, self._watches_all = replicas, placement, watches_all
        # By a watched tensor's id: this rank's marks, and on the host those that all ranks have.
        self._marks: dict[int, Tensor] = {}
        self.agreed: dict[int, Array] = {}
        # The ids of those that have been looked at, that have new marks, and that have been pruned.
        self._known: set[int] = set()
        self._unsent: set[int] = set()
        self._pruned: set[int] = set()
        self._weights: _Weights | None = None
        self._marking = self._start_marking([])

    def look(self, params: TensorList, grads: TensorList, has_unfit: Tensor) -> None:
        """Marks this rank's gradients, unless the flag on the device says that some are unfit."""
        if self._weights is None or not self._weights.is_of(self._replicas.shared):
            self._weights = _Weights(self._replicas.shared, self._may_be_pruned)
        self._weights.count()
        self._marking = self._start_marking(_among(params, grads, self._marks.keys()), has_unfit)

    def look_again(self, params: TensorList, grads: TensorList, unfit: Set[int]) -> None:
        """At all but the unfit."""
        self._marking = self._start_marking(_among(params, grads, self._marks.keys() - unfit))

    def note_write(self, param: Tensor) -> None:
        """The script has written to this tensor. Any weight that it has made zero is pruned."""
        nonzero, before = storage.scratch([words_of(param)], "int32"), self._marks.get(id(param))
        _, zeros = add_nonzero([param], [nonzero]).array[0]
        if zeros and (before is None or paddle.count_nonzero(before & ~nonzero).item()):
            self._pruned.add(id(param))

    def remarks(self) -> tuple[set[int], set[int]]:
        """After a look: the ids of the tensors that have new marks, and of those in which the
        script has set weights to zero."""
        assert self._weights
        self._pruned |= self._weights.newly_pruned()
        for param, (added, _) in self._marking():
            if added:
                self._unsent.add(id(param))
            # Training that keeps a fixed number of weights drops some when it grows others.
            if added > param.size // BLOCK and self._weights.has_zeros(param):
                self._pruned.add(id(param))
        return self._unsent, self._pruned

    def agree(self, step: Step) -> None:
        """Collective. Gives every rank the marks that any has set."""
        changed = step.remarks.marked | step.remarks.pruned
        if self._watches_all and not self._known.issuperset(keys := set(map(id, step.params))):
            changed = changed | keys - self._known
        pairs = _among(step.params[: step.shared], step.grads, changed - step.remarks.unfit)
        self._known.update(id(param) for param, _ in pairs)
        self._known.update(map(id, step.params[step.shared :]))
        if not (pairs := [pair for pair in pairs if self._is_encoded(pair[0])]):
            return
        for param, _ in pairs:
            if id(param) in step.remarks.pruned or id(param) not in self._marks:
                self._start(param, id(param) in step.remarks.pruned)
        counts = self._start_marking(pairs)()
        news = [self._news(param) if unmarked else None for param, (_, unmarked) in counts]
        by_rank = map(unpacked, self._replicas.gather_bytes(packed(news)))
        for (param, _), *all_news in zip(pairs, *by_rank, strict=True):
            self._merge(param, all_news)

    def watched(self, params: Iterable[Tensor]) -> list[Tensor]:
        return [param for param in params if id(param) in self._marks] if self._marks else []

    def clear_in(self, params: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        """Each tensor has the shape of its watched parameter."""
        if params:
            _ops.keep_marked_(x=tensors, marks=[self._marks[id(param)] for param in params])

    def forget(self, keys: Set[int]) -> None:
        for ids in (self._known, self._unsent, self._pruned):
            ids -= keys
        for key in keys & self._marks.keys():
            del self._marks[key], self.agreed[key]
        self._weights = None

    def load(self, param: Tensor, marks: Array | None) -> None:
        self._known.add(id(param))
        if marks is not None:
            self.agreed[id(param)], self._marks[id(param)] = marks.copy(), storage.upload(marks)

    def _is_encoded(self, param: Tensor) -> bool:
        return self._placement(param).encoding.codec != DENSE

    def _may_be_pruned(self, param: Tensor) -> bool:
        """A sharded job needs no sample, since its owners know when the script has written."""
        if self._replicas.route.owners:
            return False
        return self._is_encoded(param) and (self._watches_all or param.ndim > 1)

    def _start_marking(
        self, pairs: Sequence[tuple[Tensor, Tensor]], skip: Tensor = None
    ) -> Callable[[], Iterable[tuple[Tensor, Array]]]:
        """Returns what reads, for each parameter, how many elements got a mark and have none."""
        if not pairs:
            return list
        params, marks = [param for param, _ in pairs], [self._marks[id(p)] for p, _ in pairs]
        counts = add_nonzero([tensor for _, tensor in pairs], marks, skip)
        return lambda: zip(params, counts.array, strict=True)

    def _start(self, param: Tensor, is_pruned: bool) -> None:
        """A pruned tensor keeps only the marks of the weights that are left."""
        key, before = id(param), self._marks.get(id(param))
        self.agreed[key] = np.zeros(words_of(param), np.int32)
        self._marks[key] = storage.upload(self.agreed[key])
        if is_pruned:
            self._start_marking([(param, param)])
        if before is not None:
            self._marks[key] &= before

    def _news(self, param: Tensor) -> tuple[Array, Array]:
        words = self._marks[id(param)].numpy()
        (places,) = (words != self.agreed[id(param)]).nonzero()
        return places, (words ^ self.agreed[id(param)])[places]

    def _merge(self, param: Tensor, all_news: list[News]) -> None:
        key, agreed = id(param), self.agreed[id(param)]
        self._unsent.discard(key)
        self._pruned.discard(key)
        is_new = not agreed.any()
        for places, words in filter(None, all_news):
            agreed[places] |= words
        if not all(all_news) or (is_new and self._units_keep_zeros(param, agreed)):
            del self._marks[key], self.agreed[key]
        else:
            self._marks[key] = storage.upload(agreed)

    def _units_keep_zeros(self, param: Tensor, marks: Array) -> bool:
        """They do if all zeros are whole rows and columns, as an embedding's are."""
        if not (columns := self._placement(param).unit_columns):
            return False
        bits = np.unpackbits(marks.view(np.uint8).reshape(-1, 1, BLOCK // 8), 1, bitorder="little")
        matrix = bits.reshape(-1)[: param.size].reshape(-1, columns).view(bool)
        if not matrix.any():
            return False
        return bool(np.count_nonzero(matrix) == matrix.any(0).sum() * matrix.any(1).sum())


class _Weights:
    """Counts the zeros in a sample of each tensor. Training makes none, so a script has."""

    def __init__(self, params: list[Tensor], is_wanted: Callable[[Tensor], bool]) -> None:
        self._all, self._words = params, TensorList(params).words
        self._params = TensorList(p for p in params if storage.has_memory(p) and is_wanted(p))
        # At the last step, and at the last time that there were more than ever.
        self._zeros, self._most = np.zeros((2, len(self._params)), np.int64)
        self._was_blank = np.zeros(len(self._params), bool)

    def is_of(self, params: list[Tensor]) -> bool:
        if params is not self._all and TensorList(params).words == self._words:
            self._all = params
        return params is self._all

    def count(self) -> None:
        self._counts = add_nonzero(self._params, None) if self._params else None

    def newly_pruned(self) -> set[int]:
        """At the last count."""
        if self._counts is None:
            return set()
        others, zeros = self._counts.array.astype(np.int64).T
        is_pruned = (others > 0) & (zeros > np.maximum(self._zeros, self._most))
        # The first update of a tensor of zeros leaves some, where the decoded mean is exactly 0.
        self._most = np.where(is_pruned | self._was_blank & (others > 0), zeros, self._most)
        self._zeros, self._was_blank = zeros, others == 0
        return set(self._params.addresses[is_pruned].tolist())

    def has_zeros(self, param: Tensor) -> bool:
        return bool(self._zeros[self._params.addresses == id(param)].any())


def _among(
    params: Sequence[Tensor], grads: Sequence[Tensor], keys: Set[int]
) -> list[tuple[Tensor, Tensor]]:
    return (
        [pair for pair in zip(params, grads, strict=False) if id(pair[0]) in keys] if keys else []
    )
