"""Refuses a device that this build has no kernels for, before any training."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle

from paddle_ext import _built_against
from paddle_ext._paddle import devices
from paddle_ext._paddle.modes import Tensor

REBUILD = (
    "With nvcc on PATH, run this in a clone of paddle-ext: "
    "pip install -r requirements-build.txt && pip install --no-build-isolation ."
)


def check_params(params: Iterable[Tensor]) -> None:
    """A program's variables have no device yet."""
    tensors = (param for param in params if isinstance(param, paddle.Tensor))
    for place in {str(one.place): one.place for one in tensors if one._is_initialized()}.values():
        check_place(place)


def check_place(place: Any) -> None:
    if fault := _fault_of(place):
        raise NotImplementedError(fault)


def check_current_device() -> None:
    (place := paddle.base.core.Place()).set_place(devices.current())
    check_place(place)


def _fault_of(place: Any) -> str | None:
    if place.is_cpu_place() or place.is_cuda_pinned_place():
        return None
    # Paddle calls AMD's and Hygon's cards GPUs too.
    if not place.is_gpu_place() or paddle.is_compiled_with_rocm():
        kind = "a DCU or another ROCm card" if place.is_gpu_place() else place
        return f"paddle-ext runs on CPUs and NVIDIA's GPUs only, but this job is on {kind}."
    if not _built_against.CUDA.startswith("on"):
        cuda = _built_against.CUDA
        return (
            f"This job is on a GPU, but paddle-ext was built without CUDA: it is {cuda}. {REBUILD}"
        )
    return None
