"""One training run, as each rank takes part in it."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_ext.optimizer
from benchmarks import fleet_on_cpu
from benchmarks.convergence import baselines
from benchmarks.convergence.replay import Replay
from benchmarks.convergence.tasks import TASKS, Examples, Task
from paddle_ext._paddle.fleet import is_sharded
from paddle_ext.distributed import compress

# The method that takes no step.
UNTRAINED = "untrained"
# They shorten a step, and change no method more than another.
FASTER = {
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "OPENBLAS_NUM_THREADS": "1",
    "FLAGS_use_stride_kernel": "0",
}
# At 1 bit, and loads its own checkpoint so often, which drops the residuals as a restart does.
RESUMED, _RESUMES_EVERY = "resumed", 50
# At 1 bit, with all its ranks in one process.
REPLAYED = "replayed"
# 1 bit is left to the default, so that the runs show what its rules cost.
_BITS = {RESUMED: None, "1bit": None, "2bit": 2, "4bit": 4}
_BASELINES = {
    "sign": baselines.SignFeedback,
    "onebit_adam": baselines.OneBitAdam,
    "powersgd": baselines.PowerSgd,
    "local_moments": baselines.LocalMoments,
}


class Run(NamedTuple):
    task: str
    method: str
    ranks: int
    seed: int

    @property
    def processes(self) -> int:
        return 1 if self.method == REPLAYED else self.ranks


def join() -> None:
    dist.init_parallel_env()


def batches(run: Run, task: Task, targets: Any) -> Any:
    """This rank's examples for every step. They depend on the seed, and not on the method. Unless
    the shards are skewed, a step's examples are the same at any number of ranks."""
    rng, rank = np.random.default_rng(run.seed), dist.get_rank()
    pool, batch = np.arange(len(targets)), task.batch
    if task.skewed:
        pool = np.array_split(np.argsort(targets, kind="stable"), run.ranks)[rank]
        batch //= run.ranks
    epochs = [rng.permutation(pool) for _ in range(-(-task.steps * batch // len(pool)))]
    rows = np.concatenate(epochs)[: task.steps * batch].reshape(task.steps, batch)
    return rows if task.skewed else np.array_split(rows, run.processes, axis=1)[rank]


def _optimizer(method: str, task: Task, schedule: Any, params: list[Any]) -> Any:
    if method in _BASELINES:
        return _BASELINES[method](params, schedule, task)
    make = getattr(paddle.optimizer, task.optimizer)
    if method == "sharded":
        make = functools.partial(paddle_ext.optimizer.BinaryAdamW, shard_moments=True)
    if method == REPLAYED:
        return paddle_ext.optimizer.AdamW(schedule, parameters=params, **task.options)
    if task.options.get("multi_precision"):
        # Stock's has no half types on a CPU.
        make = paddle_ext.optimizer.AdamW
    clip = task.clip_norm and paddle.nn.ClipGradByGlobalNorm(task.clip_norm)
    return make(schedule, parameters=params, grad_clip=clip, **task.options)


def _loss(logits: Any, targets: Any) -> Any:
    return paddle.nn.functional.cross_entropy(
        logits.reshape([-1, logits.shape[-1]]), paddle.to_tensor(targets.reshape(-1))
    )


def own_parts(count: int) -> list[tuple[Any, float]]:
    """This rank's batches of so many held-out examples, and each one's share of them."""
    own = np.arange(dist.get_rank(), count, dist.get_world_size())
    return [(rows, len(rows) / count) for rows in np.array_split(own, -(-len(own) // 50))]


def schedule_of(task: Task) -> Any:
    warm_up = task.steps // 10
    decay = paddle.optimizer.lr.CosineAnnealingDecay(task.peak_rate, task.steps - warm_up)
    later = decay if task.decays else task.peak_rate
    return paddle.optimizer.lr.LinearWarmup(later, warm_up, 0.0, task.peak_rate)


@paddle.no_grad()
def _evaluate(model: Any, test: Examples) -> dict[str, float]:
    """This rank's part of the means."""
    model.eval()
    inputs, targets = test
    sums = {"loss": 0.0, "accuracy": 0.0}
    for rows, share in own_parts(len(targets)):
        logits = model(paddle.to_tensor(inputs[rows]))
        sums["loss"] += share * _loss(logits, targets[rows]).item()
        sums["accuracy"] += share * 100 * np.mean(logits.numpy().argmax(-1) == targets[rows])
    model.train()
    return sums


def train(run: Run, bytes_on_wire: Callable[[], int] = int) -> dict[str, Any]:
    """The timeline has the seconds of training, their bytes on the wire and this rank's part of the
    held-out loss, at each evaluation."""
    task, began = TASKS[run.task], time.perf_counter()
    (inputs, targets), test = task.load()
    paddle.seed(run.seed)
    model = task.build()
    if run.method == UNTRAINED:
        return _evaluate(model, test) | {"timeline": [], "seconds": time.perf_counter() - began}
    params = [param for param in model.parameters() if not param.stop_gradient]
    schedule = schedule_of(task)
    # Under compress, DataParallel changes only the time.
    if (run.method == "dense" or task.evaluated_every) and not is_sharded():
        model = paddle.DataParallel(model)
    optimizer = sender = _optimizer(run.method, task, schedule, params)

    def loss_of(rows: Any) -> Any:
        # The ranks' parts of a batch may differ by one example.
        weight = len(rows) * run.ranks / task.batch
        return weight * _loss(model(paddle.to_tensor(inputs[rows])), targets[rows])

    seconds, on_wire = 0.0, 0
    timeline = [(seconds, on_wire, _evaluate(model, test)["loss"])] if task.evaluated_every else []
    with contextlib.ExitStack() as stack:
        if is_sharded():
            optimizer = stack.enter_context(fleet_on_cpu.split_params(model, optimizer))
        if run.method in _BITS:
            sender = stack.enter_context(compress(model, optimizer, bits=_BITS[run.method]))
        if run.method == REPLAYED:
            sender = Replay(optimizer, run.ranks, task.clip_norm or np.inf)
        for step, examples in enumerate(batches(run, task, targets), 1):
            start, before = time.perf_counter(), bytes_on_wire()
            if run.method == REPLAYED:
                sender.step(map(loss_of, np.array_split(examples, run.ranks)))
            else:
                loss_of(examples).backward()
                optimizer.step()
            optimizer.clear_grad() if is_sharded() else model.clear_gradients(set_to_zero=False)
            schedule.step()
            on_wire += bytes_on_wire() - before
            seconds += time.perf_counter() - start
            if run.method == RESUMED and step % _RESUMES_EVERY == 0:
                optimizer.set_state_dict(optimizer.state_dict())
            if task.evaluated_every and step % task.evaluated_every == 0:
                timeline.append((seconds, on_wire, _evaluate(model, test)["loss"]))
                if run.processes > 1:
                    dist.barrier()

    payload = 4 * sum(int(param.size) for param in params)
    dense = task.steps * baselines.ring_bytes(payload, run.ranks)
    saving = 1 if run.method == "dense" else dense / getattr(sender, "stats", sender).bytes_sent
    result = {
        "payload": payload,
        "saving": saving,
        "timeline": timeline,
        "seconds": time.perf_counter() - began,
    }
    return _evaluate(model, test) | result


def joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """One result of the ranks' own. The bytes are the first rank's."""
    result = parts[0] | {
        key: sum(part.get(key, 0) for part in parts) for key in ("loss", "accuracy")
    }
    seconds, on_wire, losses = (
        np.array([part["timeline"] for part in parts]).reshape(len(parts), -1, 3).T
    )
    timeline = {
        "seconds": seconds.max(axis=1),
        "bytes": on_wire[:, 0],
        "losses": losses.sum(axis=1),
    }
    return result | {"timeline": {name: values.tolist() for name, values in timeline.items()}}
