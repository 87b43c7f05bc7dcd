"""Checks that need several ranks. Each is collective."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import nn, optimizer
from paddle_ext._commands.self_test.replay import (
    STEPS,
    Check,
    in_a_program,
    parameters,
    randoms,
    replay,
)
from paddle_ext._paddle import versions
from paddle_ext.distributed import compress
from paddle_ext.distributed._comm.consistency import checksum
from paddle_ext.distributed._comm.groups import open_channel
from paddle_ext.distributed._hooks.hook import open_hooks
from paddle_ext.distributed._options import overlap_setting

_WIDTH, _BUCKET_NUMEL = 64, 2**12
_TRAINING_STEPS = 30


def _loses_nothing(make: Any, ranks_per_node: int) -> bool:
    """What has arrived, and what the residuals still owe, must add up to the mean gradients."""
    params = parameters()
    trainer = make(1.0, 0.0, params, ranks_per_node=ranks_per_node, bucket_numel=2**16)
    values = replay(trainer, params, dist.get_rank())
    owed = [
        np.array(x) for key, x in trainer.consolidated_state_dict().items() if "residual" in key
    ]
    found = np.concatenate(owed, None) - np.concatenate(values, None)
    seeds = itertools.product(range(STEPS), range(dist.get_world_size()))
    wanted = sum(np.concatenate(randoms(*seed), None) for seed in seeds) / dist.get_world_size()
    return bool(np.allclose(found, wanted, 0, 1e-4))


def _loses_nothing_in_a_program(make: Any, ranks_per_node: int) -> bool:
    with in_a_program():
        return _loses_nothing(make, ranks_per_node)


def _shares_the_loss() -> bool:
    """The ranks' loss and gradients must be those of one rank that has the whole batch."""
    world, rank = dist.get_world_size(), dist.get_rank()
    whole = np.random.default_rng(0).standard_normal((2, 3 * world + 1, 16))
    results = []
    for gather in (True, False):
        image, text = (paddle.to_tensor(x, stop_gradient=False) for x in whole)
        own = slice(3 * rank + (rank > 0), 3 * rank + 4)
        part = own if gather else slice(None)
        loss = nn.contrastive_loss(image[part], text[part], 0.3, gather=gather)
        loss.backward()
        grads = np.append(image.grad.numpy()[own], text.grad.numpy()[own])
        results.append(np.append(grads / (world if gather else 1), loss.item()))
    return bool(np.allclose(results[0], results[1]))


class _Trained(NamedTuple):
    # How far the loss on held-out examples has fallen.
    gain: float
    checksums: list[int]
    has_overlapped: bool


def _train(steps: int, ranks_per_node: int | None, wrapped: bool = True) -> _Trained:
    """Learns a random linear map. Without `ranks_per_node`, the gradients travel densely."""
    paddle.seed(0)
    layers = [(paddle.nn.Linear(_WIDTH, _WIDTH), paddle.nn.Tanh()) for _ in range(3)]
    bare = paddle.nn.Sequential(*list(itertools.chain(*layers))[:-1])
    model = paddle.DataParallel(bare) if wrapped else bare
    # With a clip, the gradients are shown and turned back also without the wrapper.
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    adamw = paddle.optimizer.AdamW(0.003, parameters=model.parameters(), grad_clip=clip)
    teacher = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32) / 16

    def loss_on(*seed: int) -> Any:
        x = np.random.default_rng(seed).standard_normal((64, _WIDTH), np.float32)
        return (model(paddle.to_tensor(x)) - paddle.to_tensor(x @ teacher)).square().mean()

    held_out = paddle.no_grad()(lambda: loss_on(1).item())
    first = held_out()
    exchange = ranks_per_node and compress(
        model, adamw, ranks_per_node=ranks_per_node, bucket_numel=_BUCKET_NUMEL
    )
    for step in range(steps):
        loss_on(2, step, dist.get_rank()).backward()
        adamw.step()
        adamw.clear_grad()
    has_overlapped = bool(exchange and open_hooks[-1].exchange.overlap.mesh)
    if exchange:
        exchange.close()
    return _Trained(first - held_out(), list(map(checksum, bare.parameters())), has_overlapped)


def _overlap_changes_no_bit(ranks_per_node: int) -> bool:
    """Only under DataParallel is there overlap."""
    early, late = (_train(6, ranks_per_node, wrapped) for wrapped in (True, False))
    return early.has_overlapped and early.checksums == late.checksums


def _trains_like_dense(ranks_per_node: int) -> bool:
    dense, compressed = (_train(_TRAINING_STEPS, one) for one in (None, ranks_per_node))
    by_rank = open_channel(dist.get_group(0)).gather_json(compressed.checksums)
    return compressed.gain > 0.9 * dense.gain > 0 and all(x == by_rank[0] for x in by_rank)


def _checks_of(levels: str, per_node: int) -> Iterator[Check]:
    bind = functools.partial
    for make in (optimizer.BinarySGD, optimizer.TernarySGD):
        yield f"{make.__name__}, {levels}", bind(_loses_nothing, make, per_node)
        in_pir = bind(_loses_nothing_in_a_program, make, per_node)
        yield f"{make.__name__}, {levels}, PIR", in_pir if versions.HAS_PIR else "it needs Paddle 3"
    overlaps = bind(_overlap_changes_no_bit, per_node)
    yield (
        f"compress with overlap, {levels}",
        "it is off" if overlap_setting() is False else overlaps,
    )
    yield f"training against dense, {levels}", bind(_trains_like_dense, per_node)


def checks() -> Iterator[Check]:
    world = dist.get_world_size()
    yield "contrastive loss over the ranks", _shares_the_loss
    yield from _checks_of("one level", 1)
    if world > 2 and world % 2 == 0:
        yield from _checks_of("two levels", 2)
    else:
        yield "two levels", "they need an even number of ranks, from 4 on"
