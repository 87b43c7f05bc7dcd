"""Finds how much of the link's time shows in a step whose backward pass could just hide it."""

import contextlib
import statistics
import time
from typing import Any

import paddle

from benchmarks import fleet_on_cpu, hosts, rank_steps, ranks
from paddle_ext.distributed import compress

WIDTH, DEPTH, MEGABITS, ROUNDS = 1024, 24, 50, 5
STEPS_TO_SETTLE = 15
_kept = contextlib.ExitStack()
_exchanges: list[Any] = []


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
        optimizer = _kept.enter_context(fleet_on_cpu.split_params(model, optimizer))
    else:
        model = paddle.DataParallel(model)
    _exchanges.append(_kept.enter_context(compress(model, optimizer)))
    inputs = paddle.randn([2, WIDTH])

    def step() -> None:
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    rank_steps.by_name["step"] = step
    rank_steps.time_steps("step", 3)


def lengthen_backward(seconds: float) -> None:
    _Device.seconds = seconds / DEPTH


def show(is_sharded: bool) -> None:
    with hosts.two_hosts() as pair, ranks.start(1, pair) as pool:
        pool.run(prepare, is_sharded)
        before = pair[0].bytes_sent()
        pool.run(rank_steps.time_steps, "step", 1)
        link = 8 * (pair[0].bytes_sent() - before) / (MEGABITS * 1e6)
        pool.run(lengthen_backward, link)
        times: dict[str, list[float]] = {"10gbit": [], f"{MEGABITS}mbit": []}
        for host in pair:
            host.limit(f"{MEGABITS}mbit")
        # The job's own trial of overlap ends in these.
        pool.run(rank_steps.time_steps, "step", STEPS_TO_SETTLE, timeout=300)
        for _ in range(ROUNDS):
            for rate, taken in times.items():
                for host in pair:
                    host.limit(rate)
                taken.append(max(pool.run(rank_steps.time_steps, "step", 1)))
    shown = statistics.median(slow - fast for fast, slow in zip(*times.values(), strict=True))
    job = "sharded" if is_sharded else "DataParallel"
    print(f"{job}: the link takes {1e3 * link:.0f} ms, of which {shown / (1e3 * link):.0%} shows")


if __name__ == "__main__":
    for is_sharded in (False, True):
        show(is_sharded)
