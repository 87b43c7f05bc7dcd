"""Clipping for the compressed optimizers, which never hold the mean gradient as a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext._paddle.fleet import is_local
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed.exchange import Step
from paddle_ext.distributed.plan import Plan
from paddle_ext.distributed.side_info import SideInfo
from paddle_ext.optimizer._groups import Groups

# A gradient of zeros still needs a factor, for what its residual sends.
_SMALLEST_NORM = 1e-18


def by_norm(clip: Any) -> Any:
    return clip if hasattr(clip, "clip_norm") else None


def clips_own(groups: Groups, plan: Plan) -> bool:
    """Whether some clip acts on this rank's gradients, and not on the mean."""
    return any(clip and not (plan.is_shared and by_norm(clip)) for clip in groups.clips())


class Clipper:
    """Keeps a clip's error for later, since the other ranks go on to the next collective."""

    def __init__(self, groups: Groups, keeps_errors: bool) -> None:
        self.groups, self._keeps_errors = groups, keeps_errors
        self.error: Exception | None = None

    def __call__(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], *choose: Any
    ) -> Sequence[Tensor]:
        try:
            return self.groups.clipped(params, grads, *choose)
        except Exception as error:
            if not self._keeps_errors:
                raise
            self.error = self.error or error
            return grads


def prepare(
    clipped: Clipper, step: Step, plan: Plan, unfused: list[int]
) -> tuple[Sequence[Tensor], SideInfo, Tensor | None]:
    """Collective. Returns the gradients to encode, their side information, and the factors that
    will clip their mean by its norm. Any other clip acts on this rank's own gradients."""
    groups, params = clipped.groups, step.params
    grads: Sequence[Tensor] = step.grads
    if not (plan.is_shared and any(map(by_norm, groups.clips()))):
        grads = groups.regularized(params, clipped(params, grads), unfused)
        return grads, plan.measure(grads, step.skip_update, step.measured), None
    grads = clipped(params, grads, lambda clip: None if by_norm(clip) else clip)
    shared = sum(not is_local(param) for param in params)
    # A norm that counted an expert would differ among the replicas, and so would their updates.
    experts = clipped(params[shared:], grads[shared:], _local_by_norm) if params[shared:] else []
    grads = [*grads[:shared], *experts]
    side = plan.measure(grads, step.skip_update, step.measured)
    factors = _factors(clipped, params[:shared], side.true_norm)
    if not unfused:
        return grads, side, factors
    # A regularizer's term must join a gradient that has been clipped, and then be measured with it.
    for i in range(shared):
        grads[i] = grads[i] * paddle.cast(factors[i], grads[i].dtype)
    grads = groups.regularized(params, grads, unfused)
    return grads, plan.measure(grads, step.skip_update), None


def _local_by_norm(clip: Any) -> Any:
    """Without Fleet's wrappers, which would sum the norm over other ranks."""
    return _local_by_norm(clip._clip) if hasattr(clip, "_clip") else by_norm(clip)


def _factors(clipped: Clipper, params: Sequence[Tensor], true_norm: Tensor) -> Tensor:
    """The clips are shown one number in place of each gradient: its norm."""
    norms = paddle.clip(true_norm, min=_SMALLEST_NORM)
    stand_ins = list(map(paddle.assign, paddle.split(norms, len(params))))
    return paddle.concat(clipped(params, stand_ins, by_norm)) / norms
