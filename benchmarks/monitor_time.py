"""The monitor's part of `benchmarks.step_time`: its op, and a step that is not dumped."""

import tempfile
from typing import Any

import paddle

from benchmarks.sizes import transformer_base
from benchmarks.timing import dynamic_params, floors, medians
from paddle_ext.monitor import GradientMonitor
from paddle_ext.monitor._dump import summarise
from paddle_ext.optimizer import AdamW

BOUNDS = [-1.0, 0.0, 1.0]


def _from_paddles_ops(grads: list[Any]) -> Any:
    rows = []
    for g in grads:
        masks = [paddle.isfinite(g), g == 0, *(g <= bound for bound in BOUNDS)]
        counts = paddle.stack([mask.sum() for mask in masks]).astype("float32")
        rows.append(paddle.concat([paddle.stack([g.max(), g.min(), g.norm()]), counts]))
    return paddle.stack(rows).numpy()


def compare(size: str, divisor: int, repeats: int) -> None:
    sizes = transformer_base(divisor)
    params = dynamic_params(sizes)
    grads, watched = [param.grad for param in params], AdamW(parameters=params)
    with tempfile.TemporaryDirectory() as folder:
        GradientMonitor(paddle.nn.ParameterList(params), folder, step=[10**9]).attach(watched)
        steps = {
            "summarise_": lambda: summarise(grads, BOUNDS),
            "the same from Paddle's ops": lambda: _from_paddles_ops(grads),
            "AdamW": AdamW(parameters=params).step,
            "AdamW, monitored but not dumped": watched.step,
        }
        times = medians(steps | floors(sum(sizes), "reading"), repeats)
    print(f"\n{size}: {len(sizes)} tensors, {sum(sizes):,} elements")
    for name, took in times.items():
        print(f"  {name:34}{took:9.3f} ms {took / times['summarise_']:7.2f} × summarise_")
