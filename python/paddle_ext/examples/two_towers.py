"""Two towers learn to match the upper and lower halves of real images, on two ranks.

Run it with `python -m paddle_ext.examples.two_towers`.
"""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from paddle_ext.examples import data
from paddle_ext.nn import ContrastiveLoss
from paddle_ext.optimizer import BinaryAdamW

RANKS, PAIRS_A_RANK, CANDIDATES = 2, 128, 360
HIDDEN, WIDTH = 256, 32


class TwoTowers(nn.Layer):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.towers = nn.LayerList(
            nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))
            for _ in range(2)
        )
        start = nn.initializer.Constant(math.log(1 / 0.07))
        self.log_scale = self.create_parameter([1], default_initializer=start)

    def forward(self, images: paddle.Tensor) -> list[paddle.Tensor]:
        halves = images.flatten(1).chunk(2, axis=1)
        features = (tower(half) for tower, half in zip(self.towers, halves, strict=True))
        return [*map(nn.functional.normalize, features), self.log_scale.exp().clip(max=100)]


class Trainer:
    def __init__(self, images: Any, steps: int) -> None:
        paddle.seed(0)
        self.model, self._images = TwoTowers(images[0].size // 2), images
        self._schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.003, steps)
        self._optimizer = BinaryAdamW(self._schedule, parameters=self.model.parameters())
        self._criterion, self._rng = ContrastiveLoss(), np.random.default_rng(0)

    def step(self) -> float:
        # Drawn together, so that no pair is its own negative on another rank.
        rows = self._rng.choice(len(self._images), (dist.get_world_size(), PAIRS_A_RANK), False)
        loss = self._criterion(*self.model(paddle.to_tensor(self._images[rows[dist.get_rank()]])))
        loss.backward()
        self._optimizer.step()
        self._optimizer.clear_grad()
        self._schedule.step()
        return loss.item()

    @paddle.no_grad()
    def recall(self, images: Any, among: int) -> float:
        """How often a half's match is among the nearest of the other halves, in both directions."""
        upper, lower, _ = self.model(paddle.to_tensor(images[:CANDIDATES]))
        similarity = (upper @ lower.T).numpy()
        places = [(x >= x.diagonal()).sum(axis=0) for x in (similarity, similarity.T)]
        return float(np.mean(np.array(places) <= among))


def _rank(train: Any, test: Any, steps: int) -> None:
    paddle.set_device("cpu")
    dist.init_parallel_env()
    trainer, count = Trainer(train, steps), min(len(test), CANDIDATES)
    for step in range(1, steps + 1):
        loss = trainer.step()
        if dist.get_rank() == 0 and step % -(-steps // 5) == 0:
            print(f"step {step:5}/{steps}  loss {loss:.4f}", flush=True)
    for among in (1, 10) if dist.get_rank() == 0 else ():
        found = trainer.recall(test, among)
        print(f"recall@{among} among {count} test images: {found:.1%} (chance {among / count:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder (default: digits)")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    try:
        train, test = data.load(args.data)
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    if args.steps < 1 or len(train.pixels) < RANKS * PAIRS_A_RANK:
        parser.error(
            f"It needs a step and {RANKS * PAIRS_A_RANK} training images, but --steps is "
            f"{args.steps} and there are {len(train.pixels)}."
        )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    arguments = train.pixels, test.pixels, args.steps
    dist.spawn(_rank, arguments, RANKS, backend="gloo", ips="127.0.0.1")


if __name__ == "__main__":
    main()
