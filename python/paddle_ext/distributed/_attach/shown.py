"""The mean as a script sees it between the exchange and the update.

The decoded mean `u` is several times as long as the true one. So each gradient is *shown* at the
true norm, for any clip, log or threshold to see. The update needs `u` again, since error feedback
cancels the excess only in that. But a gradient that the script has *edited*, so that it is no
multiple of what was shown, stays as it is: turning it back would magnify the script's own terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import gradients, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._exchange.into_gradients import Average
from paddle_ext.distributed._wire import fingerprints

# A gradient is scaled by its ratio and back, so the ratio must stay well inside float16.
_RATIO_RANGE = 1 / 32, 2.0


class Shown:
    def __init__(
        self, average: Average, params: TensorList, ratios: Array, prints: Array | None
    ) -> None:
        """For those of the average's parameters that one optimizer has. `ratios` are their true
        norms over their decoded ones, and `prints` are those of `u`, if they have been taken."""
        self.average, self.params, self.ratios, self._prints = average, params, ratios, prints
        self.true_factors = ratios.clip(*_RATIO_RANGE)
        # What each gradient has been multiplied by.
        self.factors, self.is_shown = np.ones(len(params)), False
        # The gradients' types, once edits are looked for.
        self._dtypes: list[Any] = []

    def show(self, may_be_edited: bool) -> None:
        """It takes a pass over the gradients, and so waits until something is to see them."""
        if self.is_shown or self.average.skipped:
            return
        index, grads = self._held()
        if may_be_edited and len(index) == len(self.params):
            self._prints = fingerprints.of(grads) if self._prints is None else self._prints
            self._dtypes = [grad.dtype for grad in grads]
        self.factors, self.is_shown = self.true_factors, True
        rescale(grads, self.factors[index])

    def _held(self, leave_out: Sequence[int] = ()) -> tuple[Index, list[Tensor]]:
        pairs = zip(self.params, gradients.of(self.params), strict=True)
        return self.present([pair for pair in pairs if id(pair[0]) not in leave_out])

    def present(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Index, list[Tensor]]:
        """The places of its parameters among these that have a gradient, and those gradients."""
        places = dict(zip(map(id, self.params), range(len(self.params)), strict=True))
        own = [(places[id(p)], grad) for p, grad in pairs if grad is not None and id(p) in places]
        return np.array([place for place, _ in own], np.int64), [grad for _, grad in own]

    def multiples(self, index: Index, grads: Sequence[Tensor]) -> Array:
        """Of what was shown at these places. NaN stands for an edit."""
        if self._prints is None or not self._dtypes:
            return np.ones(len(index))
        grads = gradients.plain(self.params.take(index), grads)
        before = self._prints[index] * self.factors[index, None]
        return fingerprints.multiples(before, grads, [self._dtypes[i] for i in index])

    def take_back(self, leave_out: Sequence[int], to_own: bool) -> dict[int, float]:
        """Another pass is about to add to the gradients. Each becomes this rank's own again, or
        else `u`, times what the script has multiplied it by. Returns those multiples by id."""
        index, grads = self._held(leave_out)
        keys = self.params.addresses[index].tolist()
        if self._dtypes:
            multiples = self.multiples(index, grads)
        else:
            # Without a look, a script can only have cleared them.
            multiples = fingerprints.of(grads).any(axis=1).astype(float)
        factors = np.where(np.isfinite(multiples) & (multiples != 0), 1 / self.factors[index], 1)
        for i, (key, multiple) in enumerate(zip(keys, multiples, strict=True)) if to_own else ():
            if np.isfinite(multiple) and multiple:
                paddle.assign(self.average.own[key].astype(grads[i].dtype), grads[i])
                factors[i] = multiple
        rescale(grads, factors)
        return dict(zip(keys, multiples.tolist(), strict=True))


def rescale(grads: Sequence[Tensor], factors: Array, **correction: Any) -> None:
    if grads and (correction or (factors != 1).any()):
        _ops.rescale_(x=grads, factor=storage.upload(factors.astype(np.float32)), **correction)
