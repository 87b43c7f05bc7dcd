"""Runs Python for those ops of a program that have no kernel: see glue/callback.cc."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from paddle_ext import _library
from paddle_ext._paddle import modes
from paddle_ext._paddle.direct import OpSpec
from paddle_ext._paddle.modes import Tensor

# Entering it gives the op's tensors, in dynamic mode. An op with nothing to do saves that cost.
Tensors = contextlib.AbstractContextManager[list[Tensor]]
# Is given the tensors, and then the attributes.
Handler = Callable[..., None]

_handlers: dict[bytes, Handler] = {}


def register(op: OpSpec, handler: Handler) -> None:
    _handlers[op.name.encode()] = handler


@contextlib.contextmanager
def _tensors(addresses: list[int]) -> Iterator[list[Tensor]]:
    # The program may be running inside the caller's auto_cast.
    with modes.eagerly_on_this_thread(), modes.without_autocast():
        yield list(map(_library.shared_tensor, addresses))


@_library.Callback
def _run(
    op: bytes, attrs: Any, attr_count: int, addresses: Any, count: int, error: int, error_size: int
) -> None:
    try:
        _handlers[op](_tensors(addresses[:count]), *attrs[:attr_count])
    except BaseException as fault:
        message = f"{op.decode()}: {type(fault).__name__}: {fault}".encode()[:error_size]
        ctypes.memmove(error, message, len(message))


_library.call_back(_run)
