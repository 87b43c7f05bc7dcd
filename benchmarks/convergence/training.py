"""One training run, as each rank takes part in it."""

import time
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_ext.optimizer
from benchmarks.convergence import baselines
from benchmarks.convergence.tasks import TASKS, Examples, Task

CURVE_POINTS = 40
_BASELINES = {
    "sign": baselines.SignFeedback,
    "onebit_adam": baselines.OneBitAdam,
    "local_moments": baselines.LocalMoments,
}


class Run(NamedTuple):
    task: str
    # "mixed", or "skewed": each rank has only the examples of its own few labels.
    shards: str
    method: str
    seed: int


def join() -> None:
    dist.init_parallel_env()


def _batches(run: Run, task: Task, targets: Any) -> Any:
    """This rank's rows for every step. They depend on the seed, and not on the method."""
    rng, world = np.random.default_rng(run.seed), dist.get_world_size()
    rows = rng.permutation(len(targets))
    if run.shards == "skewed":
        rows = rows[np.argsort(targets[rows], kind="stable")]
    shard = np.array_split(rows, world)[dist.get_rank()]
    needed = task.steps * (task.batch // world)
    epochs = [rng.permutation(shard) for _ in range(-(-needed // len(shard)))]
    return np.concatenate(epochs)[:needed].reshape(task.steps, -1)


def _optimizer(method: str, task: Task, schedule: Any, params: list[Any]) -> Any:
    if method in _BASELINES:
        return _BASELINES[method](params, schedule, task)
    if method == "dense":
        make = paddle.optimizer.AdamW if task.adamw else paddle.optimizer.Momentum
    else:
        make = getattr(paddle_ext.optimizer, method.title() + ("AdamW" if task.adamw else "SGD"))
    clip = paddle.nn.ClipGradByGlobalNorm(baselines.CLIP_NORM) if task.adamw else None
    return make(schedule, parameters=params, weight_decay=task.weight_decay, grad_clip=clip)


def _loss(logits: Any, targets: Any) -> Any:
    return paddle.nn.functional.cross_entropy(
        logits.reshape([-1, logits.shape[-1]]), paddle.to_tensor(targets.reshape(-1))
    )


@paddle.no_grad()
def _evaluate(model: Any, test: Examples) -> dict[str, float]:
    """This rank's part of the means."""
    model.eval()
    inputs, targets = test
    own = np.arange(dist.get_rank(), len(targets), dist.get_world_size())
    sums = {"loss": 0.0, "accuracy": 0.0}
    for rows in np.array_split(own, -(-len(own) // 50)):
        logits, share = model(paddle.to_tensor(inputs[rows])), len(rows) / len(targets)
        sums["loss"] += share * _loss(logits, targets[rows]).item()
        sums["accuracy"] += share * 100 * np.mean(logits.numpy().argmax(-1) == targets[rows])
    return sums


def train(run: Run) -> dict[str, Any]:
    task, began = TASKS[run.task], time.perf_counter()
    (inputs, targets), test = task.load()
    paddle.seed(run.seed)
    model = task.build()
    params = [param for param in model.parameters() if not param.stop_gradient]
    warm_up = task.steps // 10
    decay = paddle.optimizer.lr.CosineAnnealingDecay(task.peak_rate, task.steps - warm_up)
    schedule = paddle.optimizer.lr.LinearWarmup(decay, warm_up, 0.0, task.peak_rate)
    if run.method == "dense":
        model = paddle.DataParallel(model)
    optimizer = _optimizer(run.method, task, schedule, params)

    losses = []
    for rows in _batches(run, task, targets):
        loss = _loss(model(paddle.to_tensor(inputs[rows])), targets[rows])
        loss.backward()
        optimizer.step()
        model.clear_gradients(set_to_zero=False)
        schedule.step()
        losses.append(loss.item())

    if run.method == "dense":
        sent = task.steps * baselines.ring_bytes(4 * sum(int(param.size) for param in params))
    else:
        sent = getattr(optimizer, "stats", optimizer).bytes_sent
    curve = [float(part.mean()) for part in np.array_split(np.array(losses), CURVE_POINTS)]
    result = {"bytes": sent, "curve": curve, "seconds": time.perf_counter() - began}
    return _evaluate(model, test) | result
