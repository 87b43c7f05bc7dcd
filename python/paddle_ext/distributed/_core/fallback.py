"""Decides when an optimizer's gradients fall back to 4 bits.

At 4 bits the mean needs no correction, and a step that falls back leaves no residual. Whatever a
script then does with the gradient, the next steps don't feel it. The choice depends on the
gradients alone, so runs repeat.
"""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass, field

import numpy as np

from paddle_ext._paddle.modes import Array

# Why an exchange falls back, as `Stats.careful_steps` names it.
START, SPIKE, NOT_FINITE = "start", "spike", "not finite"
UNSTABLE, VARYING = "unstable", "varying factor"
# Why a tensor goes at 4 bits.
EDITED, READ = "edited", "read"
# In these the level is found, and a script's edits are seen before they can do harm.
FIRST_STEPS = 2

# Base-2 logarithms: how far a norm may lie above the peak and below the average, and how far the
# peak may move up and down in one exchange.
_SPIKE, _FALL, _PEAK_RISE, _PEAK_DECAY = math.log2(4), 5, 0.5, 0.01
# Over about so many exchanges the averages are taken.
_SMOOTHING, _FIRST_SMOOTHING = 10, 4
# With these odds, a job without an echo gets a false alarm about once in 100,000 steps.
_HARMLESS_ECHO, _LOG_ODDS, _MOST_MOMENTUM, _UNSTABLE_STEPS = 0.15, 10, 0.95, 500
# The mean square of the leak that is too much, and the most that one step's counts for.
_MOST_LEAK, _LARGEST_LEAK = 0.4, 2.0
# For so many steps after it was last seen, a large leak counts, and a read between two passes.
_VARYING_STEPS, _READ_STEPS = 20, 100


@dataclass
class Level:
    """It follows the usual norm of the ranks' gradients, in base-2 logarithms."""

    # None until a norm has been seen.
    average: float | None = None
    # About the highest that it has lately been. Late in training, norms have a heavy tail.
    peak: float = 0.0

    def is_unusual(self, norm: float) -> bool:
        """Takes in one exchange's norm. After a sudden fall, the residual would drown it."""
        if not norm:
            return False
        now = math.log2(norm)
        if self.average is None:
            self.average = self.peak = now
        is_unusual = not self.average - _FALL <= now <= self.peak + _SPIKE
        self.peak = min(max(self.peak - _PEAK_DECAY, now), self.peak + _PEAK_RISE)
        self.average += (min(now, self.peak) - self.average) / _SMOOTHING
        return is_unusual


@dataclass
class Echo:
    """It finds out whether the gradients echo the codec's noise.

    That noise moves the weights, and so shows in the next gradient, by about the rate times the
    loss's mean curvature. Where it makes up a tenth of the gradient's square, SGD is about to make
    noise faster than error feedback removes it. The echo is the cosine between the true mean and
    the error of the decoded one. Its excess over a harmless size is added up (Page's CUSUM).
    """

    # As a share of what raises the alarm.
    excess: float = 0.0

    def add(self, true: Array, decoded: Array, momentum: float) -> None:
        """Takes in the pooled sketches of both means. Momentum repeats the noise in later steps."""
        error, gain = decoded - true, 1 / math.sqrt(1 - min(momentum, _MOST_MOMENTUM) ** 2)
        if lengths := float(np.linalg.norm(true) * np.linalg.norm(error)):
            echo, variance = gain * float(true @ error) / lengths, gain**2 / len(true)
            odds = 2 * _HARMLESS_ECHO * (echo - _HARMLESS_ECHO) / variance
            self.excess = max(self.excess + odds / _LOG_ODDS, 0)


@dataclass
class Leak:
    """It measures how much noise a varying factor on the gradients leaves in the weights.

    A script or a clip multiplies each step's gradient by some factor. A residual is owed at one
    step's factor and paid at the next one's, and the difference is never cancelled.
    """

    # Of the last step, unless it had no usual gradient.
    factor: float | None = None
    norm: float = 0.0
    # Of the difference over the step's gradient, as the update gets it.
    mean_square: float = 0.0

    def add(self, factor: float | None, norm: float, steps: int) -> None:
        """Takes in one step. A residual is about as long as the gradient that left it."""
        if not (factor and norm):
            factor = None
        elif self.factor is not None:
            leak = abs(self.factor / factor - 1) * self.norm / norm
            # The first leaks weigh more, so that a script's habit shows at once.
            share = 1 / min(max(steps, _FIRST_SMOOTHING), _SMOOTHING)
            self.mean_square += share * (min(leak * leak, _LARGEST_LEAK) - self.mean_square)
        self.factor, self.norm = factor, norm

    @property
    def is_large(self) -> bool:
        return self.mean_square > _MOST_LEAK


@dataclass
class Fallback:
    """It holds what one optimizer's exchanges have shown so far. A checkpoint keeps all of it."""

    # The optimizer's steps since the start, or since it loaded a checkpoint.
    steps: int = 0
    level: Level = field(default_factory=Level)
    echo: Echo = field(default_factory=Echo)
    leak: Leak = field(default_factory=Leak)
    # Up to these steps, the echo and the leak make all exchanges fall back.
    unstable_until: int = 0
    varying_until: int = 0
    # The positions whose gradients the script edits: as the ranks have agreed, and as seen since.
    edited: set[int] = field(default_factory=set)
    noticed_edits: set[int] = field(default_factory=set)
    # The same for those that it reads between two passes, as FGM and SAM do, which need their
    # direction. They count up to a step.
    read: set[int] = field(default_factory=set)
    noticed_reads: set[int] = field(default_factory=set)
    read_until: int = 0

    @property
    def four_bit(self) -> set[int]:
        """These entries go at 4 bits also where the whole exchange does not fall back."""
        return self.edited | self.read

    @property
    def lasting_reason(self) -> str | None:
        """It says why the next exchange falls back, whatever its gradients are."""
        if self.steps < FIRST_STEPS:
            return START
        if self.steps < self.unstable_until:
            return UNSTABLE
        return VARYING if self.steps < self.varying_until else None

    def count_step(self) -> None:
        self.steps += 1

    def notice_edits(self, positions: Set[int]) -> bool:
        """Returns whether any of them are not known to be edited."""
        self.noticed_edits |= positions - self.edited
        return not positions <= self.edited

    def notice_reads(self, positions: Set[int]) -> None:
        self.noticed_reads |= positions

    def ignore_reads(self) -> None:
        self.noticed_reads.clear()

    def note_tensors(self, edited: Set[int], read: Set[int]) -> None:
        """Takes in what the ranks have agreed on about this optimizer's entries."""
        self.edited |= edited
        self.noticed_edits -= edited
        self.noticed_reads -= read
        if read:
            self.read |= read
            self.read_until = self.steps + _READ_STEPS
        elif self.steps >= self.read_until:
            self.read = set()

    def judge(self, norm: float, echoes: bool, varies: bool) -> str | None:
        """Says why an exchange falls back, if it does. The ranks have agreed on the arguments."""
        is_unusual = self.level.is_unusual(norm)
        if echoes:
            self.echo, self.unstable_until = Echo(), self.steps + _UNSTABLE_STEPS
        if varies:
            self.varying_until = self.steps + _VARYING_STEPS
        return self.lasting_reason or (SPIKE if is_unusual else None)
