"""Counts the backward passes of a script's steps, and notes whether it looks at the gradients.

Only the work depends on these, and never what a script sees.
"""

from __future__ import annotations

from dataclasses import dataclass, field

_REMEMBERED_STEPS = 100


@dataclass
class Passes:
    # How many passes have asked for the mean: since the last step, and in each step before.
    count: int = 0
    history: list[int] = field(default_factory=list)
    # Whether the script has ever looked at a mean: on any rank, as they have agreed, and on this.
    is_watched: bool = False
    has_looked: bool = False

    def may_go_on(self, ahead: int = 0) -> bool:
        """Whether another pass may well follow the last one, or one that is so many ahead."""
        return len(self.history) > 1 and self.count + ahead != max(self.history)

    def is_early(self, ahead: int) -> bool:
        """Whether each of the last two steps has gone on after such a pass."""
        return len(self.history) > 1 and self.count + ahead < min(self.history[-2:])

    def end_step(self) -> None:
        self.history = [*self.history, max(self.count, 1)][-_REMEMBERED_STEPS:]
        self.count = 0
