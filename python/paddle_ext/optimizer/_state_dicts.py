"""Turns an optimizer's state into a state_dict and back, in any mode."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext.optimizer import _checkpoint
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._state import HALF_TYPES, State, StateSpec, converted


class StateDicts:
    def __init__(
        self,
        state: State,
        names: Sequence[str],
        counter: str,
        specs_of: Callable[[Tensor], list[StateSpec]],
        is_half_in_stock: Callable[[str], bool],
    ) -> None:
        """`names` has all state that a checkpoint may hold; the first has its parameter's shape.
        `counter` is the step count, which is all that it holds for a frozen parameter."""
        self._state, self._names, self._counter = state, names, counter
        self._specs_of, self._is_half_in_stock = specs_of, is_half_in_stock

    def _all_names(self) -> list[str]:
        return list(dict.fromkeys([*self._names, *self._state.added_names()]))

    def exported(self, params: Sequence[Tensor]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name in self._all_names():
            for param in params:
                result |= self._export(param, name)
        if masters := [param for param in params if self._state.master(param) is not None]:
            result["master_weights"] = {p.name: self._state.exported_master(p) for p in masters}
        return result

    def _export(self, param: Tensor, name: str) -> dict[str, Any]:
        state, key, dtype = (
            self._state.of(param),
            self._state.key(param, name),
            storage.dtype_of(param),
        )
        if name not in state:
            # Listing frozen parameters too lets a model with other names be matched by position.
            return {key: paddle.zeros([1], "int64")} if name == self._counter else {}
        value = storage.exported(state[name])
        if dtype not in HALF_TYPES or not self._is_half_in_stock(name):
            return {key: value}
        narrow = converted(value, dtype) if isinstance(value, np.ndarray) else value.astype(dtype)
        return {key: narrow, self._state.key(param, name + _checkpoint.EXACT): value}

    def read(
        self, state_dict: Mapping[str, Any], params: Sequence[Tensor], prefix: str | None
    ) -> dict[str, Saved]:
        """The entries that hold any state, by our parameters' names."""
        listed = _checkpoint.read(state_dict, params, self._all_names(), self._counter, prefix)
        if not listed and any(map(self._has_trained, params)):
            raise ValueError(
                f"The checkpoint holds no state (its keys are {list(state_dict)}), and would erase "
                "this optimizer's. To start afresh, make a new optimizer."
            )
        absent = [p.name for p in params if p.name not in listed and not p.stop_gradient]
        if listed and absent:
            warnings.warn(
                f"The checkpoint has no state for {len(absent)} of the {len(params)} parameters "
                f"({absent[0]}, ...), which start afresh.",
                stacklevel=2,
            )
        return {name: entry for name, entry in listed.items() if not entry.is_blank(self._counter)}

    def load(
        self, params: Sequence[Tensor], saved: dict[str, Saved], specs: dict[str, list[StateSpec]]
    ) -> None:
        """Once the entries have been checked against the specs."""
        # The checkpoint may be this optimizer's own live tensors, now meant for other parameters.
        own = {id(tensor): p.name for p in params for tensor in self._tensors_of(p)}
        for name, entry in saved.items():
            entry.copy_unless_of(name, own)
        for param in params:
            self._load(param, saved.get(param.name, Saved()), specs.get(param.name, []))

    def _tensors_of(self, param: Tensor) -> list[Tensor]:
        master = self._state.master(param)
        return [*self._state.of(param).values(), *([] if master is None else [master])]

    def _starts(self, param: Tensor) -> dict[str, float]:
        return {s.name: s.start for s in self._state.with_added(param, self._specs_of(param))}

    def _has_trained(self, param: Tensor) -> bool:
        state = self._state.of(param)
        starts = self._starts(param) if state else {}
        return not all(
            np.allclose(converted(storage.read(tensor), "float64"), starts.get(name, 0.0), 1e-6, 0)
            for name, tensor in state.items()
        )

    def _load(self, param: Tensor, entry: Saved, specs: list[StateSpec]) -> None:
        if specs:
            self._state.create(param, specs)
        if not self._state.of(param):
            return
        starts = self._starts(param)
        for name, tensor in self._state.of(param).items():
            if (value := entry.value(name)) is None:
                value = np.broadcast_to(starts.get(name, 0.0), tensor.shape)
            array = _checkpoint.as_array(value)
            storage.write(tensor, converted(array, storage.dtype_of(tensor)))
        if self._state.master(param) is not None:
            master = None if entry.master is None else _checkpoint.as_array(entry.master)
            self._state.load_master(param, master)
