"""Adam's options, as stock reads them from an optimizer and its groups."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from paddle_ext import _arguments
from paddle_ext._paddle.any_optimizer import option
from paddle_ext.optimizer._decay import Group

NUMBERS = ("beta1", "beta2", "epsilon")
# Stock's state for each beta's power.
POWERS = {"beta1": "beta1_pow_acc", "beta2": "beta2_pow_acc"}


def numbers(optimizer: Any, group: Group, names: Iterable[str] = NUMBERS) -> dict[str, Any]:
    """The ops' `beta1`, `beta2` and `epsilon`, checked."""
    found = {name: _arguments.one_number(name, option(optimizer, group, name)) for name in names}
    for name in found.keys() - {"epsilon"}:
        # It is 1 in float32 from here on.
        if found[name] >= 1 - 2**-25:
            raise ValueError(f"{name} must be below 1, but is {found[name]!r}.")
    return found
