"""Reads a state_dict, ours or stock's, and checks all of it before anything is loaded."""

from __future__ import annotations

import copy
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler

from paddle_ext._paddle import fleet, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._core.resharding import LAYOUT
from paddle_ext.optimizer import _matching
from paddle_ext.optimizer._state import StateSpec, converted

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

    def copy_unless_of(self, name: str, owners: Mapping[int, str]) -> None:
        """Copies the tensors that, by their ids in `owners`, are another parameter's state."""

        def apart(value: Any) -> Any:
            return value if owners.get(id(value), name) == name else value.numpy()

        self.values = {key: apart(value) for key, value in self.values.items()}
        self.master = apart(self.master)

    def check_state(self, spec: StateSpec) -> None:
        if spec.name not in self.values and not spec.optional:
            key = self.key_template.replace("{}", spec.name)
            raise ValueError(f"The checkpoint lacks the key {key!r}.")
        for name in self.values.keys() & {spec.name, spec.name + EXACT}:
            _check(self.keys.get(name, name), self.values[name], spec)

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        """In float32."""
        self.check_state(StateSpec(name, shape, "float32"))
        return converted(as_array(self.values[name]), "float32")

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
    dtype = storage.dtype_of(value)
    casts = "float" in dtype and "float" in spec.dtype
    if tuple(value.shape) != spec.shape or (dtype != spec.dtype and not casts):
        raise ValueError(
            f"The checkpoint's {key!r} is {dtype}{list(value.shape)}, "
            f"but this optimizer needs {spec.dtype}{list(spec.shape)}{spec.hint}."
        )


def check_scheduler(scheduler: LRScheduler, state: Any) -> None:
    """Tries it on a copy, since a scheduler that refuses a key has already taken the others."""

    def trial(one: LRScheduler) -> LRScheduler:
        twin = copy.copy(one)
        vars(twin).update({k: trial(v) for k, v in vars(one).items() if isinstance(v, LRScheduler)})
        return twin

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (twin := trial(scheduler)).set_state_dict(state)
        float(twin.last_lr), int(twin.last_epoch)
    except (RuntimeError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"The checkpoint's 'LR_Scheduler' is {state!r}, which does not fit this optimizer's "
            f"{type(scheduler).__name__}: {error}"
        ) from None


def read(
    state_dict: Mapping[str, Any],
    params: Sequence[Tensor],
    state_names: Sequence[str],
    counter: str,
    optimizer_name: str | None,
) -> dict[str, Saved]:
    """Sorts a checkpoint by our parameters' names. The first state has its parameter's shape."""
    label = f"(?:{re.escape(optimizer_name)}_)?" if optimizer_name else ""
    names = "|".join(map(re.escape, state_names))
    pattern = re.compile(rf"(.+?)(_fp32_master_\d+)?_{label}((?:{names})(?:{EXACT})?)_\d+")
    if not isinstance(masters := state_dict.get("master_weights", {}), Mapping):
        raise ValueError(
            f"The checkpoint's 'master_weights' must be a dict, but is {type(masters)}."
        )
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
    matched = _match(state_dict, saved, params, state_names[0], counter)
    return {name: saved[theirs] for name, theirs in matched.items()}


def _match(
    state_dict: Mapping[str, Any],
    saved: Mapping[str, Saved],
    params: Sequence[Tensor],
    shaped: str,
    counter: str,
) -> dict[str, str]:
    """Leads from our parameters' names to the checkpoint's."""
    shapes = {
        name: None if shape is None else tuple(shape)
        for name, entry in saved.items()
        for shape in [getattr(entry.values.get(shaped), "shape", None)]
    }
    ours = {param.name: tuple(param.shape) for param in params}
    trainable = [param.name for param in params if not param.stop_gradient]
    # A state_dict has one state after the other, each in the optimizer's order. A program's file,
    # or one whose keys were sorted, has one parameter after the other, perhaps in order of name.
    owners = {key: name for name, entry in saved.items() for key in entry.keys.values()}
    keys = [key for key in state_dict if key in owners]
    is_programs = "learning_rate_0" in state_dict
    is_grouped = len(list(itertools.groupby(keys, owners.get))) == len(saved) < len(keys)
    by_parameter = is_programs or (is_grouped and keys == sorted(keys))
    is_sorted = by_parameter and list(saved) == sorted(saved) and list(ours) != sorted(ours)
    matched = _matching.match(shapes, ours, trainable, has_order=not is_sorted)
    counted = {counter in entry.values for entry in saved.values()}
    if (
        not by_parameter
        and len(counted) == 1
        and (disputed := _matching.disputed(matched, shapes, ours))
    ):
        entries = [saved[matched[name]] for name in disputed]
        counts = {
            np.asarray(one.values[counter]).tobytes() for one in entries if counter in one.values
        }
        is_ours = any(str(key).startswith(LAYOUT) for key in state_dict)
        _dispute(disputed[0], matched[disputed[0]], is_certain=is_ours or len(counts) == 1)
    if (unused := len(saved) - len(matched)) and not fleet.is_sharded():
        warnings.warn(
            f"The checkpoint has state for {unused} parameters that this optimizer lacks, which "
            "is left out.",
            stacklevel=2,
        )
    return matched


def _dispute(name: str, theirs: str, is_certain: bool) -> None:
    """Stock lists parameters as they first got a gradient. So unless their step counts are equal,
    its order may differ from the optimizer's for that reason alone."""
    doubt = (
        f"By its name, {name!r} is the checkpoint's {theirs!r}, but by its place it is another "
        "parameter of the same shape. Either the layers were created in another order than in the "
        "saved job, or the optimizer lists them in another order."
    )
    if is_certain:
        raise ValueError(
            f"The checkpoint is ambiguous. {doubt} Create and list them as the saved job did."
        )
    warnings.warn(f"{doubt} The names were followed, as in stock.", stacklevel=2)
