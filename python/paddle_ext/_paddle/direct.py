"""Calls an op in dynamic mode, without Paddle's custom-op interface: see glue/dynamic.cc."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import profiler

from paddle_ext import _library
from paddle_ext._paddle.tensor_list import TensorList

_PYTHON_OP = profiler.TracerEventType.PythonOp
_word, _double = struct.Struct("q").pack, struct.Struct("d").pack
_NONE, _ONE = _word(0), _word(1)


@dataclass(frozen=True)
class Slot:
    name: str
    is_list: bool
    optional: bool


@dataclass(frozen=True)
class OpSpec:
    name: str
    # Its place in ops.yaml.
    index: int
    inputs: tuple[Slot, ...]
    attrs: tuple[str, ...]
    # Each output's name, and the index of the input that it overwrites.
    outputs: tuple[tuple[str, int], ...]


def call(op: OpSpec, inputs: Sequence[Any], attrs: Sequence[Any]) -> None:
    # Our own lists, so that the tensors outlive the call, during which other threads run.
    given = [
        TensorList.of(one) if slot.is_list and one is not None else one
        for slot, one in zip(op.inputs, inputs, strict=True)
    ]
    with profiler.RecordEvent(op.name, _PYTHON_OP):
        if _run(op, given, attrs):
            return
        written = {index for _, index in op.outputs}
        with contextlib.ExitStack() as stack:
            for index, (slot, one) in enumerate(zip(op.inputs, given, strict=True)):
                if one is not None:
                    tensors = list(one) if slot.is_list else [one]
                    copies = stack.enter_context(contiguous(tensors, index in written))
                    given[index] = TensorList(copies) if slot.is_list else copies[0]
            _run(op, given, attrs)


def _run(op: OpSpec, inputs: list[Any], attrs: Sequence[Any]) -> bool:
    """Returns False, having changed nothing, if a tensor is not contiguous."""
    words: list[bytes] = []
    for slot, given in zip(op.inputs, inputs, strict=True):
        if given is None:
            words.append(_NONE)
        elif slot.is_list and not given.others:
            words += _word(len(given.addresses)), given.words
        elif paddle.Tensor in type(given).__mro__:
            words += _ONE, _word(id(given))
        else:
            kind = given.others[0] if slot.is_list else type(given)
            raise TypeError(f"{op.name}: {slot.name} must hold tensors, but has a {kind}.")
    for name, value in zip(op.attrs, attrs, strict=True):
        if isinstance(value, int):
            words.append(_word(value))
        elif not isinstance(value, float):
            words += _word(len(value)), np.asarray(value, np.int64).tobytes()
        elif math.isfinite(value):
            words.append(_double(value))
        else:
            raise ValueError(f"{op.name}: {name} must be finite, but is {value}.")
    return _library.call(op.index, b"".join(words))


@contextlib.contextmanager
def contiguous(tensors: list[Any], write_back: bool) -> Iterator[list[Any]]:
    """Copies stand in for the tensors that are not contiguous."""
    copies = [one if one.is_contiguous() else one.detach().clone() for one in tensors]
    yield copies
    for tensor, copy in zip(tensors, copies, strict=True):
        if write_back and copy is not tensor:
            tensor.detach()[...] = copy
