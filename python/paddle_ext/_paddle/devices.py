"""Where tensors lie, and copies between devices."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import framework

from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Mask, TensorList


def current() -> Any:
    return framework._current_expected_place_()


def on(device: Any) -> Any:
    """New tensors go there."""
    return framework._dygraph_place_guard(device)


def on_device_of(*tensors: Tensor) -> Any:
    return on(device_of(*tensors))


def device_of(*tensors: Tensor) -> Any:
    """Where to compute on these. Pinned memory is no device, so the current one serves for it."""
    places = [tensor.place for tensor in tensors if 0 not in tensor.shape]
    for at in places:
        if at.is_gpu_place():
            return concrete(at)
    on_cpu = places and all(at.is_cpu_place() for at in places)
    return paddle.CPUPlace() if on_cpu else framework._current_expected_place()


def concrete(at: Any) -> Any:
    """Some of Paddle takes a place only as its own class."""
    if at.is_gpu_place():
        return paddle.CUDAPlace(at.gpu_device_id())
    return paddle.CUDAPinnedPlace() if at.is_cuda_pinned_place() else paddle.CPUPlace()


def moved(tensor: Tensor, device: Any) -> Tensor:
    """In dynamic mode: the tensor itself if it is there, or else a copy."""
    return tensor if is_at(tensor, device) else tensor._copy_to(device, True)


def is_at(tensor: Tensor, device: Any) -> bool:
    return bool(tensor.place._equals(device))


def are_with(tensors: TensorList, others: TensorList) -> Mask:
    """In dynamic mode: whether each is on the device of its counterpart."""
    return tensors.facts().place == others.facts().place


@contextlib.contextmanager
def borrowed(tensor: Tensor, device: Any) -> Iterator[Tensor]:
    """In dynamic mode: a copy on the device, whose values the tensor has afterwards."""
    yield (copy := moved(tensor, device))
    moved(copy, tensor.place)._share_buffer_to(tensor)


def overwrite(target: Tensor, source: Tensor) -> None:
    """In dynamic mode. The target keeps its memory, which may be a running program's."""
    if 0 not in target.shape:
        paddle.assign(moved(source, target.place).reshape(target.shape), target)
