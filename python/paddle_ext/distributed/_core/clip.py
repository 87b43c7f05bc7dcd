"""The replicas would part if one's clip raised and the others updated. This keeps them together."""

from __future__ import annotations

import warnings
from typing import Any

from paddle_ext._paddle.modes import Pairs
from paddle_ext.distributed._comm import watchdog
from paddle_ext.distributed._comm.replicas import Replicas
from paddle_ext.distributed._comm.watchdog import Call


class ClipGuard:
    """It holds a clip's error back until all ranks have heard of it.

    That takes a message. Paddle's own clips do the same on every rank, and so need none.
    """

    def __init__(self, replicas: Replicas, may_fail: bool) -> None:
        """The ranks must have voted on `may_fail`."""
        self._replicas, self._may_fail = replicas, may_fail
        self._error: Exception | None = None
        self._failed_ranks: list[int] = []

    def run(self, clip: Any, pairs: Pairs) -> Pairs:
        try:
            return clip(pairs)
        except Exception as error:
            if not self._may_fail:
                raise
            self._error = self._error or error
            return pairs

    def has_failed(self) -> bool:
        """All ranks call this after their clips."""
        if self._may_fail:
            self._failed_ranks = self._replicas.ranks_with(Call.CLIP, self._error is not None)
        return bool(self._failed_ranks)

    def report(self) -> bool:
        """Raises this rank's error, and warns of another's. Returns whether there was one."""
        if not self._failed_ranks:
            return False
        self._replicas.counters.count_as_skipped()
        if self._error is not None:
            raise self._error
        warnings.warn(
            f"grad_clip raised an error on {watchdog.name_ranks(self._failed_ranks)}, so every "
            "rank skips this step.",
            RuntimeWarning,
            stacklevel=2,
        )
        return True
