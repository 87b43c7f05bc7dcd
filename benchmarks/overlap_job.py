"""A rank's step for `benchmarks.overlap`."""

import contextlib
import time
from typing import Any

import paddle

from benchmarks import fleet_on_cpu, rank_steps
from paddle_ext.distributed import compress

WIDTH, DEPTH = 1024, 24
_kept = contextlib.ExitStack()


class _Device(paddle.autograd.PyLayer):
    """It takes a layer's time without taking a core, as a GPU does. The link needs the cores."""

    seconds = 0.0

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        time.sleep(_Device.seconds / 2)
        return x.clone()

    @staticmethod
    def backward(context: Any, grad: Any) -> Any:
        time.sleep(_Device.seconds)
        return grad


class _Layer(paddle.nn.Linear):
    def forward(self, x: Any) -> Any:
        return _Device.apply(x + 0.1 * super().forward(x))


def prepare(is_sharded: bool) -> None:
    (fleet_on_cpu.shard_over_all if is_sharded else paddle.distributed.init_parallel_env)()
    model = paddle.nn.Sequential(*(_Layer(WIDTH, WIDTH, bias_attr=False) for _ in range(DEPTH)))
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    if is_sharded:
        # A buffer has two layers. Fleet's default would take the whole model.
        overlap = {"comm_overlap": True, "accumulate_steps": 1, "comm_buffer_size_MB": 8}
        fleet_on_cpu.configure("sharding_configs", **overlap)
        optimizer = _kept.enter_context(fleet_on_cpu.split_params(model, optimizer))
    else:
        model = paddle.DataParallel(model)
    _kept.enter_context(compress(model, optimizer))
    inputs = paddle.randn([2, WIDTH])

    def step() -> None:
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    rank_steps.by_name["step"] = step
    rank_steps.time_steps("step", 3)


def lengthen_backward(seconds: float) -> None:
    _Device.seconds = seconds / DEPTH
