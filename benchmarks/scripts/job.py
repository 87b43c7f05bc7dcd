"""What a script is given: a model, its data, and one of several ways to average the gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from sklearn.datasets import load_digits

import paddle_ext
from paddle_ext._paddle.fleet import is_sharded
from paddle_ext.distributed._hooks.hook import open_hooks
from paddle_ext.distributed._hooks.run import Automatic

DENSE, COMPRESS, RUN, CLASS = "dense", "compress", "run", "class"
_TWINS = {"Momentum": "BinarySGD", "AdamW": "BinaryAdamW"}
_HELD_OUT, _BATCH = 400, 32
# DataParallel's hooks outlive a dropped wrapper, and then crash.
_wrappers: list[Any] = []


def join() -> None:
    dist.init_parallel_env()


@functools.cache
def digits() -> tuple[Any, Any]:
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    return (data.data[order] / 16).astype("float32"), data.target[order]


@dataclass
class Job:
    way: str
    seed: int
    # Of `compress`, or of a compressed class.
    options: dict[str, Any]
    cleanup: contextlib.ExitStack
    models: list[Any] = field(default_factory=list)
    optimizers: list[Any] = field(default_factory=list)

    def mlp(self, outputs: int = 10) -> nn.Layer:
        layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(128, outputs))

    def wrap(self, network: nn.Layer, **options: Any) -> Any:
        wrap = fleet.distributed_model if is_sharded() else paddle.DataParallel
        self.models.append(wrap(network, **options))
        _wrappers.append(self.models[-1])
        return self.models[-1]

    def optimizer(self, model: Any, name: Any = "Momentum", rate: float = 0.05, **own: Any) -> Any:
        """`name` is that of one of Paddle's optimizers, or else a class."""
        own.setdefault("parameters", model.parameters())
        if self.way == CLASS:
            made = getattr(paddle_ext.optimizer, _TWINS[name])(rate, **own, **self.options)
        else:
            made = (getattr(paddle.optimizer, name) if isinstance(name, str) else name)(rate, **own)
        if self.way == COMPRESS:
            self.cleanup.enter_context(paddle_ext.distributed.compress(model, made, **self.options))
        self.optimizers.append(fleet.distributed_optimizer(made) if is_sharded() else made)
        return self.optimizers[-1]

    def start(self, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        """The MLP under DataParallel, and its optimizer."""
        model = self.wrap(self.mlp())
        return model, self.optimizer(model, *arguments, **options)

    def random(self, *key: int) -> np.random.Generator:
        """This rank's own."""
        return np.random.default_rng((self.seed, dist.get_rank(), *key))

    def loss(self, model: Any, *key: int) -> Any:
        images, labels = digits()
        chosen = self.random(*key).integers(_HELD_OUT, len(labels), _BATCH)
        logits = model(paddle.to_tensor(images[chosen]))
        return nn.functional.cross_entropy(logits, paddle.to_tensor(labels[chosen]))

    @paddle.no_grad()
    def held_out(self, model: Any) -> float:
        images, labels = (paddle.to_tensor(x[:_HELD_OUT]) for x in digits())
        return float(nn.functional.cross_entropy(model(images), labels).item())

    def stats(self) -> Any:
        if self.way == CLASS:
            return self.optimizers[-1].stats
        return open_hooks[-1].exchange.counters.stats() if open_hooks else None


@dataclass
class Result:
    figure: Any
    # Of the models that were wrapped.
    weights: list[Any]
    stats: Any


@contextlib.contextmanager
def job(way: str, seed: int = 0, **options: Any) -> Iterator[Job]:
    paddle.seed(seed)
    with contextlib.ExitStack() as cleanup:
        if way == RUN:
            cleanup.callback(
                Automatic(options.get("bits"), lambda _: None, options.get("dense", ())).close
            )
        yield Job(way, seed, options, cleanup)


def run(script: Callable[[Job], Any], way: str, seed: int = 0, options: Any = ()) -> Result:
    with job(way, seed, **dict(options)) as own:
        figure = script(own)
        weights = [param.numpy() for model in own.models for param in model.parameters()]
        return Result(figure, weights, own.stats())
