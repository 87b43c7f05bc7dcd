"""Folds the `scale` ops that advance Adam's beta powers into the legacy update ops."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from paddle_ext._paddle import ops

_BETAS = ("Beta1", "Beta2")


class _UnsafeError(Exception):
    pass


def fold(program: Any) -> list[tuple[str, str]]:
    """Returns each parameter whose `scale` ops stay, with the reason."""
    users: dict[str, list[Any]] = defaultdict(list)
    for block in program.blocks:
        for op in block.ops:
            for name in {*op.input_arg_names, *op.output_arg_names}:
                users[name].append(op)
    left, folded = [], set()
    for block in program.blocks:
        for op in block.ops:
            if op.type not in ("adam", "adamw") or not any(
                user.type == "scale" for beta in _BETAS for user in users[_power(op, beta)]
            ):
                continue
            try:
                folded |= {id(_scale_op(op, beta, users)) for beta in _BETAS}
            except _UnsafeError as reason:
                left.append((op.input("Param")[0], str(reason)))
                continue
            ops.set_attribute(op, "use_global_beta_pow", False)
            for beta in _BETAS:
                op.desc.set_output(f"{beta}PowOut", [_power(op, beta)])
    for block in program.blocks:
        for index in reversed(range(len(block.ops))):
            if id(block.ops[index]) in folded:
                ops.remove(block, index)
    # The executor's cache goes by a hash of the flushed description.
    program.desc.flush()
    return left


def _power(op: Any, beta: str) -> str:
    return op.input(f"{beta}Pow")[0]


def _has(op: Any, slot: str) -> bool:
    return slot in op.input_names and bool(op.input(slot))


def _scale_op(update: Any, beta: str, users: dict[str, list[Any]]) -> Any:
    """The op that does to this power just what the update would do itself."""
    power, slot = _power(update, beta), f"{beta}PowOut"
    outputs = update.output(slot) if slot in update.output_names else []
    if power in outputs and not update.attr("use_global_beta_pow"):
        raise _UnsafeError("the update advances its beta powers, and a scale op uses them too")
    if _has(update, "SkipUpdate"):
        raise _UnsafeError("its scale ops also run in steps that are skipped")
    first, scale, *others = [*users[power], None]
    used_outputs = [name for name in outputs if name != power and len(users[name]) > 1]
    if first is not update or scale is None or any(others) or used_outputs:
        raise _UnsafeError("its beta powers are shared with other ops")
    if not (
        scale.type == "scale"
        and scale.block is update.block
        and scale.input("X") == scale.output("Out") == [power]
        and not (_has(scale, "ScaleTensor") or _has(update, f"{beta}Tensor") or scale.attr("bias"))
        and math.isclose(scale.attr("scale"), update.attr(beta.lower()), rel_tol=1e-7)
    ):
        raise _UnsafeError("its scale ops do something else than multiply by the betas")
    return scale
