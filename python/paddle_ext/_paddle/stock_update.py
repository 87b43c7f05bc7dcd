"""Runs the update of a stock `Adam`, `AdamW` or `Momentum` in our kernels, on its own state.

On a CPU stock calls several ops for each tensor, and its AdamW takes six times the memory's time.
On a GPU it keeps the betas' powers on the host, where our kernel can't read them.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base.layer_helper import LayerHelper
from paddle.optimizer.adam import Adam
from paddle.optimizer.adamw import AdamW
from paddle.optimizer.momentum import Momentum

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer, gradients, versions
from paddle_ext._paddle.modes import Pairs
from paddle_ext._paddle.tensor_list import TensorList

# All that stock calls between its clip and its op.
_METHODS = (
    "append_regularization_ops",
    "_create_regularization_of_grad",
    "_create_optimization_pass",
    "_create_accumulators",
    "_add_accumulator",
    "_create_param_lr",
    "_append_optimize_op",
    "_finish_update",
)
_STOCKS_FOLDER = os.path.dirname(paddle.optimizer.__file__)


def is_plain(optimizer: Any) -> bool:
    """Says whether it is exactly one of those, and nobody has patched it."""
    if type(optimizer) not in (Adam, AdamW, Momentum):
        return False
    names = *_METHODS, *["_append_optimize_multi_tensor_op"] * bool(optimizer._use_multi_tensor)
    codes = [getattr(getattr(optimizer, name), "__code__", None) for name in names]
    ops = _C_ops.adam_, _C_ops.adamw_, _C_ops.momentum_, _C_ops.merged_momentum_
    return (
        versions.is_tested()
        and all(code and code.co_filename.startswith(_STOCKS_FOLDER) for code in codes)
        and all(isinstance(op, BuiltinFunctionType) for op in ops)
        and not getattr(optimizer, "_lr_ratio", None)
        and not (optimizer._use_multi_tensor and _keeps_lists(optimizer))
    )


def _keeps_lists(optimizer: Any) -> bool:
    """Once `use_multi_tensor` has listed the parameters, it needs their gradients in every step."""
    return type(optimizer) is not Momentum or any(map(any, optimizer._param_dict.values()))


def update(optimizer: Any, pairs: Pairs, group: Mapping[str, Any]) -> Pairs:
    """It takes clipped gradients, and returns the pairs that it has left to stock."""
    if not (pairs and pairs[0][0].place.is_cpu_place()) or any_optimizer.found_inf(optimizer):
        return pairs
    params, grads = map(TensorList, zip(*pairs, strict=True))
    keys = any_optimizer.state_keys(optimizer, params)
    rule = (_Momentum if type(optimizer) is Momentum else _Adam)(optimizer, group)
    # Our ops refuse a negative rate, which stock applies.
    if not (rule.has_plain_options and optimizer.get_lr() >= 0):
        return pairs
    batches = _batches(params, grads, rule.decays(params, keys))
    left = batches.pop(None, [])
    if left and optimizer._use_multi_tensor:
        return pairs
    optimizer.helper = LayerHelper(type(optimizer).__name__)
    optimizer._create_global_learning_rate()
    for (lr_scale, decay), places in batches.items():
        index, own_keys = np.array(places), list(map(keys.__getitem__, places))
        if any_optimizer.accumulators(optimizer, rule.kinds[0], own_keys).others:
            any_optimizer.create_accumulators(optimizer, list(params.take(index)), group)
        state = {
            kind.removesuffix("_acc"): any_optimizer.accumulators(optimizer, kind, own_keys)
            for kind in rule.kinds
        }
        rule.run(
            param=params.take(index),
            grad=grads.take(index),
            learning_rate=optimizer._global_learning_rate(),
            lr_scale=lr_scale,
            weight_decay=decay,
            **state,
        )
    return [pairs[i] for i in left]


def _batches(
    params: TensorList, grads: TensorList, decays: Sequence[float | None]
) -> dict[Any, list[int]]:
    """Returns their places, by their scale of the rate and their decay. None is for stock's."""
    fits = np.logical_and.reduce(
        [x.is_float32 & x.is_contiguous & x.is_on_cpu for x in (params.facts(), grads.facts())]
    )
    batches = defaultdict[Any, list[int]](list)
    rows = zip(params, fits.tolist(), gradients.attributes(params), decays, strict=True)
    for i, (param, is_fit, attributes, decay) in enumerate(rows):
        lr_scale = (attributes.get("optimize_attr") or {}).get("learning_rate", 1.0)
        is_ours = is_fit and decay is not None and isinstance(lr_scale, (float, int))
        batches[(lr_scale, decay) if is_ours and not param.stop_gradient else None].append(i)
    return batches


class _Adam:
    def __init__(self, adam: Any, group: Mapping[str, Any]) -> None:
        self._adam, self._is_decoupled = adam, type(adam) is AdamW
        names = "beta1", "beta2", "epsilon", *["weight_decay"] * self._is_decoupled
        self._numbers = {name: any_optimizer.stock_option(adam, group, name) for name in names}
        self.has_plain_options = all(isinstance(x, float) for x in self._numbers.values())
        self._decay = self._numbers.pop("weight_decay", 0.0)
        self.kinds = ["moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"]
        self.kinds += ["moment2_max"] * getattr(adam, "_amsgrad", False)

    def decays(self, params: TensorList, names: list[str]) -> list[float | None]:
        """None stands for a regularizer that our op lacks."""
        l2_decays = any_optimizer.l2_decays(self._adam, params)
        if not self._is_decoupled:
            return l2_decays
        applies = self._adam._apply_decay_param_fun or (lambda _: True)
        pairs = zip(l2_decays, names, strict=True)
        return [self._decay * bool(applies(name)) if l2 == 0 else None for l2, name in pairs]

    def run(self, **tensors: Any) -> None:
        _ops.adam_(decoupled=self._is_decoupled, **self._numbers, **tensors)


class _Momentum:
    kinds = ("velocity",)

    def __init__(self, momentum: Any, group: Mapping[str, Any]) -> None:
        names = "momentum", "use_nesterov", "rescale_grad", "regularization_coeff"
        self._mu, self._is_nesterov, rescale, self._decay = (
            any_optimizer.stock_option(momentum, group, name) for name in names
        )
        # Stock keeps L2 decay apart from other regularizers.
        has_other = momentum.regularization is not None or group.get("weight_decay") is not None
        is_plain = isinstance(self._mu, float) and isinstance(self._decay, float)
        self.has_plain_options = is_plain and rescale == 1 and not has_other

    def decays(self, params: TensorList, _: list[str]) -> list[float | None]:
        own = (attributes.get("regularizer") for attributes in gradients.attributes(params))
        return [self._decay if one is None else any_optimizer.l2_decay(one) for one in own]

    def run(self, **tensors: Any) -> None:
        _ops.momentum_(momentum=self._mu, use_nesterov=bool(self._is_nesterov), **tensors)
