"""One step's files on one rank."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import devices
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.monitor._config import Config
from paddle_ext.monitor._files import write_table
from paddle_ext.optimizer._state import converted

# The columns of funcs/summary.h that come before the bounds' counts.
_FIXED_COLUMNS = 6


def summarise(tensors: list[Tensor], bounds: Sequence[float]) -> Array:
    place = devices.device_of(*tensors)
    table = paddle.to_tensor(np.zeros((len(tensors), _FIXED_COLUMNS + len(bounds))), place=place)
    edges = paddle.to_tensor(np.array(bounds, np.float32), place=place) if bounds else None
    _ops.summarise_(x=tensors, table=table, bounds=edges, row=range(len(tensors)))
    return table.numpy()


def on_host(tensor: Tensor) -> Array:
    """As float32, or float64 where it is that."""
    array = tensor.numpy() if 0 not in tensor.shape else np.zeros(tensor.shape, np.float32)
    return array if array.dtype == np.float64 else converted(array, "float32")


class GradientDump:
    def __init__(self, config: Config, folder: Path, step: int) -> None:
        self._level, self._folder, self.step = config.level, folder, step
        self._bounds = config.bounds if config.level == "L2" else []
        self._rows: list[list[Any]] = []
        self.scalars: dict[str, float] = {}
        self._path = folder / f"grad_summary_{step}.csv"
        if self._path.exists():
            raise FileExistsError(f"{self._path} exists")

    def add(self, names: Sequence[str], grads: list[Tensor]) -> None:
        table = summarise(grads, self._bounds).tolist() if grads else []
        for name, grad, statistics in zip(names, grads, table, strict=True):
            high, low, squares, nans, infinities, zeros, *at_most = statistics
            numel = math.prod(grad.shape)
            values = [math.nan, math.nan] if nans else [high, low] if numel else [0.0, 0.0]
            values.append(math.sqrt(squares))
            self.scalars |= {
                f"{key}/{name}": x
                for key, x in zip(
                    ("max", "min", "norm", "non_finite"), [*values, nans + infinities], strict=True
                )
            }
            row: list[Any] = [name]
            if self._level == "L0":
                row.append(f"{zlib.crc32(converted(on_host(grad), 'float32').tobytes()):08x}")
            else:
                (directions := self._folder / f"step{self.step}").mkdir(parents=True, exist_ok=True)
                np.save(directions / f"{name}.npy", on_host(grad) > 0)
            if self._level == "L2":
                counts = np.diff([0, *at_most, numel]).tolist() if self._bounds else []
                row += [count / max(numel, 1) for count in (*counts, zeros)]
            self._rows.append([*row, *values, list(grad.shape)])

    def finish(self) -> None:
        """The summary comes last, so that it vouches for the step's other files."""
        edges = ["-inf", *self._bounds, "inf"] if self._bounds else []
        intervals = [f"({a}, {b}{')' if b == 'inf' else ']'}" for a, b in itertools.pairwise(edges)]
        own = {"L0": ["MD5"], "L1": [], "L2": [*intervals, "=0"]}[self._level]
        if self._rows:
            write_table(
                self._path, [["param_name", *own, "max", "min", "norm", "shape"], *self._rows]
            )


class CompressionDump:
    """What a packet carried is the gradient, plus the residual before, minus the residual after."""

    def __init__(self, folder: Path, step: int) -> None:
        self.step, self._path = step, folder / "compression" / f"summary_{step}.csv"
        self._before: dict[str, list[Array]] = {}
        # By a parameter's name, since a slice of it travels in parts: the squared norms of the
        # residual, of the gradient and of what was sent, and the product of those two.
        self._sums: dict[str, Array] = {}
        self.scalars: dict[str, float] = {}

    def add_before(self, name: str, tensor: Tensor) -> None:
        """First the gradient, and then the residual."""
        self._before.setdefault(name, []).append(on_host(tensor).ravel())

    def add_after(self, name: str, residual: Tensor, loss_scale: float) -> None:
        after = on_host(residual).astype(np.float64).ravel()
        sums = [after @ after / loss_scale**2]
        if waiting := self._before.get(name):
            grad, before = (waiting.pop(0).astype(np.float64) for _ in range(2))
            with np.errstate(all="ignore"):
                sent = grad + before - after
                sums += grad @ grad, sent @ sent, grad @ sent
        self._sums[name] = self._sums.get(name, 0) + np.array(sums)

    def finish(self) -> None:
        rows: list[list[Any]] = []
        for name, (residual, *others) in self._sums.items():
            values = {"residual_norm": float(np.sqrt(residual))}
            if others:
                with np.errstate(all="ignore"):
                    values["cosine"] = float(others[2] / np.sqrt(others[0] * others[1]))
            self.scalars |= {f"{key}/{name}": x for key, x in values.items()}
            rows.append([name, values["residual_norm"], values.get("cosine", "")])
        if rows:
            write_table(self._path, [["param_name", "residual_norm", "cosine"], *rows])
