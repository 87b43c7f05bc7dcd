"""Steps to time, in Paddle, in PyTorch and at the streaming floor, and a fair way to time them."""

from __future__ import annotations

import ctypes
import functools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import torch

from paddle_ext import _library

Step = Callable[[], Any]


def random_arrays(sizes: list[int]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(size, np.float32) for size in sizes]


def dynamic_params(sizes: list[int]) -> list[Any]:
    shapes = [[size // 512, 512] if size > 2048 and size % 512 == 0 else [size] for size in sizes]
    params = [paddle.create_parameter(shape, "float32") for shape in shapes]
    for param, grad in zip(params, random_arrays(sizes), strict=True):
        (param * paddle.to_tensor(grad.reshape(param.shape))).sum().backward()
    return params


def torch_params(sizes: list[int]) -> list[Any]:
    params = [torch.nn.Parameter(torch.zeros(size)) for size in sizes]
    for param, grad in zip(params, random_arrays(sizes), strict=True):
        param.grad = torch.from_numpy(grad)
    return params


def floors(numel: int, *names: str) -> dict[str, Step]:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("stream.cc"), f"{folder}/stream.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-Wno-psabi"]
        subprocess.run(["c++", *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    # Paddle's own allocator, so that the floor gets the same page size as the optimizers.
    arrays = [paddle.full([numel], 1e-3) for _ in range(5)]
    pointers = (ctypes.c_void_p * 5)(*(array.data_ptr() for array in arrays))

    def run(name: str, keep_alive: Any = arrays) -> None:
        getattr(library, name)(pointers, ctypes.c_int64(numel), _library.THREADS)

    return {f"{name} floor": functools.partial(run, name) for name in names}


def medians(steps: dict[str, Step], repeats: int, rounds: int = 7) -> dict[str, float]:
    """Milliseconds. The contenders take turns, so that a noisy spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            times[name].append((time.perf_counter() - start) / repeats * 1e3)
    return {name: statistics.median(values) for name, values in times.items()}


def static_step(
    sizes: list[int], optimizer: Any, rewrite: Callable[[Any], Any] = id
) -> functools.partial[Any]:
    """A program that holds nothing but the optimizer's ops."""
    main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
    with paddle.static.program_guard(main, startup):
        pairs = [[paddle.create_parameter([size], "float32") for _ in range(2)] for size in sizes]
        optimizer.apply_gradients([(param, grad) for param, grad in pairs])
    rewrite(main)
    executor = paddle.static.Executor()
    executor.run(startup, scope=scope)
    return functools.partial(executor.run, main, scope=scope)
