"""Counts an exchange's steps, bytes and time."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor

# GradScaler needs fewer halvings than this to come down from its first scale.
WARN_EVERY = 20
# The name of a program's variable.
COUNTERS = "paddle_ext_counters"


@dataclass(frozen=True)
class Stats:
    """The bytes are the payload that this rank has sent, without the transport's headers."""

    steps: int
    skipped_steps: int
    #: Between nodes, or between all ranks of a job on one node. It includes the gradients and
    #: weights that still travel densely.
    bytes_sent: int
    #: Inside the node, where a job has several ranks on each of several nodes.
    bytes_sent_in_node: int
    #: What a float32 ring all-reduce would have sent in place of ``bytes_sent``.
    dense_bytes: int
    #: The host's time in the exchange, without the waiting. It is 0 for a static program.
    codec_seconds: float = field(default=0.0, compare=False)
    #: The host's time spent waiting for other ranks and for the link.
    wait_seconds: float = field(default=0.0, compare=False)
    #: The last mean gradient's norm before clipping, estimated; None if it had no sketch.
    gradient_norm: float | None = field(default=None, compare=False)
    #: How many steps went at 4 bits or more, by their reason: "start", "spike", "unstable",
    #: "varying factor" or "not finite". A job that sends every gradient exactly counts none.
    careful_steps: dict[str, int] = field(default_factory=dict, hash=False)
    #: How many tensors go at 4 bits because the script edits their gradients, or reads them
    #: between two backward passes of a step.
    edited_tensors: int = 0
    #: The bits that most of the last exchange's gradient elements had, or 0 before the first.
    bits: int = field(default=0, compare=False)

    @property
    def compression_ratio(self) -> float:
        return self.dense_bytes / self.bytes_sent if self.dense_bytes else 1.0


class Counters:
    def __init__(self) -> None:
        self._steps = self._skipped = self._run_of_skips = self._run_before_step = 0
        self.bytes_sent = self._bytes_sent_in_node = self._dense_bytes = 0
        self._seconds: dict[str, float] = defaultdict(float)
        self._kind, self._since = "script", time.perf_counter()
        # In a program the kernel counts, and the bytes are those of one run.
        self._in_program: Tensor | None = None
        # Tables whose squares add up to the last mean's, and the loss scale that is in them.
        self._norms: list[Tensor] = []
        self._loss_scale = 1.0
        self._fallbacks, self._four_bit_tensors = Counter[str](), 0
        self.uncompressed, self._numel_by_bits = Counter[str](), Counter[int]()

    def count_sent(self, size: int, is_in_node: bool = False) -> None:
        if is_in_node:
            self._bytes_sent_in_node += size
        else:
            self.bytes_sent += size

    def count_dense(self, size: int) -> None:
        """The dense job would have sent so many bytes."""
        self._dense_bytes += size

    def count_uncompressed(self, size: int, why: str) -> None:
        """So many bytes have travelled outside the exchange, as in the dense job."""
        self.count_sent(size)
        self.count_dense(size)
        self.uncompressed[why] += size

    def add_bits(self, numel_by_bits: Counter[int]) -> None:
        self._numel_by_bits += numel_by_bits

    def begin_exchange(self, loss_scale: float, fallback: str | None) -> None:
        self._numel_by_bits.clear()
        self._norms, self._loss_scale = [], loss_scale
        if fallback:
            self._fallbacks[fallback] += 1

    def add_norms(self, table: Tensor) -> None:
        self._norms.append(table)

    def note_four_bit_tensors(self, count: int) -> None:
        self._four_bit_tensors = count

    @contextlib.contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        """Time counts for the innermost kind alone: "wait", or else "exchange"."""
        outer = self._switch_to(kind)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, kind: str) -> str:
        """Returns the kind that has ended."""
        ended, now = self._kind, time.perf_counter()
        self._seconds[ended] += now - self._since
        self._kind, self._since = kind, now
        return ended

    def count(self, skipped: bool) -> None:
        self._steps += not skipped
        self._skipped += skipped
        self._run_before_step = self._run_of_skips
        self._run_of_skips = self._run_of_skips + 1 if skipped else 0
        if skipped and self._run_of_skips % WARN_EVERY == 0:
            warnings.warn(
                f"The last {self._run_of_skips} steps were all skipped: some rank's gradient is "
                "not finite, or is too large.",
                RuntimeWarning,
                stacklevel=2,
            )

    def count_as_skipped(self) -> None:
        """Counts the last step as skipped, if it was counted as taken."""
        if not self._run_of_skips:
            self._steps, self._run_of_skips = self._steps - 1, self._run_before_step
            self.count(True)

    def count_in_program(self, skip: Tensor) -> None:
        self._in_program = storage.new_state(COUNTERS, [3], "int64")
        _ops.count_step_(counters=self._in_program, skip_update=skip, warn_every=WARN_EVERY)

    def stats(self) -> Stats:
        sent = self.bytes_sent, self._bytes_sent_in_node, self._dense_bytes
        bits = max(self._numel_by_bits, key=self._numel_by_bits.__getitem__, default=0)
        if self._in_program is not None:
            steps, skipped, _ = storage.read(self._in_program).tolist()
            return replace(
                Stats(steps, skipped, *(one * (steps + skipped) for one in sent)), bits=bits
            )
        norm = None
        if self._norms:
            norms = np.concatenate([table.numpy() for table in self._norms], None)
            norm = float(np.linalg.norm(norms.astype(float))) / self._loss_scale
        return Stats(
            self._steps,
            self._skipped,
            *sent,
            codec_seconds=self._seconds["exchange"],
            wait_seconds=self._seconds["wait"],
            gradient_norm=norm,
            careful_steps=dict(self._fallbacks),
            edited_tensors=self._four_bit_tensors,
            bits=bits,
        )
