"""Chooses the bits for each exchange of one optimizer's gradients.

A *careful* exchange travels at 4 bits, where the mean needs no correction, and leaves no residual.
Whatever a script then does with the gradient, the next steps don't feel it. The choice depends on
the gradients alone, so runs repeat.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from paddle_ext._paddle.modes import Array
from paddle_ext.distributed._exchange.evenness import Evenness

# Why an exchange was careful, as `Stats.careful_steps` names it.
START, SPIKE, UNSTABLE, NOT_FINITE = "start", "spike", "unstable", "not finite"
# In these the level is found, and a script's edits are seen before they can do harm.
FIRST_STEPS = 2

# Base-2 logarithms: how far a norm may lie above the peak and below the average, and how far the
# peak may move up and down in one exchange.
_SPIKE, _FALL, _PEAK_RISE, _PEAK_DECAY = math.log2(4), 5, 0.5, 0.01
# Over about so many exchanges the averages are taken.
_SMOOTHING = 10
# With these odds, a job without an echo gets a false alarm about once in 100,000 steps.
_HARMLESS_ECHO, _LOG_ODDS, _MOST_MOMENTUM, _UNSTABLE_STEPS = 0.15, 10, 0.95, 500


@dataclass
class Level:
    """The usual norm of the ranks' gradients, in base-2 logarithms."""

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
    """Finds out whether the gradients echo the codec's noise.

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
class Precision:
    # The optimizer's, since the start or since it loaded a checkpoint.
    steps: int = 0
    level: Level = field(default_factory=Level)
    echo: Echo = field(default_factory=Echo)
    # Up to this step, the echo has made all exchanges careful.
    unstable_until: int = 0
    # The ids of the tensors that the script edits: as the ranks have agreed, and as seen since.
    edited: set[int] = field(default_factory=set)
    noticed: set[int] = field(default_factory=set)
    evenness: Evenness = field(default_factory=Evenness)

    @property
    def is_starting(self) -> bool:
        return self.steps < FIRST_STEPS

    @property
    def expects_care(self) -> bool:
        return self.is_starting or self.steps < self.unstable_until

    @property
    def even(self) -> set[int]:
        return self.evenness.without_units(self.steps)

    def judge(self, norm: float, echoes: bool) -> str | None:
        """Why an exchange is careful, if it is. The ranks have agreed on both arguments."""
        is_unusual = self.level.is_unusual(norm)
        if echoes:
            self.echo, self.unstable_until = Echo(), self.steps + _UNSTABLE_STEPS
        if self.expects_care:
            return START if self.is_starting else UNSTABLE
        return SPIKE if is_unusual else None
