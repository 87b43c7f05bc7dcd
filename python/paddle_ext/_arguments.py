"""Checks of what users pass. Each error names the argument and its value."""

import math
import numbers
import os
from pathlib import Path
from typing import Any

import paddle
from paddle.regularizer import L2Decay

from paddle_ext._paddle import modes


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, but is {value!r}.")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, but is {value!r}.")
    return int(value)


def non_negative(name: str, value: Any, *, slack: float = 0.0) -> float:
    # The test of an abstract class is slow, and this runs in every step.
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if not -slack <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value!r}.")
    return float(value)


def one_number(name: str, value: Any) -> float:
    """A number that is not negative, or a tensor that holds one."""
    is_tensor = isinstance(value, paddle.Tensor) and value.size == 1
    return non_negative(name, value.item() if is_tensor else value)


def function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, but is {value!r}.")
    return value


def boolean(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def path(value: str | os.PathLike[str]) -> Path:
    """No shell expands the `~` in a string, in a config file or in `--data=~/x`."""
    return Path(os.path.expanduser(value))


def learning_rate(value: Any) -> Any:
    """Returns a float, a scheduler or a tensor."""
    if value is None:
        raise ValueError("learning_rate must not be None.")
    if isinstance(value, paddle.optimizer.lr.LRScheduler):
        non_negative("learning_rate", value(), slack=1e-12)
        return value
    if not isinstance(value, modes.TENSOR_TYPES):
        return non_negative("learning_rate", value)
    if math.prod(value.shape) != 1:
        raise ValueError(f"learning_rate must hold one number, but has the shape {value.shape}.")
    if isinstance(value, paddle.Tensor):
        non_negative("learning_rate", value.item())
    return value


def regularizer(value: Any) -> Any:
    """Returns None or a regularizer; a number means L2 decay."""
    return (
        value if value is None or callable(value) else L2Decay(non_negative("weight_decay", value))
    )
