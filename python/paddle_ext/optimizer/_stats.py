"""Counts a compressed optimizer's steps and bytes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from paddle_ext import _modes, _ops
from paddle_ext._modes import Tensor
from paddle_ext.distributed.exchange import Traffic

# GradScaler needs fewer halvings than this to come down from its first scale.
WARN_EVERY = 20


@dataclass(frozen=True)
class Stats:
    """Payload bytes that this rank has sent, without the transport's headers."""

    steps: int
    skipped_steps: int
    #: Over the compressed links: between nodes, or between all ranks of a job on one node.
    bytes_sent: int
    #: Inside the node, where a job has several ranks on each of several nodes.
    bytes_sent_in_node: int
    #: What a float32 ring all-reduce would have sent in place of ``bytes_sent``.
    dense_bytes: int

    @property
    def compression_ratio(self) -> float:
        return self.dense_bytes / self.bytes_sent if self.dense_bytes else 1.0


class Ledger:
    def __init__(self) -> None:
        self._steps = self._skipped = self._run_of_skips = 0
        self._traffic = Traffic()
        # In a program the kernel counts, and `_traffic` is that of one run.
        self._counters: Tensor | None = None

    def add(self, traffic: Traffic) -> None:
        self._traffic += traffic

    def count(self, skipped: bool, control: Traffic) -> None:
        self.add(control)
        self._steps += not skipped
        self._skipped += skipped
        self._run_of_skips = self._run_of_skips + 1 if skipped else 0
        if skipped and self._run_of_skips % WARN_EVERY == 0:
            warnings.warn(
                f"The last {self._run_of_skips} steps were all skipped: some rank's gradient is "
                "not finite, or is too large.",
                RuntimeWarning,
                stacklevel=2,
            )

    def count_in_program(self, skip: Tensor) -> None:
        self._counters = _modes.new_state("paddle_ext_counters", [3], "int64")
        _ops.count_step_(counters=self._counters, skip_update=skip, warn_every=WARN_EVERY)

    def stats(self) -> Stats:
        steps, skipped, traffic = self._steps, self._skipped, self._traffic
        if self._counters is not None:
            steps, skipped, _ = _modes.read(self._counters).tolist()
            traffic *= steps + skipped
        return Stats(steps, skipped, traffic.across, traffic.within, traffic.dense)
