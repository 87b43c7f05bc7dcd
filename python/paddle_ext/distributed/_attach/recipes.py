"""What the optimizers of one exchange expect of it, before the ranks have voted."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_ext._paddle import any_optimizer
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.sinks import LARGEST_GRADIENT, LARGEST_SQUARED_GRADIENT


def limit_of(members: Sequence[Member]) -> float:
    is_linear = all(member.is_linear for member in members)
    return LARGEST_GRADIENT if is_linear else LARGEST_SQUARED_GRADIENT


def expected(members: Sequence[Member], is_hybrid: bool) -> Recipe:
    """In a hybrid job, the stages that have a tied weight must find the same norm for it."""
    return Recipe(
        sketch=is_hybrid or any(map(_needs_each_norm, members)),
        care=any(member.precision.lasting_care for member in members),
        four_bit=frozenset().union(*(member.precision.four_bit for member in members)),
    )


def _needs_each_norm(member: Member) -> bool:
    """Otherwise the pooled sketch does, which costs a small model far fewer bytes."""
    has_clip = bool(any_optimizer.clips(member.optimizer))
    return not member.is_linear or has_clip or member.is_watched
