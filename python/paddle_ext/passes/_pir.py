"""Gathers a PIR program's Adam updates into fused ops, each at the place of its last member."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import paddle

from paddle_ext import _ops
from paddle_ext._paddle import modes
from paddle_ext.passes import _stock_update
from paddle_ext.passes._stock_update import OP_NAMES, WRITTEN, UnsafeError, Update, name_of
from paddle_ext.passes._storage import Storage, is_given

# What stock makes for each update's constants, rate and L2 decay.
_HELPERS = ("pd_op.full", "pd_op.scale", "pd_op.add_n", "builtin.combine")


@dataclass
class _Gathering:
    updates: list[Update] = field(default_factory=list)
    touched: set[Hashable] = field(default_factory=set)
    written: set[Hashable] = field(default_factory=set)
    end: int = 0


def fuse(program: Any) -> list[tuple[str, str]]:
    """Returns each parameter that was left alone or apart, with the reason."""
    with modes.building(program):
        gatherings, left = _gather(program.global_block())
        # The last first, since an update's operands may be the results of an earlier one.
        for gathering in sorted(gatherings, key=lambda one: -one.end):
            _replace(gathering.updates)
    return left


def _gather(block: Any) -> tuple[list[_Gathering], list[tuple[str, str]]]:
    """An update may move down past any op, unless one of the two writes what the other uses."""
    storage, left = Storage(), []
    gatherings: list[_Gathering] = []
    latest: dict[Any, _Gathering] = {}
    # The kinds whose latest gathering can take no more, and the op that closed it.
    closed: dict[Any, str] = {}
    for index, op in enumerate(block.ops):
        update, (touched, written) = None, storage.effects(op)
        left += [(name_of(inner), "it is inside a control-flow op") for inner in _inner_updates(op)]
        if op.name() in OP_NAMES:
            pairs = _results_and_operands(op)
            written = storage.of(operand for _, operand in pairs)
            try:
                update = _stock_update.read(op, storage)
                touched |= storage.of([*update.tensors.values(), *update.scalars.values()])
            except UnsafeError as error:
                left.append((name_of(op), str(error)))
        for kind, earlier in latest.items():
            if op.num_regions() or earlier.written & touched or earlier.touched & written:
                closed.setdefault(kind, op.name())
        storage.record(op, written)
        if op.name() in OP_NAMES:
            for result, operand in pairs:
                storage.alias(result, operand)
        if update is None:
            continue
        if (kind := update.kind()) in closed:
            reason = f"{closed.pop(kind)} must run between it and the like updates before it"
            left.append((name_of(op), reason))
            del latest[kind]
        if kind not in latest:
            gatherings.append(latest.setdefault(kind, _Gathering()))
        latest[kind].updates.append(update)
        latest[kind].touched |= touched
        latest[kind].written |= written
        latest[kind].end = index
    return gatherings, left


def _inner_updates(op: Any) -> Iterator[Any]:
    for block in op.blocks():
        for inner in block.ops:
            yield from [inner] if inner.name() in OP_NAMES else _inner_updates(inner)


def _results_and_operands(op: Any) -> list[tuple[Any, Any]]:
    operands = dict(zip(op.get_input_names(), op.operands_source(), strict=True))
    pairs = zip(op.results(), (operands[name] for name in WRITTEN), strict=True)
    return [(result, operand) for result, operand in pairs if is_given(operand)]


def _replace(updates: list[Update]) -> None:
    last = updates[-1]
    lists: dict[str, Any] = {name: [one.tensors[name] for one in updates] for name in last.tensors}
    paddle.pir.set_insertion_point(last.op)
    outputs = _ops.adam_(**lists, **last.scalars, **last.options)
    for name, value in _stock_update.roles(last.op).items():
        outputs[0][0].get_defining_op().operand_source(0).get_defining_op().set_int_attr(
            name, value
        )
    for i, one in enumerate(updates):
        for result, fused in zip(one.op.results(), outputs, strict=True):
            if fused is not None:
                result.replace_all_uses_with(fused[i])
    paddle.pir.reset_insertion_point_to_end()
    # The executor prints the whole program at every run, so each unused op costs time.
    for unpacking in [fused[0].get_defining_op() for fused in outputs if fused is not None]:
        if all(result.use_empty() for result in unpacking.results()):
            unpacking.erase()
    for one in updates:
        _erase(one.op)


def _erase(op: Any) -> None:
    """With the helpers that nothing else uses."""
    sources = [value.get_defining_op() for value in op.operands_source() if is_given(value)]
    helpers = {one.id(): one for one in sources if one is not None and one.name() in _HELPERS}
    op.erase()
    for helper in helpers.values():
        if helper.result(0).use_empty() and not helper.result(0).persistable:
            _erase(helper)
