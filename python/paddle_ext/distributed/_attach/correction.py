"""Turns the gradients that were shown into what an update needs, and corrects Adam's v.

Error feedback cancels the excess of the decoded mean `u` over the next steps, but only in what is
linear in `u`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import any_optimizer, gradients, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._attach.shown import Shown, rescale
from paddle_ext.distributed._exchange.clipping import Clipping, Pairs
from paddle_ext.distributed._wire.codec import UNCORRECTED_STEPS

SMALLEST_RHO = 1 / 20


class ClipFailedError(Exception):
    """On another rank. It ends the optimizer's step before the update."""


class Update:
    """One call of an optimizer's update, on a mean that has been shown."""

    def __init__(self, member: Member, shown: Shown) -> None:
        self._member, self._shown = member, shown
        # The ids of the parameters whose gradients have been edited; None until any were looked at.
        self.edited: set[int] | None = None
        # By the id of each parameter whose own gradient is `u` again: what would show it.
        self._turned: dict[int, float] = {}

    def turn_back(self, pairs: Pairs, group: Mapping[str, Any]) -> Pairs:
        """Returns the pairs for the update."""
        shown, member = self._shown, self._member
        index, grads = shown.present(pairs)
        params, multiples = shown.params.take(index), shown.multiples(index, grads)
        is_edited = np.isnan(multiples)
        self.edited = {*(self.edited or ()), *params.addresses[is_edited].tolist()}
        factors = np.where(is_edited, 1, shown.factors[index])
        rho = np.where(is_edited, 1, np.square(shown.ratios[index]).clip(SMALLEST_RHO, 1))
        left = list(range(len(grads)))
        if member.corrects_v and shown.average.norms:
            left = self._correct_v(list(params), grads, 1 / factors, rho, group, is_edited)
        rescale([grads[i] for i in left], 1 / factors[left])
        held = zip(grads, gradients.of(params), strict=True)
        in_place = [i for i, (a, b) in enumerate(held) if b is not None and gradients.is_same(a, b)]
        shows = np.where(is_edited, 1, shown.true_factors[index])[in_place]
        self._turned.update(zip(params.addresses[in_place].tolist(), shows, strict=True))
        return member.lazy_rows.sparse_again(pairs) if member.lazy_rows else pairs

    def show_again(self) -> None:
        """A script may also look after the step."""
        params, grads = gradients.present(p for p in self._shown.params if id(p) in self._turned)
        with paddle.no_grad():
            rescale(grads, np.array([self._turned[id(param)] for param in params]))

    def _correct_v(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        undo: Array,
        rho: Array,
        group: Mapping[str, Any],
        is_edited: Array,
    ) -> list[int]:
        """The update will add (1 - beta2) u^2 to beta2 * v, so taking (1 - beta2) / beta2 *
        (1 - rho) u^2 off v leaves it with rho * u^2. That pass also turns the gradients back.
        Returns the places of those that it has left out."""
        adam, token_roots = self._member.optimizer, self._shown.average.token_roots
        if not (beta2 := any_optimizer.beta2(adam, group)):
            return list(range(len(params)))
        moments, gain = any_optimizer.second_moments(adam, params, group), (1 - beta2) / beta2
        held = [
            i
            for i, v in enumerate(moments)
            if v is not None and not is_edited[i] and self._is_past_start(params[i], v, beta2)
        ]
        regularized = [i for i in held if any_optimizer.is_regularized(adam, params[i])]
        unregularized = {*held} - {*regularized}
        by_tokens = {i for i in unregularized if id(params[i]) in token_roots}
        plain = sorted(unregularized - by_tokens)

        def correct(chosen: list[int], rhos: Array, **options: Any) -> None:
            excess = storage.upload(np.asarray(gain * (1 - rhos), np.float32))
            own, seconds = [grads[i] for i in chosen], [moments[i] for i in chosen]
            rescale(own, undo[chosen], moment2=seconds, excess=excess, **options)

        correct(plain, rho[plain])
        for i in by_tokens:
            correct([i], np.square(token_roots[id(params[i])]), by_tokens=True)
        rescale([grads[i] for i in regularized], undo[regularized])
        for i in regularized:
            self._correct_regularized(params[i], grads[i], moments[i], gain, float(rho[i]))
        return sorted({*range(len(params))} - {*held})

    def _is_past_start(self, param: Tensor, moment2: Tensor, beta2: float) -> bool:
        """Its power of beta2 is read only until it says so."""
        grown = self._member.grown_moments
        if id(moment2) not in grown:
            power = any_optimizer.beta2_power(self._member.optimizer, param)
            if power < beta2 ** (UNCORRECTED_STEPS + 0.5):
                grown.add(id(moment2))
        return id(moment2) in grown

    def _correct_regularized(
        self, param: Tensor, grad: Tensor, moment2: Tensor, gain: float, rho: float
    ) -> None:
        """The regularizer's term has no noise, so v is to get (sqrt(rho) u + that term)^2."""
        adam = self._member.optimizer
        seen, wanted = (
            any_optimizer.regularized(adam, param, one).astype(moment2.dtype).square()
            for one in (grad, grad * rho**0.5)
        )
        # The floor keeps rounding from taking v below zero.
        moment2.subtract_(gain * (seen - paddle.maximum(wanted, SMALLEST_RHO * seen)))


class Correction:
    """Stands in for a clip, or for the lack of one, since that runs just before the update."""

    def __init__(
        self, clip: Any, clipping: Clipping, update: Update, group: Mapping[str, Any]
    ) -> None:
        self._clip, self._clipping, self._update, self._group = clip, clipping, update, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clip, name)

    @paddle.no_grad()
    def __call__(self, pairs: Pairs) -> Pairs:
        if self._clip:
            pairs = self._clipping.run(self._clip, pairs)
            if self._clipping.has_failed() and self._clipping.report():
                raise ClipFailedError
        return self._update.turn_back(pairs, self._group)
