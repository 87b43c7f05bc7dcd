"""Saves and loads the state of any of our optimizers, in any mode."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle.optimizer.lr import LambdaDecay, LRScheduler

from paddle_ext import _interrupts
from paddle_ext._paddle import storage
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
        self._follow_names()
        if self._state_is_in_program():
            return [param for param in self._groups.known.values() if self._state.of(param)]
        self._groups.meet(self._groups.listed())
        known = self._groups.known.values()
        return [param for param in known if self._state.of(param) or not is_empty_slice(param)]

    def _all_state_names(self) -> list[str]:
        return list(dict.fromkeys([*self._state_names, *self._state.added_names()]))

    def _take_step(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        if self._held is not None:
            self._load_tensors(self._held)
            self._held = None
        super()._take_step(params, grads)

    def _complete_state(self) -> None:
        """Makes every trainable parameter's, and lets a frozen one's follow its type."""
        if not self._state_is_in_program():
            listed = [param for param in self._groups.listed() if not is_empty_slice(param)]
            wanted = [p for p in listed if self._state.of(p) or not p.stop_gradient]
            self._prepare_state(wanted)

    def _prepare_state(self, params: Sequence[Tensor]) -> None:
        """Outside a step."""
        self._create_state(params)

    def state_dict(self) -> dict[str, Any]:
        """The state, under stock's keys. In static mode it is copied from the global scope."""
        params = self._checkpoint_params()
        self._complete_state()
        result: dict[str, Any] = dict(self._held or {})
        for name in self._all_state_names():
            for param in params:
                result |= self._export(param, name)
        if masters := [param for param in params if self._state.master(param) is not None]:
            result["master_weights"] = {p.name: self._state.exported_master(p) for p in masters}
        if isinstance(self._learning_rate, LRScheduler):
            result["LR_Scheduler"] = self._learning_rate.state_dict()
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
        if scheduler:
            _checkpoint.check_scheduler(scheduler, state_dict["LR_Scheduler"])
        listed = self._groups.listed()
        with _interrupts.held():
            if listed and all(map(is_empty_slice, listed)):
                self._held = dict(state_dict)
            else:
                self._load_tensors(state_dict)
            if scheduler:
                scheduler.set_state_dict(state_dict["LR_Scheduler"])

    load_state_dict = set_state_dict

    def _load_tensors(self, state_dict: Mapping[str, Any]) -> None:
        params = self._checkpoint_params()
        saved, specs = self._checked(state_dict, params)
        self._prepare_state([p for p in params if p.name in specs or self._state.of(p)])
        # The checkpoint may be this optimizer's own live tensors, now meant for other parameters.
        own = {id(tensor): p.name for p in params for tensor in self._tensors_of(p)}
        for name, entry in saved.items():
            entry.copy_unless_of(name, own)
        for param in params:
            self._load(param, saved.get(param.name, _checkpoint.Saved()), specs.get(param.name, []))

    def _tensors_of(self, param: Tensor) -> list[Tensor]:
        master = self._state.master(param)
        return [*self._state.of(param).values(), *([] if master is None else [master])]

    def _checked(
        self, state_dict: Mapping[str, Any], params: Sequence[Tensor]
    ) -> tuple[dict[str, _checkpoint.Saved], dict[str, list[StateSpec]]]:
        """Each parameter's entry, and what that holds. Raises unless all of it can be loaded."""
        listed = _checkpoint.read(
            state_dict, params, self._all_state_names(), self._counter, self._name
        )
        if not listed and any(map(self._has_trained, params)):
            raise ValueError(
                f"The checkpoint holds no state (its keys are {list(state_dict)}), and would erase "
                "this optimizer's. To start afresh, make a new optimizer."
            )
        saved = {name: entry for name, entry in listed.items() if not entry.is_blank(self._counter)}
        specs = self._specs_to_load(state_dict, saved)
        for name, entry in saved.items():
            param = self._groups.known[name]
            specs[name] = self._state.with_added(param, specs[name])
            entry.check(specs[name], param, self._state.wants_master(param))
        absent = [p.name for p in params if p.name not in listed and not p.stop_gradient]
        if listed and absent:
            warnings.warn(
                f"The checkpoint has no state for {len(absent)} of the {len(params)} parameters "
                f"({absent[0]}, ...), which start afresh.",
                stacklevel=2,
            )
        return saved, specs

    def _starts(self, param: Tensor) -> dict[str, float]:
        return {s.name: s.start for s in self._state.with_added(param, self._state_specs(param))}

    def _has_trained(self, param: Tensor) -> bool:
        state = self._state.of(param)
        starts = self._starts(param) if state else {}
        return not all(
            np.allclose(converted(storage.read(tensor), "float64"), starts.get(name, 0.0), 1e-6, 0)
            for name, tensor in state.items()
        )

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
        starts = self._starts(param)
        for name, tensor in self._state.of(param).items():
            if (value := entry.value(name)) is None:
                value = np.broadcast_to(starts.get(name, 0.0), tensor.shape)
            array = _checkpoint.as_array(value)
            storage.write(tensor, converted(array, storage.dtype_of(tensor)))
        if self._state.master(param) is not None:
            master = None if entry.master is None else _checkpoint.as_array(entry.master)
            self._state.load_master(param, master)
