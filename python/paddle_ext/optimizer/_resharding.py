"""Fits a compressed optimizer's checkpoint to this rank, whose moments are whole or a shard.

Beside stock's states, a rank holds these for each parameter. A shard has n = ceil(blocks / W)
blocks.

    step                          [1], int64
    moment1_share, moment2_share  [1, n, 256], in place of the moments if those are sharded
    up_residual                   the parameter's shape, or [nodes, n, 256] in two levels
    down_residual                 [1, n, 256], among three or more or with sharded moments

"paddle_ext_layout_0" holds a `Layout`. Unless the moments are sharded, `state_dict` gives both
residuals in the parameter's shape, with zeros where other ranks hold them, so its keys and shapes
are the same in every job. A consolidated checkpoint has everything in the parameter's shape, a down
residual only if the moments were sharded, and a layout that is 0 but for the format's number.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from paddle_ext._paddle.modes import Array
from paddle_ext.distributed._core import (
    COUNTERS,
    DOWN,
    RESIDUALS,
    UP,
    Exchange,
    Placement,
    migrations,
    resharding,
)
from paddle_ext.distributed._core.resharding import CONSOLIDATED, LAYOUT, Layout
from paddle_ext.optimizer._checkpoint import Saved, as_array
from paddle_ext.optimizer._state import StateSpec

LAYOUT_KEY = f"{LAYOUT}_0"
# An owner's moments, and stock's names for the whole ones. They differ, so stock loads no shard.
MOMENTS = {"moment1_share": "moment1", "moment2_share": "moment2"}
_HOW_TO_SAVE = (
    "With shard_moments=True, Model.save and paddle.distributed.save_state_dict leave out other "
    "ranks' moments. Save consolidated_state_dict(), which every rank must call, or each rank's "
    "state_dict() in a file of its own, which loads on the same rank of a like job."
)
LACKS_SHARDS = f"Another rank's moments were loaded into this one's state_dict(). {_HOW_TO_SAVE}"


def saved_layout(state_dict: Mapping[str, Any]) -> Layout | None:
    """Stock's checkpoint has none."""
    keys = (key for key in state_dict if re.fullmatch(rf"{LAYOUT}_\d+", str(key)))
    return next((Layout.read(state_dict, key) for key in keys), None)


def is_one_shard(state_dict: Mapping[str, Any]) -> bool:
    """Says whether it has only its rank's part of the moments."""
    theirs = saved_layout(state_dict)
    has_shards = any(name in str(key) for key in state_dict for name in MOMENTS)
    return has_shards and theirs is not None and theirs.world_size > 1


def held_apart(placement: Placement) -> list[str]:
    """Returns the names of the state that differs among the replicas."""
    return [*placement.residuals(), *(MOMENTS if placement.encoding.sends_direction else ())]


@dataclass
class Loaded:
    """One parameter's saved state is on its way to this rank's."""

    saved: Saved
    placement: Placement
    # The update's.
    options: Mapping[str, Any]
    # In the parameter's shape: what is owed of the gradient, and what the owners have kept.
    _owed: dict[str, Array] = field(default_factory=dict)
    _owners: dict[str, Array] = field(default_factory=dict)

    @property
    def has_shards(self) -> bool:
        return bool(self.saved.values.keys() & MOMENTS)

    @property
    def steps(self) -> int:
        self.saved.check_state(StateSpec("step", (1,), "int64"))
        return int(as_array(self.saved.values["step"]).item())

    def read(self, theirs: Layout, is_programs: bool) -> None:
        """The checkpoint must be one that loads whole."""
        encoding = replace(self.placement.encoding, sends_direction=self.has_shards)
        was, read = replace(self.placement, encoding=encoding), self.saved.array
        are_spread = migrations.spreads_residuals(theirs.format_version, encoding)
        # A program's own file has its variables as they are.
        are_spread &= not (self.has_shards or is_programs)
        has_down = DOWN in self.saved.values
        self._owed = resharding.saved_residuals(read, has_down, was, theirs, are_spread)
        # Only sharded moments leave a down residual in a consolidated checkpoint.
        if DOWN in self._owed and (self.has_shards or theirs.matches(CONSOLIDATED)):
            self._owners[DOWN] = self._owed.pop(DOWN)
        for share, name in MOMENTS.items() if self.has_shards else ():
            self._owners[name] = resharding.read_spread(read, share, was, theirs)

    def gather(self, exchange: Exchange) -> None:
        """All ranks call this. They agree on step counts, but not on their unused state."""
        if self.placement.mesh.across and self.steps:
            self._owners = exchange.replicas.totals_to_load(self._owners)

    def rewrite(self, theirs: Layout | None) -> None:
        placement, values, owners = self.placement, self.saved.values, self._owners
        is_sharded = placement.encoding.sends_direction
        for name in MOMENTS.values() if is_sharded or DOWN in owners else ():
            if name not in owners:
                owners[name] = self.saved.array(name, placement.shape)
        for name in RESIDUALS:
            values.pop(name, None)
        if is_sharded:
            names = {whole: share for share, whole in MOMENTS.items()} | {DOWN: DOWN}
            values |= {names[name]: placement.take(names[name], x) for name, x in owners.items()}
        elif DOWN in owners:
            self._owed[UP] = self._owed[UP] + self._gradient_for(
                owners.pop(DOWN), owners["moment2"]
            )
        values |= owners if self.has_shards and not is_sharded else {}
        values |= resharding.held(self._owed, placement, theirs) if theirs else {}

    def _gradient_for(self, direction: Array, moment2: Array) -> Array:
        """Returns what moves the weights as far, once it has gone through Adam."""
        bias = 1 - self.options["beta2"] ** max(self.steps, 1)
        return direction * (np.sqrt(moment2 / bias) + self.options["epsilon"])


def fit(
    state_dict: Mapping[str, Any], entries: list[Loaded], ours: Layout, exchange: Exchange
) -> tuple[str, ...]:
    """Rewrites the entries for this rank. Returns the names of the state that they may lack."""
    theirs, has_shards = saved_layout(state_dict), any(one.has_shards for one in entries)
    if theirs is None and (has_shards or any(UP in one.saved.values for one in entries)):
        raise ValueError(f"The checkpoint lacks the key {LAYOUT_KEY!r}.")
    is_shard = has_shards and theirs is not None and theirs.world_size > 1
    # To make the moments whole, every rank must load its own.
    gathers = is_shard and not all(one.placement.encoding.sends_direction for one in entries)
    with exchange.replicas.loading_together() if gathers else contextlib.nullcontext():
        if theirs and theirs.loads_whole_in(ours):
            is_programs = any(str(key).startswith(COUNTERS) for key in state_dict)
            for one in entries:
                one.read(theirs, is_programs)
        elif theirs and is_shard:
            raise ValueError(
                f"The checkpoint is one rank's, from a job of {theirs.world_size} ranks "
                f"({theirs.ranks_per_node} a node), with only that rank's 1/{theirs.world_size} of "
                f"the moments. {_HOW_TO_SAVE}"
            )
        elif theirs:
            # Model.save writes only rank 0's, and the rest of its state is the same on every rank.
            resharding.warn_of_other_ranks()
    for one in entries if gathers else ():
        one.gather(exchange)
    for one in entries:
        one.rewrite(theirs)
    return RESIDUALS if theirs else ("step", *RESIDUALS)
