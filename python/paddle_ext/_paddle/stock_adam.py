"""Runs the update of a stock `Adam` or `AdamW` in our kernel, on that optimizer's own state.

On a CPU stock calls several ops for each tensor, and its AdamW takes six times the memory's time.
On a GPU it keeps the betas' powers on the host, where our kernel can't read them.
"""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Mapping
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base.layer_helper import LayerHelper
from paddle.optimizer.adam import Adam
from paddle.optimizer.adamw import AdamW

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
    """Whether it is exactly one of those, and nobody has patched it."""
    if type(optimizer) not in (Adam, AdamW):
        return False
    codes = [getattr(getattr(optimizer, name), "__code__", None) for name in _METHODS]
    return (
        versions.is_tested()
        and all(code and code.co_filename.startswith(_STOCKS_FOLDER) for code in codes)
        and all(isinstance(op, BuiltinFunctionType) for op in (_C_ops.adam_, _C_ops.adamw_))
        and not (optimizer._use_multi_tensor or getattr(optimizer, "_lr_ratio", None))
    )


def update(adam: Any, pairs: Pairs, group: Mapping[str, Any]) -> Pairs:
    """On clipped gradients. Returns the pairs that it has left to stock."""
    if not (pairs and pairs[0][0].place.is_cpu_place()) or any_optimizer.found_inf(adam):
        return pairs
    is_decoupled = type(adam) is AdamW
    names = "beta1", "beta2", "epsilon", *["weight_decay"] * is_decoupled
    numbers: dict[str, Any] = {
        name: any_optimizer.stock_option(adam, group, name) for name in names
    }
    # Our op refuses a negative rate, which stock applies.
    if not all(isinstance(value, float) for value in numbers.values()) or not adam.get_lr() >= 0:
        return pairs
    params, grads = map(TensorList, zip(*pairs, strict=True))
    keys = any_optimizer.state_keys(adam, params)
    batches = _batches(adam, params, grads, keys, numbers.pop("weight_decay", None))
    left = batches.pop(None, [])
    adam.helper = LayerHelper(type(adam).__name__)
    adam._create_global_learning_rate()
    kinds = ["moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"]
    kinds += ["moment2_max"] * getattr(adam, "_amsgrad", False)
    for options, places in batches.items():
        index, own_keys = np.array(places), list(map(keys.__getitem__, places))
        find = functools.partial(any_optimizer.accumulators, adam, keys=own_keys)
        if find("moment1").others:
            any_optimizer.create_accumulators(adam, list(params.take(index)), group)
        state: dict[str, Any] = {kind.removesuffix("_acc"): find(kind) for kind in kinds}
        _ops.adam_(
            param=params.take(index),
            grad=grads.take(index),
            learning_rate=adam._global_learning_rate(),
            lr_scale=options[0],
            weight_decay=options[1],
            decoupled=is_decoupled,
            **state,
            **numbers,
        )
    return [pairs[i] for i in left]


def _batches(
    adam: Any, params: TensorList, grads: TensorList, names: list[str], decoupled: float | None
) -> dict[Any, list[int]]:
    """Their places, by their scale of the rate and their decay. Those under None are stock's."""
    fits = np.logical_and.reduce(
        [x.is_float32 & x.is_contiguous & x.is_on_cpu for x in (params.facts(), grads.facts())]
    )
    batches, decays = (
        defaultdict[Any, list[int]](list),
        getattr(adam, "_apply_decay_param_fun", None),
    )
    rows = (
        params,
        fits.tolist(),
        gradients.attributes(params),
        any_optimizer.l2_decays(adam, params),
    )
    for i, (param, is_fit, attributes, l2) in enumerate(zip(*rows, strict=True)):
        lr_scale = (attributes.get("optimize_attr") or {}).get("learning_rate", 1.0)
        is_l2 = l2 is not None and not (l2 and decoupled is not None)
        if is_fit and is_l2 and isinstance(lr_scale, (float, int)) and not param.stop_gradient:
            decay = l2 if decoupled is None else decoupled * bool(not decays or decays(names[i]))
            batches[lr_scale, decay].append(i)
        else:
            batches[None].append(i)
    return batches
