"""Tells when a script looks at a parameter's gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from paddle_ext._paddle.gradients import has_main_grad
from paddle_ext._paddle.patches import Patches

# By a parameter's id. Each is called once, with that id.
_listeners: dict[int, Callable[[int], None]] = {}


def listen(keys: Iterable[int], listener: Callable[[int], None]) -> None:
    _listeners.update(dict.fromkeys(keys, listener))


def stop_listening(keys: Iterable[int]) -> None:
    for key in keys if _listeners else ():
        _listeners.pop(key, None)


def are_heard(params: Iterable[Any]) -> bool:
    """Looks at a `main_grad` are not, nor those at a plain tensor's gradient."""
    return all(isinstance(p, EagerParamBase) and not has_main_grad(p) for p in params)


def patch(patches: Patches, name: str) -> None:
    """Wraps one of the ways to a parameter's gradient, which is a method or a property."""
    stock = getattr(paddle.Tensor, name, None)
    if callable(stock):
        patches.set(EagerParamBase, name, _telling(stock))
    elif stock is not None:
        telling = property(_telling(stock.__get__), _telling(stock.__set__))
        patches.set(EagerParamBase, name, telling)


def _telling(access: Callable[..., Any]) -> Callable[..., Any]:
    def call(param: Any, *value: Any) -> Any:
        if listener := _listeners.pop(id(param), None):
            listener(id(param))
        return access(param, *value)

    return call
