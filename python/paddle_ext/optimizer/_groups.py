"""An optimizer's parameters, their groups and options, and the batches that one op can update."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_ext import _arguments
from paddle_ext._paddle import any_optimizer, fleet, group_sharded, modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.optimizer._decay import Decay, DecoupledDecay, Group
from paddle_ext.optimizer._state import State


@dataclass
class Batch:
    """Parameters that one op can update: they share their group, type and options."""

    group: Group
    lr_scale: float
    weight_decay: float
    # Where each parameter stands in the list that was split.
    positions: Index
    params: TensorList
    masters: TensorList | None
    state: dict[str, TensorList]

    @classmethod
    def of(
        cls,
        options: tuple[Group, float, float],
        positions: Iterable[int],
        params: Sequence[Tensor],
        state: State,
    ) -> Batch:
        states = list(map(state.of, params))
        lists = {name: TensorList(own[name] for own in states) for name in states[0]}
        masters = TensorList(map(state.master, params)) if state.wants_master(params[0]) else None
        return cls(*options, np.fromiter(positions, np.int64), TensorList(params), masters, lists)

    def take(self, members: Index, positions: Index) -> Batch:
        state = {name: tensors.take(members) for name, tensors in self.state.items()}
        tensors = self.params.take(members), self.masters and self.masters.take(members), state
        return Batch(self.group, self.lr_scale, self.weight_decay, positions, *tensors)

    def state_among(self, names: Iterable[str]) -> dict[str, Any]:
        """Without what a subclass has added."""
        return {name: self.state[name] for name in names if name in self.state}

    def arguments(self) -> dict[str, Any]:
        """Those that every update op takes."""
        return {
            "param": self.params,
            "master_param": self.masters,
            "lr_scale": self.lr_scale,
            "weight_decay": self.weight_decay,
        }


class Groups:
    def __init__(self, optimizer: Any, decay: Decay) -> None:
        self._optimizer, self._insides, self.decay = (
            optimizer,
            any_optimizer.Insides(optimizer),
            decay,
        )
        # Every parameter met so far, by name, in the order that checkpoints use.
        self.known: dict[str, Tensor] = {}
        self._group_of: dict[str, Group] = {}
        # They stand for the slices of sharding stage 3 between the steps.
        self._placeholders: dict[str, Tensor] = {}
        # The known ones as a list, and the digest of their names and types when last looked at.
        self._known_list: TensorList | None = None
        self.digest: int | None = None

    def listed(self) -> list[Tensor]:
        """The optimizer's parameters now. Fleet's sharding takes other ranks' off the list."""
        return any_optimizer.params(self._optimizer)

    def all(self) -> Sequence[Group]:
        """One empty group stands for a plain list of parameters."""
        return self._insides.groups if self._group_of else [{}]

    def of(self, param: Tensor) -> Group:
        return self._group_of.get(group_sharded.name_of_whole(param.name)) or self._insides.defaults

    def check(self, group: Group) -> None:
        _arguments.non_negative("A group's learning_rate", group.get("learning_rate", 1.0))
        self.decay.check(group)

    def add(self, given: Group) -> Group:
        params = given["params"]
        if isinstance(params, set):
            raise TypeError("A group's params must be in order, so not a set.")
        params = [params] if isinstance(params, modes.TENSOR_TYPES) else list(params)
        for param in params:
            if param.name in self._group_of:
                raise ValueError(f"{param.name} appears in more than one parameter group.")
        self.meet(params)
        group = self.decay.adopt({**given, "params": params}, params)
        for param in params:
            param.optimize_attr = (getattr(param, "optimize_attr", None) or {}) | {
                "learning_rate": group.get("learning_rate", 1.0)
            }
            self._group_of[param.name] = group
        return group

    def meet(self, params: Iterable[Tensor]) -> None:
        # Under `split_param` a slice takes the place of its parameter, and bears the same name.
        met = {} if fleet.splits_params() else self.known
        for param in params:
            if isinstance(param, str):
                continue
            # A program's variable is a new Python object each time, and so is a slice of stage 3.
            if group_sharded.is_slice(param.name):
                if param.name not in self._placeholders:
                    self._placeholders[param.name] = group_sharded.placeholder_for(param)
            elif isinstance(param, paddle.Tensor) and met.get(param.name, param) is not param:
                raise ValueError(f"Two parameters are both named {param.name!r}.")
            if self.known.get(param.name) is not param:
                self._known_list = None
            self.known[param.name] = met[param.name] = param

    def follow_names(self) -> dict[str, str]:
        """Finds the parameters that have been renamed. Returns their new names by their former."""
        if self._known_list is None:
            self._known_list = TensorList(self.known.values())
        if (digest := self._known_list.digest()) is not None and digest == self.digest:
            return {}
        names = self._renamed()
        self.digest = digest
        return names

    def _renamed(self) -> dict[str, str]:
        for name, placeholder in self._placeholders.items():
            if self.known[name].name != name:
                self.known[name], self._known_list = placeholder, None
        names = {old: new for old, param in self.known.items() if (new := param.name) != old}
        if not names:
            return names
        known: dict[str, Tensor] = {}
        for param in self.known.values():
            if known.setdefault(param.name, param) is not param:
                raise ValueError(f"Two parameters are both named {param.name!r}.")
        self.known = known
        self._group_of = {names.get(old, old): group for old, group in self._group_of.items()}
        return names

    def lr_scale(self, param: Tensor) -> float:
        scale = (getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0)
        scale = _arguments.non_negative(f"The learning_rate of {param.name}", scale)
        return scale * self.decay.lr_ratio(param)

    def weight_decay(self, param: Tensor) -> float:
        return self.decay.in_kernel(param, self.of(param))

    def batches(self, params: Sequence[Tensor], state: State) -> list[Batch]:
        """Splits parameters, whose state exists, by what an op needs to be alike."""
        members: dict[tuple[Any, ...], tuple[tuple[Group, float, float], list[int]]] = {}
        for position, param in enumerate(params):
            options = self.of(param), self.lr_scale(param), self.weight_decay(param)
            key = id(options[0]), *options[1:], storage.dtype_of(param), frozenset(state.of(param))
            members.setdefault(key, (options, []))[1].append(position)
        return [
            Batch.of(options, positions, [params[i] for i in positions], state)
            for options, positions in members.values()
        ]

    def alone(self, param: Tensor, state: State) -> Batch:
        """For stock's pass, which sees to the group, the regularizer and the parameter's rate."""
        decays = isinstance(self.decay, DecoupledDecay)
        decay = self.decay.in_kernel(param, {}) if decays else 0.0
        return Batch.of(({}, self.decay.lr_ratio(param), decay), [0], [param], state)

    def clips(self) -> list[Any]:
        """Each group's, or None."""
        default = modes.default_clip()
        return [group.get("grad_clip", self._insides.clip) or default for group in self.all()]

    def clipped(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        choose: Callable[[Any], Any] = lambda c: c,
    ) -> Sequence[Tensor]:
        """Applies `choose(its clip)` to each group's gradients, unless either is None."""
        clips = [clip and choose(clip) for clip in self.clips()]
        if not any(clips):
            return grads
        pairs = {param.name: (param, grad) for param, grad in zip(params, grads, strict=True)}
        for group, clip in zip(self.all(), clips, strict=True):
            names = [param.name for param in group["params"]] if group else list(pairs)
            for param, grad in (
                clip([pairs[name] for name in names if name in pairs]) if clip else ()
            ):
                pairs[param.name] = (param, grad)
        return [pairs[param.name][1] for param in params]

    def regularized(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], at: list[int]
    ) -> Sequence[Tensor]:
        """Adds the regularizers' terms at these positions."""
        if not at:
            return grads
        grads = list(grads)
        for i in at:
            grads[i] = any_optimizer.regularized(self._optimizer, params[i], grads[i])
        return grads
