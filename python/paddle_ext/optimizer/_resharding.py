"""Turns a compressed optimizer's state into whole tensors, and a checkpoint into this rank's."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed.exchange import Exchange
from paddle_ext.distributed.placement import (
    CONSOLIDATED,
    DOWN,
    LAYOUT,
    OTHER_RANKS_RESIDUALS,
    RESIDUALS,
    UP,
    Layout,
    Placement,
)
from paddle_ext.distributed.stats import COUNTERS
from paddle_ext.distributed.topology import Route
from paddle_ext.distributed.waiting import Call
from paddle_ext.optimizer._checkpoint import Saved, as_array
from paddle_ext.optimizer._state import StateSpec, converted

# An owner's moments, and stock's names for the whole ones. They differ, so stock loads no shard.
MOMENTS = {"moment1_share": "moment1", "moment2_share": "moment2"}
_HOW_TO_SAVE = (
    "With shard_moments=True, Model.save and paddle.distributed.save_state_dict leave out other "
    "ranks' moments. Save consolidated_state_dict(), which every rank must call, or each rank's "
    "state_dict() in a file of its own, which loads on the same rank of a like job."
)
LACKS_SHARDS = f"Another rank's moments were loaded into this one's state_dict(). {_HOW_TO_SAVE}"


def entry(layout: Layout) -> dict[str, Any]:
    return {f"{LAYOUT}_0": storage.from_host(np.array(layout, np.int32))}


def saved_layout(state_dict: Mapping[str, Any]) -> Layout | None:
    """None for stock's checkpoint."""
    keys = (key for key in state_dict if re.fullmatch(rf"{LAYOUT}_\d+", str(key)))
    return next((Layout.read(state_dict, key) for key in keys), None)


def is_one_shard(state_dict: Mapping[str, Any]) -> bool:
    """Whether it has only its rank's part of the moments."""
    theirs = saved_layout(state_dict)
    has_shards = any(name in str(key) for key in state_dict for name in MOMENTS)
    return has_shards and theirs is not None and theirs.world_size > 1


def held_apart(placement: Placement) -> list[str]:
    """The names of the state that differs among the replicas."""
    return [*placement.residuals(), *(MOMENTS if placement.encoding.sends_direction else ())]


def parts(placement: Placement, held: Mapping[str, Array]) -> dict[str, Array]:
    """This rank's terms of the whole tensors, which are sums over the ranks."""
    found = {MOMENTS.get(name, name): placement.spread(name, array) for name, array in held.items()}
    if UP in found:
        found[UP] = found[UP] / placement.route.nodes
    # Where both residuals are parts of the gradient, one can carry the other.
    if DOWN in found and not placement.encoding.sends_direction:
        found[UP] = found[UP] + found.pop(DOWN)
    # Arithmetic turns an array of no dimensions into a number.
    return {name: np.asarray(part) for name, part in found.items()}


def fit(
    state_dict: Mapping[str, Any],
    exchange: Exchange,
    params: Mapping[str, Tensor],
    options: Mapping[str, Mapping[str, Any]],
    saved: Mapping[str, Saved],
    specs: Mapping[str, list[StateSpec]],
) -> dict[str, list[StateSpec]]:
    """Rewrites the saved entries for this rank, and returns what each must then hold."""
    theirs, ours = saved_layout(state_dict), exchange.layout()
    entries = [_Entry(one, exchange.placement(params[n]), options[n]) for n, one in saved.items()]
    has_shards = any(one.has_shards for one in entries)
    # A program's own file has its variables as they are, beside its counters.
    is_programs = any(str(key).startswith(COUNTERS) for key in state_dict)
    if theirs and (theirs == ours or theirs.world_size == 1) and not is_programs:
        for one in entries:
            one.take_spread_residuals(theirs == ours)
    optional: tuple[str, ...] = (DOWN,)
    if theirs is None:
        if has_shards or any(UP in one.saved.values for one in entries):
            raise ValueError(f"The checkpoint lacks the key '{LAYOUT}_0'.")
        optional = ("step", UP, DOWN)
        for one in entries:
            one.adopt(one.wholes([]))
    elif theirs == CONSOLIDATED:
        for one in entries:
            one.adopt(one.wholes(one.consolidated_residuals()))
    elif has_shards and theirs.world_size > 1:
        optional = _fit_shards(entries, exchange, theirs)
    elif theirs == ours:
        optional = tuple({name for one in entries for name in one.convert(lambda parts: parts)})
    elif theirs.world_size == 1:
        for one in entries:
            alone = replace(one.saved_placement, route=Route(), first_shard=0)
            one.adopt(one.wholes([]) | parts(alone, one.arrays(alone, held_apart(alone))))
    else:
        # Model.save writes only rank 0's, and the rest of its state is the same on every rank.
        warnings.warn(OTHER_RANKS_RESIDUALS, stacklevel=2)
        optional = RESIDUALS
        for one in entries:
            one.saved.values = {k: v for k, v in one.saved.values.items() if k not in RESIDUALS}
            one.adopt(one.wholes([]))
    return {
        name: [replace(spec, optional=True) if spec.name in optional else spec for spec in wanted]
        for name, wanted in specs.items()
    }


def _fit_shards(entries: list[_Entry], exchange: Exchange, theirs: Layout) -> tuple[str, ...]:
    """One rank's state with sharded moments. To make those whole, every rank must load its own."""
    ours, fault = exchange.layout(), None
    if theirs != ours:
        fault = (
            f"The checkpoint is one rank's, from a job of {theirs.world_size} ranks "
            f"({theirs.ranks_per_node} a node), with only that rank's 1/{theirs.world_size} of the "
            f"moments. {_HOW_TO_SAVE}"
        )
    if all(one.placement.encoding.sends_direction for one in entries):
        if fault:
            raise ValueError(fault)
        return ()
    try:
        for one in entries if fault is None else ():
            one.arrays(one.saved_placement, held_apart(one.saved_placement))
    except ValueError as error:
        fault = str(error)
    exchange.raise_everywhere(fault)
    for one in entries:
        # The ranks agree on step counts, but not on which unused state they have saved.
        is_spread = one.placement.route.across and one.steps
        one.convert(
            functools.partial(exchange.totals, Call.LOAD) if is_spread else lambda parts: parts
        )
    return (DOWN,)


@dataclass
class _Entry:
    """One parameter's saved state, on its way to this rank's."""

    saved: Saved
    placement: Placement
    # The update's.
    options: Mapping[str, Any]

    @property
    def has_shards(self) -> bool:
        return bool(self.saved.values.keys() & MOMENTS)

    @property
    def steps(self) -> int:
        self.saved.check_state(StateSpec("step", (1,), "int64"))
        return int(as_array(self.saved.values["step"]).item())

    @property
    def saved_placement(self) -> Placement:
        encoding = replace(self.placement.encoding, sends_direction=self.has_shards)
        return replace(self.placement, encoding=encoding)

    def take_spread_residuals(self, is_ours: bool) -> None:
        """Beside whole moments, both residuals are always saved, in the parameter's shape."""
        # Of the two kinds of optimizer, only AdamW has units.
        if self.has_shards or not self.placement.encoding.units:
            return
        spread = {name: self._checked(name, self.placement.shape) for name in RESIDUALS}
        del self.saved.values[DOWN]
        for name in self.saved_placement.residuals() if is_ours else ():
            self.saved.values[name] = self.placement.take(name, spread[name])

    def consolidated_residuals(self) -> list[str]:
        """Only sharded moments leave a down residual there, which holds Adam's direction."""
        return [UP, *self.saved.values.keys() & {DOWN}] if self.placement.residuals() else []

    def _checked(self, name: str, shape: tuple[int, ...]) -> Array:
        self.saved.check_state(StateSpec(name, shape, "float32"))
        return converted(as_array(self.saved.values[name]), "float32")

    def arrays(self, placement: Placement, names: Iterable[str]) -> dict[str, Array]:
        return {name: self._checked(name, placement.shape_of(name)) for name in names}

    def wholes(self, names: list[str]) -> dict[str, Array]:
        """These in the parameter's shape, with the moments if they are needed and saved whole."""
        needed = self.placement.encoding.sends_direction or DOWN in names
        moments = list(MOMENTS.values()) if needed and not self.has_shards else []
        return {name: self._checked(name, self.placement.shape) for name in [*names, *moments]}

    def adopt(self, wholes: dict[str, Array]) -> None:
        """Every node owes the whole up residual, so that their mean does."""
        placement, values = self.placement, self.saved.values
        if not placement.encoding.sends_direction:
            if DOWN in wholes:
                wholes[UP] = wholes[UP] + self._gradient_for(wholes.pop(DOWN), wholes["moment2"])
            values.pop(DOWN, None)
            values |= {name: wholes[name] for name in MOMENTS.values() if self.has_shards}
        for name in held_apart(placement):
            if (whole := wholes.get(MOMENTS.get(name, name))) is not None:
                values[name] = placement.take(name, np.asarray(whole, np.float32))

    def _gradient_for(self, direction: Array, moment2: Array) -> Array:
        """What moves the weights as far, once it has gone through Adam."""
        bias = 1 - self.options["beta2"] ** max(self.steps, 1)
        return direction * (np.sqrt(moment2 / bias) + self.options["epsilon"])

    def convert(self, total: Any) -> tuple[str, ...]:
        """This rank's own state, saved under another `shard_moments`, or with a down residual that
        two nodes no longer have. Returns the names that may then be missing."""
        ours, theirs, values = self.placement, self.saved_placement, self.saved.values
        names = held_apart(theirs)
        if DOWN in values and UP in names and DOWN not in names:
            names.append(DOWN)
        if names == held_apart(ours):
            return ()
        held = self.arrays(theirs, names)
        up = held.pop(UP, None)
        if self.has_shards:
            owed = {} if up is None else {UP: np.zeros(ours.shape, np.float32)}
            self.adopt(total(parts(theirs, held)) | owed)
        else:
            down = held.get(DOWN, np.zeros(ours.shape_of(DOWN), np.float32))
            # Only this rank's node will send it, so it must count for all nodes.
            owed = {} if up is None else {UP: ours.route.nodes * ours.spread(DOWN, down)}
            values.pop(DOWN, None)
            self.adopt(self.wholes([]) | owed)
        if up is not None:
            values[UP] = np.asarray(values[UP] + up)
        return (DOWN,)
