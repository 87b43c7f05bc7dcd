"""Turns an exchange's state into a `state_dict` and back. Every stored key is spelt out here.

"paddle_ext_layout" holds a `Layout`, and "paddle_ext_memory" the bytes of the text of `_as_json`.
An entry's keys begin with its position, as in "3.step". In a sharded job, the parameters' positions
are followed by those of their parts, and the experts' come last. A shard has n = ceil(blocks / W)
blocks.

    step             [1], int64
    up_residual      the parameter's shape, or [nodes, n, 256] in two levels unless consolidated
    down_residual    [1, n, 256], where three or more exchange packets and unless consolidated
    marks            int32: the gradient's mask, if it has one
    weight_residual  on a part's owner, what it has not yet sent of the updates
    weight_prints    on a part's owner, the sketch of its weights
    weight_marks     int32: the mask of a part in which some weights stand still
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._core import masks, migrations, resharding, sketch, weights
from paddle_ext.distributed._core.codec import DENSE
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.fallback import FIRST_STEPS, Echo, Fallback, Leak, Level
from paddle_ext.distributed._core.layout import DOWN
from paddle_ext.distributed._core.resharding import CONSOLIDATED, LAYOUT, Layout
from paddle_ext.distributed._hooks.averager import Averager
from paddle_ext.distributed._hooks.reducer import Memory, PassCounts

_MEMORY = "paddle_ext_memory"


def save(averager: Averager) -> dict[str, Any]:
    """Returns this rank's own state."""
    states = _states(averager)
    result = {LAYOUT: averager.exchange.layout().stored()}
    for position, state in states.items():
        result |= {f"{position}.{name}": tensor for name, tensor in state.items()}
    return result | _saved_memory(averager)


def save_consolidated(averager: Averager) -> dict[str, Any]:
    """All ranks call this, and get their residuals merged."""
    exchange, result = averager.exchange, {LAYOUT: CONSOLIDATED.stored()}
    for position, state in _states(averager).items():
        placement = exchange.planner.placements[position]
        wholes = resharding.consolidated(exchange.replicas, placement, state, placement.residuals())
        result[f"{position}.step"] = state["step"].clone()
        result |= {f"{position}.{name}": storage.from_host(x) for name, x in wholes.items()}
    return result | _saved_memory(averager)


def _settle(averager: Averager) -> None:
    for reducer in averager.reducers:
        reducer.policy.settle()
    averager.register()


def _states(averager: Averager) -> dict[int, dict[str, Tensor]]:
    """A job that has chosen to go on densely has nothing, and may resume with fewer bits."""
    _settle(averager)
    exchange, states = averager.exchange, {}
    encoded = (one for one in averager.reducers if one.policy.encoding.codec != DENSE)
    for position in sorted(i for reducer in encoded for i in reducer.parameters.positions):
        if exchange.residuals.of(position):
            # An exchange that fell back may have freed some.
            exchange.planner.make_state(np.array([position]))
        unsent, state = exchange.weights.saved(position), exchange.residuals.unscaled(position)
        if unsent.residual is not None and unsent.sketch is not None:
            state["weight_residual"] = unsent.residual.astype(_residual_type(exchange, position))
            state["weight_prints"] = storage.from_host(unsent.sketch.astype(np.float32))
        if unsent.mask is not None:
            state["weight_marks"] = paddle.assign(unsent.mask)
        if state:
            states[position] = state
    return states


def _residual_type(exchange: Exchange, position: int) -> str:
    """A weight's residual is saved in this type, which holds it exactly."""
    is_double = storage.dtype_of(exchange.entries[position].param) == "float64"
    return "float64" if is_double else "float32"


def _saved_memory(averager: Averager) -> dict[str, Any]:
    """It has the gradients' masks, and as JSON what the reducers have learnt of the script."""
    exchange = averager.exchange
    if not any(map(exchange.residuals.of, range(len(exchange.entries)))):
        return {}
    masked = sorted(exchange.masks.agreed)
    arrays = {f"{position}.marks": exchange.masks.agreed[position] for position in masked}
    optimizers = [_as_json(reducer.memory()) for reducer in averager.reducers]
    text = json.dumps({"optimizers": optimizers, "watched": list(map(str, masked))})
    arrays[_MEMORY] = np.frombuffer(text.encode(), np.uint8).copy()
    return {key: storage.from_host(array) for key, array in arrays.items()}


def _as_json(memory: Memory) -> dict[str, Any]:
    fallback, leak = memory.fallback, memory.fallback.leak
    return {
        "steps": fallback.steps,
        "level": {"average": fallback.level.average, "peak": fallback.level.peak},
        "echo": {"excess": fallback.echo.excess},
        "leak": {"factor": leak.factor, "norm": leak.norm, "mean_square": leak.mean_square},
        "unstable_until": fallback.unstable_until,
        "varying_until": fallback.varying_until,
        "edited": sorted(map(str, fallback.edited)),
        "noticed": sorted(map(str, fallback.noticed_edits)),
        "read": sorted(map(str, fallback.read)),
        "noticed_reads": sorted(map(str, fallback.noticed_reads)),
        "read_until": fallback.read_until,
        "passes": {
            "count": memory.passes.count,
            "history": memory.passes.history,
            "agreed": memory.has_any_looked,
            "seen": memory.has_looked,
        },
    }


def _from_json(saved: Mapping[str, Any], positions: Mapping[str, int]) -> Memory:
    level, leak, passes = saved["level"], saved["leak"], saved["passes"]
    fallback = Fallback(
        steps=saved["steps"],
        level=Level(average=level["average"], peak=level["peak"]),
        echo=Echo(excess=saved["echo"]["excess"]),
        leak=Leak(factor=leak["factor"], norm=leak["norm"], mean_square=leak["mean_square"]),
        unstable_until=saved["unstable_until"],
        varying_until=saved["varying_until"],
        edited={positions[number] for number in saved["edited"]},
        noticed_edits={positions[number] for number in saved["noticed"]},
        read={positions[number] for number in saved["read"]},
        noticed_reads={positions[number] for number in saved["noticed_reads"]},
        read_until=saved["read_until"],
    )
    counts = PassCounts(count=passes["count"], history=passes["history"])
    return Memory(fallback, counts, bool(passes["agreed"]), bool(passes["seen"]))


class _Loaded(NamedTuple):
    """A checkpoint has this for one entry."""

    state: dict[str, Array]
    mask: Array | None
    unsent: weights.Saved


def load(averager: Averager, state_dict: Mapping[str, Any]) -> None:
    """Reads and checks all of the checkpoint before anything changes."""
    _settle(averager)
    exchange = averager.exchange
    _stored(state_dict, LAYOUT)
    theirs = Layout.read(state_dict, LAYOUT)
    sharders = filter(None, (reducer.parameters.all_parts for reducer in averager.reducers))
    if any(sharder.awaits_buffers for sharder in sharders):
        averager.pending_load = functools.partial(load, averager, dict(state_dict))
        return
    ours = exchange.layout(with_experts=migrations.has_experts(theirs.format_version))
    # Under sharding, another job has cut the parameters into other parts.
    is_ours = theirs.matches(ours) or not exchange.options.is_sharded
    positions = {str(position): position for position in range(len(exchange.entries))}
    names = _names_by_position(state_dict, positions) if is_ours else {}
    # Falling back in the first steps would drop the residuals of a checkpoint without a memory.
    memories = [
        Memory(Fallback(FIRST_STEPS * bool(names)), PassCounts()) for _ in averager.reducers
    ]
    masked: set[int] = set()
    if names and migrations.has_memory(theirs.format_version):
        memories, masked = _read_memory(state_dict, positions, len(averager.reducers))
    whole = theirs if theirs.loads_whole_in(ours) else None
    loaded = {
        position: _read_entry(exchange, state_dict, position, own, whole, position in masked)
        for position, own in names.items()
    }
    if (names and not whole) or not is_ours:
        resharding.warn_of_other_ranks()

    exchange.forget(range(len(exchange.entries)))
    exchange.planner.make_state(np.array(list(loaded), np.int64))
    for position, (state, mask, unsent) in loaded.items():
        for name, value in state.items():
            held = exchange.residuals.of(position)[name]
            paddle.assign(storage.upload(np.asarray(value)).astype(held.dtype), held)
        exchange.masks.load(position, mask)
        exchange.weights.load(position, unsent)
    for reducer, memory in zip(averager.reducers, memories, strict=True):
        reducer.restore(memory)


def _names_by_position(
    state_dict: Mapping[str, Any], positions: Mapping[str, int]
) -> dict[int, set[str]]:
    names: dict[int, set[str]] = {}
    for key in state_dict.keys() - {LAYOUT, _MEMORY}:
        number, _, name = str(key).partition(".")
        if number not in positions:
            raise ValueError(
                f"The checkpoint has state for parameter {number!r}, but this exchange has "
                f"{len(positions)} parameters."
            )
        names.setdefault(positions[number], set()).add(name)
    return names


def _read_memory(
    state_dict: Mapping[str, Any], positions: Mapping[str, int], count: int
) -> tuple[list[Memory], set[int]]:
    text = _stored(state_dict, _MEMORY).tobytes()
    try:
        saved = json.loads(text)
        memories = [_from_json(migrations.EMPTY_MEMORY | x, positions) for x in saved["optimizers"]]
        masked = {positions[number] for number in saved["watched"]}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The checkpoint's {_MEMORY!r} is not of this job: {error!r}.") from error
    if len(memories) != count:
        raise ValueError(
            f"The checkpoint is of {len(memories)} optimizer(s), but this exchange has {count}."
        )
    return memories, masked


def _read_entry(
    exchange: Exchange,
    state_dict: Mapping[str, Any],
    position: int,
    names: Set[str],
    theirs: Layout | None,
    has_mask: bool,
) -> _Loaded:
    """Without their layout, the residuals are another rank's, and are left out."""
    read = functools.partial(_read, state_dict, position)
    placement = exchange.planner.placements[position]
    state, words = {"step": read("step", (1,), "int64")}, (masks.words_of(placement.numel),)
    was_exact = migrations.was_sent_exactly(exchange.options.is_sharded, names)
    if theirs and not was_exact:
        owed = resharding.saved_residuals(read, DOWN in names, placement, theirs, are_spread=False)
        state |= resharding.held(owed, placement, theirs)
    has_unsent = not names.isdisjoint({"weight_residual", "weight_prints"})
    dtype = _residual_type(exchange, position)
    unsent = weights.Saved(
        read("weight_residual", placement.shape, dtype) if has_unsent else None,
        read("weight_prints", (sketch.SUMS,)) if has_unsent else None,
        read("weight_marks", words, "int32") if "weight_marks" in names else None,
    )
    return _Loaded(state, read("marks", words, "int32") if has_mask else None, unsent)


def _stored(state_dict: Mapping[str, Any], key: str) -> Array:
    if key not in state_dict:
        raise ValueError(f"The checkpoint lacks the key {key!r}.")
    return np.asarray(state_dict[key])


def _read(
    state_dict: Mapping[str, Any],
    position: int,
    name: str,
    shape: tuple[int, ...],
    dtype: str = "float32",
) -> Array:
    value = migrations.restacked(_stored(state_dict, key := f"{position}.{name}"), shape)
    if (value.shape, str(value.dtype)) != (shape, dtype):
        raise ValueError(
            f"The checkpoint's {key!r} is {value.dtype}{list(value.shape)}, but this exchange "
            f"needs {dtype}{list(shape)}."
        )
    return value
