"""Scripts that do more than call `backward` and `step`. Each returns the figure that would show it
if compression got it wrong."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.nn.utils import clip_grad_norm_

from benchmarks.scripts.job import Job


def _step(optimizer: Any) -> None:
    optimizer.step()
    optimizer.clear_grad()


def _norm(model: Any) -> float:
    return float(np.linalg.norm([np.linalg.norm(p.grad.numpy()) for p in model.parameters()]))


def _flat(model: Any) -> Any:
    return np.concatenate([param.numpy() for param in model.parameters()], None)


def plain(job: Job, steps: int = 100) -> float:
    """trains plainly: held-out loss"""
    model, optimizer = job.start()
    for step in range(steps):
        job.loss(model, step).backward()
        _step(optimizer)
    return job.held_out(model)


def clips_by_hand(job: Job) -> float:
    """calls `clip_grad_norm_(params, 0.25)`: held-out loss"""
    model, optimizer = job.start()
    for step in range(100):
        job.loss(model, step).backward()
        clip_grad_norm_(model.parameters(), 0.25)
        _step(optimizer)
    return job.held_out(model)


def clips_by_value(job: Job) -> float:
    """has `ClipGradByValue(0.002)`: held-out loss"""
    model, optimizer = job.start(grad_clip=paddle.nn.ClipGradByValue(0.002))
    for step in range(100):
        job.loss(model, step).backward()
        _step(optimizer)
    return job.held_out(model)


def logs_the_norm(job: Job) -> float:
    """logs the gradient's norm, before and after the step: its mean"""
    (model, optimizer), norms = job.start(), []
    for step in range(60):
        job.loss(model, step).backward()
        norms.append(_norm(model))
        optimizer.step()
        norms.append(_norm(model))
        optimizer.clear_grad()
    return float(np.mean(norms))


def adds_a_penalty(job: Job) -> float:
    """adds its own weight decay to the gradients: the weights' norm"""
    model, optimizer = job.start()
    for step in range(100):
        job.loss(model, step).backward()
        with paddle.no_grad():
            for param in model.parameters():
                param.grad.add_(0.02 * param)
        _step(optimizer)
    return float(np.linalg.norm(_flat(model)))


def meets_a_spike(job: Job) -> float:
    """has `ClipGradByGlobalNorm(1)`, and one loss is 10⁶ times larger: worst later loss"""
    (model, optimizer), later = job.start(grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)), []
    for step in range(130):
        (job.loss(model, step) * (1e6 if (step, dist.get_rank()) == (100, 1) else 1)).backward()
        _step(optimizer)
        later += [job.held_out(model)] if step >= 100 else []
    return max(later)


def drops_batches(job: Job) -> int:
    """drops the batches whose norm is large, and four are: batches dropped"""
    (model, optimizer), dropped = job.start(), 0
    for step in range(100):
        is_bad = step in (20, 45, 46, 80) and dist.get_rank() == 0
        (job.loss(model, step) * (1000 if is_bad else 1)).backward()
        if _norm(model) > 10:
            dropped += 1
            optimizer.clear_grad()
        else:
            _step(optimizer)
    return dropped


def diverges_and_reloads(job: Job) -> float:
    """raises the rate until it diverges, then reloads model and optimizer: worst later loss"""
    (model, optimizer), later = job.start(), []
    for step in range(100):
        job.loss(model, step).backward()
        _step(optimizer)
    saved = [{k: copy.deepcopy(v) for k, v in x.state_dict().items()} for x in (model, optimizer)]
    for step in range(100, 200):
        optimizer.set_lr(optimizer.get_lr() * 1.3)
        job.loss(model, step).backward()
        _step(optimizer)
        if not job.held_out(model) < 50:
            break
    model.set_state_dict(saved[0])
    optimizer.set_state_dict(saved[1])
    optimizer.set_lr(0.05)
    for step in range(200, 230):
        job.loss(model, step).backward()
        _step(optimizer)
        later.append(job.held_out(model))
    return max(later)


def combines_two_passes(job: Job) -> float:
    """makes two passes, copies each gradient, and assigns their mean: held-out loss"""
    model, optimizer = job.start()
    for step in range(60):
        copies = []
        for part in range(2):
            job.loss(model, step, part).backward()
            copies.append([param.grad.clone() for param in model.parameters()])
            optimizer.clear_grad()
        for param, first, second in zip(model.parameters(), *copies, strict=True):
            param.grad = (first + second) / 2
        _step(optimizer)
    return job.held_out(model)


def adds_a_negligible_pass(job: Job) -> float:
    """adds a negligible second backward pass in most steps, under AdamW: distance moved"""
    model, optimizer = job.start("AdamW", 1e-3)
    start = _flat(model)
    for step in range(100):
        job.loss(model, step).backward()
        if step % 3:
            (1e-9 * job.loss(model, step, 1)).backward()
        _step(optimizer)
    return float(np.linalg.norm(_flat(model) - start))


def accumulates_unevenly(job: Job) -> float:
    """accumulates 1 to 4 passes without `no_sync`, and then clips: held-out loss"""
    model, optimizer = job.start()
    for step, passes in enumerate(np.random.default_rng(job.seed).integers(1, 5, 60).tolist()):
        for part in range(passes):
            (job.loss(model, step, part) / passes).backward()
        clip_grad_norm_(model.parameters(), 0.5)
        _step(optimizer)
    return job.held_out(model)


def prunes(job: Job, at: int = 0, name: str = "Momentum") -> float:
    """prunes 70% of a matrix, with a gradient hook: share of zeros at the end"""
    model, optimizer = job.start(name, **({"momentum": 0.0} if at else {}))
    weight = model.parameters()[2]
    for step in range(40):
        if step == at:
            size = weight.detach().abs()
            mask = (size > float(np.quantile(size.numpy(), 0.7))).astype("float32")
            weight.set_value(weight.detach() * mask)
            weight.register_hook(mask.multiply)
        job.loss(model, step).backward()
        _step(optimizer)
    return float(np.mean(weight.numpy() == 0))


def fits_least_squares(job: Job, rate: float = 0.7, steps: int = 200) -> float:
    """fits least squares, 64 → 16, with plain SGD at 0.7: mean of the last 20 losses"""
    model, losses = job.wrap(paddle.nn.Linear(64, 16)), []
    optimizer = job.optimizer(model, "SGD", rate)
    truth = np.random.default_rng(job.seed).standard_normal((64, 16))
    for step in range(steps):
        x, noise = (job.random(step, n).standard_normal((128, n)) for n in (64, 16))
        x, y = (paddle.to_tensor(one, "float32") for one in (x, x @ truth + 0.1 * noise))
        loss = (model(x) - y).square().sum(axis=1).mean() / 2
        loss.backward()
        _step(optimizer)
        losses.append(loss.item())
    return float(np.mean(losses[-20:]))


def repairs_nans(job: Job) -> float:
    """repairs a NaN with `nan_to_num` in every second step: held-out loss"""
    model, optimizer = job.start()
    bias = model.parameters()[1]
    for step in range(60):
        loss = job.loss(model, step)
        if step % 2 and dist.get_rank() == 1:
            loss = loss + bias[3] * float("nan")
        loss.backward()
        for param in model.parameters():
            param.grad = paddle.nan_to_num(param.grad)
        _step(optimizer)
    return job.held_out(model)


def averages_weights(job: Job) -> float:
    """takes three steps of four under `no_sync`: distance between two ranks' weights"""
    model, optimizer = job.start()
    for step in range(23):
        if step % 4 == 3:
            job.loss(model, step).backward()
        else:
            with model.no_sync():
                job.loss(model, step).backward()
        _step(optimizer)
    dist.all_gather(weights := list[Any](), paddle.to_tensor(_flat(model)))
    job.models.clear()
    return float(np.linalg.norm((weights[0] - weights[1]).numpy()))


def keeps_its_own_head(job: Job) -> float:
    """gives one optimizer a `DataParallel` backbone and its own head: distance between heads"""
    backbone, head = job.wrap(job.mlp(32)), paddle.nn.Linear(32, 10)
    head.weight.set_value(job.random().normal(0, 0.2, (32, 10)).astype("float32"))
    optimizer = job.optimizer(backbone, parameters=backbone.parameters() + head.parameters())
    for step in range(40):
        job.loss(lambda x: head(backbone(x)), step).backward()
        _step(optimizer)
    dist.all_gather(heads := list[Any](), head.weight.detach())
    return float(np.linalg.norm((heads[0] - heads[1]).numpy()))


def trains_a_gan(job: Job) -> float:
    """trains a GAN, whose generator runs once for two backward passes: distance moved"""
    layers = paddle.nn.Linear(16, 128), paddle.nn.Tanh(), paddle.nn.Linear(128, 64)
    generator, critic = job.wrap(paddle.nn.Sequential(*layers)), job.wrap(job.mlp(1))
    first, second = (job.optimizer(model, rate=0.005) for model in (generator, critic))
    start, softplus = _flat(generator), paddle.nn.functional.softplus
    for step in range(30):
        noise, real = (job.random(step, n).normal(size=(32, n)).astype("float32") for n in (16, 64))
        fake = generator(paddle.to_tensor(noise))
        second.clear_grad()
        scores = critic(paddle.concat([fake.detach(), paddle.to_tensor(real / 2 + 1)]))
        (softplus(scores[:32]) + softplus(-scores[32:])).mean().backward()
        second.step()
        softplus(-critic(fake)).mean().backward()
        _step(first)
    return float(np.linalg.norm(_flat(generator) - start))


ALL = [
    *(plain, clips_by_hand, clips_by_value, logs_the_norm, adds_a_penalty, meets_a_spike),
    *(drops_batches, diverges_and_reloads, combines_two_passes, adds_a_negligible_pass),
    *(accumulates_unevenly, prunes, fits_least_squares, repairs_nans, averages_weights),
    *(keeps_its_own_head, trains_a_gan),
]
