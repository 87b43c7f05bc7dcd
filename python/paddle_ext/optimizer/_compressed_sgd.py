"""Momentum on compressed gradients, whatever the codec."""

from __future__ import annotations

from typing import Any, ClassVar

from paddle_ext import _arguments, _ops
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed.exchange import LARGEST_GRADIENT, Options
from paddle_ext.distributed.layout import CODEC_NAMES
from paddle_ext.distributed.pipeline import Stages
from paddle_ext.distributed.placement import RESIDUALS, Encoding
from paddle_ext.distributed.transfer import Transfer
from paddle_ext.optimizer._compressed import Batches, CompressedOptimizer, Update
from paddle_ext.optimizer._decay import CoupledDecay, Group
from paddle_ext.optimizer._state import StateSpec, math_type


class CompressedSGD(CompressedOptimizer):
    _bits: ClassVar[int]
    _state_names = ("velocity", "step", *RESIDUALS)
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
        super().__init__(
            *(learning_rate, parameters, weight_decay, grad_clip, multi_precision, name),
            CoupledDecay(self, group_can_turn_off=True),
            options=Options.checked(group, ranks_per_node, bucket_numel, seed),
            encoding=Encoding(self._bits),
            limit=LARGEST_GRADIENT,
        )
        self.type = f"{CODEC_NAMES[self._bits]}_sgd"

    def _update_options(self, group: Group) -> dict[str, Any]:
        return {
            "momentum": _arguments.non_negative("momentum", group.get("momentum", self._momentum)),
            "use_nesterov": bool(group.get("use_nesterov", self._use_nesterov)),
            "rescale_grad": _arguments.non_negative(
                "rescale_grad", group.get("rescale_grad", self._rescale_grad)
            ),
        }

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        velocity = StateSpec("velocity", tuple(param.shape), math_type(param))
        return [velocity, *super()._state_specs(param)]

    def _stages(self, transfer: Transfer, batches: Batches, update: Update) -> Stages:
        packets = yield from transfer.travel(update.grads, update.side, update.skip_update)
        factor = update.clip_factor if transfer.is_sketched else None
        for batch, places, index in batches:
            (_ops.binary_sgd_ if self._bits == 1 else _ops.ternary_sgd_)(
                packets=packets,
                learning_rate=update.learning_rate,
                velocity=batch.state["velocity"],
                clip_factor=factor,
                index=() if factor is None else index,
                skip_update=update.skip_update,
                **self._update_options(batch.group),
                **batch.arguments(),
                **{k: v for k, v in transfer.arrival.items() if k != "bits"},
                **places,
            )
