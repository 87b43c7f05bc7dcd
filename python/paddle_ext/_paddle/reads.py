"""Tells when a script looks at a parameter's gradient, or at its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from paddle_ext._paddle import modes
from paddle_ext._paddle.gradients import has_main_grad
from paddle_ext._paddle.patches import Patches

# By a parameter's id.
_listeners: dict[int, Callable[[], None]] = {}


def listen(keys: Iterable[int], listener: Callable[[], None]) -> None:
    _listeners.update(dict.fromkeys(keys, listener))


def stop_listening(keys: Iterable[int]) -> None:
    for key in keys if _listeners else ():
        _listeners.pop(key, None)


def are_heard(params: Iterable[Any]) -> bool:
    """Looks at a `main_grad` are not, nor those at a plain tensor's gradient."""
    return all(isinstance(p, EagerParamBase) and not has_main_grad(p) for p in params)


def patch(patches: Patches) -> None:
    for name in vars(paddle.Tensor).keys() & {"grad", "grad_"}:
        stock = getattr(paddle.Tensor, name)
        patches.set(
            EagerParamBase, name, property(_telling(stock.__get__), _telling(stock.__set__))
        )
    patches.set(EagerParamBase, "_grad_ivar", _telling(paddle.Tensor._grad_ivar))


def _telling(access: Callable[..., Any]) -> Callable[..., Any]:
    def call(param: Any, *value: Any) -> Any:
        if listener := _listeners.get(id(param)):
            listener()
        return access(param, *value)

    return call


def hear_of_weights(patches: Patches, tell: Callable[[Sequence[Any]], None]) -> None:
    """Before a script saves, loads, copies or exports some parameters."""

    def of_layer(method: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        layers = layer.sublayers(include_self=True)
        tell([param for one in layers for param in one._parameters.values()])
        return method(layer, *args, **kwargs)

    def of_param(method: Any, param: Any, *args: Any, **kwargs: Any) -> Any:
        tell([param])
        return method(param, *args, **kwargs)

    patches.wrap(paddle.nn.Layer, "_state_dict_impl", of_layer)
    for name in ("numpy", "__array__", "cpu", "clone", "__deepcopy__"):
        patches.wrap(EagerParamBase, name, of_param)


def hear_of_forward(patches: Patches, tell: Callable[[], None]) -> None:
    """Before a layer computes, unless it is being exported."""

    @modes.untraced
    def call(method: Any, *args: Any, **kwargs: Any) -> Any:
        if modes.is_dynamic():
            tell()
        return method(*args, **kwargs)

    patches.wrap(paddle.nn.Layer, "__call__", call)
