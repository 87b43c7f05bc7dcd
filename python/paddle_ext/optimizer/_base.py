"""What all our optimizers share: Paddle's ways in, parameter groups, and the parts of a step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper
from paddle.regularizer import L2Decay

from paddle_ext import _arguments, _modes
from paddle_ext._modes import Tensor
from paddle_ext.optimizer._state import HALF_TYPES, State, StateSpec

Group = Mapping[str, Any]
Pairs = list[tuple[Tensor, Tensor]]

_FLOAT_TYPES = ("float32", "float64", *HALF_TYPES)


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


class KernelOptimizer(paddle.optimizer.Optimizer):
    """A subclass describes its state, and implements `_update`."""

    def __init__(
        self,
        learning_rate: Any,
        parameters: Any,
        weight_decay: Any,
        grad_clip: Any,
        multi_precision: bool,
        name: str | None,
    ) -> None:
        learning_rate = _arguments.learning_rate(learning_rate)
        if isinstance(parameters, Iterable) and not isinstance(parameters, paddle.Tensor | dict):
            parameters = list(parameters)
            if not parameters:
                raise ValueError("parameters must not be empty.")
            for group in parameters if isinstance(parameters[0], dict) else ():
                self._check_group(group)
        self._roster: dict[str, Tensor] = {}
        self._group_of: dict[str, Group] = {}
        # Not super(): stock Adam may come next, and does nothing more that we need.
        paddle.optimizer.Optimizer.__init__(
            self, 0.0, parameters, _arguments.regularizer(weight_decay), grad_clip, name
        )
        self._learning_rate = learning_rate
        self._multi_precision = multi_precision
        self._state = State(self)
        self._program: Any = None
        self._rate: tuple[float, Tensor] = (-1.0, None)
        self._found_inf: Any = None
        self._waiting_groups: list[Pairs] = []
        self._signature: Any = None
        self._cached_plan: Any = None
        if not self._group_of:
            self._enrol(self._parameter_list or ())

    # What a subclass provides.

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        raise NotImplementedError

    def _make_plan(self, params: list[Tensor]) -> Any:
        """All that can be worked out once for a set of parameters."""
        raise NotImplementedError

    def _update(self, params: list[Tensor], grads: list[Tensor], found_inf: Any) -> bool:
        """Steps on the parameters that have a gradient. Returns whether it skipped the step."""
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        _arguments.non_negative("A group's learning_rate", group.get("learning_rate", 1.0))
        _arguments.regularizer(group.get("weight_decay"))

    # Parameters and their options.

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_group(param_group)
        params = param_group["params"]
        if isinstance(params, set):
            raise TypeError("A group's params must be in order, so not a set.")
        params = [params] if isinstance(params, _modes.TENSOR_TYPES) else list(params)
        for param in params:
            if param.name in self._group_of:
                raise ValueError(f"{param.name} appears in more than one parameter group.")
        self._enrol(params)
        group = self._group_defaults() | param_group | {"params": params}
        for param in params:
            # As in stock, a group's options replace those of a ParamAttr.
            self._adopt_decay(param, group)
            param.optimize_attr = (getattr(param, "optimize_attr", None) or {}) | {
                "learning_rate": group.get("learning_rate", 1.0)
            }
            self._group_of[param.name] = group
        self._param_groups.append(group)

    def _group_defaults(self) -> dict[str, Any]:
        return self._default_dict

    def _adopt_decay(self, param: Tensor, group: Group) -> None:
        param.regularizer = _arguments.regularizer(group["weight_decay"])

    def _enrol(self, params: Iterable[Tensor]) -> None:
        """The roster lists every parameter met so far, in the order that checkpoints use."""
        for param in params:
            if isinstance(param, str):
                continue
            known = self._roster.get(param.name, param)
            if _modes.is_dynamic() and known is not param:
                raise ValueError(f"Two parameters are both named {param.name!r}.")
            self._roster[param.name] = param

    def _all_params(self) -> list[Tensor]:
        groups = self._param_groups or []
        if groups and isinstance(groups[0], dict):
            return [param for group in groups for param in group["params"]]
        return groups

    def _group(self, param: Tensor) -> Group:
        return self._group_of.get(param.name) or self._default_dict

    def _lr_scale(self, param: Tensor) -> float:
        scale = (getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0)
        return _arguments.non_negative(f"The learning_rate of {param.name}", scale)

    def _regularizer(self, param: Tensor) -> Any:
        return getattr(param, "regularizer", None) or self.regularization

    def _kernel_decay(self, param: Tensor) -> float:
        """The `weight_decay` of the parameter's op."""
        regularizer = self._regularizer(param)
        return float(regularizer._coeff) if type(regularizer) is L2Decay else 0.0

    def _needs_regularizer_ops(self, param: Tensor) -> bool:
        return type(self._regularizer(param)) not in (L2Decay, type(None))

    def _is_lazy(self, param: Tensor) -> bool:
        """Whether `_update` takes the parameter's sparse gradient as it is."""
        return False

    def _plan(self, params: list[Tensor]) -> Any:
        """`_make_plan`, again only when the parameters or their options have changed."""
        if not _modes.is_dynamic():
            return self._make_plan(params)
        signature = self._options_of(params)
        if signature != self._signature:
            self._enrol(params)
            self._cached_plan, self._signature = self._make_plan(params), signature
        return self._cached_plan

    def _options_of(self, params: list[Tensor]) -> list[Any]:
        """All that a plan depends on, in a form that is quick to make and compare."""
        signature: list[Any] = [self._multi_precision, _coefficient(self.regularization)]
        for param in params:
            options = getattr(param, "__dict__", {})
            regularizer = options.get("regularizer")
            signature += (
                id(param),
                param.dtype,
                (options.get("optimize_attr") or options).get("learning_rate"),
                regularizer and _coefficient(regularizer),
            )
        return signature

    def _create_state(self, params: Sequence[Tensor]) -> None:
        for param in params:
            if _modes.dtype_of(param) not in _FLOAT_TYPES:
                raise TypeError(
                    f"{param.name} is {_modes.dtype_of(param)}, but must be one of {_FLOAT_TYPES}."
                )
        for param in params:
            self._state.create(param, self._state_specs(param))

    def _batches(self, params: Sequence[Tensor], leave_out: Iterable[str] = ()) -> list[Batch]:
        """Splits parameters, whose state exists, by what an op needs to be alike."""
        batches: dict[tuple[Any, ...], Batch] = {}
        seen = set(leave_out)
        for position, param in enumerate(params):
            # A shared weight that is listed twice still takes one step.
            if param.name in seen:
                continue
            seen.add(param.name)
            group, state = self._group(param), self._state.of(param)
            lr_scale, decay = self._lr_scale(param), self._kernel_decay(param)
            key = (id(group), _modes.dtype_of(param), lr_scale, decay, frozenset(state))
            batch = batches.setdefault(key, Batch(group, lr_scale, decay))
            batch.positions.append(position)
            batch.params.append(param)
            for name, tensor in state.items():
                batch.state.setdefault(name, []).append(tensor)
            if self._state.wants_master(param):
                self._state.settle_master(param)
                batch.masters.append(self._state.master(param))
        return list(batches.values())

    def _unfused(self, params: Sequence[Tensor]) -> list[int]:
        """The positions of parameters whose regularizer is not the kernels' own L2 decay."""
        return [i for i, param in enumerate(params) if self._needs_regularizer_ops(param)]

    # The parts of a step.

    def _prepared(self, params: list[Tensor], grads: list[Tensor], unfused: list[int]) -> list[Any]:
        """Clips each group's gradients, then adds the regularizers that no kernel applies."""
        if self._group_of or self._grad_clip is not None or _modes.is_legacy():
            grads = self._clipped(params, grads)
        if unfused:
            grads = list(grads)
        for i in unfused:
            grads[i] = self._create_regularization_of_grad(params[i], grads[i], self.regularization)
        return grads

    def _clipped(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        groups = self._param_groups if self._group_of else [{"grad_clip": self._grad_clip}]
        if _modes.is_dynamic() and not any(group["grad_clip"] for group in groups):
            return grads
        pairs = {param.name: (param, grad) for param, grad in zip(params, grads, strict=True)}
        for group in groups:
            names = [param.name for param in group["params"]] if self._group_of else list(pairs)
            clip = group["grad_clip"] or _modes.clip_by_attribute
            for param, grad in clip([pairs[name] for name in names if name in pairs]):
                pairs[param.name] = (param, grad)
        return [pairs[param.name][1] for param in params]

    def _checked_rate(self) -> float:
        # A schedule that ends at zero may round to just below it.
        return _arguments.non_negative("learning_rate", self.get_lr(), slack=1e-12)

    def _rate_tensor(self, rate: float | None = None) -> Tensor:
        if not _modes.is_dynamic():
            if isinstance(self._learning_rate, _modes.TENSOR_TYPES):
                return self._learning_rate
            self._create_global_learning_rate()
            return self._global_learning_rate()
        rate = self._checked_rate() if rate is None else rate
        if rate != self._rate[0]:
            self._rate = (rate, paddle.full([], rate, "float64"))
        return self._rate[1]

    def get_lr(self) -> float:
        if isinstance(self._learning_rate, paddle.Tensor):
            return float(self._learning_rate.item())
        return super().get_lr()

    def set_lr(self, value: float) -> None:
        super().set_lr(_arguments.non_negative("learning_rate", value))

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        super()._set_auxiliary_var(key, val)
        # GradScaler asks before each step, and then reads the answer from the same variable.
        if key == "found_inf":
            self._found_inf = val

    def _optimize(self, params: list[Tensor], grads: list[Tensor]) -> None:
        found_inf, self._found_inf = self._found_inf, None
        skipped = self._update(params, _modes.densified(params, grads, self._is_lazy), found_inf)
        if _modes.is_dynamic():
            self._auxiliary_vars["found_inf"] = skipped

    # Paddle's ways in.

    @_modes.untraced
    @paddle.no_grad()
    @paddle.base.framework.non_static_only
    def step(self) -> None:
        """Updates the parameters from their gradients, in dynamic mode."""
        if not _modes.is_dynamic():
            super().step()
            return
        params = [param for param in self._all_params() if not param.stop_gradient]
        grads = _modes.gradients(params)
        present = [grad for grad in grads if grad is not None]
        if len(present) < len(grads):
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
        self._optimize(params, present)

    @_modes.untraced
    def backward(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Pairs:
        # Stock's `minimize` hands its parameter groups on as if they were parameters.
        if self._group_of and (not parameters or isinstance(parameters[0], dict)):
            parameters = self._all_params()
        return super().backward(loss, startup_program, parameters, no_grad_set, callbacks)

    def apply_gradients(self, params_grads: Pairs) -> list[Any]:
        return self._apply_optimize(None, None, params_grads)

    @_modes.untraced
    @paddle.no_grad()
    def _apply_optimize(
        self, loss: Tensor, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> list[Any]:
        if isinstance(params_grads, dict):
            # Fleet's wrappers call once for each group, but a step is taken or skipped as a whole.
            self._waiting_groups.append(params_grads.get("params", []))
            if len(self._waiting_groups) < len(self._param_groups):
                return []
            params_grads = [pair for pairs in self._waiting_groups for pair in pairs]
            self._waiting_groups = []
        pairs = [(p, grad) for p, grad in params_grads if grad is not None and not p.stop_gradient]
        params = [param for param, _ in pairs]
        with _modes.optimizer_ops(loss, startup_program) as ops:
            if not _modes.is_dynamic():
                self._enter_program(params)
            self._optimize(params, [grad for _, grad in pairs])
        return ops

    def _enter_program(self, params: list[Tensor]) -> None:
        if self._program not in (None, _modes.program()):
            raise RuntimeError(
                "This optimizer's state is in another program: make a new optimizer."
            )
        self._program = _modes.program()
        self.helper = LayerHelper(type(self).__name__)
        self._enrol(params)


def _coefficient(regularizer: Any) -> Any:
    return regularizer._coeff if type(regularizer) is L2Decay else regularizer
