"""The ways in which stock's optimizers read weight decay from their options and groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from paddle.regularizer import L2Decay

from paddle_ext import _arguments
from paddle_ext._paddle import any_optimizer
from paddle_ext._paddle.modes import Tensor

Group = Mapping[str, Any]


class CoupledDecay:
    """The regularizer's term joins the gradient: L2's in the kernel, any other's in its own ops."""

    def __init__(self, optimizer: Any, *, group_can_turn_off: bool = False) -> None:
        """In stock Momentum, a group's `"weight_decay": None` turns the optimizer's off."""
        self._optimizer, self._group_can_turn_off = optimizer, group_can_turn_off
        self._insides = any_optimizer.Insides(optimizer)

    def check(self, group: Group) -> None:
        _arguments.regularizer(group.get("weight_decay"))

    def adopt(self, group: Group, params: Sequence[Tensor]) -> Group:
        """Returns the group with its defaults. As in stock, it replaces a ParamAttr's options."""
        group = self._insides.defaults | group
        for param in params:
            param.regularizer = _arguments.regularizer(group["weight_decay"])
        return group

    def regularizer(self, param: Tensor, group: Group) -> Any:
        is_off = self._group_can_turn_off and group["weight_decay"] is None
        return getattr(param, "regularizer", None) or (
            None if is_off else self._optimizer.regularization
        )

    def in_kernel(self, param: Tensor, group: Group) -> float:
        """The `weight_decay` of the parameter's op."""
        regularizer = self.regularizer(param, group)
        return (
            float(any_optimizer.coefficient(regularizer)) if type(regularizer) is L2Decay else 0.0
        )

    def needs_ops(self, param: Tensor, group: Group) -> bool:
        return type(self.regularizer(param, group)) not in (L2Decay, type(None))

    def lr_ratio(self, param: Tensor) -> float:
        return 1.0

    def note_copies(self, names: Mapping[str, str]) -> None:
        """`names` leads from the originals' names to those of their deep copies."""

    def signature(self, params: Sequence[Tensor]) -> list[Any]:
        """What these methods depend on, beyond the parameters' own options."""
        return [coefficient(self._optimizer.regularization)]


class DecoupledDecay:
    """AdamW's: the kernel decays the weights. A regularizer's term joins the gradient."""

    def __init__(self, optimizer: Any, weight_decay: Any, lr_ratio: Any, decays: Any) -> None:
        # Under stock's names, since training suites read and change them.
        any_optimizer.set_options(
            optimizer,
            weight_decay=weight_decay,
            lr_ratio=_arguments.function("lr_ratio", lr_ratio),
            apply_decay_param_fun=_arguments.function("apply_decay_param_fun", decays),
        )
        self._optimizer, self._insides = optimizer, any_optimizer.Insides(optimizer)
        # The functions know a parameter by name, and a deep copy of it has another.
        self._original_names: dict[str, str] = {}
        self.check({})

    def note_copies(self, names: Mapping[str, str]) -> None:
        self._original_names = {
            new: self._original_names.get(old, old) for old, new in names.items()
        }

    def _decays(self, param: Tensor) -> bool:
        decays = self._insides.decays
        return not decays or bool(decays(self._original_names.get(param.name, param.name)))

    def _ratio(self, param: Tensor) -> Any:
        if (name := param.name) not in self._original_names:
            return self._insides.lr_ratio(param)
        param.name = self._original_names[name]
        try:
            return self._insides.lr_ratio(param)
        finally:
            param.name = name

    def _of(self, group: Group) -> float:
        return _arguments.one_number(
            "weight_decay", group.get("weight_decay", self._insides.weight_decay)
        )

    def check(self, group: Group) -> None:
        self._of(group)

    def adopt(self, group: Group, params: Sequence[Tensor]) -> Group:
        return self._insides.defaults | {"weight_decay": self._insides.weight_decay} | group

    def regularizer(self, param: Tensor, group: Group) -> Any:
        return getattr(param, "regularizer", None) or self._optimizer.regularization

    def in_kernel(self, param: Tensor, group: Group) -> float:
        if not self._decays(param):
            return 0.0
        return self._of({} if group is self._insides.defaults else group)

    def needs_ops(self, param: Tensor, group: Group) -> bool:
        return self.regularizer(param, group) is not None

    def lr_ratio(self, param: Tensor) -> float:
        ratio = self._ratio(param) if self._insides.lr_ratio else 1.0
        return _arguments.non_negative(f"lr_ratio({param.name})", ratio)

    def signature(self, params: Sequence[Tensor]) -> list[Any]:
        ratio, decays = self._insides.lr_ratio, self._insides.decays
        signature: list[Any] = list(map(self._of, any_optimizer.groups(self._optimizer) or [{}]))
        signature.append(self._optimizer.regularization)
        if ratio:
            signature += map(self._ratio, params)
        if decays:
            signature += map(self._decays, params)
        return signature


Decay = CoupledDecay | DecoupledDecay


def coefficient(regularizer: Any) -> Any:
    return any_optimizer.coefficient(regularizer) if type(regularizer) is L2Decay else regularizer
