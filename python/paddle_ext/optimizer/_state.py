"""The tensors that an optimizer keeps for each parameter, under stock's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_ext._paddle import modes, storage
from paddle_ext._paddle.any_optimizer import Insides
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import words_of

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
    return "float64" if storage.dtype_of(param) == "float64" else "float32"


def converted(array: Array, dtype: str) -> Array:
    """Casts on the host, where bfloat16 travels as the uint16 of its bits."""
    if storage.dtype_of(array) == dtype:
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

    def __init__(self, insides: Insides) -> None:
        self._insides = insides
        self._tensors: dict[str, dict[str, Tensor]] = {}
        # What a subclass has asked for with `_add_accumulator`, by the parameter's name.
        self._added: dict[str, dict[str, StateSpec]] = {}
        # Where each tensor was filed: its label and its owner's name, by its own two names.
        self._filed: dict[tuple[str, str], tuple[str, str]] = {}
        self._ids: list[bytes] = []
        # Held, so that no other tensor can get their ids.
        self._masters: dict[str, Tensor] = {}

    def follow_script(self) -> bool:
        """Returns whether a script has replaced or removed state, as restarts of Adam do."""
        accumulators, masters = self._insides.accumulators, self._insides.masters
        ids = [words_of(one.values()) for one in (masters, *accumulators.values())]
        if ids == self._ids:
            return False
        has_changed = any(masters.get(name) is not one for name, one in self._masters.items())
        self._ids, self._masters = ids, dict(masters)
        for (param, name), (label, owner) in list(self._filed.items()):
            tensor = accumulators.get(label, {}).get(owner)
            if tensor is not self._tensors[param][name]:
                has_changed, self._tensors[param][name] = True, tensor
            if tensor is None:
                del self._tensors[param][name], self._filed[param, name]
        return has_changed

    def _file(self, param: Tensor, name: str, tensor: Tensor, owner: Tensor) -> None:
        self._insides.accumulators.setdefault(self._label(name), {})[owner.name] = tensor
        self._tensors[param.name][name] = tensor
        self._filed[param.name, name] = self._label(name), owner.name
        self._ids = []

    def of(self, param: Tensor) -> dict[str, Tensor]:
        return self._tensors.get(param.name, {})

    def wants_master(self, param: Tensor) -> bool:
        # paddle.amp.decorate sets the flag after the optimizer is made.
        return bool(self._insides.multi_precision) and storage.dtype_of(param) in HALF_TYPES

    def master(self, param: Tensor) -> Tensor | None:
        return self._insides.masters.get(param.name) if self.wants_master(param) else None

    def key(self, param: Tensor, name: str) -> str:
        """The key that stock gives this state in a new process."""
        return f"{self._owner(param)}_{self._label(name)}_0"

    def added_names(self) -> list[str]:
        return list({name: None for specs in self._added.values() for name in specs})

    def with_added(self, param: Tensor, specs: list[StateSpec]) -> list[StateSpec]:
        return list(({s.name: s for s in specs} | self._added.get(param.name, {})).values())

    def add(self, param: Tensor, spec: StateSpec) -> Tensor:
        if spec.name not in self.of(param):
            self._added.setdefault(param.name, {})[spec.name] = spec
            self.create(param, [])
        return self.of(param)[spec.name]

    def create(self, param: Tensor, specs: list[StateSpec]) -> None:
        """Adds what is missing, and follows a parameter that has changed its type."""
        masters, accumulators = self._insides.masters, self._insides.accumulators
        if self.wants_master(param) != (param.name in masters):
            former = masters.pop(param.name, param)
            for by_owner in accumulators.values():
                by_owner.pop(former.name, None)
            if self.wants_master(param):
                self._create_master(param)
        tensors, owner = self._tensors.setdefault(param.name, {}), masters.get(param.name, param)
        for spec in self.with_added(param, specs):
            label, tensor = self._label(spec.name), tensors.get(spec.name)
            if tensor is None:
                tensor = storage.new_state(
                    f"{owner.name}_{label}", spec.shape, spec.dtype, spec.start
                )
                self._insides.state_names.append(tensor.name)
            elif storage.dtype_of(tensor) != spec.dtype:
                tensor = tensor.astype(spec.dtype)
                tensor.name = self.key(param, spec.name)
            self._file(param, spec.name, tensor, owner)

    def rename(self, names: Mapping[str, str], params: Iterable[Tensor]) -> None:
        """`names` leads from the former names to those that the parameters have now."""
        masters, accumulators = self._insides.masters, self._insides.accumulators
        for table in (masters, self._tensors, self._added):
            table.update({names[old]: table.pop(old) for old in names if old in table})
        accumulators.clear()
        self._filed.clear()
        for param in params:
            if (owner := masters.get(param.name, param)) is not param:
                owner.name = f"{param.name}_fp32_master_0"
            for name, tensor in self.of(param).items():
                tensor.name = self.key(param, name)
                self._file(param, name, tensor, owner)

    def exported_master(self, param: Tensor) -> Tensor | Array:
        """A stale one is mended in a copy. The weights may be there only for the moment, such as an
        average that one rank saves."""
        master = self.master(param)
        if self._insides.masters_lead:
            return master
        if isinstance(master, paddle.Tensor) and not (
            storage.has_memory(param) and storage.is_stale(master, param).any()
        ):
            return master
        exact, weight = storage.read(master), converted(storage.read(param), "float32")
        rounded = converted(converted(exact, storage.dtype_of(param)), "float32")
        return storage.from_host(np.where(rounded == weight, exact, weight))

    def refresh_master(self, param: Tensor) -> None:
        """For an update by Paddle's own ops. Our kernels do this as they go."""
        if (master := self.master(param)) is not None:
            storage.refresh_master(master, param)

    def load_master(self, param: Tensor, value: Array | None) -> None:
        """With no value, the master weight starts again from its parameter."""
        source = storage.read(param) if value is None else value
        storage.write(self.master(param), converted(source, "float32"))

    def _create_master(self, param: Tensor) -> None:
        if modes.is_variable(param):
            self._insides.create_master(param)
            return
        master = param.detach().astype("float32")
        master.name = self._owner(param)
        self._insides.masters[param.name] = master

    def _owner(self, param: Tensor) -> str:
        return f"{param.name}_fp32_master_0" if self.wants_master(param) else param.name

    def _label(self, name: str) -> str:
        return f"{self._insides.prefix}_{name}" if self._insides.prefix else name
