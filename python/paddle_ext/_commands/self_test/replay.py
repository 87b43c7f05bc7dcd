"""Feeds random gradients to an optimizer, in dynamic mode or in a PIR program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import modes, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._core.codec import UNCORRECTED_STEPS

# A check's name, and a function that says whether it passes, or else why it can't be made here.
Check = tuple[str, Callable[[], bool] | str]

SHAPES = [(30_001,), (301, 100), (64, 512), (3,)]
# Adam's v is corrected only in the last.
STEPS = UNCORRECTED_STEPS + 1


def randoms(*seed: int) -> list[Array]:
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape, np.float32) for shape in SHAPES]
    arrays[1][::3] = 0
    return arrays


def parameters(dtype: str = "float32") -> list[Tensor]:
    zeros = paddle.nn.initializer.Constant()
    return [paddle.create_parameter(shape, dtype, default_initializer=zeros) for shape in SHAPES]


@contextlib.contextmanager
def in_a_program() -> Iterator[None]:
    with (
        modes.building(paddle.static.Program(), paddle.static.Program()),
        paddle.static.scope_guard(paddle.static.Scope()),
    ):
        yield


def replay(optimizer: Any, params: list[Tensor], seed: int) -> list[Array]:
    """Returns the parameters' last values."""
    if modes.is_dynamic():
        for step in range(STEPS):
            grads = (paddle.to_tensor(x).astype(params[0].dtype) for x in randoms(step, seed))
            optimizer.apply_gradients(list(zip(params, grads, strict=True)))
        return [param.astype("float32").numpy() for param in params]
    fed = [paddle.static.data(f"g{i}", shape) for i, shape in enumerate(SHAPES)]
    optimizer.apply_gradients(list(zip(params, fed, strict=True)))
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    for step in range(STEPS):
        executor.run(feed={f"g{i}": x for i, x in enumerate(randoms(step, seed))})
    return list(map(storage.read, params))
