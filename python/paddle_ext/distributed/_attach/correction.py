"""Turns the gradients that were shown into what an update needs, and corrects Adam's v.

Error feedback cancels the excess of the decoded mean `u` over the next steps, but only in what is
linear in `u`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer, devices, gradients, stock_adam, storage
from paddle_ext._paddle.modes import Pairs, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import Index, Mask, TensorList
from paddle_ext.distributed._attach.cycle import Cycle
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._attach.shown import Shown
from paddle_ext.distributed._exchange.clipping import Clipping
from paddle_ext.distributed._wire.codec import DENSE, UNCORRECTED_STEPS

_SMALLEST_RHO = 1 / 20


class ClipFailedError(Exception):
    """A clip has raised on some rank. This ends the optimizer's step before the update."""

    def __init__(self, clipping: Clipping) -> None:
        self.clipping = clipping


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
        # What some parameters' gradients have been multiplied by, or NaN where they were edited.
        self._multiples: list[tuple[TensorList, Reading]] = []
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
            self._multiples.append((params, Reading(multiples)))
            is_edited = multiples.isnan()
        if grads and shown.ratios is not None:
            factors, roots = (storage.rows(one, index) for one in (shown.factors, shown.ratios))
            if is_edited is not None:
                factors, roots = (_or_1(is_edited, one) for one in (factors, roots))
            undo = factors.reciprocal() if shown.is_shown else paddle.ones_like(factors)
            self._turn(given := _Given(params, TensorList(grads), undo, roots, is_edited), group)
            in_place = gradients.are_own(params, given.grads).nonzero()[0].tolist()
            self._turned.append((params, factors, in_place))
        return member.lazy_rows.sparse_again(pairs) if member.lazy_rows else pairs

    def run_fused(self, pairs: Pairs, group: Mapping[str, Any]) -> Pairs:
        """Returns the pairs that the optimizer has yet to update."""
        return stock_adam.update(self._member.optimizer, pairs, group) if self.is_fused else pairs

    def conclusion(self, cycle: Cycle) -> Callable[[], None]:
        """Returns what tells the cycle how the script has treated the gradients. It reads from the
        device, and so waits for the next vote. Gradients that the update has taken without our
        turning them back count as edited, unless the user has asked for their bits."""
        tables, average = self._multiples, self._shown.average
        is_noisy = self._member.encoding.codec.needs_correction
        is_missed = is_noisy and not (self._has_run or self._member.is_pinned)
        missed = set(map(id, self._shown.params)) if is_missed else set()
        # It must not keep the gradients alive.
        care, norm, loss_scale = average.care, average.norm, average.loss_scale

        def conclude() -> None:
            edited = (params.addresses[np.isnan(table.array)].tolist() for params, table in tables)
            cycle.notice(care, missed.union(*edited))
            multiples = np.concatenate([[], *(table.array for _, table in tables)])
            multiples = multiples[np.isfinite(multiples)]
            factor = loss_scale * float(np.median(multiples)) if len(multiples) else None
            cycle.note_factor(care, factor, norm)

        return conclude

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
            left = ~self._correct_v(given, group)
        if self._shown.is_shown and len(index := left.nonzero()[0]):
            _ops.rescale_(x=given.grads.take(index), factor=given.undo, index=index)

    def _correct_v(self, given: _Given, group: Mapping[str, Any]) -> Mask:
        """The update will add (1 - beta2) u^2 to beta2 * v, so taking (1 - beta2) / beta2 *
        (1 - rho) u^2 off v leaves it with rho * u^2. That pass also turns the gradients back.
        Returns which it has turned."""
        adam, params = self._member.optimizer, given.params
        if not (beta2 := any_optimizer.beta2(adam, group)):
            return np.zeros(len(params), bool)
        moments, is_full = any_optimizer.second_moments(adam, params, group)
        turned, gain = self._are_past_start(params, moments, is_full, beta2), (1 - beta2) / beta2
        # A regularizer that is not L2 decay gives NaN.
        decays = np.array(any_optimizer.l2_decays(adam, params), float)
        is_plain = turned & ~np.isnan(decays) & devices.are_with(moments, params)
        is_plain &= ~np.isin(params.addresses, list(self._shown.average.token_roots))
        for decay in np.unique(decays[is_plain]):
            index = (is_plain & (decays == decay)).nonzero()[0]
            _rescale(given, index, moments.take(index), gain, decay, root=given.roots)
        for i in (turned & ~is_plain).nonzero()[0].tolist():
            # A suite may keep the moments in pinned memory between their updates.
            with devices.borrowed(moments[i], params[i].place) as own:
                self._correct_one(given, i, own, gain, decays[i])
        return turned

    def _are_past_start(
        self, params: TensorList, moments: TensorList, is_full: Mask, beta2: float
    ) -> Mask:
        """A tensor's power of beta2 is read only until it says so."""
        grown, keys = self._member.grown_moments, moments.addresses.tolist()
        are_past = is_full & np.fromiter(map(grown.__contains__, keys), bool)
        for i in (is_full & ~are_past).nonzero()[0]:
            power = any_optimizer.beta2_power(self._member.optimizer, params[i])
            if power < beta2 ** (UNCORRECTED_STEPS + 0.5):
                grown.add(keys[i])
                are_past[i] = True
        return are_past

    def _correct_one(
        self, given: _Given, i: int, moment2: Tensor, gain: float, decay: float
    ) -> None:
        param, grad = given.params[i], given.grads[i]
        roots, first_token = self._shown.average.token_roots.get(id(param), (given.roots, -1))
        if first_token >= 0 and given.is_edited is not None:
            roots = _or_1(given.is_edited[i], roots)
        if not np.isnan(decay):
            _rescale(
                given, np.array([i]), [moment2], gain, decay, root=roots, first_token=[first_token]
            )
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
        noise = seen - paddle.maximum(wanted, _SMALLEST_RHO * seen)
        moment2.subtract_(gain * noise.reshape(moment2.shape))


def _rescale(
    given: _Given,
    index: Index,
    moments: Sequence[Tensor],
    gain: float,
    decay: float,
    **roots: Any,
) -> None:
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
            if self._clipping.has_failed():
                raise ClipFailedError(self._clipping)
        return self._update.run_fused(self._update.turn_back(pairs, self._group), self._group)
