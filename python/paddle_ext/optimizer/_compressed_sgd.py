"""Momentum on compressed gradients, whatever the codec."""

from __future__ import annotations

from typing import Any

from paddle_ext import _arguments, _ops
from paddle_ext._modes import Tensor
from paddle_ext.distributed.exchange import BINARY, DENSE, TERNARY, Shipment
from paddle_ext.optimizer import _lanes
from paddle_ext.optimizer._base import Batch, Group
from paddle_ext.optimizer._compressed import CompressedOptimizer
from paddle_ext.optimizer._state import StateSpec, math_type

_APPLY = {BINARY: _ops.binary_sgd_, TERNARY: _ops.ternary_sgd_, DENSE: _ops.dense_sgd_}


class CompressedSGD(CompressedOptimizer):
    _state_names = ("velocity", "step", *_lanes.RESIDUALS)
    _velocity_acc_str = "velocity"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        momentum: float = 0.9,
        parameters: Any = None,
        use_nesterov: bool = False,
        weight_decay: Any = None,
        grad_clip: Any = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        *,
        group: Any = None,
        ranks_per_node: int | None = None,
        bucket_numel: int = 2**24,
        seed: int = 0,
    ) -> None:
        self._momentum, self._use_nesterov = momentum, use_nesterov
        self._rescale_grad = rescale_grad
        self._group_facts({})
        super().__init__(
            *(learning_rate, parameters, weight_decay, grad_clip, multi_precision, name),
            group=group,
            ranks_per_node=ranks_per_node,
            bucket_numel=bucket_numel,
            seed=seed,
        )
        self.type = f"{self._codec.name}_sgd"

    def _group_facts(self, group: Group) -> dict[str, Any]:
        return {
            "momentum": _arguments.non_negative("momentum", group.get("momentum", self._momentum)),
            "use_nesterov": bool(group.get("use_nesterov", self._use_nesterov)),
            "rescale_grad": _arguments.non_negative(
                "rescale_grad", group.get("rescale_grad", self._rescale_grad)
            ),
        }

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._group_facts(group)

    def _regularizer(self, param: Tensor) -> Any:
        # In stock Momentum, a group's `"weight_decay": None` turns the optimizer's off.
        if self._group(param)["weight_decay"] is None:
            return getattr(param, "regularizer", None)
        return super()._regularizer(param)

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        velocity = StateSpec("velocity", tuple(param.shape), math_type(param))
        return [velocity, *super()._state_specs(param)]

    def _apply(self, batch: Batch, shipment: Shipment, **op_arguments: Any) -> None:
        options = self._group_facts(batch.group)
        _APPLY[shipment.codec](
            **op_arguments,
            velocity=batch.state["velocity"],
            reduced=shipment.route.across is not None,
            mu=options["momentum"],
            use_nesterov=options["use_nesterov"],
            rescale_grad=options["rescale_grad"],
        )
