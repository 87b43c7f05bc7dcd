"""Keeps a sparse embedding's gradient away from a reducer that we stand in for.

A reducer that has not been prepared still runs its hook on each parameter, takes the gradient for a
dense one, and crashes. The hook can't be removed. So the layer computes with a twin of its weight,
and the twin's gradient is added to the weight's.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import paddle

from paddle_ext._paddle import gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches

_diverted: weakref.WeakSet[Any] = weakref.WeakSet()
_layers_of: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def divert(model: paddle.DataParallel, is_wanted: bool, patches: Patches) -> None:
    """Before each forward pass of the model."""
    if model not in _layers_of:
        embeddings = (one for one in model.sublayers() if isinstance(one, paddle.nn.Embedding))
        _layers_of[model] = [layer for layer in embeddings if layer._sparse]
    for layer in _layers_of[model]:
        (_diverted.add if is_wanted else _diverted.discard)(layer)
        if not patches.has(paddle.nn.Embedding, "forward"):
            patches.wrap(paddle.nn.Embedding, "forward", _forward)


@modes.untraced
def _forward(forward: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    weight = layer.weight
    if layer not in _diverted or weight.stop_gradient or not modes.is_dynamic():
        return forward(layer, *args, **kwargs)
    twin = weight.detach()
    twin.stop_gradient = False
    twin.register_hook(functools.partial(_add, weight))
    layer._parameters["weight"] = twin
    try:
        return forward(layer, *args, **kwargs)
    finally:
        layer._parameters["weight"] = weight


@paddle.no_grad()
def _add(weight: Tensor, grad: Tensor) -> None:
    gradients.announce(weight, grad)
    (total,), (held,) = gradients.plain([weight], [grad]), gradients.of([weight])
    if held is not None:
        (held,) = gradients.plain([weight], [held])
        total = held + total.astype(held.dtype)
    gradients.put(weight, total)
