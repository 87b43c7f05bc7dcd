"""Checks, on the user's machine, the GPU's kernels against the CPU's, and the ranks' exchange."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import _ops, nn, optimizer
from paddle_ext._paddle import modes, versions
from paddle_ext._paddle.modes import Array
from paddle_ext.distributed.channel import open_channel
from paddle_ext.distributed.layout import CODEC_NAMES, DENSE, blocks_of, packet_bytes

# A check's name, and whether it passed.
Result = tuple[str, bool]

_SHAPES = [(30_001,), (301, 100), (64, 512), (3,)]
_STEPS = 3
_TOLERANCES = {"float32": 1e-5, "float64": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def _randoms(*seed: int) -> list[Array]:
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape, np.float32) for shape in _SHAPES]
    arrays[1][::3] = 0
    return arrays


def _parameters(dtype: str) -> list[Any]:
    zeros = paddle.nn.initializer.Constant()
    return [paddle.create_parameter(shape, dtype, default_initializer=zeros) for shape in _SHAPES]


def _train(make: Callable[..., Any], dtype: str, compress: bool) -> list[Array]:
    params = _parameters(dtype)
    trainer = make(0.1, parameters=[{"params": params, "compress": compress}], weight_decay=0.1)
    for step in range(_STEPS):
        grads = [paddle.to_tensor(grad).astype(dtype) for grad in _randoms(step)]
        trainer.apply_gradients(list(zip(params, grads, strict=True)))
    return [param.astype("float32").numpy() for param in params]


def _average(bits: int) -> list[Array]:
    """The stages that one process's optimizer never has: of three sources, into a gradient."""

    def state(numel: int) -> list[Any] | None:
        return None if bits == DENSE else [paddle.zeros([numel])]

    def room() -> Any:
        return modes.scratch([1, blocks_of(numel), packet_bytes(bits)], "uint8")

    (numel,) = _SHAPES[0]
    common: dict[str, Any] = {"step": [paddle.zeros([1], "int64")], "first_slot": [0], "bits": bits}
    grads = [paddle.to_tensor(_randoms(source)[0] / 7**source) for source in range(3)]
    sent = [_ops.encode_(grad=[g], residual=state(numel), packets=room(), **common) for g in grads]
    common |= {"numel": [numel], "first_shard": 0, "world_size": 1}
    received = paddle.to_tensor(np.concatenate([packets.numpy() for packets, _ in sent]))
    residual = state(256 * blocks_of(numel))
    packets, _ = _ops.reduce_(received=received, packets=room(), residual=residual, **common)
    _ops.decode_(packets=packets, grad=grads[:1], reduced=True, **common)
    moment2, halves = paddle.ones([numel]), paddle.full([1], 0.5)
    _ops.rescale_(x=grads[:1], moment2=[moment2], factor=halves, excess=halves)
    return [grads[0].numpy(), moment2.numpy()]


def _combine() -> list[Array]:
    received = np.random.default_rng(0).integers(40, 120, 3000, np.uint8)
    room = modes.scratch([1000], "uint8")
    _ops.combine_(received=paddle.to_tensor(received), side_info=room, sketch_bytes=256)
    return [room.numpy()]


def _skip() -> list[Array]:
    found, counters = paddle.zeros([1], "bool"), paddle.zeros([3], "int64")
    for value in (1.0, np.inf):
        _ops.check_range_(grad=[paddle.to_tensor([0.0, value])], found=found, limit=2)
        _ops.count_step_(counters=counters, skip_update=found, warn_every=0)
    return [counters.numpy()]


def _summarise() -> list[Array]:
    x, table = list(map(paddle.to_tensor, _randoms(0))), paddle.zeros([len(_SHAPES), 8], "float64")
    _ops.summarise_(x=x, table=table, bounds=paddle.to_tensor([-1.0, 0.0]), row=range(len(x)))
    return [table.numpy()]


def _contrast() -> list[Array]:
    image, text = (paddle.to_tensor(_randoms(i)[1] / 10, stop_gradient=False) for i in range(2))
    loss = nn.contrastive_loss(image, text, 10.0, gather=False)
    loss.backward()
    return [loss.numpy(), 100 * image.grad.numpy(), 100 * text.grad.numpy()]


def _cases() -> Iterator[tuple[str, Callable[[], list[Array]], float]]:
    classes = {name: getattr(optimizer, name) for name in optimizer.__all__ if name != "TrinarySGD"}
    classes["ASGD"] = functools.partial(optimizer.ASGD, batch_num=2)
    classes["ASGD, int8 history"] = functools.partial(classes["ASGD"], history_dtype="int8")
    for name in ("BinaryAdamW", "TernaryAdamW"):
        # A first direction of all ±1 would rotate to exact zeros, whose signs are toss-ups.
        classes[name] = functools.partial(classes[name], epsilon=0.3)
    classes["BinaryAdamW, sharded"] = functools.partial(classes["BinaryAdamW"], shard_moments=True)
    for (name, make), (dtype, tolerance) in itertools.product(classes.items(), _TOLERANCES.items()):
        yield f"{name}, {dtype}", functools.partial(_train, make, dtype, True), tolerance
    for name in ("BinarySGD", "BinaryAdamW"):
        yield (
            f"{name}, uncompressed",
            functools.partial(_train, classes[name], "float32", False),
            1e-5,
        )
    for bits, name in CODEC_NAMES.items():
        yield f"the {name} mean", functools.partial(_average, bits), 1e-5
    yield "the ranks' sketches and units", _combine, 0
    # The tolerance allows for TF32 matrix products.
    yield "contrastive loss", _contrast, 2e-3
    yield "statistics", _summarise, 1e-9
    yield "finding and counting bad steps", _skip, 0


def kernels(device: str) -> Iterator[Result]:
    before = paddle.get_device()
    try:
        for name, case, tolerance in _cases():
            results = []
            for place in ("cpu", device):
                paddle.set_device(place)
                results.append(case())
            # A scale may round the other way, which changes its one block from then on.
            yield (
                name,
                all(
                    np.isclose(a, b, tolerance, tolerance).mean() > 0.97
                    for a, b in zip(*results, strict=True)
                ),
            )
    finally:
        paddle.set_device(before)


def _exchange(make: Any, ranks_per_node: int) -> bool:
    """What has arrived, and what the residuals still owe, must add up to the mean gradients."""
    params = _parameters("float32")
    trainer = make(1.0, 0.0, params, ranks_per_node=ranks_per_node, bucket_numel=2**16)
    if modes.is_dynamic():
        for step in range(_STEPS):
            grads = map(paddle.to_tensor, _randoms(step, dist.get_rank()))
            trainer.apply_gradients(list(zip(params, grads, strict=True)))
    else:
        fed = [paddle.static.data(f"g{i}", shape) for i, shape in enumerate(_SHAPES)]
        trainer.apply_gradients(list(zip(params, fed, strict=True)))
        executor = paddle.static.Executor()
        executor.run(paddle.static.default_startup_program())
        for step in range(_STEPS):
            executor.run(feed={f"g{i}": g for i, g in enumerate(_randoms(step, dist.get_rank()))})
    owed = [
        np.array(x) for key, x in trainer.consolidated_state_dict().items() if "residual" in key
    ]
    found = np.concatenate(owed, None) - np.concatenate(list(map(modes.read, params)), None)
    seeds = itertools.product(range(_STEPS), range(dist.get_world_size()))
    wanted = sum(np.concatenate(_randoms(*seed), None) for seed in seeds) / dist.get_world_size()
    with modes.eagerly():
        return all(
            open_channel(dist.get_group(0)).gather_json(bool(np.allclose(found, wanted, 0, 1e-4)))
        )


def _shared_loss() -> bool:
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
    return all(
        open_channel(dist.get_group(0)).gather_json(bool(np.allclose(results[0], results[1])))
    )


def exchange() -> Iterator[Result]:
    """Collective. Every rank gets the same results."""
    dist.init_parallel_env()
    world = dist.get_world_size()
    yield f"contrastive loss on {world} ranks", _shared_loss()
    layouts = {"one level": 1} | ({"two levels": 2} if world > 2 and world % 2 == 0 else {})
    for make, (layout, per_node) in itertools.product(
        (optimizer.BinarySGD, optimizer.TernarySGD), layouts.items()
    ):
        name = f"{make.__name__} on {world} ranks, {layout}"
        yield name, _exchange(make, per_node)
        if versions.HAS_PIR:
            with modes.building(paddle.static.Program(), paddle.static.Program()):
                passed = _exchange(make, per_node)
            yield f"{name}, PIR", passed
