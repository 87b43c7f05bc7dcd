"""Sparse embeddings under a reducer that we stand in for, and under Adam's `lazy_mode`.

A reducer that has not been prepared still runs its hook on each parameter, takes the gradient for a
dense one, and crashes. The hook can't be removed. So the layer computes with a twin of its weight,
and the twin's gradient is added to the weight's.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import paddle

from paddle_ext._paddle import gradients, modes, wrapped
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches

_diverted: weakref.WeakSet[Any] = weakref.WeakSet()
# By a layer: the first number that a hook on its weight may have, if it has not been seen yet.
_next_hooks: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_layers_of: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def divert(model: paddle.DataParallel, is_wanted: bool, patches: Patches) -> None:
    """Before each forward pass of the model."""
    if model not in _layers_of:
        embeddings = (one for one in model.sublayers() if isinstance(one, paddle.nn.Embedding))
        _layers_of[model] = [layer for layer in embeddings if layer._sparse]
    for layer in _layers_of[model]:
        (_diverted.add if is_wanted else _diverted.discard)(layer)
        for owner, name, _ in wrapped.functions(wrapped.When.SPARSE):
            if not patches.has(owner, name):
                patches.wrap(owner, name, _forward)


def diverted_ids() -> set[int]:
    """Of the weights whose gradients would be sparse."""
    return {id(layer.weight) for layer in _diverted}


@modes.untraced
def _forward(forward: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    weight = layer.weight
    if layer not in _diverted or weight.stop_gradient or not modes.is_dynamic():
        return forward(layer, *args, **kwargs)
    _refuse_hooks(layer)
    twin = weight.detach()
    twin.stop_gradient = False
    twin.register_hook(functools.partial(_add, weight))
    layer._parameters["weight"] = twin
    try:
        return forward(layer, *args, **kwargs)
    finally:
        layer._parameters["weight"] = weight


def _refuse_hooks(layer: Any) -> None:
    """Paddle can't list or call a tensor's hooks. It only says whether one could be removed."""
    weight = layer.weight
    weight._remove_grad_hook(end := weight._register_grad_hook(lambda _: None))
    numbers = set(range(_next_hooks.get(layer, 0), end)) - {gradients.hook_number(weight)}
    _next_hooks[layer] = end + 1
    if any(map(weight._remove_grad_hook, numbers)):
        raise NotImplementedError(
            f"{weight.name} has a gradient hook, which compression can't call for a sparse "
            "embedding under DataParallel. Make the Embedding with sparse=False."
        )


@paddle.no_grad()
def _add(weight: Tensor, grad: Tensor) -> None:
    gradients.announce(weight, grad)
    (total,), (held,) = gradients.plain([weight], [grad]), gradients.of([weight])
    if held is not None:
        (held,) = gradients.plain([weight], [held])
        total = held + total.astype(held.dtype)
    gradients.put(weight, total)


def is_lazy(optimizer: Any) -> bool:
    """Whether it leaves the rows alone that a sparse gradient lacks."""
    return bool(getattr(optimizer, "_lazy_mode", False))


def used_rows(grad: Tensor) -> Tensor:
    """Of a dense gradient."""
    return grad.astype("bool").any(axis=1).nonzero().flatten()


def as_sparse(grad: Tensor) -> Tensor:
    """Only an embedding's backward op can make one, and not from no rows."""
    rows, weight = used_rows(grad), grad.detach()
    if not rows.size:
        return None
    weight.stop_gradient = False
    with paddle.enable_grad():
        looked_up = paddle.nn.functional.embedding(rows, weight, sparse=True)
    return paddle.grad(looked_up, weight, paddle.gather(grad, rows))[0]
