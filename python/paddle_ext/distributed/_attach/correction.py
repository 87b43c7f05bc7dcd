"""Turns the gradients that were shown into what an update needs, and corrects Adam's v.

Error feedback cancels the excess of the decoded mean `u` over the next steps, but only in what is
linear in `u`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer, devices, gradients, stock_adam, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._attach.shown import Shown
from paddle_ext.distributed._exchange.clipping import Clipping, Pairs
from paddle_ext.distributed._wire.codec import DENSE, UNCORRECTED_STEPS

_SMALLEST_RHO = 1 / 20


class ClipFailedError(Exception):
    """On another rank. It ends the optimizer's step before the update."""


class _Given(NamedTuple):
    """Gradients on their way to the update, and tables on the device with a row for each."""

    params: TensorList
    grads: TensorList
    # What turns each back into `u`, and its root of rho. Both are 1 where it has been edited.
    undo: Tensor
    roots: Tensor
    # None unless the script may have edited any.
    is_edited: Tensor | None


class Update:
    """One call of an optimizer's update, on a mean that has been shown."""

    def __init__(self, member: Member, shown: Shown) -> None:
        self._member, self._shown = member, shown
        # The ids of the parameters whose v could not be corrected.
        self._uncorrected: set[int] = set()
        self._edits: list[tuple[TensorList, Reading]] = []
        # The parameters whose own gradient is `u` again, and the factors that would show it.
        self._turned: list[tuple[TensorList, Tensor, list[int]]] = []
        self._has_run = False
        # A dense exchange gives the dense job's very bits, and so leaves the update to stock.
        self.is_fused = member.encoding.codec != DENSE and stock_adam.is_plain(member.optimizer)

    def turn_back(self, pairs: Pairs, group: Mapping[str, Any]) -> Pairs:
        """Returns the pairs for the update."""
        shown, member = self._shown, self._member
        index, grads = shown.present(pairs)
        params, is_edited = shown.params.take(index), None
        self._has_run = True
        if (multiples := shown.multiples(index, grads)) is not None:
            self._edits.append((params, Reading(is_edited := multiples.isnan())))
        if grads and shown.ratios is not None:
            factors, roots = (storage.rows(one, index) for one in (shown.factors, shown.ratios))
            if is_edited is not None:
                factors, roots = (_or_1(is_edited, one) for one in (factors, roots))
            undo = factors.reciprocal() if shown.is_shown else paddle.ones_like(factors)
            self._turn(_Given(params, TensorList(grads), undo, roots, is_edited), group)
            held = enumerate(zip(grads, gradients.of(params), strict=True))
            in_place = [i for i, (a, b) in held if b is not None and gradients.is_same(a, b)]
            self._turned.append((params, factors, in_place))
        return member.lazy_rows.sparse_again(pairs) if member.lazy_rows else pairs

    def run_fused(self, pairs: Pairs, group: Mapping[str, Any]) -> Pairs:
        """Returns the pairs that the optimizer has yet to update."""
        return stock_adam.update(self._member.optimizer, pairs, group) if self.is_fused else pairs

    def edits(self) -> Callable[[], set[int]]:
        """Returns what reads their ids. A gradient that was not corrected is like an edited one."""
        known, edits = self._uncorrected, self._edits
        if not self._has_run and self._member.encoding.codec.needs_correction:
            known = set(map(id, self._shown.params))
        return lambda: known.union(*(own.addresses[x.array > 0].tolist() for own, x in edits))

    @paddle.no_grad()
    def show_again(self) -> None:
        """A script may also look after the step."""
        for params, factors, in_place in self._turned:
            grads = gradients.of(params)
            if left := [i for i in in_place if grads[i] is not None]:
                _ops.rescale_(x=[grads[i] for i in left], factor=factors, index=left)

    def _turn(self, given: _Given, group: Mapping[str, Any]) -> None:
        left = np.ones(len(given.grads), bool)
        if self._member.corrects_v and self._shown.average.norms:
            left[self._correct_v(given, group)] = False
        if self._shown.is_shown and len(index := left.nonzero()[0]):
            _ops.rescale_(x=given.grads.take(index), factor=given.undo, index=index)

    def _correct_v(self, given: _Given, group: Mapping[str, Any]) -> list[int]:
        """The update will add (1 - beta2) u^2 to beta2 * v, so taking (1 - beta2) / beta2 *
        (1 - rho) u^2 off v leaves it with rho * u^2. That pass also turns the gradients back.
        Returns the places of those that it has turned."""
        adam, params = self._member.optimizer, list(given.params)
        if not (beta2 := any_optimizer.beta2(adam, group)):
            return []
        moments, gain = any_optimizer.second_moments(adam, params, group), (1 - beta2) / beta2
        decays, token_roots = any_optimizer.l2_decays(adam, params), self._shown.average.token_roots
        by_decay, turned = defaultdict[float, list[int]](list), []
        for i, (param, moment2, decay) in enumerate(zip(params, moments, decays, strict=True)):
            if moment2 is None:
                self._uncorrected.add(id(param))
            elif self._is_past_start(param, moment2, beta2):
                turned.append(i)
                is_plain = id(param) not in token_roots
                if decay is not None and is_plain and devices.is_at(moment2, param.place):
                    by_decay[decay].append(i)
                    continue
                # A suite may keep the moments in pinned memory between their updates.
                with devices.borrowed(moment2, param.place) as own:
                    self._correct_one(given, i, own, gain, decay)
        for decay, places in by_decay.items():
            _rescale(given, places, [moments[i] for i in places], gain, decay, root=given.roots)
        return turned

    def _is_past_start(self, param: Tensor, moment2: Tensor, beta2: float) -> bool:
        """Its power of beta2 is read only until it says so."""
        grown = self._member.grown_moments
        if id(moment2) not in grown:
            power = any_optimizer.beta2_power(self._member.optimizer, param)
            if power < beta2 ** (UNCORRECTED_STEPS + 0.5):
                grown.add(id(moment2))
        return id(moment2) in grown

    def _correct_one(
        self, given: _Given, i: int, moment2: Tensor, gain: float, decay: float | None
    ) -> None:
        param, grad = given.params[i], given.grads[i]
        roots, first_token = self._shown.average.token_roots.get(id(param), (given.roots, -1))
        if first_token >= 0 and given.is_edited is not None:
            roots = _or_1(given.is_edited[i], roots)
        if decay is not None:
            _rescale(given, [i], [moment2], gain, decay, root=roots, first_token=[first_token])
            return
        # As the op does for L2 decay: the regularizer's term has no noise.
        _ops.rescale_(x=[grad], factor=given.undo, index=[i])
        root = given.roots[i].clip(_SMALLEST_RHO**0.5, 1).astype(grad.dtype)
        seen, wanted = (
            any_optimizer.regularized(self._member.optimizer, param, one)
            .astype(moment2.dtype)
            .square()
            for one in (grad, grad * root)
        )
        moment2.subtract_(gain * (seen - paddle.maximum(wanted, _SMALLEST_RHO * seen)))


def _rescale(
    given: _Given,
    places: Sequence[int],
    moments: Sequence[Tensor],
    gain: float,
    decay: float,
    **roots: Any,
) -> None:
    index = np.array(places)
    _ops.rescale_(
        x=given.grads.take(index),
        moment2=moments,
        param=given.params.take(index) if decay else None,
        factor=given.undo,
        index=index,
        gain=gain,
        weight_decay=float(decay),
        **roots,
    )


def _or_1(is_edited: Tensor, table: Tensor) -> Tensor:
    return paddle.where(is_edited, paddle.ones_like(table), table)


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
        return self._update.run_fused(self._update.turn_back(pairs, self._group), self._group)
