"""The mean as a script sees it, between the exchange and the update.

The decoded mean `u` is several times as long as the true one. So each gradient is *rescaled* to the
true norm, for any clip, log or threshold to see. The update needs `u` again, since error feedback
cancels the excess only in that. But a gradient that the script has *edited*, so that it is no
multiple of what it was, stays as it is: undoing the factor would magnify the script's own terms.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import gradients, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._core import sketch
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.vote import Checked, Step
from paddle_ext.distributed._hooks.decoded import IntoGradients
from paddle_ext.distributed._hooks.parameters import Parameters
from paddle_ext.distributed._hooks.policy import Policy

# A gradient is multiplied by its ratio and back, so the ratio must stay well inside float16.
_RATIO_RANGE = 1 / 32, 2.0


class Mean:
    """It is the mean in one optimizer's gradients. Its tables have a row for each parameter."""

    def __init__(
        self,
        params: TensorList,
        step: Step,
        decoded: IntoGradients,
        ratios: Tensor | None,
        sketches: Tensor | None,
        is_early: bool,
    ) -> None:
        """`ratios` are the true norms over the decoded ones, unless all are 1. `sketches` are those
        of `u`, if they have been taken. An early mean has come before the optimizer's step."""
        self.params, self.ratios, self._sketches, self.is_early = params, ratios, sketches, is_early
        # It copies what it needs, so as to keep no gradient alive.
        self.skipped, self.fallback, self.may_fail = (
            step.skipped,
            step.fallback,
            step.flags.may_fail,
        )
        self.norm, self.loss_scale = step.norm, step.loss_scale
        self.has_norms, self.token_roots = decoded.has_norms, decoded.token_roots()
        self._own, self._deferred = decoded.own, decoded.deferred
        self.is_rescaled = False
        # It has the gradients' types, once edits are looked for.
        self._dtypes: list[Any] = []

    @property
    def is_provisional(self) -> bool:
        """Another pass may follow it, and so this rank has kept its own gradients."""
        return bool(self._own)

    @property
    def has_left_residuals(self) -> bool:
        return not (self._deferred or self.fallback)

    def commit(self) -> None:
        for work, own in self._deferred:
            work.commit(own)

    @functools.cached_property
    def factors(self) -> Tensor:
        if self.ratios is None:
            return paddle.ones([len(self.params)], "float32")
        return self.ratios.clip(*_RATIO_RANGE)

    def rescale(self, may_be_edited: bool) -> None:
        """It takes a pass over the gradients, and so waits until something is to see them."""
        if self.is_rescaled or self.skipped:
            return
        index, grads = self._held()
        if may_be_edited and grads and len(index) == len(self.params):
            self._sketches = sketch.table(grads) if self._sketches is None else self._sketches
            self._dtypes = [grad.dtype for grad in grads]
        self.is_rescaled = True
        if grads and self.ratios is not None:
            _ops.rescale_(x=grads, factor=self.factors, index=index)

    def _held(self, leave_out: Sequence[int] = ()) -> tuple[Index, list[Tensor]]:
        pairs = zip(self.params, gradients.of(self.params), strict=True)
        return self.present([pair for pair in pairs if id(pair[0]) not in leave_out])

    def present(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Index, list[Tensor]]:
        """Returns the rows of its own among these pairs that have a gradient, and the gradients."""
        rows = dict(zip(map(id, self.params), range(len(self.params)), strict=True))
        own = [(rows[id(p)], grad) for p, grad in pairs if grad is not None and id(p) in rows]
        return np.array([row for row, _ in own], np.int64), [grad for _, grad in own]

    def multiples(self, index: Index, grads: Sequence[Tensor]) -> Tensor | None:
        """Finds what the script has multiplied these rows' gradients by. NaN stands for an edit,
        and None means that it has not looked."""
        if not (self._dtypes and grads):
            return None
        before = storage.rows(self._sketches * self.factors.unsqueeze(1), index)
        grads = gradients.plain(self.params.take(index), grads)
        return sketch.multiples(before, grads, [self._dtypes[i] for i in index])

    def take_back(self, leave_out: Sequence[int], to_own: bool) -> dict[int, float]:
        """Another pass is about to add to the gradients. Each becomes this rank's own again, or
        else `u`, times what the script has multiplied it by. Returns those multiples by id."""
        index, grads = self._held(leave_out)
        if not grads:
            return {}
        ids, rescaled_by = self.params.addresses[index].tolist(), Reading(self.factors)
        if (found := self.multiples(index, grads)) is not None:
            multiples = Reading(found).array
        else:
            # Without a look, a script can only have cleared them.
            multiples = sketch.of(grads).any(axis=1).astype(float)
        is_multiple = np.isfinite(multiples) & (multiples != 0)
        factors = np.where(is_multiple & self.is_rescaled, 1 / rescaled_by.array[index], 1)
        if to_own:
            for i in is_multiple.nonzero()[0]:
                paddle.assign(self._own[ids[i]].astype(grads[i].dtype), grads[i])
                factors[i] = multiples[i]
        if (factors != 1).any():
            _ops.rescale_(x=grads, factor=storage.upload(factors.astype(np.float32)))
        return dict(zip(ids, multiples.tolist(), strict=True))


def receive_mean(
    parameters: Parameters,
    policy: Policy,
    exchange: Exchange,
    own: Checked,
    step: Step,
    decoded: IntoGradients,
    is_early: bool,
) -> Mean:
    """All ranks make one optimizer's `Mean` from a step's, and listen for an echo of the noise."""
    params, grads = parameters.with_mean(exchange.entries.params.take(step.positions))
    ratios = sketches = None
    if params and decoded.has_norms and parameters.is_in_parts:
        ratios = decoded.joint_ratios(list(map(parameters.positions_of, params)))
    elif params and decoded.has_norms:
        ratios = decoded.ratios(parameters.positions_of_wholes(params))
    if policy.may_echo(step) and parameters.is_in_parts:
        group = exchange.replicas.mesh.sharding
        entries = map(exchange.entries.__getitem__, step.positions.tolist())
        is_own = [x.owner == (group.all.rank if group else 0) and not x.group for x in entries]
        policy.listen_for_echo(own, sketch.reading(step.grads.take(np.flatnonzero(is_own))))
    elif policy.may_echo(step) and params:
        sketches = decoded.sketches(parameters.positions_of_wholes(params), grads)
        true_norm = policy.listen_for_echo(own, Reading(sketches))
        if ratios is None:
            is_noisy = policy.are_noisy(parameters.positions_of_wholes(params))
            ratios = _pooled_ratios(true_norm, sketches, is_noisy)
        if not step.precision.has_sketches:
            exchange.counters.add_norms(sketches * ratios.unsqueeze(1))
    return Mean(params, step, decoded, ratios, sketches, is_early)


def _pooled_ratios(true_norm: float, sketches: Tensor, is_noisy: Sequence[bool]) -> Tensor:
    """Without a true norm for each tensor, all whose codec is noisy get the same ratio."""
    true = paddle.full([1], true_norm, "float64")
    ratio = sketch.ratios(true, sketch.pooled_norm_on_device(sketches)).astype("float32")
    return storage.rows(paddle.concat([paddle.ones_like(ratio), ratio]), np.array(is_noisy, int))
