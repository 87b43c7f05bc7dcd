"""Makes any optimizer's clip, and Adam's v, see the true gradient's size.

The decoded mean `u` is several times as long as the true one. Error feedback cancels the excess
over the next steps, but only in what is linear in `u`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer, gradients
from paddle_ext._paddle.modes import Array, Tensor

SMALLEST_RHO = 1 / 20
# A gradient is scaled by its norm ratio and back, so the ratio must stay well inside float16.
_RATIO_RANGE = 1 / 32, 2.0


class CorrectedClip:
    """Stands in for a clip, or for the lack of one, since that runs just before the update."""

    def __init__(
        self,
        clip: Any,
        run_clip: Callable[[Any, Any], Any],
        norm_ratios: Mapping[int, float],
        row_rhos: Mapping[int, Array],
        adam: Any = None,
        group: Mapping[str, Any] | None = None,
    ) -> None:
        """`run_clip` calls the clip. `adam` is the optimizer, if its v is to be corrected."""
        self._run_clip, self._row_rhos = run_clip, row_rhos
        self._clip, self._ratios, self._adam, self._group = clip, norm_ratios, adam, group or {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clip, name)

    @paddle.no_grad()
    def __call__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Any:
        decoded = [pair for pair in pairs if pair[1] is not None and id(pair[0]) in self._ratios]
        ratios = np.array([self._ratios[id(param)] for param, _ in decoded])
        undo = np.ones_like(ratios)
        if self._clip:
            # Any clip then finds the true norms, also one that sums them over Fleet's ranks.
            undo = 1 / ratios.clip(*_RATIO_RANGE)
            _rescale([grad for _, grad in decoded], 1 / undo)
            try:
                pairs = self._run_clip(self._clip, pairs)
            except BaseException:
                _rescale([grad for _, grad in decoded], undo)
                raise
            clipped = {id(param): grad for param, grad in pairs}
            copied = [
                i for i, (p, g) in enumerate(decoded) if not gradients.is_same(clipped[id(p)], g)
            ]
            _rescale([decoded[i][1] for i in copied], undo[copied])
            decoded = [(param, clipped[id(param)]) for param, _ in decoded]
        self._finish(decoded, undo, np.square(ratios).clip(SMALLEST_RHO, 1))
        return pairs

    def _finish(self, pairs: list[tuple[Tensor, Tensor]], undo: Any, rho: Any) -> None:
        """Scales the gradients back. The update will add (1 - beta2) u^2 to beta2 * v, so taking
        (1 - beta2) / beta2 * (1 - rho) u^2 off v leaves it with rho * u^2."""
        params, grads = [param for param, _ in pairs], [grad for _, grad in pairs]
        beta2 = any_optimizer.beta2(self._adam, self._group) if self._adam else 0.0
        moments = (
            any_optimizer.second_moments(self._adam, params, self._group)
            if beta2
            else [None] * len(params)
        )
        gain = (1 - beta2) / beta2 if beta2 else 0.0
        held = [i for i, v in enumerate(moments) if v is not None]
        regularized = [i for i in held if any_optimizer.is_regularized(self._adam, params[i])]
        unregularized = {*held} - {*regularized}
        by_rows = {i for i in unregularized if id(params[i]) in self._row_rhos}
        plain = sorted(unregularized - by_rows)
        rest = sorted({*range(len(params))} - unregularized) if self._clip else []

        def correct(chosen: list[int], rhos: Array, **options: Any) -> None:
            excess = paddle.to_tensor(gain * (1 - rhos), "float32")
            own, seconds = [grads[i] for i in chosen], [moments[i] for i in chosen]
            _rescale(own, undo[chosen], moment2=seconds, excess=excess, **options)

        correct(plain, rho[plain])
        for i in by_rows:
            correct([i], self._row_rhos[id(params[i])].clip(SMALLEST_RHO, 1), by_tokens=True)
        _rescale([grads[i] for i in rest], undo[rest])
        for i in regularized:
            self._correct_regularized(params[i], grads[i], moments[i], gain, float(rho[i]))

    def _correct_regularized(
        self, param: Tensor, grad: Tensor, moment2: Tensor, gain: float, rho: float
    ) -> None:
        """The regularizer's term has no noise, so v is to get (sqrt(rho) u + that term)^2."""
        seen, wanted = (
            any_optimizer.regularized(self._adam, param, one).astype(moment2.dtype).square()
            for one in (grad, grad * rho**0.5)
        )
        # The floor keeps rounding from taking v below zero.
        moment2.subtract_(gain * (seen - paddle.maximum(wanted, SMALLEST_RHO * seen)))


def _rescale(grads: list[Tensor], factors: Any, **correction: Any) -> None:
    if grads:
        _ops.rescale_(x=grads, factor=paddle.to_tensor(factors, "float32"), **correction)
