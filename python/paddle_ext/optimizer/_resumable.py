"""Saves and loads the state of any of our optimizers, in any mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle.optimizer.lr import LambdaDecay, LRScheduler

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.sharding import is_empty_slice
from paddle_ext.optimizer import _checkpoint
from paddle_ext.optimizer._base import KernelOptimizer
from paddle_ext.optimizer._state import HALF_TYPES, StateSpec, converted


class ResumableOptimizer(KernelOptimizer):
    # All state that a checkpoint may hold. The first has its parameter's shape.
    _state_names: ClassVar[tuple[str, ...]]
    # The step count, which is all that a checkpoint holds for a frozen parameter with no state.
    _counter: ClassVar[str]
    # A checkpoint that waits for `split_param` to make its slices, at the first step.
    _held: dict[str, Any] | None = None

    def _checkpoint_params(self) -> list[Tensor]:
        if self._state_is_in_program():
            return [param for param in self._groups.known.values() if self._state.of(param)]
        self._groups.meet(self._groups.listed())
        known = self._groups.known.values()
        return [param for param in known if self._state.of(param) or not is_empty_slice(param)]

    def _take_step(self, params: list[Tensor], grads: list[Tensor]) -> None:
        if self._held is not None:
            self._load_tensors(self._held)
            self._held = None
        super()._take_step(params, grads)

    def state_dict(self) -> dict[str, Any]:
        """The state, under stock's keys. In static mode it is copied from the global scope."""
        params = self._checkpoint_params()
        if not self._state_is_in_program():
            listed = self._groups.listed()
            self._create_state([p for p in listed if not (p.stop_gradient or is_empty_slice(p))])
        result: dict[str, Any] = dict(self._held or {})
        for name in self._state_names:
            for param in params:
                result |= self._export(param, name)
        masters = {param.name: self._state.master(param) for param in params}
        if masters := {name: modes.exported(m) for name, m in masters.items() if m is not None}:
            result["master_weights"] = masters
        if isinstance(self._learning_rate, LRScheduler):
            result["LR_Scheduler"] = self._learning_rate.state_dict()
        return result

    def _export(self, param: Tensor, name: str) -> dict[str, Any]:
        state, key, dtype = (
            self._state.of(param),
            self._state.key(param, name),
            modes.dtype_of(param),
        )
        if name not in state:
            # Listing frozen parameters too lets a model with other names be matched by position.
            return {key: paddle.zeros([1], "int64")} if name == self._counter else {}
        value = modes.exported(state[name])
        if dtype not in HALF_TYPES or not self._is_half_in_stock(name):
            return {key: value}
        narrow = converted(value, dtype) if isinstance(value, np.ndarray) else value.astype(dtype)
        return {key: narrow, self._state.key(param, name + _checkpoint.EXACT): value}

    def _is_half_in_stock(self, name: str) -> bool:
        """Whether stock keeps in a half parameter's type what we keep in float32."""
        return name == self._state_names[0] and not self._multi_precision

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads our own or the stock twin's state, whole or not at all.

        The model may have been built again under other parameter names. In static mode, run the
        startup program first.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, but is {type(state_dict)}.")
        scheduler = self._learning_rate if isinstance(self._learning_rate, LRScheduler) else None
        if scheduler and "LR_Scheduler" not in state_dict:
            # A static program's file has none, and neither need LambdaDecay's in stock.
            if not (self._state_is_in_program() or isinstance(scheduler, LambdaDecay)):
                raise ValueError("The checkpoint lacks the key 'LR_Scheduler'.")
            scheduler = None
        listed = self._groups.listed()
        if listed and all(map(is_empty_slice, listed)):
            self._held = dict(state_dict)
        else:
            self._load_tensors(state_dict)
        if scheduler:
            scheduler.set_state_dict(state_dict["LR_Scheduler"])

    load_state_dict = set_state_dict

    def _load_tensors(self, state_dict: Mapping[str, Any]) -> None:
        params = self._checkpoint_params()
        saved = _checkpoint.read(state_dict, params, self._state_names, self._counter, self._name)
        specs = self._specs_to_load(state_dict, saved)
        for name, entry in saved.items():
            param = self._groups.known[name]
            entry.check(specs[name], param, self._state.wants_master(param))

        self._create_state([self._groups.known[name] for name in saved])
        for param in params:
            self._load(param, saved.get(param.name, _checkpoint.Saved()), specs.get(param.name, []))
        self._signature = None

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, _checkpoint.Saved]
    ) -> dict[str, list[StateSpec]]:
        """What each saved parameter must hold. A subclass may first rewrite the entries."""
        return {name: self._state_specs(self._groups.known[name]) for name in saved}

    def _load(self, param: Tensor, entry: _checkpoint.Saved, specs: list[StateSpec]) -> None:
        if specs:
            self._state.create(param, specs)
        if not self._state.of(param):
            return
        starts = {spec.name: spec.start for spec in self._state_specs(param)}
        for name, tensor in self._state.of(param).items():
            if (value := entry.value(name)) is None:
                value = np.broadcast_to(starts.get(name, 0.0), tensor.shape)
            array = _checkpoint.as_array(value)
            modes.write(tensor, converted(array, modes.dtype_of(tensor)))
        if self._state.master(param) is not None:
            master = None if entry.master is None else _checkpoint.as_array(entry.master)
            self._state.load_master(param, master)
