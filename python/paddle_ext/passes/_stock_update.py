"""Reads one of stock's PIR update ops as the arguments that `adam_` would take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext.optimizer._state import HALF_TYPES, math_type
from paddle_ext.passes._storage import Storage, is_given

OP_NAMES = ("pd_op.adam_", "pd_op.adamw_")
# In the order of both ops' results.
WRITTEN = ("param", "moment1", "moment2", "moment2_max", "beta1_pow", "beta2_pow", "master_param")


class UnsafeError(Exception):
    """Says why an update must stay as it is."""


@dataclass(frozen=True)
class Update:
    op: Any
    # One item of each of the op's lists.
    tensors: dict[str, Tensor]
    # What all updates of a fused op share.
    scalars: dict[str, Tensor]
    options: dict[str, Any]

    def kind(self) -> tuple[Any, ...]:
        types = [storage.dtype_of(self.tensors[name]) for name in ("param", "moment1")]
        scalars = [value.hash() for value in self.scalars.values()]
        return (*self.tensors, *types, *scalars, *self.options.values(), *roles(self.op).values())


def roles(op: Any) -> dict[str, int]:
    """What Paddle's pipeline passes sort ops by."""
    return {name: op.int_attr(name) for name in ("op_role", "chunk_id") if op.has_attr(name)}


def name_of(op: Any) -> str:
    param = op.operand_source(0)
    return param.name if param.has_name else "an unnamed parameter"


def read(op: Any, storage: Storage) -> Update:
    operands = zip(op.get_input_names(), op.operands_source(), strict=True)
    given, attrs = {name: value for name, value in operands if is_given(value)}, op.attrs()
    options: dict[str, Any] = {n: _constant(given[n]) for n in ("beta1", "beta2", "epsilon")}
    _check(given, attrs, options)
    rate, lr_scale = _unscaled(given["learning_rate"], storage)
    if decoupled := op.name() == "pd_op.adamw_":
        grad, decay = given["grad"], attrs["coeff"] * attrs["with_decay"]
    else:
        grad, decay = _without_l2_decay(given, storage)
    options |= {
        "lr_scale": lr_scale * attrs.get("lr_ratio", 1.0),
        "weight_decay": decay,
        "decoupled": decoupled,
    }
    tensors = {name: given[name] for name in WRITTEN if name in given} | {"grad": grad}
    skip = {"skip_update": given["skip_update"]} if "skip_update" in given else {}
    return Update(op, tensors, {"learning_rate": rate} | skip, options)


def _check(given: dict[str, Tensor], attrs: dict[str, Any], numbers: dict[str, Any]) -> None:
    param = given["param"]
    if any(value.is_dist() for value in given.values()):
        raise UnsafeError("its tensors are distributed")
    if not given["grad"].is_dense_tensor_type():
        raise UnsafeError("its gradient is sparse")
    if None in numbers.values():
        raise UnsafeError("its betas or epsilon are computed by the program")
    if attrs["use_global_beta_pow"]:
        raise UnsafeError("its beta powers are advanced by other ops")
    has_master = attrs["multi_precision"] and storage.dtype_of(param) in HALF_TYPES
    if (
        storage.dtype_of(given["beta1_pow"]) != math_type(param)
        or ("master_param" in given) != has_master
        or ("moment2_max" in given) != attrs.get("amsgrad", False)
    ):
        raise UnsafeError("its state has types or parts that the fused op lacks")


def _made_by(value: Tensor, name: str) -> Any:
    op = value.get_defining_op()
    return op if op is not None and op.name() == name else None


def _constant(value: Tensor) -> float | None:
    full = _made_by(value, "pd_op.full")
    if not full or any(
        user.name().endswith("_") and user.name() not in OP_NAMES for user in value.all_used_ops()
    ):
        return None
    # The attribute is a double, whatever type the op rounds it to.
    number = full.attrs()["value"]
    return float(np.float32(number) if storage.dtype_of(value) == "float32" else number)


def _unscaled(value: Tensor, storage: Storage) -> tuple[Tensor, float]:
    """Splits a value into another one and a constant factor."""
    if (scale := _made_by(value, "pd_op.scale")) and scale.attrs()["bias"] == 0:
        base, factor = scale.operand_source(0), _constant(scale.operand_source(1))
        if factor is not None and storage.is_unchanged_since(scale, [base, value]):
            return base, factor
    return value, 1.0


def _without_l2_decay(given: dict[str, Tensor], storage: Storage) -> tuple[Tensor, float]:
    """L2Decay leaves add_n([grad, scale(param)]), which the kernel does in the same pass."""
    total = given["grad"]
    add = _made_by(total, "pd_op.add_n")
    combine = add and _made_by(add.operand_source(0), "builtin.combine")
    if combine and combine.num_operands() == 2:
        grad, decayed = combine.operands_source()
        base, factor = _unscaled(decayed, storage)
        if (
            base.is_same(given.get("master_param", given["param"]))
            and grad.is_dense_tensor_type()
            and storage.is_unchanged_since(add, [grad, total, base])
        ):
            return grad, factor
    return total, 0.0
