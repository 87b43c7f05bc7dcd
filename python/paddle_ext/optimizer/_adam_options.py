"""Adam's options, and AdamW's, as stock reads them from an optimizer and its groups."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from paddle_ext import _arguments
from paddle_ext._modes import Tensor
from paddle_ext.optimizer._base import Group, KernelOptimizer

NUMBERS = ("beta1", "beta2", "epsilon")


class AdamOptions(KernelOptimizer):
    _beta1: Any
    _beta2: Any
    _epsilon: Any
    _lazy_mode: bool

    def _option(self, group: Group, name: str) -> Any:
        return group.get(name, getattr(self, f"_{name}"))

    def _adam_options(self, group: Group, names: Iterable[str] = NUMBERS) -> dict[str, Any]:
        """The ops' `beta1`, `beta2` and `epsilon`."""
        options = {name: self._number(group, name) for name in names}
        for name in options.keys() - {"epsilon"}:
            if np.float32(options[name]) >= 1:
                raise ValueError(f"{name} must be below 1, but is {options[name]!r}.")
        return options

    def _number(self, group: Group, name: str) -> float:
        value = self._option(group, name)
        is_one_number = isinstance(value, paddle.Tensor) and value.size == 1
        return _arguments.non_negative(name, value.item() if is_one_number else value)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._adam_options(group, [name for name in NUMBERS if not self._is_fed(group, name)])

    def _is_fed(self, group: Group, name: str) -> bool:
        """Whether the option is a program's variable, whose value is unknown yet."""
        return False


class DecoupledDecay(AdamOptions):
    """The kernel decays the weights. A ParamAttr's regularizer still joins the gradient."""

    _weight_decay: Any
    _lr_ratio: Callable[[Tensor], float] | None
    _apply_decay_param_fun: Callable[[str], bool] | None

    def _set_decay(self, weight_decay: Any, lr_ratio: Any, apply_decay_param_fun: Any) -> None:
        self._weight_decay = weight_decay
        self._lr_ratio = _arguments.function("lr_ratio", lr_ratio)
        self._apply_decay_param_fun = _arguments.function(
            "apply_decay_param_fun", apply_decay_param_fun
        )

    def _check_group(self, group: Group) -> None:
        self._number(group, "weight_decay")
        super()._check_group(dict(group, weight_decay=None))

    def _group_defaults(self) -> dict[str, Any]:
        return super()._group_defaults() | {"weight_decay": self._weight_decay}

    def _adopt_decay(self, param: Tensor, group: Group) -> None:
        pass

    def _needs_regularizer_ops(self, param: Tensor) -> bool:
        return self._regularizer(param) is not None

    def _kernel_decay(self, param: Tensor) -> float:
        if self._apply_decay_param_fun and not self._apply_decay_param_fun(param.name):
            return 0.0
        return self._number(self._group_of.get(param.name, {}), "weight_decay")

    def _lr_scale(self, param: Tensor) -> float:
        ratio = self._lr_ratio(param) if self._lr_ratio else 1.0
        return super()._lr_scale(param) * _arguments.non_negative(f"lr_ratio({param.name})", ratio)

    def _options_of(self, params: list[Tensor]) -> list[Any]:
        options = super()._options_of(params)
        groups = self._param_groups if self._group_of else [{}]
        options += [self._number(group, "weight_decay") for group in groups]
        if self._lr_ratio:
            options += map(self._lr_ratio, params)
        if self._apply_decay_param_fun:
            options += [self._apply_decay_param_fun(param.name) for param in params]
        return options
