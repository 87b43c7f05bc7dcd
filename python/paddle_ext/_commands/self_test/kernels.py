"""Runs every op on the CPU and on a GPU, and compares the values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import _ops, nn, optimizer
from paddle_ext._commands.self_test.replay import (
    SHAPES,
    Check,
    in_a_program,
    parameters,
    randoms,
    replay,
)
from paddle_ext._paddle import storage, versions
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.process_groups import Group
from paddle_ext.distributed._core import sketch
from paddle_ext.distributed._core.codec import BINARY, BLOCK, BY_BITS, DENSE, Codec, blocks_of
from paddle_ext.distributed._core.masks import words_of

_TOLERANCES = {"float32": 1e-5, "float64": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
# The devices sum in other orders, so a block's scale may round the other way, and a few of its
# signs follow. That is rare, and changes the block by a small share of its norm.
_ROUNDED_APART, _LARGEST_SHARE = 4, 0.3


class _Case(NamedTuple):
    name: str
    run: Callable[[], list[Array]]
    tolerance: float = 1e-5
    is_encoded: bool = False


def _train(make: Callable[..., Any], dtype: str = "float32", compress: bool = True) -> list[Array]:
    params = parameters(dtype)
    groups = [{"params": params, "compress": compress}]
    return replay(make(0.1, parameters=groups, weight_decay=0.1), params, 0)


def _train_in_a_program(make: Callable[..., Any]) -> list[Array]:
    with in_a_program():
        return _train(make)


def _average(codec: Codec) -> list[Array]:
    """The stages that one process's optimizer never has: of three sources, into a gradient."""

    def state(numel: int) -> list[Any] | None:
        return None if codec == DENSE else [paddle.zeros([numel])]

    def room() -> Any:
        return storage.scratch([1, blocks_of(numel), codec.packet_bytes], "uint8")

    (numel,) = SHAPES[0]
    common: dict[str, Any] = {
        "step": [paddle.zeros([1], "int64")],
        "first_slot": [0],
        "bits": codec.bits,
    }
    grads = [paddle.to_tensor(randoms(source)[0] / 7**source) for source in range(3)]
    sent = [_ops.encode_(grad=[g], residual=state(numel), packets=room(), **common) for g in grads]
    common |= {"numel": [numel], "first_shard": 0, "world_size": 1}
    received = paddle.to_tensor(np.concatenate([packets.numpy() for packets, _ in sent]))
    residual = state(BLOCK * blocks_of(numel))
    packets, _ = _ops.reduce_(received=received, packets=room(), residual=residual, **common)
    _ops.decode_(packets=packets, grad=grads[:1], reduced=True, **common)
    moment2, halves = paddle.ones([numel]), paddle.full([1], 0.5)
    _ops.rescale_(
        x=grads[:1],
        moment2=[moment2],
        param=grads[1:2],
        factor=halves,
        root=halves,
        gain=0.5,
        weight_decay=0.1,
    )
    return [grads[0].numpy(), moment2.numpy()]


def _tokens(shape: tuple[int, int]) -> list[Array]:
    """A vocabulary matrix's rho, from packets that both devices decode to the same bits."""
    numel, tokens = shape[0] * shape[1], max(shape)
    random = np.random.default_rng(0)
    grad = paddle.to_tensor(random.standard_normal(shape, np.float32))
    sent = random.integers(60, 64, [1, blocks_of(numel), BINARY.packet_bytes], np.uint8)
    side_info = storage.scratch([128 + sum(shape) + tokens], "uint8")
    common: dict[str, Any] = {"step": [paddle.zeros([1], "int64")], "side_info": side_info}
    common |= {"columns": shape[1:], "unit_offset": [128]}
    common |= {"first_slot": [0], "index": [0], "first_token": [0]}
    _ops.measure_(grad=[grad], workspace=paddle.zeros([numel]), **common)
    common |= {"numel": [numel], "token_squares": (roots := paddle.zeros([tokens]))}
    whole: dict[str, Any] = {"first_shard": 0, "world_size": 1, "bits": 1}
    room = paddle.zeros([numel], "float64")
    _ops.decode_(packets=paddle.to_tensor(sent), workspace=room, **whole, **common)
    _ops.token_rho_(true_norm=roots.sum().sqrt().reshape([1]) / 2, **common)
    moment2 = paddle.ones(shape)
    _ops.rescale_(x=[grad], moment2=[moment2], factor=roots, root=roots, first_token=[0], gain=0.5)
    return [roots.numpy(), moment2.numpy()]


def _zeros() -> list[Array]:
    grads = list(map(paddle.to_tensor, randoms(0)))
    marks = [storage.scratch([words_of(int(grad.size))], "int32") for grad in grads]
    counts = storage.scratch([len(grads), 2], "int64")
    _ops.mark_nonzero_(x=grads, marks=marks, counts=counts)
    kept = [paddle.ones_like(grad) for grad in grads]
    _ops.keep_marked_(x=kept, marks=marks)
    return [counts.numpy(), sketch.of(grads) / 100, *(one.numpy() for one in kept)]


def _masked_mean() -> list[Array]:
    """One pass adds to a mask as it sketches, and another decodes, masks and sketches."""
    values = randoms(0)[0]
    grad, (numel,) = paddle.to_tensor(values * (values > 0)), values.shape
    marks, counts = [storage.scratch([words_of(numel)], "int32")], storage.scratch([1, 2], "int64")
    before, after = sketch.table([grad], marks=marks, counts=counts), paddle.zeros([1, sketch.SUMS])
    common: dict[str, Any] = {"step": [paddle.zeros([1], "int64")], "first_slot": [0], "bits": 32}
    room = storage.scratch([1, blocks_of(numel), DENSE.packet_bytes], "uint8")
    _ops.encode_(grad=[paddle.ones_like(grad)], packets=room, **common)
    common |= {"numel": [numel], "first_shard": 0, "world_size": 1, "index": [0]}
    workspace = paddle.zeros([numel], "float64")
    _ops.decode_(packets=room, grad=[grad], marks=marks, sums=after, workspace=workspace, **common)
    return [counts.numpy(), before.numpy() / 100, after.numpy() / 100, grad.numpy()]


def _momentum() -> list[Array]:
    params, grads, velocities = (list(map(paddle.to_tensor, randoms(seed))) for seed in range(3))
    rate = paddle.full([1], 0.1)
    _ops.momentum_(param=params, grad=grads, velocity=velocities, learning_rate=rate, momentum=0.9)
    return [tensor.numpy() for tensor in params + velocities]


def _follow() -> list[Array]:
    """A replica follows a sharded job's exact weights."""
    exact, replica = (paddle.to_tensor(randoms(seed)[0]) for seed in range(2))
    gap, step = paddle.zeros_like(exact, "bfloat16"), paddle.zeros([1], "int64")
    common: dict[str, Any] = {"step": [step], "first_slot": [0], "bits": 1}
    _ops.difference_(x=[exact], y=[replica], gap=[gap])
    room = storage.scratch([1, blocks_of(exact.size), BINARY.packet_bytes], "uint8")
    _ops.encode_(grad=[gap], packets=room, **common)
    common |= {"numel": [exact.size], "first_shard": 0, "world_size": 1}
    _ops.decode_(packets=room, grad=[replica], keep=1.0, **common)
    return [replica.numpy()]


def _combine() -> list[Array]:
    received = np.random.default_rng(0).integers(40, 120, 3000, np.uint8)
    room = storage.scratch([1000], "uint8")
    _ops.combine_(received=paddle.to_tensor(received), side_info=room, sketch_bytes=256)
    return [room.numpy()]


def _pinned(tensor: Tensor) -> Tensor:
    """Where a DataLoader would put it."""
    return tensor.pin_memory() if tensor.place.is_gpu_place() else tensor


def _skip(place: Callable[[Tensor], Tensor] = paddle.clone) -> list[Array]:
    found, counters = paddle.zeros([1], "bool"), paddle.zeros([3], "int64")
    for value in (1.0, np.inf):
        _ops.check_range_(grad=[place(paddle.to_tensor([0.0, value]))], found=found, limit=2)
        _ops.count_step_(counters=counters, skip_update=place(found), warn_every=0)
    return [counters.numpy()]


def _summarise() -> list[Array]:
    x, table = list(map(paddle.to_tensor, randoms(0))), paddle.zeros([len(SHAPES), 8], "float64")
    _ops.summarise_(x=x, table=table, bounds=paddle.to_tensor([-1.0, 0.0]), row=range(len(x)))
    return [table.numpy()]


def _loss(image: Tensor, text: Tensor) -> Tensor:
    return nn.contrastive_loss(image, text, 10.0, gather=False)


def _contrast(place: Callable[[Tensor], Tensor], converted: bool = False) -> list[Array]:
    image, text = (place(paddle.to_tensor(randoms(i)[1] / 10)) for i in range(2))
    image.stop_gradient = text.stop_gradient = False
    # On a GPU, to_static compiles with CINN.
    loss = (paddle.jit.to_static(_loss, full_graph=True) if converted else _loss)(image, text)
    loss.backward()
    return [loss.numpy(), 100 * image.grad.numpy(), 100 * text.grad.numpy()]


def _optimizers() -> dict[str, Callable[..., Any]]:
    classes = {name: getattr(optimizer, name) for name in optimizer.__all__ if name != "TrinarySGD"}
    classes["ASGD"] = functools.partial(optimizer.ASGD, batch_num=2)
    classes["ASGD, int8 history"] = functools.partial(classes["ASGD"], history_dtype="int8")
    # Under the launcher they would otherwise exchange with all ranks.
    alone = Group(0, -1, [dist.get_rank()])
    for name in ("BinarySGD", "TernarySGD"):
        classes[name] = functools.partial(classes[name], group=alone)
    for name in ("BinaryAdamW", "TernaryAdamW"):
        # A first direction of all ±1 would rotate to exact zeros, whose signs are toss-ups.
        classes[name] = functools.partial(classes[name], group=alone, epsilon=0.3)
    classes["BinaryAdamW, sharded"] = functools.partial(classes["BinaryAdamW"], shard_moments=True)
    return classes


def _cases() -> Iterator[_Case]:
    classes, bind = _optimizers(), functools.partial
    for (name, make), (dtype, tolerance) in itertools.product(classes.items(), _TOLERANCES.items()):
        yield _Case(f"{name}, {dtype}", bind(_train, make, dtype), tolerance, "ary" in name)
    for name in ("BinarySGD", "BinaryAdamW"):
        yield _Case(f"{name}, uncompressed", bind(_train, classes[name], compress=False))
    for name in ("ASGD", "AdamW", "BinaryAdamW") if versions.HAS_PIR else ():
        yield _Case(f"{name}, PIR", bind(_train_in_a_program, classes[name]), 1e-5, "ary" in name)
    for codec in BY_BITS.values():
        yield _Case(f"the {codec.name} mean", bind(_average, codec), is_encoded=codec != DENSE)
    for axis, shape in (("rows", (300, 260)), ("columns", (70, 300))):
        yield _Case(f"a vocabulary in {axis}", bind(_tokens, shape), 1e-4)
    yield _Case("a sharded job's weights", _follow, is_encoded=True)
    yield _Case("masks and sketches", _zeros)
    yield _Case("a masked mean", _masked_mean)
    yield _Case("Momentum", _momentum)
    yield _Case("the ranks' sketches and scales", _combine, 0)
    # The tolerance allows for TF32 matrix products.
    yield _Case("contrastive loss", bind(_contrast, paddle.clone), 2e-3)
    yield _Case("contrastive loss, pinned", bind(_contrast, _pinned), 2e-3)
    if versions.HAS_PIR:
        yield _Case("contrastive loss, to_static", bind(_contrast, paddle.clone, True), 2e-3)
    yield _Case("statistics", _summarise, 1e-9)
    yield _Case("finding and counting bad steps", _skip, 0)
    yield _Case("finding and counting bad steps, pinned", bind(_skip, _pinned), 0)


def _in_blocks(arrays: list[Array]) -> Array:
    flat = (np.ravel(array).astype(np.float64) for array in arrays)
    return np.concatenate([np.pad(x, (0, -x.size % BLOCK)) for x in flat]).reshape(-1, BLOCK)


def _agrees(case: _Case, device: str) -> bool:
    before, results = paddle.get_device(), []
    try:
        for place in ("cpu", device):
            paddle.set_device(place)
            results.append(_in_blocks(case.run()))
    finally:
        paddle.set_device(before)
    wanted, found = results
    apart = ~np.isclose(found, wanted, case.tolerance, case.tolerance).all(axis=1)
    errors, norms = (np.linalg.norm(x[apart], axis=1) for x in (found - wanted, wanted))
    is_rare = apart.sum() <= _ROUNDED_APART * case.is_encoded
    return bool(is_rare and (errors <= _LARGEST_SHARE * norms).all())


def checks(device: str) -> Iterator[Check]:
    for case in _cases():
        yield case.name, functools.partial(_agrees, case, device)
