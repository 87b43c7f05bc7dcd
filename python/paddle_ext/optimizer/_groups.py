"""An optimizer's parameters, their groups and options, and the batches that one op can update."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle

from paddle_ext import _arguments
from paddle_ext._paddle import any_optimizer, fleet, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext.optimizer._decay import Decay, DecoupledDecay, Group, coefficient
from paddle_ext.optimizer._state import State


@dataclass
class Batch:
    """Parameters that one op can update: they share their group, type and options."""

    group: Group
    lr_scale: float
    weight_decay: float
    # Where each parameter stands in the list that was split.
    positions: list[int] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)
    masters: list[Tensor] = field(default_factory=list)
    state: dict[str, list[Tensor]] = field(default_factory=dict)

    def state_among(self, names: Iterable[str]) -> dict[str, Any]:
        """Without what a subclass has added."""
        return {name: self.state[name] for name in names if name in self.state}

    def arguments(self) -> dict[str, Any]:
        """Those that every update op takes."""
        return {
            "param": self.params,
            "master_param": self.masters or None,
            "lr_scale": self.lr_scale,
            "weight_decay": self.weight_decay,
        }


class Groups:
    def __init__(self, optimizer: Any, decay: Decay) -> None:
        self._optimizer, self.decay = optimizer, decay
        # Every parameter met so far, by name, in the order that checkpoints use.
        self.known: dict[str, Tensor] = {}
        self._group_of: dict[str, Group] = {}

    def listed(self) -> list[Tensor]:
        """The optimizer's parameters now. Fleet's sharding takes other ranks' off the list."""
        return any_optimizer.params(self._optimizer)

    def all(self) -> Sequence[Group]:
        """One empty group stands for a plain list of parameters."""
        return self._optimizer._param_groups if self._group_of else [{}]

    def of(self, param: Tensor) -> Group:
        return self._group_of.get(param.name) or self._optimizer._default_dict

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
            # A program's variable is a new Python object each time.
            if isinstance(param, paddle.Tensor) and met.get(param.name, param) is not param:
                raise ValueError(f"Two parameters are both named {param.name!r}.")
            self.known[param.name] = met[param.name] = param

    def follow_names(self) -> dict[str, str]:
        """Finds the parameters that have been renamed. Returns their new names by their former."""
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

    def signature(self, params: list[Tensor]) -> list[Any]:
        """All that the batches depend on, in a form that is quick to make and compare."""
        signature = [self._optimizer._multi_precision, *self.decay.signature(params)]
        for param in params:
            options = getattr(param, "__dict__", {})
            regularizer = options.get("regularizer")
            signature += (
                id(param),
                param.dtype,
                (options.get("optimize_attr") or options).get("learning_rate"),
                regularizer and coefficient(regularizer),
            )
        return signature

    def batches(
        self, params: Sequence[Tensor], state: State, leave_out: Iterable[str] = ()
    ) -> list[Batch]:
        """Splits parameters, whose state exists, by what an op needs to be alike."""
        batches: dict[tuple[Any, ...], Batch] = {}
        seen = set(leave_out)
        for position, param in enumerate(params):
            # A shared weight that is listed twice still takes one step.
            if param.name in seen:
                continue
            seen.add(param.name)
            group, own = self.of(param), state.of(param)
            lr_scale, decay = self.lr_scale(param), self.weight_decay(param)
            key = (id(group), modes.dtype_of(param), lr_scale, decay, frozenset(own))
            batch = batches.setdefault(key, Batch(group, lr_scale, decay))
            batch.positions.append(position)
            batch.params.append(param)
            for name, tensor in own.items():
                batch.state.setdefault(name, []).append(tensor)
            if state.wants_master(param):
                batch.masters.append(state.master(param))
        return list(batches.values())

    def alone(self, param: Tensor, state: State) -> Batch:
        """For stock's pass, which sees to the group, the regularizer and the parameter's rate."""
        decays = isinstance(self.decay, DecoupledDecay)
        decay = self.decay.in_kernel(param, {}) if decays else 0.0
        masters = [state.master(param)] if state.wants_master(param) else []
        own = {name: [tensor] for name, tensor in state.of(param).items()}
        return Batch({}, self.decay.lr_ratio(param), decay, [0], [param], masters, own)

    def unfused(self, params: Sequence[Tensor]) -> list[int]:
        """The positions of parameters whose regularizer is not the kernels' own L2 decay."""
        return [i for i, param in enumerate(params) if self.decay.needs_ops(param, self.of(param))]

    def clips(self) -> list[Any]:
        """Each group's, or None."""
        default = modes.default_clip()
        return [
            group.get("grad_clip", self._optimizer._grad_clip) or default for group in self.all()
        ]

    def clipped(
        self, params: list[Tensor], grads: list[Tensor], choose: Callable[[Any], Any] = lambda c: c
    ) -> list[Tensor]:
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

    def regularized(self, params: list[Tensor], grads: list[Tensor], at: list[int]) -> list[Tensor]:
        """Adds the regularizers' terms at these positions."""
        grads = list(grads) if at else grads
        for i in at:
            grads[i] = any_optimizer.regularized(self._optimizer, params[i], grads[i])
        return grads
