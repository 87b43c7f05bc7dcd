"""What the ranks vote on before a step, and what they have then agreed on."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._core.codec import Precision
from paddle_ext.distributed._core.plan import Measured

_OF_STEP = 4


class Flags(NamedTuple):
    """A vote sets a flag on every rank if any rank has set it."""

    # The gradients echo the codec's noise, or the factor on them varies too much.
    echoes: bool = False
    varies: bool = False
    # The script has looked at the gradients, now or earlier.
    has_looked: bool = False
    # A clip is not Paddle's own, and so may raise on some ranks alone.
    may_fail: bool = False
    # The others are sets of positions. These gradients changed after they were sent early.
    stale: Set[int] = frozenset()
    # These did not arrive as they usually do, and must not be sent early.
    irregular: Set[int] = frozenset()
    # These entries' masks have grown.
    grown: Set[int] = frozenset()
    # In these the script has set weights to zero.
    pruned: Set[int] = frozenset()
    # The script edits these gradients.
    edited: Set[int] = frozenset()
    # The script reads these between two backward passes.
    read: Set[int] = frozenset()
    # These are not finite, and are to travel as they are.
    non_finite: Set[int] = frozenset()

    def union(self, other: Flags) -> Flags:
        pairs: Any = zip(self, other, strict=True)
        return Flags._make(ours | theirs for ours, theirs in pairs)

    @property
    def of_step(self) -> Any:
        return self[:_OF_STEP]

    def table(self, present: Index, entries: int) -> Array:
        """It has a column for each entry, a row for those with a gradient, and one for each set."""
        sets: Any = self[_OF_STEP:]
        table = np.zeros((1 + len(sets), entries), bool)
        table[0, present] = True
        for row, positions in enumerate(sets, 1):
            if positions:
                table[row, list(positions)] = True
        return table

    @classmethod
    def from_parts(cls, of_step: Sequence[bool], sets: Sequence[Index] = ()) -> Flags:
        fields: Any = [*of_step, *(frozenset(one.tolist()) for one in sets)]
        return cls(*fields)


@dataclass(frozen=True)
class Checked:
    """These are one rank's gradients, with what it has found out about them before the vote."""

    positions: Index
    grads: TensorList
    # Whether some are not finite or too large, so that the step is skipped. A program has a tensor.
    is_out_of_range: Any
    flags: Flags = Flags()  # noqa: RUF009 - it is immutable
    loss_scale: float = 1.0
    # A row for each gradient and the norm of all without the loss scale, if they were sketched.
    sketches: Array | None = None
    norm: float = 0.0
    # The metadata, if the pass that checked the gradients has also measured them.
    measured: Measured | None = None


@dataclass(frozen=True)
class Step:
    """The ranks have agreed on this."""

    # The entries that any replica has a gradient for, and then this rank's local ones.
    positions: Index
    # It has zeros where this rank has no gradient.
    grads: TensorList
    # So many of them are not local.
    shared: int
    skipped: bool = False
    # In a program, whether to skip is known only when it runs.
    skip_update: Tensor | None = None
    flags: Flags = Flags()  # noqa: RUF009 - it is immutable
    # The first replica's learning rates. A program has none.
    rates: Sequence[float] = ()
    # The root mean square of the ranks' norms, and the loss scale that it lacks.
    norm: float = 0.0
    loss_scale: float = 1.0
    # This rank's metadata, if it has measured these very gradients.
    measured: Measured | None = None
    # The caller chooses the rest. The fallback is the reason why all goes at 4 bits, if it does.
    precision: Precision = Precision()  # noqa: RUF009 - it is immutable
    fallback: str | None = None
    # Whether the shared gradients are no longer those that the ranks have voted on.
    is_edited: bool = False
