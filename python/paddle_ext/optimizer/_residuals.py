"""The residuals of error feedback: who holds which, and how they move between checkpoints."""

from __future__ import annotations

import math
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _modes
from paddle_ext._modes import Array, Tensor
from paddle_ext.distributed.exchange import DENSE, Codec
from paddle_ext.distributed.topology import Route
from paddle_ext.optimizer._checkpoint import Saved, as_array
from paddle_ext.optimizer._state import StateSpec

FORMAT_VERSION = 1
LAYOUT = "paddle_ext_layout"
UP, DOWN = NAMES = ("up_residual", "down_residual")


class Layout(NamedTuple):
    """Whose residuals a checkpoint holds. It is stored as an int32 tensor."""

    format_version: int
    world_size: int
    ranks_per_node: int
    row: int
    # Of every tensor's first row, which depends on the order of the parameters.
    digest: int


CONSOLIDATED = Layout(FORMAT_VERSION, 0, 0, 0, 0)


@dataclass(frozen=True)
class Lane:
    """How one parameter's gradient travels."""

    codec: Codec
    route: Route
    first_row: int
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def residual_specs(self) -> list[StateSpec]:
        if self.codec is DENSE:
            return []
        up = self.route.node_share.shape(self.numel) if self.route.within else self.shape
        specs = [StateSpec(UP, up, "float32")]
        if self.route.across:
            specs.append(StateSpec(DOWN, self.route.own_share.shape(self.numel), "float32"))
        return specs

    def own_part(self, state: Mapping[str, Tensor]) -> Array:
        """What this rank still owes the mean gradient. The ranks' parts add up to the whole."""
        up = _modes.read(state[UP])
        if self.route.within:
            up = self.route.node_share.spread(up, self.numel, self.first_row)
        down = self.route.own_share.spread(_modes.read(state[DOWN]), self.numel, self.first_row)
        return (up.reshape(-1) / self.route.nodes + down).reshape(self.shape)

    def up_residual_from(self, whole: Array) -> Array:
        """Every node owes the whole, so that their mean does."""
        return self.route.node_share.take(whole, self.first_row) if self.route.within else whole


def layout_of(route: Route, lanes: Sequence[Lane]) -> Layout:
    rows = np.array([lane.first_row for lane in lanes], "<i8")
    digest = zlib.crc32(rows.tobytes()) >> 8
    return Layout(
        FORMAT_VERSION, route.world_size, route.ranks_per_node, route.own_share.first_row, digest
    )


def entry(layout: Layout) -> dict[str, Any]:
    array = np.array(layout, np.int32)
    return {f"{LAYOUT}_0": paddle.to_tensor(array) if _modes.is_dynamic() else array}


def _saved_layout(state_dict: Mapping[str, Any]) -> tuple[str, Layout | None]:
    for key, value in state_dict.items():
        if re.fullmatch(rf"{LAYOUT}_\d+", str(key)):
            numbers = as_array(value).reshape(-1).tolist()
            if numbers[:1] != [FORMAT_VERSION] or len(numbers) != len(Layout._fields):
                raise ValueError(
                    f"The checkpoint's {key!r} is {numbers}, but this paddle-ext reads only format "
                    f"version {FORMAT_VERSION}: upgrade it."
                )
            return key, Layout(*numbers)
    return f"{LAYOUT}_0", None


def fit(
    state_dict: Mapping[str, Any],
    ours: Layout,
    saved: Mapping[str, Saved],
    lanes: Mapping[str, Lane],
    specs: Mapping[str, list[StateSpec]],
) -> dict[str, list[StateSpec]]:
    """Rewrites the saved residuals for this rank, and returns what each entry must then hold."""
    key, theirs = _saved_layout(state_dict)

    def without(*names: str) -> dict[str, list[StateSpec]]:
        return {
            param: [replace(spec, optional=True) if spec.name in names else spec for spec in wanted]
            for param, wanted in specs.items()
        }

    if theirs is None:
        if any(UP in one.values for one in saved.values()):
            raise ValueError(f"The checkpoint lacks the key {key!r}.")
        return without("step", UP, DOWN)
    if theirs == CONSOLIDATED or (theirs.world_size == 1 and ours.world_size > 1):
        for name, one in saved.items():
            if lanes[name].codec is not DENSE:
                one.check_state(StateSpec(UP, lanes[name].shape, "float32"))
                one.values[UP] = lanes[name].up_residual_from(as_array(one.values[UP]))
        return without(DOWN)
    if theirs._replace(row=0) != ours._replace(row=0) and theirs.world_size > 1:
        raise ValueError(
            f"The checkpoint's {key!r} says that it is one rank's, from a job of "
            f"{theirs.world_size} ranks ({theirs.ranks_per_node} a node) or other parameters; this "
            f"job has {ours.world_size} ({ours.ranks_per_node} a node). To change the job, save "
            "consolidated_state_dict()."
        )
    if theirs.row == ours.row:
        return dict(specs)
    # Model.save writes only rank 0's, and the rest of its state is the same on every rank.
    warnings.warn(
        "The checkpoint is another rank's, so this rank's residuals start from zero. To resume "
        "exactly, save state_dict() on every rank.",
        stacklevel=2,
    )
    for one in saved.values():
        one.values = {name: value for name, value in one.values.items() if name not in NAMES}
    return without(UP, DOWN)
