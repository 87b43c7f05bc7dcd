"""Times optimizer steps on Transformer-base's 183 tensors, beside peers and the streaming floor."""

import argparse
import os
import subprocess
import sys
from typing import Any

import paddle
import torch

from benchmarks import adam_time, changing_time, monitor_time
from benchmarks.sizes import transformer_base
from benchmarks.timing import dynamic_params, floors, medians, static_step, torch_params
from paddle_ext import _library
from paddle_ext.optimizer import ASGD, BinarySGD, TernarySGD

MULTI_TENSOR = "stock Momentum, multi-tensor"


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
            "PyTorch SGD, fused": torch.optim.SGD(
                torch_params(sizes), 1e-3, momentum=0.9, fused=True
            ).step,
            **floors(sum(sizes), "asgd", "momentum", "compressed"),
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


def long_history(divisor: int) -> None:
    sizes = transformer_base(divisor)
    params = dynamic_params(sizes)
    results = {"dynamic": medians({str(n): ASGD(1e-3, n, params).step for n in (4, 400)}, 60)}
    paddle.enable_static()
    results["PIR"] = medians({str(n): static_step(sizes, ASGD(1e-3, n)) for n in (4, 400)}, 60)
    with paddle.pir_utils.OldIrGuard():
        results["legacy"] = medians(
            {str(n): static_step(sizes, ASGD(1e-3, n)) for n in (4, 400)}, 60
        )
    paddle.disable_static()
    print(f"\nbatch_num 4 and 400: {sum(sizes):,} elements")
    for mode, took in results.items():
        print(
            f"  {mode:10}{took['4']:8.3f} ms {took['400']:8.3f} ms {took['400'] / took['4']:6.2f} ×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parts = ["large", "small", "history", "adam", "changing", "monitor"]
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
    if "adam" in args.only:
        adam_time.compare("large", 1, 3)
        adam_time.compare("small", 256, 40)
    if "changing" in args.only:
        changing_time.compare(256)
    if "monitor" in args.only:
        monitor_time.compare("large", 1, 1)
        monitor_time.compare("small", 256, 20)


if __name__ == "__main__":
    main()
