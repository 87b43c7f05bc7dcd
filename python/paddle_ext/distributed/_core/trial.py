"""Finds by trying whether overlap saves time. On a fast link its extra work can cost more."""

from __future__ import annotations

import statistics
import time

from paddle_ext.distributed._comm import nccl

# Whether each pass of a trial overlaps. The first one makes connections, and is not counted.
_SCHEDULE = (True, True, True, True, False, False, False, True, True, False, False)
_PASSES_BETWEEN_TRIALS = 1000


class Trial:
    def __init__(self) -> None:
        self._passes, self._overlaps = 0, True
        self._seconds: dict[bool, list[float]] = {}
        # Of the pass under way, if it is part of a trial: whether it overlaps, and when it began.
        self._timed: tuple[bool, float] | None = None

    def begin(self) -> bool:
        """Returns whether the ranks are to talk of overlapping this pass. All get the same."""
        place, self._passes = self._passes % _PASSES_BETWEEN_TRIALS, self._passes + 1
        if place == 0:
            self._seconds, self._overlaps = {True: [], False: []}, True
        is_timed = 0 < place < len(_SCHEDULE)
        self._timed = (_SCHEDULE[place], time.perf_counter()) if is_timed else None
        return _SCHEDULE[place] if place < len(_SCHEDULE) else self._overlaps

    def end(self) -> None:
        """The pass's gradients have been averaged."""
        if self._timed:
            nccl.drain()
            overlaps, start = self._timed
            self._seconds[overlaps].append(time.perf_counter() - start)
        self._timed = None

    @property
    def _is_over(self) -> bool:
        return self._passes % _PASSES_BETWEEN_TRIALS == len(_SCHEDULE) + 1

    @property
    def objects(self) -> bool:
        """Says whether this rank votes against overlapping the first pass after a trial."""
        if not (self._is_over and all(self._seconds.values())):
            return False
        return statistics.median(self._seconds[True]) > statistics.median(self._seconds[False])

    def settle(self, all_agree: bool) -> None:
        if self._is_over:
            self._overlaps = all_agree
