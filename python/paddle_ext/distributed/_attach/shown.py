"""The mean as a script sees it between the exchange and the update.

The decoded mean `u` is several times as long as the true one. So each gradient is *shown* at the
true norm, for any clip, log or threshold to see. The update needs `u` again, since error feedback
cancels the excess only in that. But a gradient that the script has *edited*, so that it is no
multiple of what was shown, stays as it is: turning it back would magnify the script's own terms.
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
from paddle_ext.distributed._exchange.into_gradients import Average
from paddle_ext.distributed._wire import fingerprints

# A gradient is scaled by its ratio and back, so the ratio must stay well inside float16.
_RATIO_RANGE = 1 / 32, 2.0


class Shown:
    """Its tables stay on the device, and have a row for each of its parameters."""

    def __init__(
        self, average: Average, params: TensorList, ratios: Tensor | None, prints: Tensor | None
    ) -> None:
        """For those of the average's parameters that one optimizer has. `ratios` are their true
        norms over their decoded ones, unless all are 1. `prints` are those of `u`, if taken."""
        self.average, self.params, self.ratios, self._prints = average, params, ratios, prints
        # Whether each gradient has been multiplied by its factor.
        self.is_shown = False
        # The gradients' types, once edits are looked for.
        self._dtypes: list[Any] = []

    @functools.cached_property
    def factors(self) -> Tensor:
        if self.ratios is None:
            return paddle.ones([len(self.params)], "float32")
        return self.ratios.clip(*_RATIO_RANGE)

    def show(self, may_be_edited: bool) -> None:
        """It takes a pass over the gradients, and so waits until something is to see them."""
        if self.is_shown or self.average.skipped:
            return
        index, grads = self._held()
        if may_be_edited and grads and len(index) == len(self.params):
            self._prints = fingerprints.table(grads) if self._prints is None else self._prints
            self._dtypes = [grad.dtype for grad in grads]
        self.is_shown = True
        if grads and self.ratios is not None:
            _ops.rescale_(x=grads, factor=self.factors, index=index)

    def _held(self, leave_out: Sequence[int] = ()) -> tuple[Index, list[Tensor]]:
        pairs = zip(self.params, gradients.of(self.params), strict=True)
        return self.present([pair for pair in pairs if id(pair[0]) not in leave_out])

    def present(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Index, list[Tensor]]:
        """The places of its parameters among these that have a gradient, and those gradients."""
        places = dict(zip(map(id, self.params), range(len(self.params)), strict=True))
        own = [(places[id(p)], grad) for p, grad in pairs if grad is not None and id(p) in places]
        return np.array([place for place, _ in own], np.int64), [grad for _, grad in own]

    def multiples(self, index: Index, grads: Sequence[Tensor]) -> Tensor | None:
        """Of what was shown at these places. NaN stands for an edit, and None for no look."""
        if not (self._dtypes and grads):
            return None
        before = storage.rows(self._prints * self.factors.unsqueeze(1), index)
        grads = gradients.plain(self.params.take(index), grads)
        return fingerprints.multiples(before, grads, [self._dtypes[i] for i in index])

    def take_back(self, leave_out: Sequence[int], to_own: bool) -> dict[int, float]:
        """Another pass is about to add to the gradients. Each becomes this rank's own again, or
        else `u`, times what the script has multiplied it by. Returns those multiples by id."""
        index, grads = self._held(leave_out)
        if not grads:
            return {}
        keys, shown = self.params.addresses[index].tolist(), Reading(self.factors)
        if (found := self.multiples(index, grads)) is not None:
            multiples = Reading(found).array
        else:
            # Without a look, a script can only have cleared them.
            multiples = fingerprints.of(grads).any(axis=1).astype(float)
        is_multiple = np.isfinite(multiples) & (multiples != 0)
        factors = np.where(is_multiple & self.is_shown, 1 / shown.array[index], 1)
        for i in is_multiple.nonzero()[0] if to_own else ():
            paddle.assign(self.average.own[keys[i]].astype(grads[i].dtype), grads[i])
            factors[i] = multiples[i]
        if (factors != 1).any():
            _ops.rescale_(x=grads, factor=storage.upload(factors.astype(np.float32)))
        return dict(zip(keys, multiples.tolist(), strict=True))
