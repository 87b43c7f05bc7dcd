"""Under Paddle's launcher, measure the link and predict whether compression will pay."""

from __future__ import annotations

import argparse
import functools
import math
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext.distributed import compress
from paddle_ext.distributed._comm import mesh
from paddle_ext.distributed._comm.channel import Channel
from paddle_ext.distributed._core.codec import BY_BITS
from paddle_ext.distributed._hooks.auto_bits import LinkModel

_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "g": 1e9, "billion": 1e9}
_TIMES = {"": 1, "s": 1, "sec": 1, "ms": 1e-3, "min": 60}
_WIDTH = 1024
# The trial models grow from the first size until a step takes long enough to be timed well.
_SMALLEST, _LARGEST, _LONG_ENOUGH = 2**16, 2**25, 0.4
_TIMED_STEPS = 3
# compress sends during the backward pass, and so does DataParallel on NCCL. That pass is about this
# much of a step, and the last buckets leave only after it.
_BACKWARD_SHARE, _EARLY_SHARE = 2 / 3, 3 / 4
_WORTH_IT = 1.1


def _quantity(units: dict[str, float], example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        # A comma is a separator of thousands only before three digits: 0,5 is not 5.
        plain = re.sub(r"(?<=\d)[,_](?=\d{3}(\D|$))", "", text.strip().lower())
        parts = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)", plain)
        value = float(parts[1]) * units.get(parts[2], 0) if parts else 0
        if 0 < value < math.inf and not text.strip().startswith("0,"):
            return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive amount such as {example}")

    return parse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parameters",
        type=_quantity(_COUNTS, "110M, 7B or 25000000"),
        default=1e8,
        help="how many trainable parameters a rank has, such as 110M or 7B (default: 100M)",
    )
    parser.add_argument(
        "--step-time",
        type=_quantity(_TIMES, "0.5s or 300ms"),
        help="the time of one optimizer step on a single rank, such as 0.5s or 300ms",
    )
    parser.add_argument("--bits", type=int, choices=(1, 2, 4), default=1)
    parser.add_argument(
        "--optimizer", type=str.lower, choices=("adamw", "momentum"), default="adamw"
    )
    parser.set_defaults(run=run)


class _Trial(paddle.nn.Layer):
    """Its gradients are full matrices that cost little to compute."""

    def __init__(self, numel: int) -> None:
        super().__init__()
        layers = -(-numel // _WIDTH**2)
        rows = max(2, numel // layers // _WIDTH)
        self.numel = layers * rows * _WIDTH
        zeros = paddle.nn.initializer.Constant()
        self.weights = paddle.nn.ParameterList(
            [
                self.create_parameter([rows, _WIDTH], default_initializer=zeros)
                for _ in range(layers)
            ]
        )

    def forward(self) -> paddle.Tensor:
        x = paddle.randn([1, self.weights[0].shape[0]])
        return paddle.add_n([x @ weight for weight in self.weights]) @ paddle.randn([_WIDTH])


def _added_seconds(ranks: Channel, network: _Trial, args: argparse.Namespace, dense: bool) -> float:
    """What averaging adds to a step of a real job, on the slowest rank."""
    make = paddle.optimizer.AdamW if args.optimizer == "adamw" else paddle.optimizer.Momentum
    # At rate 0 the ranks' weights stay equal, so `compress` has none to send at its start.
    make = functools.partial(make, 0.0, parameters=network.parameters())

    def step_seconds(model: Any, optimizer: Any) -> float:
        seconds = []
        for _ in range(1 + _TIMED_STEPS):
            ranks.gather_json(None)
            start = time.perf_counter()
            model().backward()
            optimizer.step()
            optimizer.clear_grad()
            # Reading a weight waits for the device.
            network.weights[0][0, 0].item()
            seconds.append(time.perf_counter() - start)
        return max(ranks.gather_json(statistics.median(seconds[1:])))

    alone = step_seconds(network, make())
    if dense:
        return max(0.0, step_seconds(paddle.DataParallel(network), make()) - alone)
    with compress(network, optimizer := make(), bits=args.bits):
        return max(0.0, step_seconds(network, optimizer) - alone)


def _seconds_a_parameter(ranks: Channel, args: argparse.Namespace, dense: bool) -> float:
    largest = int(min(max(args.parameters, _SMALLEST), _LARGEST))
    numel = _SMALLEST
    while True:
        start, network = time.perf_counter(), _Trial(numel)
        added = _added_seconds(ranks, network, args, dense)
        step = max(ranks.gather_json(time.perf_counter() - start)) / (1 + _TIMED_STEPS)
        if step > _LONG_ENOUGH or numel == largest:
            return added / network.numel
        numel = min(largest, int(numel * min(8, 2 * _LONG_ENOUGH / step)))


def report(args: argparse.Namespace, dense: float, compressed: float, overlaps: bool) -> list[str]:
    """`dense` and `compressed` are the seconds that each way adds for one parameter."""
    on_link = LinkModel(dense).seconds(BY_BITS[args.bits], args.parameters)
    dense, compressed = dense * args.parameters, compressed * args.parameters
    lines = [
        f"For {args.parameters:,.0f} parameters, the dense all-reduce takes {dense:.3f} s a step, "
        f"and the {args.bits}-bit exchange {compressed:.3f} s."
    ]
    if args.step_time is None:
        return [*lines, "Give --parameters and --step-time for a verdict on your job."]
    hidden = min(dense, _BACKWARD_SHARE * args.step_time) if overlaps else 0.0
    # Only the link's part of the exchange hides, and not the codec's.
    compressed -= min(_EARLY_SHARE * min(compressed, on_link), _BACKWARD_SHARE * args.step_time)
    dense, compressed = args.step_time + dense - hidden, args.step_time + compressed
    lines.append(f"Predicted step time: {dense:.3f} s dense, and {compressed:.3f} s compressed.")
    if dense >= _WORTH_IT * compressed:
        return [*lines, f"Compression will pay: {dense / compressed:.1f} times as many steps."]
    change = f"{abs(compressed / dense - 1):.0%} {'longer' if compressed > dense else 'shorter'}"
    return [*lines, f"Compression won't pay on this link: a step would be {change}."]


def run(args: argparse.Namespace) -> None:
    if dist.get_world_size() == 1:
        raise ValueError(
            "probe needs two or more ranks. Start it on every machine with "
            "python -m paddle.distributed.launch, as you would start the job."
        )
    ranks = mesh.find_peers(None).replicas
    assert ranks
    dense, compressed = (_seconds_a_parameter(ranks, args, way) for way in (True, False))
    backend = ranks.group.backend.lower()
    if ranks.rank == 0:
        # A ring all-reduce sends 2 (n - 1) / n of the 32 bits of each element.
        rate = 64 * (ranks.size - 1) / ranks.size / max(dense, 1e-15) / 1e6
        print(f"{ranks.size} ranks on {backend} all-reduce at {rate:,.0f} Mbit/s.")
        print(*report(args, dense, compressed, overlaps=backend != "gloo"), sep="\n", flush=True)
