"""A GPU's streams, and the calls that wait for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext._paddle import devices, versions, wrapped
from paddle_ext._paddle.patches import Patches

_HIGH_PRIORITY = 1
_ALLOCATOR_FLAGS = [
    "FLAGS_allocator_strategy",
    "FLAGS_use_system_allocator",
    "FLAGS_use_stream_safe_cuda_allocator",
    "FLAGS_use_cuda_malloc_async_allocator",
]


def own_gpu() -> Any:
    """This rank's."""
    return paddle.CUDAPlace(dist.ParallelEnv().device_id)


def has_memory_for_each_stream() -> bool:
    """Otherwise a side stream would reuse memory that the computing stream still works on."""
    if not versions.ALLOCATES_BY_STREAM:
        return False
    flags = paddle.get_flags(_ALLOCATOR_FLAGS)
    strategy, is_system, is_stream_safe, is_async = map(flags.__getitem__, _ALLOCATOR_FLAGS)
    return strategy == "auto_growth" and not is_system and (is_stream_safe or is_async)


class SideStream:
    """It may wait for other ranks, while the stream that computes goes on."""

    def __init__(self, device: Any) -> None:
        self._device, self._stream = device, paddle.device.Stream(device, _HIGH_PRIORITY)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Kernels and collectives go to it, and come after all that has been queued so far.

        Paddle keeps its memory apart, so that wait also makes it safe to reuse what was freed.
        """
        self._stream.wait_stream(paddle.device.current_stream(self._device))
        computing = paddle.device.set_stream(self._stream)
        try:
            yield
        finally:
            paddle.device.set_stream(computing)

    def join(self) -> None:
        paddle.device.current_stream(self._device).wait_stream(self._stream)


def before_reads(patches: Patches, device: Any, tell: Callable[[], None]) -> None:
    """Calls `tell` before anything is read from this device."""

    def read(method: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if tensor._is_initialized() and devices.is_at(tensor, device):
            tell()
        return method(tensor, *args, **kwargs)

    for owner, name, _ in wrapped.functions(wrapped.When.NCCL):
        patches.wrap(owner, name, read)
