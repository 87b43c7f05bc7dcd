"""Times optimizer steps on Transformer-base's 183 tensors, beside peers and the streaming floor."""

import argparse
import ctypes
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import torch

from paddle_ext import _library
from paddle_ext.optimizer import ASGD, BinarySGD, TernarySGD

Step = Callable[[], Any]
MULTI_TENSOR = "stock Momentum, multi-tensor"


def transformer_base(divisor: int) -> list[int]:
    width, hidden, words = 512, 2048, 11_000
    attention, norm = [width * width] * 4, [width] * 2
    feed_forward = [width * hidden, hidden, hidden * width, width]
    encoder = attention + feed_forward + norm * 2
    decoder = attention * 2 + feed_forward + norm * 3
    sizes = encoder * 6 + decoder * 6 + [words * width] * 3
    return [size // divisor for size in sizes]


def random_arrays(sizes: list[int]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(size, np.float32) for size in sizes]


def dynamic_params(sizes: list[int]) -> list[Any]:
    params = [paddle.create_parameter([size], "float32") for size in sizes]
    for param, grad in zip(params, random_arrays(sizes), strict=True):
        (param * paddle.to_tensor(grad)).sum().backward()
    return params


def torch_step(sizes: list[int]) -> Step:
    params = [torch.nn.Parameter(torch.zeros(size)) for size in sizes]
    for param, grad in zip(params, random_arrays(sizes), strict=True):
        param.grad = torch.from_numpy(grad)
    return torch.optim.SGD(params, 1e-3, momentum=0.9, fused=True).step


def floors(numel: int) -> dict[str, Step]:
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

    return {
        f"{name} floor": functools.partial(run, name) for name in ("asgd", "momentum", "compressed")
    }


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


def compare(size: str, divisor: int, repeats: int) -> None:
    sizes = transformer_base(divisor)
    params = dynamic_params(sizes)
    options: dict[str, Any] = {"learning_rate": 1e-3, "parameters": params}
    times = medians(
        {
            "ASGD": ASGD(batch_num=4, **options).step,
            "ASGD, bfloat16 history": ASGD(batch_num=4, history_dtype="bfloat16", **options).step,
            "ASGD, int8 history": ASGD(batch_num=4, history_dtype="int8", **options).step,
            "stock ASGD": paddle.optimizer.ASGD(batch_num=4, **options).step,
            "BinarySGD": BinarySGD(**options).step,
            "TernarySGD": TernarySGD(**options).step,
            MULTI_TENSOR: paddle.optimizer.Momentum(use_multi_tensor=True, **options).step,
            "PyTorch SGD, fused": torch_step(sizes),
            **floors(sum(sizes)),
        },
        repeats,
    )
    print(f"\n{size}: {len(sizes)} tensors, {sum(sizes):,} elements")
    for name, took in times.items():
        is_asgd, is_ours = "asgd" in name.lower(), name in ("BinarySGD", "TernarySGD")
        peer = "stock ASGD" if is_asgd else MULTI_TENSOR
        floor = (
            "asgd" if is_asgd else "compressed" if is_ours or "compressed" in name else "momentum"
        )
        print(
            f"  {name:30}{took:9.3f} ms {took / times[f'{floor} floor']:7.2f} × floor "
            f"{took / times[peer]:7.3f} × {peer} ({times[peer] / took:.2f} × as fast)"
        )


def static_step(sizes: list[int], batch_num: int) -> Step:
    main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
    with paddle.static.program_guard(main, startup):
        pairs = [[paddle.create_parameter([size], "float32") for _ in range(2)] for size in sizes]
        ASGD(1e-3, batch_num).apply_gradients([(param, grad) for param, grad in pairs])
    executor = paddle.static.Executor()
    executor.run(startup, scope=scope)
    return functools.partial(executor.run, main, scope=scope)


def long_history(divisor: int) -> None:
    sizes = transformer_base(divisor)
    params = dynamic_params(sizes)
    results = {"dynamic": medians({str(n): ASGD(1e-3, n, params).step for n in (4, 400)}, 60)}
    paddle.enable_static()
    results["PIR"] = medians({str(n): static_step(sizes, n) for n in (4, 400)}, 60)
    with paddle.pir_utils.OldIrGuard():
        results["legacy"] = medians({str(n): static_step(sizes, n) for n in (4, 400)}, 60)
    paddle.disable_static()
    print(f"\nbatch_num 4 and 400: {sum(sizes):,} elements")
    for mode, took in results.items():
        print(
            f"  {mode:10}{took['4']:8.3f} ms {took['400']:8.3f} ms {took['400'] / took['4']:6.2f} ×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parts = ["large", "small", "history"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    if args.threads != [_library.THREADS]:
        for threads in map(str, args.threads):
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                "--threads",
                threads,
                "--only",
                *args.only,
            ]
            subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": threads}, check=True)
        return
    torch.set_num_threads(_library.THREADS)
    print(f"\n=== {_library.INSTRUCTION_SET}, {_library.THREADS} thread(s) ===")
    if "large" in args.only:
        compare("large", 1, 4)
    if "small" in args.only:
        compare("small", 256, 60)
    if "history" in args.only:
        long_history(256)
        long_history(32)


if __name__ == "__main__":
    main()
