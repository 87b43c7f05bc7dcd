"""Learns how a script's backward passes make up its steps, and when it looks at the gradients.

A script that accumulates without `no_sync` asks for the mean after every pass. If it never looks at
that mean, it can't tell when the exchange is *put off* until the step's last pass.
"""

from __future__ import annotations

from dataclasses import dataclass, field

# In a vote: some rank has looked, and has done so where putting off would not pay.
_LOOKED, _LOOKED_BETWEEN = 1, 2
_REMEMBERED_STEPS = 100


@dataclass
class Passes:
    # How many passes have asked for the mean: since the last step, and in each step before.
    count: int = 0
    history: list[int] = field(default_factory=list)
    # What the ranks have agreed on, and what this one has seen since.
    agreed: int = 0
    seen: int = 0
    # Whether the script has looked since the last pass.
    has_looked: bool = False

    @property
    def is_watched(self) -> bool:
        """Whether the script has ever looked at a mean."""
        return bool(self.agreed & _LOOKED)

    @property
    def _fewest(self) -> int:
        is_plain = len(self.history) > 1 and not self.agreed & _LOOKED_BETWEEN
        return min(self.history[-2:]) if is_plain else 1

    def is_put_off(self, ahead: int = 0) -> bool:
        """Of the last pass, or of one that is so many ahead."""
        return self.count + ahead < self._fewest

    def may_go_on(self, ahead: int = 0) -> bool:
        """Whether another pass may well come before the step."""
        return len(self.history) > 1 and self.count + ahead != max(self.history)

    def add(self) -> None:
        if self.has_looked and self.count and (len(self.history) < 2 or self.is_put_off()):
            self.seen |= _LOOKED_BETWEEN
        self.count, self.has_looked = self.count + 1, False

    def note_look(self) -> None:
        self.has_looked = True
        self.seen |= _LOOKED

    def note_blind_spot(self) -> None:
        """The script has seen or edited gradients where a mean that was put off would be missed."""
        self.seen |= _LOOKED | _LOOKED_BETWEEN

    def end_step(self) -> None:
        self.history = [*self.history, max(self.count, 1)][-_REMEMBERED_STEPS:]
        self.count, self.has_looked = 0, False
