"""Turns rescaled gradients back into what an update needs, and corrects Adam's v.

Error feedback cancels the excess of the decoded mean `u` over the next steps, but only in what is
linear in `u`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer, devices, gradients, stock_update, storage
from paddle_ext._paddle.modes import Pairs, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import Index, Mask, TensorList
from paddle_ext.distributed._core.codec import DENSE, UNCORRECTED_STEPS
from paddle_ext.distributed._hooks.mean import Mean
from paddle_ext.distributed._hooks.parameters import Parameters
from paddle_ext.distributed._hooks.policy import Policy
from paddle_ext.distributed._hooks.reducer import Findings

_SMALLEST_RHO = 1 / 20


class _Given(NamedTuple):
    """These gradients are on their way to the update. The tables have a row for each."""

    params: TensorList
    grads: TensorList
    # What turns each back into `u`, and its root of rho. Both are 1 where it has been edited.
    undo: Tensor
    roots: Tensor
    # None unless the script may have edited any.
    is_edited: Tensor | None


class Correction:
    """It serves one step of an optimizer, between its clip and its update."""

    def __init__(
        self, parameters: Parameters, policy: Policy, mean: Mean, grown_moments: set[int]
    ) -> None:
        """`grown_moments` keeps the ids of the second moments that are past their first steps."""
        self._parameters, self._policy, self.mean = parameters, policy, mean
        self._grown_moments = grown_moments
        # What some parameters' gradients have been multiplied by, or NaN where they were edited.
        self._multiples: list[tuple[TensorList, Reading]] = []
        # The parameters whose own gradient is `u` again, and the factors that would rescale it.
        self._undone: list[tuple[TensorList, Tensor, list[int]]] = []
        self._has_run = False
        # A dense exchange gives the dense job's very bits, and so leaves the update to stock.
        is_encoded = policy.encoding.codec != DENSE
        self._is_fused = is_encoded and stock_update.is_plain(parameters.optimizer)
        self.is_needed = bool(policy.is_noisy or parameters.lazy_rows or self._is_fused)

    def apply(self, pairs: Pairs, group: Mapping[str, Any]) -> Pairs:
        """Returns the pairs for the update."""
        mean, lazy_rows = self.mean, self._parameters.lazy_rows
        index, grads = mean.present(pairs)
        params, is_edited = mean.params.take(index), None
        self._has_run = True
        if (multiples := mean.multiples(index, grads)) is not None:
            self._multiples.append((params, Reading(multiples)))
            is_edited = multiples.isnan()
        if grads and mean.ratios is not None:
            factors, roots = (storage.rows(one, index) for one in (mean.factors, mean.ratios))
            if is_edited is not None:
                factors, roots = (_or_1(is_edited, one) for one in (factors, roots))
            undo = factors.reciprocal() if mean.is_rescaled else paddle.ones_like(factors)
            self._undo(given := _Given(params, TensorList(grads), undo, roots, is_edited), group)
            in_place = gradients.are_own(params, given.grads).nonzero()[0].tolist()
            self._undone.append((params, factors, in_place))
        return lazy_rows.sparse_again(pairs) if lazy_rows else pairs

    def run_fused(self, pairs: Pairs, group: Mapping[str, Any]) -> Pairs:
        """Runs stock's update in our kernel. Returns the pairs that are left to stock."""
        if not self._is_fused:
            return pairs
        return stock_update.update(self._parameters.optimizer, pairs, group)

    def findings(self) -> Callable[[], Findings]:
        """Returns what reads them from the device. Gradients that the update has taken without this
        correction count as edited, unless the user has asked for their bits."""
        is_missed = self._policy.is_noisy and not (self._has_run or self._policy.is_pinned)
        missed, tables = set(map(id, self.mean.params)) if is_missed else set(), self._multiples

        def read() -> Findings:
            edited = (params.addresses[np.isnan(table.array)].tolist() for params, table in tables)
            multiples = np.concatenate([[], *(table.array for _, table in tables)])
            multiples = multiples[np.isfinite(multiples)]
            factor = float(np.median(multiples)) if len(multiples) else None
            return Findings(missed.union(*edited), factor)

        return read

    @paddle.no_grad()
    def rescale_again(self) -> None:
        for params, factors, in_place in self._undone:
            grads = gradients.of(params)
            if left := [i for i in in_place if grads[i] is not None]:
                _ops.rescale_(x=[grads[i] for i in left], factor=factors, index=left)

    def _undo(self, given: _Given, group: Mapping[str, Any]) -> None:
        left = np.ones(len(given.grads), bool)
        if self._policy.corrects_v and self.mean.has_norms:
            left = ~self._correct_v(given, group)
        if self.mean.is_rescaled and len(index := left.nonzero()[0]):
            _ops.rescale_(x=given.grads.take(index), factor=given.undo, index=index)

    def _correct_v(self, given: _Given, group: Mapping[str, Any]) -> Mask:
        """The update will add (1 - beta2) u^2 to beta2 * v, so taking (1 - beta2) / beta2 *
        (1 - rho) u^2 off v leaves it with rho * u^2. That pass also turns the gradients back.
        Returns which it has turned."""
        adam, params = self._parameters.optimizer, given.params
        if not (beta2 := any_optimizer.beta2(adam, group)):
            return np.zeros(len(params), bool)
        moments, is_full = any_optimizer.second_moments(adam, params, group)
        turned, gain = self._are_past_start(params, moments, is_full, beta2), (1 - beta2) / beta2
        # A regularizer that is not L2 decay gives NaN.
        decays = np.array(any_optimizer.l2_decays(adam, params), float)
        is_plain = turned & ~np.isnan(decays) & devices.are_with(moments, params)
        is_plain &= ~np.isin(params.addresses, list(self.mean.token_roots))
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
        grown, keys = self._grown_moments, moments.addresses.tolist()
        are_past = is_full & np.fromiter(map(grown.__contains__, keys), bool)
        for i in (is_full & ~are_past).nonzero()[0]:
            power = any_optimizer.beta2_power(self._parameters.optimizer, params[i])
            if power < beta2 ** (UNCORRECTED_STEPS + 0.5):
                grown.add(keys[i])
                are_past[i] = True
        return are_past

    def _correct_one(
        self, given: _Given, i: int, moment2: Tensor, gain: float, decay: float
    ) -> None:
        param, grad = given.params[i], given.grads[i]
        roots, first_token = self.mean.token_roots.get(id(param), (given.roots, -1))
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
            any_optimizer.regularized(self._parameters.optimizer, param, one)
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
