"""Calls an op in dynamic mode, without Paddle's custom-op interface: see glue/dynamic.cc."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import profiler

from paddle_ext import _library

_DONE, _NOT_CONTIGUOUS, _INVALID_ARGUMENT = range(3)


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
    lists = [
        [] if given is None else list(given) if slot.is_list else [given]
        for slot, given in zip(op.inputs, inputs, strict=True)
    ]
    with profiler.RecordEvent(op.name, profiler.TracerEventType.PythonOp):
        if _run(op, lists, attrs):
            return
        written = {index for _, index in op.outputs}
        with contextlib.ExitStack() as stack:
            for index, tensors in enumerate(lists):
                lists[index] = stack.enter_context(contiguous(tensors, index in written))
            _run(op, lists, attrs)


def _run(op: OpSpec, lists: list[list[Any]], attrs: Sequence[Any]) -> bool:
    """Returns False, having changed nothing, if a tensor is not contiguous."""
    words: list[int] = []
    for slot, tensors in zip(op.inputs, lists, strict=True):
        for kind in set(map(type, tensors)):
            # The library takes the addresses on trust.
            if paddle.Tensor not in kind.__mro__:
                raise TypeError(f"{op.name}: {slot.name} must hold tensors, but has a {kind}.")
        words.append(len(tensors))
        words += map(id, tensors)
    for name, value in zip(op.attrs, attrs, strict=True):
        if isinstance(value, float):
            if not math.isfinite(value):
                raise ValueError(f"{op.name}: {name} must be finite, but is {value}.")
            words += struct.unpack("q", struct.pack("d", value))
        else:
            words += [len(value), *value] if isinstance(value, list) else [value]
    status, message = _library.call(op.index, struct.pack(f"{len(words)}q", *words))
    if status > _NOT_CONTIGUOUS:
        raise (ValueError if status == _INVALID_ARGUMENT else RuntimeError)(message)
    return status == _DONE


@contextlib.contextmanager
def contiguous(tensors: list[Any], write_back: bool) -> Iterator[list[Any]]:
    """Copies stand in for the tensors that are not contiguous."""
    copies = [one if one.is_contiguous() else one.detach().clone() for one in tensors]
    yield copies
    for tensor, copy in zip(tensors, copies, strict=True):
        if write_back and copy is not tensor:
            tensor.detach()[...] = copy
