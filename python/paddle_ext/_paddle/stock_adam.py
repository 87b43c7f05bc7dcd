"""Runs the update of a stock `Adam` or `AdamW` in our kernel, on that optimizer's own state.

On a CPU stock calls several ops for each tensor, and its AdamW takes six times the memory's time.
On a GPU it keeps the betas' powers on the host, where our kernel can't read them.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base.layer_helper import LayerHelper

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer, versions
from paddle_ext._paddle.modes import Tensor

Pairs = Sequence[tuple[Tensor, Tensor]]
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
    if type(optimizer) not in (paddle.optimizer.Adam, paddle.optimizer.AdamW):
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
    is_decoupled = type(adam) is paddle.optimizer.AdamW
    names = "beta1", "beta2", "epsilon", *["weight_decay"] * is_decoupled
    numbers: dict[str, Any] = {
        name: any_optimizer.stock_option(adam, group, name) for name in names
    }
    # Our op refuses a negative rate, which stock applies.
    if not all(isinstance(value, float) for value in numbers.values()) or not adam.get_lr() >= 0:
        return pairs
    batches, left = _batches(adam, pairs, numbers.pop("weight_decay", None))
    adam.helper = LayerHelper(type(adam).__name__)
    adam._create_global_learning_rate()
    prefix = f"{adam._name}_" if adam._name else ""
    kinds = ["moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"]
    kinds += ["moment2_max"] * getattr(adam, "_amsgrad", False)
    for (lr_scale, decay), batch in batches.items():
        params, grads, keys = zip(*batch, strict=True)
        if not adam._accumulators[f"{prefix}moment1"].keys() >= set(keys):
            any_optimizer.create_accumulators(adam, list(params), group)
        state: dict[str, Any] = {
            kind.removesuffix("_acc"): list(map(adam._accumulators[prefix + kind].get, keys))
            for kind in kinds
        }
        _ops.adam_(
            param=params,
            grad=grads,
            learning_rate=adam._global_learning_rate(),
            lr_scale=float(lr_scale),
            weight_decay=float(decay),
            decoupled=is_decoupled,
            **state,
            **numbers,
        )
    return left


def _batches(
    adam: Any, pairs: Pairs, decoupled: float | None
) -> tuple[dict[tuple[float, float], list[tuple[Tensor, Tensor, str]]], Pairs]:
    """By their scale of the rate and their decay, and the rest."""
    batches, left = defaultdict(list), []
    decays = getattr(adam, "_apply_decay_param_fun", None)
    for pair, l2 in zip(pairs, any_optimizer.l2_decays(adam, [p for p, _ in pairs]), strict=True):
        (param, grad), name = pair, pair[0].name
        lr_scale = (getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0)
        if (
            grad is None
            or not (
                param.dtype == grad.dtype == paddle.float32 and isinstance(lr_scale, float | int)
            )
            or not (grad.is_dense() and grad.is_contiguous() and param.is_contiguous())
            or param.stop_gradient
            or not (param._is_initialized() and param.place.is_cpu_place())
            or l2 is None
            or (l2 and decoupled is not None)
        ):
            left.append(pair)
            continue
        decay = l2 if decoupled is None else decoupled * bool(decays is None or decays(name))
        batches[lr_scale, decay].append((param, grad, name))
    return batches, left
