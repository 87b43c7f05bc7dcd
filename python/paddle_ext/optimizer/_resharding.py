"""Says whose state a checkpoint holds, and turns it into this rank's."""

from __future__ import annotations

import re
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _modes
from paddle_ext._modes import Array
from paddle_ext.distributed.topology import Route
from paddle_ext.optimizer._checkpoint import Saved, as_array
from paddle_ext.optimizer._lanes import DOWN, MOMENTS, RESIDUALS, UP, Lane
from paddle_ext.optimizer._state import StateSpec, converted

FORMAT_VERSION = 1
LAYOUT = "paddle_ext_layout"


class Layout(NamedTuple):
    """Whose state a checkpoint holds. It is stored as an int32 tensor."""

    format_version: int
    world_size: int
    ranks_per_node: int
    row: int
    # Of every tensor's first row, which depends on the order of the parameters.
    digest: int


CONSOLIDATED = Layout(FORMAT_VERSION, 0, 0, 0, 0)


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


def is_stocks(state_dict: Mapping[str, Any]) -> bool:
    return _saved_layout(state_dict)[1] is None


def fit(
    state_dict: Mapping[str, Any],
    ours: Layout,
    saved: Mapping[str, Saved],
    lanes: Mapping[str, Lane],
    specs: Mapping[str, list[StateSpec]],
) -> dict[str, list[StateSpec]]:
    """Rewrites the saved entries for this rank, and returns what each must then hold."""
    key, theirs = _saved_layout(state_dict)

    def without(*names: str) -> dict[str, list[StateSpec]]:
        return {
            param: [replace(spec, optional=True) if spec.name in names else spec for spec in wanted]
            for param, wanted in specs.items()
        }

    if theirs is None:
        if any(one.values.keys() & {UP, *MOMENTS} for one in saved.values()):
            raise ValueError(f"The checkpoint lacks the key {key!r}.")
        for name, one in saved.items():
            moments = MOMENTS.values() if lanes[name].has_moments else ()
            one.values |= lanes[name].own(_wholes(one, lanes[name], moments))
        return without("step", UP, DOWN)
    if theirs == CONSOLIDATED:
        for name, one in saved.items():
            wholes = _wholes(one, lanes[name], lanes[name].whole_names())
            one.values |= lanes[name].own(wholes)
        return without(DOWN)
    if theirs.world_size == 1 and ours.world_size > 1:
        for name, one in saved.items():
            alone = replace(lanes[name], route=Route(), first_row=0)
            one.values |= lanes[name].own(alone.parts(_arrays(one, alone.specs())))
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
    if any(lane.has_moments for lane in lanes.values()):
        raise ValueError(
            f"The checkpoint's {key!r} says that it is another rank's, with only that rank's "
            f"1/{theirs.world_size} of the moments; Model.save writes no more. Save "
            "consolidated_state_dict(), which every rank must call, or state_dict() on every rank."
        )
    # Model.save writes only rank 0's, and the rest of its state is the same on every rank.
    warnings.warn(
        "The checkpoint is another rank's, so this rank's residuals start from zero. To resume "
        "exactly, save state_dict() on every rank.",
        stacklevel=2,
    )
    for one in saved.values():
        one.values = {name: value for name, value in one.values.items() if name not in RESIDUALS}
    return without(UP, DOWN)


def _wholes(one: Saved, lane: Lane, names: Iterable[str]) -> dict[str, Array]:
    return _arrays(one, [StateSpec(name, lane.shape, "float32") for name in names])


def _arrays(one: Saved, specs: Sequence[StateSpec]) -> dict[str, Array]:
    for spec in specs:
        one.check_state(spec)
    return {spec.name: converted(as_array(one.values[spec.name]), "float32") for spec in specs}
