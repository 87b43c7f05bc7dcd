"""What all our optimizers share: groups, state, and a plan that is kept from step to step."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _arguments
from paddle_ext._paddle import fleet, modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.optimizer import OptimizerBase
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.optimizer._decay import Decay, Group
from paddle_ext.optimizer._groups import Groups
from paddle_ext.optimizer._roster import Roster
from paddle_ext.optimizer._state import HALF_TYPES, State, StateSpec

_FLOAT_TYPES = ("float32", "float64", *HALF_TYPES)


class KernelOptimizer(OptimizerBase):
    """A subclass checks its own options, describes its state, and implements `_optimize`."""

    def __init__(
        self,
        learning_rate: Any,
        parameters: Any,
        regularizer: Any,
        grad_clip: Any,
        multi_precision: bool,
        name: str | None,
        decay: Decay,
    ) -> None:
        learning_rate = _arguments.learning_rate(learning_rate)
        self._groups = Groups(self, decay)
        self._check_options({})
        if isinstance(parameters, Iterable) and not isinstance(parameters, paddle.Tensor | dict):
            parameters = list(parameters)
            if not parameters:
                raise ValueError("parameters must not be empty.")
            for group in parameters if isinstance(parameters[0], dict) else ():
                self._groups.check(group)
                self._check_options(group)
        regularizer = _arguments.regularizer(regularizer)
        super().__init__(learning_rate, parameters, regularizer, grad_clip, name)
        self._multi_precision = multi_precision
        self._state = State(self)
        self._roster: Roster | None = None
        # The last step's parameters, and its plan.
        self._planned: tuple[Any, Any] = None, None
        self._groups.meet(self._groups.listed())

    def __deepcopy__(self, memo: dict[int, Any]) -> KernelOptimizer:
        self._follow_names()
        twin = memo[id(self)] = type(self).__new__(type(self))
        fresh = self._not_copied()
        kept = {name: value for name, value in vars(self).items() if name not in fresh}
        twin.__dict__.update(copy.deepcopy(kept, memo) | fresh)
        for param, own in zip(
            self._groups.known.values(), twin._groups.known.values(), strict=True
        ):
            # Paddle's copy of a parameter drops this mark.
            if fleet.is_local(param):
                own.no_sync = True
        twin._groups.decay.note_copies(twin._follow_names())
        return twin

    def _not_copied(self) -> dict[str, Any]:
        """What a deep copy starts with, in place of attributes that belong to this object."""
        return {"_roster": None, "_planned": (None, None), "_learning_rate_map": {}, "helper": None}

    def _follow_names(self) -> dict[str, str]:
        """State is filed by name, as in stock. Paddle renames a parameter that it copies."""
        if names := self._groups.follow_names():
            self._state.rename(names, self._groups.known.values())
            self._roster = None
        return names

    def _take_step(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        self._follow_names()
        super()._take_step(params, grads)

    def _check_options(self, group: Group) -> None:
        """Of the update itself. What the group lacks is the optimizer's."""
        raise NotImplementedError

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        raise NotImplementedError

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        self._follow_names()
        self._groups.check(param_group)
        self._check_options(param_group)
        self._param_groups.append(self._groups.add(param_group))

    def _create_state(self, params: Sequence[Tensor]) -> None:
        self._groups.meet(params)
        for param in params:
            if storage.dtype_of(param) not in _FLOAT_TYPES:
                raise TypeError(
                    f"{param.name} is {storage.dtype_of(param)}, but must be one of {_FLOAT_TYPES}."
                )
        # The roster holds the tensors, and those of a parameter that has been cast are replaced.
        self._roster = None
        with modes.lasting():
            for param in params:
                self._state.create(param, self._state_specs(param))

    def _enrol(self, params: Sequence[Tensor], also: Any) -> Roster:
        """Makes the parameters' state, and a roster that has them."""
        members = {param.name: param for param in params}
        self._groups.meet(params)
        if modes.is_dynamic():
            known = self._groups.known
            members = {n: p for n, p in known.items() if n in members or self._state.of(p)}
        self._create_state(list(members.values()))
        self._follow_names()
        return Roster(self._groups, self._state, list(members.values()), also)

    def _make_plan(self, roster: Roster, index: Index) -> Any:
        """What a step needs for these of the roster's parameters. It must be quick to make, since
        a mixture of experts has another set in every step."""
        return roster, index, roster.batches(index), roster.unfused(index)

    def _plan(self, params: Sequence[Tensor], *also: Any) -> Any:
        params, roster, also = TensorList.of(params), self._roster, (self._multi_precision, *also)
        if not modes.is_dynamic():
            # A program's variable is a new Python object each time.
            roster = self._enrol(params, also)
            places = {param.name: i for i, param in enumerate(roster.params)}
            return self._make_plan(roster, np.array([places[p.name] for p in params], np.int64))
        if roster is None or not roster.is_current(also) or roster.params.find(params) is None:
            self._roster = roster = self._enrol(params, also)
            self._planned = None, None
        if self._planned[0] != params.words:
            index = roster.params.find(params)
            assert index is not None
            self._planned = params.words, self._make_plan(roster, index)
        return self._planned[1]
