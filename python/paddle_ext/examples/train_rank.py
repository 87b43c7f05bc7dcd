"""One rank of `paddle-ext train`. Its argument is a folder that holds options.json."""

import json
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_ext.optimizer
from paddle_ext.distributed import compress
from paddle_ext.examples import data, models
from paddle_ext.optimizer import BinaryAdamW, BinarySGD

# Far fewer than an epoch's batches: the history of a network goes stale quickly.
_BATCH_NUM = 4
_REPORTS = 4


def _make_optimizer(name: str, options: Namespace, steps: int, model: paddle.nn.Layer) -> Any:
    # Momentum sums about ten gradients where ASGD averages them.
    peak = options.learning_rate * {"ASGD": 4, "AdamW": 0.1}.get(name, 1)
    warm_up = max(1, steps // 10)
    decay = paddle.optimizer.lr.CosineAnnealingDecay(peak, max(1, steps - warm_up))
    schedule = paddle.optimizer.lr.LinearWarmup(decay, warm_up, peak / 10, peak)
    make = getattr(
        paddle.optimizer if name in ("Momentum", "AdamW") else paddle_ext.optimizer, name
    )
    own = {"batch_num": _BATCH_NUM} if name == "ASGD" else {}
    return make(schedule, parameters=model.parameters(), weight_decay=5e-4, **own), schedule


def _batches(options: Namespace, count: int) -> list[Any]:
    """This rank's rows for every step."""
    rng, whole = np.random.default_rng(options.seed), options.ranks * options.batch_size
    order = [rng.permutation(count)[: count // whole * whole] for _ in range(options.epochs)]
    return list(np.reshape(order, (-1, options.ranks, options.batch_size))[:, dist.get_rank()])


@paddle.no_grad()
def _accuracy(model: paddle.nn.Layer, test: data.Images) -> float:
    model.eval()
    parts = np.array_split(test.pixels, -(-len(test.pixels) // 500))
    guesses = np.concatenate([model(paddle.to_tensor(part)).numpy().argmax(1) for part in parts])
    return float(np.mean(guesses == test.labels))


def _train(name: str, options: Namespace, train: data.Images, test: data.Images) -> Iterator[Any]:
    paddle.seed(options.seed)
    model = models.build(options.model, *train.pixels.shape[2:])
    if options.ranks > 1:
        model = paddle.DataParallel(model)
    batches = _batches(options, len(train.labels))
    optimizer, schedule = _make_optimizer(name.partition("+")[0], options, len(batches), model)
    sender = None
    if name.endswith("+compress"):
        sender = compress(model, optimizer)
    elif isinstance(optimizer, BinarySGD | BinaryAdamW):
        sender = optimizer

    losses, times = [], []
    for step, rows in enumerate(batches, 1):
        start = time.perf_counter()
        logits = model(paddle.to_tensor(train.pixels[rows]))
        loss = paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(train.labels[rows]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        # Reading the loss waits for a GPU.
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
        if step % min(100, -(-len(batches) // _REPORTS)) == 0:
            yield {"step": step, "steps": len(batches), "loss": statistics.fmean(losses)}
            losses.clear()

    numel = sum(int(param.size) for param in model.parameters() if not param.stop_gradient)
    dense = len(batches) * 2 * (options.ranks - 1) * 4 * numel // options.ranks
    sent = sender.stats.bytes_sent if sender else dense
    yield {
        "accuracy": _accuracy(model, test),
        "bytes_sent": sent,
        "saving": dense / sent if sent else 1.0,
        "step_ms": statistics.median(times) * 1e3,
    }


def main(folder: Path) -> None:
    options = Namespace(**json.loads((folder / "options.json").read_text()))
    paddle.set_device(options.device)
    if options.ranks > 1:
        dist.init_parallel_env()
    train, test = data.load(options.data and Path(options.data))
    with (folder / "events").open("a") as events:
        for name in options.optimizer:
            for event in _train(name, options, train, test):
                if dist.get_rank() == 0:
                    print(json.dumps({"optimizer": name} | event), file=events, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
