"""Makes any optimizer's clip, and Adam's v, see the true gradient's size.

The decoded mean `u` is several times as long as the true one. Error feedback cancels the excess
over the next steps, but only in what is linear in `u`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import any_optimizer
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._exchange.clipping import Clipping, Pairs, rescale
from paddle_ext.distributed._exchange.sinks import Average

SMALLEST_RHO = 1 / 20


class ClipFailedError(Exception):
    """On another rank. It ends the optimizer's step before the update."""


class Correction:
    """Stands in for a clip, or for the lack of one, since that runs just before the update."""

    def __init__(
        self, clip: Any, clipping: Clipping, average: Average, adam: Any, group: Mapping[str, Any]
    ) -> None:
        """`adam` is the optimizer, if its v is to be corrected."""
        self._clip, self._clipping, self._average = clip, clipping, average
        self._adam, self._group = adam, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clip, name)

    @paddle.no_grad()
    def __call__(self, pairs: Pairs) -> Pairs:
        ratios, undo = self._average.norm_ratios, dict[int, float]()
        if self._clip:
            pairs, undo = self._clipping.at_true_norms(self._clip, pairs, ratios)
            if self._clipping.report():
                raise ClipFailedError
        decoded = [
            (param, grad) for param, grad in pairs if grad is not None and id(param) in ratios
        ]
        rho = np.square([ratios[id(param)] for param, _ in decoded]).clip(SMALLEST_RHO, 1)
        self._finish(decoded, np.array([undo.get(id(param), 1.0) for param, _ in decoded]), rho)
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
        by_tokens = {i for i in unregularized if id(params[i]) in self._average.token_roots}
        plain = sorted(unregularized - by_tokens)
        rest = sorted({*range(len(params))} - unregularized) if self._clip else []

        def correct(chosen: list[int], rhos: Array, **options: Any) -> None:
            excess = paddle.to_tensor(gain * (1 - rhos), "float32")
            own, seconds = [grads[i] for i in chosen], [moments[i] for i in chosen]
            rescale(own, undo[chosen], moment2=seconds, excess=excess, **options)

        correct(plain, rho[plain])
        for i in by_tokens:
            correct([i], np.square(self._average.token_roots[id(params[i])]), by_tokens=True)
        rescale([grads[i] for i in rest], undo[rest])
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
