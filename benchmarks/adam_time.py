"""Adam's part of `benchmarks.step_time`: the fused op, its peers, and the pass."""

from typing import Any

import paddle
import torch

from benchmarks.sizes import transformer_base
from benchmarks.timing import Step, dynamic_params, floors, medians, static_step, torch_params
from paddle_ext.optimizer import Adam, AdamW, BinaryAdamW, TernaryAdamW
from paddle_ext.passes import fuse_optimizer_ops

TORCH, STOCK = "PyTorch AdamW, fused", "stock AdamW"


def _stock_fused_op(params: list[Any]) -> Step:
    """The bare op, which no optimizer uses: the lists are made once, outside the timing."""
    grads, rate = [param.grad for param in params], paddle.full([1], 1e-3)
    moments = [[paddle.zeros_like(param) for param in params] for _ in range(2)]
    powers = [[paddle.full([1], beta) for _ in params] for beta in (0.9, 0.999)]
    tensors = params, grads, rate, *moments, None, *powers, None, None
    options = 0.9, 0.999, 1e-8, 32 * 2048, 0.01, True, False, False, False
    return paddle.no_grad()(lambda: paddle._C_ops.fused_adam_(*tensors, *options))


def compare(size: str, divisor: int, repeats: int) -> None:
    sizes = transformer_base(divisor)
    params = dynamic_params(sizes)
    steps = {
        make.__name__: make(parameters=params).step
        for make in (Adam, AdamW, BinaryAdamW, TernaryAdamW)
    }
    steps |= {
        "BinaryAdamW, sharded": BinaryAdamW(parameters=params, shard_moments=True).step,
        STOCK: paddle.optimizer.AdamW(parameters=params).step,
        "stock Adam, multi-tensor": paddle.optimizer.Adam(
            parameters=params, use_multi_tensor=True
        ).step,
        "_C_ops.fused_adam_": _stock_fused_op(params),
        TORCH: torch.optim.AdamW(torch_params(sizes), fused=True).step,
    }
    times = medians(steps | floors(sum(sizes), "adam"), repeats)
    print(f"\n{size}: {len(sizes)} tensors, {sum(sizes):,} elements")
    for name, took in times.items():
        print(
            f"  {name:26}{took:9.3f} ms {took / times['adam floor']:7.2f} × floor; as fast as "
            f"{times[STOCK] / took:5.2f} × stock, {times[TORCH] / took:5.2f} × PyTorch"
        )
    del steps, params
    paddle.enable_static()
    for make in (paddle.optimizer.Adam, paddle.optimizer.AdamW):
        _compare_programs(make, sizes, repeats // 4 + 1)
    paddle.disable_static()


def _compare_programs(make: Any, sizes: list[int], repeats: int) -> None:
    runs = [static_step(sizes, make(), rewrite) for rewrite in (id, fuse_optimizer_ops)]
    # Executor.run prints the whole program each time, to look it up in its cache.
    steps = [*runs, *(run.args[0].__str__ for run in runs)]
    stock, fused, *printing = medians(dict(zip("abcd", steps, strict=True)), repeats).values()
    for part, before, after in (
        ("Executor.run", stock, fused),
        ("less printing", stock - printing[0], fused - printing[1]),
    ):
        name = f"PIR {make.__name__}, {part}"
        print(f"  {name:26}{before:9.3f} ms, after the pass {after:9.3f}: {before / after:.2f} ×")
