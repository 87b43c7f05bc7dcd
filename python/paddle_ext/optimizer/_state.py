"""The tensors that an optimizer keeps for each parameter, under stock's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Array, Tensor

HALF_TYPES = ("float16", "bfloat16")
ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


@dataclass(frozen=True)
class StateSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str
    # Starts afresh where a checkpoint lacks it.
    optional: bool = False
    # Ends the message that refuses a checkpoint where it has another shape.
    hint: str = ""
    start: float = 0.0


def math_type(param: Tensor) -> str:
    return "float64" if modes.dtype_of(param) == "float64" else "float32"


def converted(array: Array, dtype: str) -> Array:
    """Casts on the host, where bfloat16 travels as the uint16 of its bits."""
    if modes.dtype_of(array) == dtype:
        return array
    if array.dtype == np.uint16:
        array = np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    if dtype != "bfloat16":
        return array.astype(dtype)
    bits = array.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)


class State:
    """Lives in the optimizer's `_accumulators` and `_master_weights`, where Fleet looks for it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._tensors: dict[str, dict[str, Tensor]] = {}
        # Master weights made for a checkpoint, whose parameters may be loaded before the next step.
        self._provisional: set[str] = set()

    def of(self, param: Tensor) -> dict[str, Tensor]:
        return self._tensors.get(param.name, {})

    def wants_master(self, param: Tensor) -> bool:
        # paddle.amp.decorate sets the flag after the optimizer is made.
        return bool(self._optimizer._multi_precision) and modes.dtype_of(param) in HALF_TYPES

    def master(self, param: Tensor) -> Tensor | None:
        return self._optimizer._master_weights.get(param.name) if self.wants_master(param) else None

    def key(self, param: Tensor, name: str) -> str:
        """The key that stock gives this state in a new process."""
        return f"{self._owner(param)}_{self._label(name)}_0"

    def create(self, param: Tensor, specs: list[StateSpec]) -> None:
        """Adds what is missing, and follows a parameter that has changed its type."""
        if self.wants_master(param) and self.master(param) is None:
            self._create_master(param)
        tensors = self._tensors.setdefault(param.name, {})
        master = self.master(param)
        owner = param if master is None else master
        for spec in specs:
            label, tensor = self._label(spec.name), tensors.get(spec.name)
            if tensor is None:
                tensor = modes.new_state(
                    f"{owner.name}_{label}", spec.shape, spec.dtype, spec.start
                )
                self._optimizer._opti_name_list.append(tensor.name)
            elif modes.dtype_of(tensor) != spec.dtype:
                tensor = tensor.astype(spec.dtype)
            tensors[spec.name] = self._optimizer._accumulators[label][owner.name] = tensor

    def settle_master(self, param: Tensor) -> None:
        """Before an update: a master weight that was neither trained nor loaded is copied anew."""
        if param.name in self._provisional:
            self.load_master(param, modes.read(param))

    def load_master(self, param: Tensor, value: Array | None) -> None:
        """With no value, the master weight starts again from its parameter."""
        source = modes.read(param) if value is None else value
        modes.write(self.master(param), converted(source, "float32"))
        self._provisional.discard(param.name)
        if value is None:
            self._provisional.add(param.name)

    def _create_master(self, param: Tensor) -> None:
        if modes.is_variable(param):
            self._optimizer._create_master_weight(param)
            return
        master = param.detach().astype("float32")
        master.name = self._owner(param)
        self._optimizer._master_weights[param.name] = master
        self._provisional.add(param.name)

    def _owner(self, param: Tensor) -> str:
        return f"{param.name}_fp32_master_0" if self.wants_master(param) else param.name

    def _label(self, name: str) -> str:
        return f"{self._optimizer._name}_{name}" if self._optimizer._name else name
