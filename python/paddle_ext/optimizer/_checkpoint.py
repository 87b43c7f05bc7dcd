"""Reads a state_dict, ours or stock's, and checks all of it before anything is loaded."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.optimizer import _matching
from paddle_ext.optimizer._state import StateSpec

# Stock keeps a half parameter's state in its type. Ours is float32, so a checkpoint has both.
EXACT = "_float32"
_NOT_STATE = re.compile(r"LR_Scheduler|StructuredToParameterName@@|learning_rate_\d+")


def as_array(value: Tensor | Array) -> Array:
    return value.numpy() if isinstance(value, paddle.Tensor) else np.asarray(value)


@dataclass
class Saved:
    """What a checkpoint holds for one parameter."""

    values: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    master: Any = None
    # Spells the key that some other state of this parameter would have.
    key_template: str = "{}"

    def value(self, name: str) -> Any:
        return self.values.get(name + EXACT, self.values.get(name))

    def is_blank(self, counter: str) -> bool:
        """A frozen parameter is listed by a step count of zero alone."""
        return self.values.keys() == {counter} and as_array(self.values[counter]).tolist() == [0]

    def check_state(self, spec: StateSpec) -> None:
        if spec.name not in self.values and not spec.optional:
            key = self.key_template.replace("{}", spec.name)
            raise ValueError(f"The checkpoint lacks the key {key!r}.")
        for name in self.values.keys() & {spec.name, spec.name + EXACT}:
            _check(self.keys.get(name, name), self.values[name], spec)

    def check(self, specs: Sequence[StateSpec], param: Tensor, wants_master: bool) -> None:
        for spec in specs:
            self.check_state(spec)
        if wants_master and (self.master is not None or "_fp32_master_" in self.key_template):
            key = f"master_weights[{self.key_template.split('_fp32_master_')[0]}]"
            if self.master is None:
                raise ValueError(f"The checkpoint lacks the key {key!r}.")
            _check(key, self.master, StateSpec("master", tuple(param.shape), "float32"))


def _check(key: str, value: Any, spec: StateSpec) -> None:
    if not isinstance(value, paddle.Tensor | np.ndarray):
        raise ValueError(f"The checkpoint's {key!r} must be a tensor, but is {type(value)}.")
    dtype = modes.dtype_of(value)
    casts = "float" in dtype and "float" in spec.dtype
    if tuple(value.shape) != spec.shape or (dtype != spec.dtype and not casts):
        raise ValueError(
            f"The checkpoint's {key!r} is {dtype}{list(value.shape)}, "
            f"but this optimizer needs {spec.dtype}{list(spec.shape)}{spec.hint}."
        )


def read(
    state_dict: Mapping[str, Any],
    params: Sequence[Tensor],
    state_names: Sequence[str],
    counter: str,
    optimizer_name: str | None,
) -> dict[str, Saved]:
    """Sorts a checkpoint by our parameters' names. The first state has its parameter's shape."""
    label = f"(?:{re.escape(optimizer_name)}_)?" if optimizer_name else ""
    names = "|".join(state_names)
    pattern = re.compile(rf"(.+?)(_fp32_master_\d+)?_{label}((?:{names})(?:{EXACT})?)_\d+")
    masters = state_dict.get("master_weights", {})
    saved: dict[str, Saved] = {}
    for key, value in state_dict.items():
        if parts := pattern.fullmatch(str(key)):
            entry = saved.setdefault(parts[1], Saved())
            # Only the counters list every parameter, so they set the order.
            if parts[3] == counter:
                saved[parts[1]] = saved.pop(parts[1])
            entry.values[parts[3]], entry.keys[parts[3]] = value, key
            entry.key_template = f"{key[: parts.start(3)]}{{}}{key[parts.end(3) :]}"
            # A static program's file has its master weights as plain variables.
            entry.master = masters.get(parts[1], state_dict.get(parts[1] + (parts[2] or "?")))
    foreign = [key for key in state_dict if not _NOT_STATE.fullmatch(str(key))]
    if foreign and not saved:
        raise ValueError(
            f"The checkpoint has {foreign[0]!r}, but no key like "
            f"'{params[0].name}_{state_names[0]}_0': it is not from this kind of optimizer."
        )
    shapes = {
        name: None if shape is None else tuple(shape)
        for name, entry in saved.items()
        for shape in [getattr(entry.values.get(state_names[0]), "shape", None)]
    }
    matched = _matching.match(
        shapes,
        {param.name: tuple(param.shape) for param in params},
        [param.name for param in params if not param.stop_gradient],
    )
    return {
        ours: saved[theirs]
        for ours, theirs in matched.items()
        if not saved[theirs].is_blank(counter)
    }
