"""What all our optimizers share: groups, state, checkpoints, and a roster that outlasts a step."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle.optimizer.lr import LambdaDecay, LRScheduler

from paddle_ext import _arguments, _interrupts
from paddle_ext._paddle import fleet, group_sharded, modes, sharding, storage, support
from paddle_ext._paddle.any_optimizer import Insides
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.optimizer import OptimizerBase
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.optimizer import _checkpoint
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._decay import Decay, Group
from paddle_ext.optimizer._groups import Groups
from paddle_ext.optimizer._roster import Roster, Selection
from paddle_ext.optimizer._state import HALF_TYPES, State, StateSpec
from paddle_ext.optimizer._state_dicts import StateDicts

_FLOAT_TYPES = ("float32", "float64", *HALF_TYPES)


def _awaits_slice(param: Tensor) -> bool:
    return sharding.is_empty_slice(param) or group_sharded.is_sliced(param)


class KernelOptimizer(OptimizerBase):
    """A subclass checks its own options, describes its state, and implements `_optimize`."""

    # As `StateDicts` takes them.
    _state_names: ClassVar[tuple[str, ...]]
    _counter: ClassVar[str]
    # A checkpoint that waits for `split_param` or stage 3 to make its slices, at the first step.
    _held: dict[str, Any] | None = None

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
        self._state = State(Insides(self))
        self._state_dicts = StateDicts(
            self._state, self._state_names, self._counter, self._state_specs, self._is_half_in_stock
        )
        # The names of the weights that have been freed since the last step.
        self._released: set[str] = set()
        self._roster: Roster | None = None
        # The last step's parameters, and their part of the roster.
        self._selected: tuple[Any, Any] = None, None
        support.check_params(self._groups.listed())
        self._groups.meet(self._groups.listed())

    def __deepcopy__(self, memo: dict[int, Any]) -> KernelOptimizer:
        self._follow_script()
        twin = memo[id(self)] = type(self).__new__(type(self))
        fresh = self._not_copied()
        kept = {name: value for name, value in vars(self).items() if name not in fresh}
        twin.__dict__.update(copy.deepcopy(kept, memo) | fresh)
        twin._finish_copy(self._groups.known.values())  # noqa: SLF001 - our own class
        return twin

    def _finish_copy(self, originals: Iterable[Tensor]) -> None:
        for param, own in zip(originals, self._groups.known.values(), strict=True):
            # Paddle's copy of a parameter drops this mark.
            if fleet.is_local(param):
                own.no_sync = True
        self._groups.decay.note_copies(self._follow_names())

    def _not_copied(self) -> dict[str, Any]:
        """What a deep copy starts with, in place of attributes that belong to this object."""
        return {
            "_roster": None,
            "_selected": (None, None),
            "_learning_rate_map": {},
            "helper": None,
        }

    def _follow_names(self) -> dict[str, str]:
        """State is filed by name, as in stock. Paddle renames a parameter that it copies."""
        if names := self._groups.follow_names():
            self._state.rename(names, self._groups.known.values())
            self._roster = None
        return names

    def _follow_script(self) -> None:
        if modes.is_dynamic() and self._state.follow_script():
            self._note_new_state()
        self._follow_names()

    def _note_new_state(self) -> None:
        """The script has replaced or removed some of its tensors."""
        self._roster = None

    def _take_step(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        if self._held is not None:
            self._load_tensors(self._held)
            self._held = None
        self._follow_script()
        for param in params if self._released else ():
            if param.name in self._released and (master := self._state.master(param)) is not None:
                paddle.assign(master.astype(param.dtype), param.detach())
        try:
            super()._take_step(params, grads)
        finally:
            self._released.clear()

    def _create_master_weight(self, param: Tensor) -> Tensor:
        """Fleet's `clear_param_storage` calls this before it frees a weight. What the weight holds
        at the next step is then no write of the script's, and the master must not follow it."""
        if not (modes.is_dynamic() and self._state.wants_master(param)):
            return super()._create_master_weight(param)
        if self._state.master(param) is None:
            self._create_state([param])
        if fleet.splits_params():
            self._released.add(param.name)
        return self._state.master(param)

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

    def _select(self, params: Sequence[Tensor], *also: Any) -> Selection:
        """`also` is whatever else the state depends on."""
        params, roster, also = TensorList.of(params), self._roster, (self._multi_precision, *also)
        if not modes.is_dynamic():
            # A program's variable is a new Python object each time.
            roster = self._enrol(params, also)
            places = {param.name: i for i, param in enumerate(roster.params)}
            return Selection(roster, np.array([places[p.name] for p in params], np.int64))
        if roster is None or not roster.is_current(also) or roster.params.find(params) is None:
            self._roster = roster = self._enrol(params, also)
            self._selected = None, None
        if self._selected[0] != params.words:
            index = roster.params.find(params)
            assert index is not None
            self._selected = params.words, Selection(roster, index)
        return self._selected[1]

    # Checkpoints.

    def _checkpoint_params(self) -> list[Tensor]:
        self._follow_script()
        if self._state_is_in_program():
            return [param for param in self._groups.known.values() if self._state.of(param)]
        self._groups.meet(self._groups.listed())
        known = self._groups.known.values()
        return [param for param in known if self._state.of(param) or not _awaits_slice(param)]

    def _complete_state(self) -> None:
        """Makes every trainable parameter's, and lets a frozen one's follow its type."""
        if not self._state_is_in_program():
            listed = [param for param in self._groups.listed() if not _awaits_slice(param)]
            wanted = [p for p in listed if self._state.of(p) or not p.stop_gradient]
            self._prepare_state(wanted)

    def _prepare_state(self, params: Sequence[Tensor]) -> None:
        """Outside a step."""
        self._create_state(params)

    def state_dict(self) -> dict[str, Any]:
        """The state, under stock's keys. In static mode it is copied from the global scope."""
        params = self._checkpoint_params()
        self._complete_state()
        result = (self._held or {}) | self._state_dicts.exported(params)
        if isinstance(self._learning_rate, LRScheduler):
            result["LR_Scheduler"] = self._learning_rate.state_dict()
        return result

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
            is_split = bool(listed) and all(map(sharding.is_empty_slice, listed))
            if is_split or any(map(group_sharded.is_sliced, listed)):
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
        self._state_dicts.load(params, saved, specs)

    def _checked(
        self, state_dict: Mapping[str, Any], params: Sequence[Tensor]
    ) -> tuple[dict[str, Saved], dict[str, list[StateSpec]]]:
        """Each parameter's entry, and what that holds. Raises unless all of it can be loaded."""
        saved = self._state_dicts.read(state_dict, params, self._name)
        specs = self._specs_to_load(state_dict, saved)
        for name, entry in saved.items():
            param = self._groups.known[name]
            specs[name] = self._state.with_added(param, specs[name])
            entry.check(specs[name], param, self._state.wants_master(param))
        return saved, specs

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, Saved]
    ) -> dict[str, list[StateSpec]]:
        """What each saved parameter must hold. A subclass may first rewrite the entries."""
        return {name: self._state_specs(self._groups.known[name]) for name in saved}
