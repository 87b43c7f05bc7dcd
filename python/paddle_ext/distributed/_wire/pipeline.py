"""Moves several buckets through their collectives, so that work and travel overlap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._ranks.channel import Pending
from paddle_ext.distributed._ranks.stats import Counters

# Yields each collective that it starts, and is sent the result.
Stages = Generator[Pending, Tensor, Any]


class Pipeline:
    """Starts a bucket, then moves each earlier one a stage on, and so on. That order never depends
    on timing, so all ranks start their collectives alike."""

    def __init__(self, buckets: Sequence[Stages], counters: Counters) -> None:
        self._buckets, self._counters = buckets, counters
        # By the number of each bucket that has ended.
        self._results: dict[int, Any] = {}
        self._ready = 0
        self._moves = self._all_moves()
        self._can_move: Callable[[], bool] | None = lambda: True

    def can_advance(self, ready: int) -> bool:
        """Whether a move needs no waiting, now that so many buckets may start."""
        self._ready = ready
        return self._can_move is not None and self._can_move()

    def advance(self) -> None:
        """Goes as far as it can without waiting."""
        while self.can_advance(self._ready):
            self._can_move = next(self._moves, None)

    def result(self, number: int) -> Any:
        """Waits for a bucket to end, and returns what its stages return. The later ones go on."""
        while number not in self._results:
            self._can_move = next(self._moves, None)
        self._ready = len(self._buckets)
        self.advance()
        return self._results[number]

    def finish(self) -> list[Any]:
        return list(map(self.result, range(len(self._buckets))))

    def _may_start(self, number: int) -> bool:
        return number < self._ready

    def _all_moves(self) -> Iterator[Callable[[], bool]]:
        """Yields, before each move, a test of whether it can be made at once."""
        under_way: list[tuple[int, Pending | None]] = []
        started = 0
        while started < len(self._buckets) or under_way:
            if started < len(self._buckets):
                yield functools.partial(self._may_start, started)
                under_way.insert(0, (started, None))
                started += 1
            moved: list[tuple[int, Pending | None]] = []
            for number, pending in under_way:
                arrived = None
                if pending:
                    yield pending.is_done
                    with self._counters.timing("wait"):
                        arrived = pending()
                try:
                    moved.append((number, self._buckets[number].send(arrived)))
                except StopIteration as end:
                    self._results[number] = end.value
            under_way = moved
