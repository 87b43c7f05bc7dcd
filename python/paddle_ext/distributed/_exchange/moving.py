"""Keeps the codec's noise out of a sharded job's weights that stand still, such as pruned ones.

In a part that has such weights, all ranks hold a mark for each one that may move. Its owner gives a
weight the mark when it has a delta, or when it has a gradient and is not zero. A delta alone would
not do: half-precision weights take their first step one by one, and each new mark has to travel.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext.distributed._exchange import marks
from paddle_ext.distributed._exchange.replicas import Replicas

_NO_CHANGE = np.zeros(0, np.int64), np.zeros(0, np.int32)


class Moving:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        # By a part's id. One in which all weights move has none.
        self._marks: dict[int, Tensor] = {}
        # For the parts that this rank has looked at in this step: the bits that change, how many
        # words have such bits, and the counts of the new marks.
        self._found: dict[int, tuple[Tensor, Reading, Reading]] = {}

    def marks_of(self, param: Tensor) -> Tensor | None:
        return self._marks.get(id(param))

    def look(self, param: Tensor, grad: Tensor, delta: Tensor, is_new: bool) -> None:
        """Finds the marks of a part that this rank owns. A weight that is zero loses its own."""
        nonzero, before = marks.of_nonzero(param), self.marks_of(param)
        if before is None and not is_new:
            after = nonzero
        elif before is None:
            after = marks.of_nonzero(grad) & nonzero
        else:
            after = (marks.of_nonzero(grad) | before) & nonzero
        counts = marks.add_nonzero([delta], [after])
        changes = after if before is None else after ^ before
        self._found[id(param)] = changes, Reading(paddle.count_nonzero(changes)), counts

    def agree(self, params: Sequence[Tensor], owners: Sequence[int]) -> None:
        """Collective. Gives every rank the marks that the owners have found."""
        group = self._replicas.route.owners
        assert group
        by_owner: list[list[Tensor]] = [[] for _ in range(group.all.size)]
        for param, owner in zip(params, owners, strict=True):
            by_owner[owner].append(param)
        messages = self._replicas.gather_bytes(self._message(by_owner[group.all.rank]))
        by_rank = dict(zip(self._replicas.connect().replica_ranks or (), messages, strict=True))
        for rank, theirs in zip(group.all.group.ranks, by_owner, strict=True):
            if by_rank[rank]:
                for param, news in zip(theirs, marks.unpacked(by_rank[rank]), strict=True):
                    self._apply(param, news)

    def _message(self, own: list[Tensor]) -> bytes:
        """It is empty in most steps."""
        all_news: list[marks.News] = []
        has_changed = False
        for param in own:
            had_marks = id(param) in self._marks
            news = self._news(*self._found[id(param)]) if id(param) in self._found else None
            has_changed |= news is not (_NO_CHANGE if had_marks else None)
            all_news.append(news)
        self._found.clear()
        return marks.packed(all_news) if has_changed else b""

    @staticmethod
    def _news(changes: Tensor, changed_words: Reading, counts: Reading) -> marks.News:
        _, unmarked = counts.array[0]
        if not unmarked:
            return None
        if not changed_words.array.item():
            return _NO_CHANGE
        places = paddle.nonzero(changes).flatten()
        return places.numpy(), paddle.index_select(changes, places).numpy()

    def _apply(self, param: Tensor, news: marks.News) -> None:
        if news is None:
            self._marks.pop(id(param), None)
            return
        if id(param) not in self._marks:
            self._marks[id(param)] = storage.scratch([marks.words_of(param)], "int32")
        if len(news[0]):
            own, (places, bits) = self._marks[id(param)], map(storage.upload, news)
            own.index_put_((places,), paddle.index_select(own, places) ^ bits)

    def load(self, param: Tensor, saved: Array) -> None:
        self._marks[id(param)] = storage.upload(saved)

    def forget(self, params: Sequence[Tensor]) -> None:
        for param in params:
            self._marks.pop(id(param), None)
