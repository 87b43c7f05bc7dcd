"""Scripts and optimizers for which 1 bit is not enough, or is enough only with a matrix's scales.
Each returns the figure that would show it."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from benchmarks.muon_stand_in import orthogonalised
from benchmarks.scripts.job import Job, digits


def has_small_features(job: Job) -> float:
    """has four inputs that are 100 times smaller and carry the label: accuracy, in %"""
    model = job.wrap(nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4)))
    optimizer = job.optimizer(model, "AdamW", 0.01)

    def examples(random: np.random.Generator, count: int) -> tuple[Any, Any]:
        x = random.standard_normal((count, 20), np.float32)
        labels = x[:, :4].argmax(axis=1)
        x[:, :4] /= 100
        return paddle.to_tensor(x), paddle.to_tensor(labels)

    for step in range(450):
        x, labels = examples(job.random(step), 256 // dist.get_world_size())
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.clear_grad()
    x, labels = examples(np.random.default_rng(0), 4000)
    with paddle.no_grad():
        return 100 * float(np.mean(model(x).numpy().argmax(axis=1) == labels.numpy()))


def _sums(job: Job, model: Any, optimizer: Any, divides: bool) -> float:
    images, labels = digits()
    for step, count in enumerate(np.random.default_rng(job.seed).choice([4, 16, 64], 150).tolist()):
        chosen = job.random(step).integers(400, len(labels), count)
        logits, wanted = model(paddle.to_tensor(images[chosen])), paddle.to_tensor(labels[chosen])
        nn.functional.cross_entropy(logits, wanted, reduction="sum").backward()
        for param in model.parameters() if divides else ():
            param.grad.detach().scale_(1 / count)
        optimizer.step()
        optimizer.clear_grad()
    return job.held_out(model)


def divides_a_sum(job: Job) -> float:
    """sums the loss over 4, 16 or 64 samples, and divides the gradients: held-out loss"""
    return _sums(job, *job.start(rate=0.02), divides=True)


def clips_a_sum(job: Job) -> float:
    """has the same sums under `ClipGradByGlobalNorm(1)`, with AdamW: held-out loss"""
    clip = nn.ClipGradByGlobalNorm(1.0)
    return _sums(job, *job.start("AdamW", 1e-3, grad_clip=clip), divides=False)


def attacks_a_weight(job: Job) -> float:
    """moves a weight along its gradient for a second pass (FGM): that pass's rise in loss"""
    (model, optimizer), rises = job.start(rate=0.02), []
    weight = model.parameters()[0]
    for step in range(60):
        (first := job.loss(model, step)).backward()
        kept, grad = weight.detach().clone(), weight.grad
        weight.set_value(kept + 0.5 * grad / grad.norm())
        (second := job.loss(model, step)).backward()
        weight.set_value(kept)
        optimizer.step()
        optimizer.clear_grad()
        rises.append((second - first).item())
    return float(np.mean(rises))


class Muon(paddle.optimizer.AdamW):
    """Moves a matrix along its momentum's singular vectors, each equally far."""

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        param, grad = param_and_grad
        if param.ndim != 2:
            return super()._append_optimize_op(block, param_and_grad)
        momentum = self._get_accumulator_master("moment1", param)
        momentum.scale_(0.95).add_(grad)
        x = orthogonalised(momentum)
        return param.detach().subtract_(self.get_lr() * 0.2 * max(param.shape) ** 0.5 * x)


def subclasses_adamw(job: Job) -> float:
    """has Muon, written as a subclass of `AdamW`: held-out loss"""
    model, optimizer = job.start(Muon, 1e-3)
    for step in range(60):
        job.loss(model, step).backward()
        optimizer.step()
        optimizer.clear_grad()
    return job.held_out(model)


def searches_with_lbfgs(job: Job) -> float:
    """has `LBFGS`, whose closure calls `fused_allreduce_gradients`: held-out loss"""
    job.models.append(model := nn.Linear(64, 10))
    optimizer = job.optimizer(model, "LBFGS", 0.5, max_iter=5)

    def closure() -> Any:
        optimizer.clear_grad()
        loss = sum(job.loss(model, part) for part in range(8)) / 8
        (loss := loss + 1e-3 * model.weight.square().sum()).backward()
        fused_allreduce_gradients(model.parameters(), None)
        return loss

    for _ in range(4):
        optimizer.step(closure)
    return job.held_out(model)


ALL = [
    *(has_small_features, divides_a_sum, clips_a_sum, attacks_a_weight),
    *(subclasses_adamw, searches_with_lbfgs),
]
