"""AdamW on compressed gradients, with each rank holding its share of the moments."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paddle_ext import _modes, _ops
from paddle_ext._modes import Array, Tensor
from paddle_ext.distributed.exchange import BINARY, DENSE, TERNARY, Shipment
from paddle_ext.optimizer import _lanes, _resharding
from paddle_ext.optimizer._adam_options import DecoupledDecay
from paddle_ext.optimizer._base import Batch, Group
from paddle_ext.optimizer._checkpoint import Saved, as_array
from paddle_ext.optimizer._compressed import CompressedOptimizer, Load
from paddle_ext.optimizer._state import StateSpec, converted, math_type

_MOMENTS = {
    BINARY: _ops.binary_moments_,
    TERNARY: _ops.ternary_moments_,
    DENSE: _ops.dense_moments_,
}
_APPLY = {BINARY: _ops.binary_adamw_, TERNARY: _ops.ternary_adamw_, DENSE: _ops.dense_adamw_}
_POWERS = {"beta1": "beta1_pow_acc", "beta2": "beta2_pow_acc"}


class CompressedAdamW(DecoupledDecay, CompressedOptimizer):
    _state_names = (
        *_lanes.MOMENTS.values(),
        *_POWERS.values(),
        *_lanes.MOMENTS,
        "step",
        *_lanes.RESIDUALS,
    )
    # Its square must fit a float32.
    _largest_gradient = 1e19
    _owner_has_state = True

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        parameters: Any = None,
        weight_decay: Any = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        group: Any = None,
        ranks_per_node: int | None = None,
        bucket_numel: int = 2**24,
        seed: int = 0,
    ) -> None:
        self._beta1, self._beta2, self._epsilon, self._lazy_mode = beta1, beta2, epsilon, lazy_mode
        self._amsgrad, self._use_lowprecision_moment = amsgrad, use_lowprecision_moment
        self._set_decay(weight_decay, lr_ratio, apply_decay_param_fun)
        self._check_group({})
        super().__init__(
            *(learning_rate, parameters, None, grad_clip, multi_precision, name),
            group=group,
            ranks_per_node=ranks_per_node,
            bucket_numel=bucket_numel,
            seed=seed,
        )
        self.type = f"{self._codec.name}_adamw"

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for name in ("lazy_mode", "amsgrad", "use_lowprecision_moment"):
            if value := self._option(group, name):
                raise NotImplementedError(f"{type(self).__name__} has no {name}={value!r}.")

    def _group_facts(self, group: Group) -> dict[str, Any]:
        return self._adam_options(group)

    def _own(self, load: Load, *, packets: Tensor, **share: Any) -> Tensor:
        for batch, places in load.batches:
            packets, *_ = _MOMENTS[load.shipment.codec](
                packets=packets,
                residual=batch.state.get(_lanes.DOWN),
                numel=[load.shipment.bucket.numels[i] for i in batch.positions],
                moment1=batch.state["moment1_share"],
                moment2=batch.state["moment2_share"],
                **self._adam_options(batch.group),
                **share,
                **places,
            )
        return packets

    def _apply(self, batch: Batch, shipment: Shipment, **op_arguments: Any) -> None:
        _APPLY[shipment.codec](**op_arguments)

    def _wholes(self, param: Tensor) -> dict[str, Array]:
        """With the beta powers and in stock's types, so that stock AdamW can take over too."""
        wholes, betas = super()._wholes(param), self._adam_options(self._group(param))
        steps = _modes.read(self._state.of(param)["step"]).item()
        wholes |= {key: np.array([betas[beta] ** (steps + 1)]) for beta, key in _POWERS.items()}
        return {
            name: array if name in _lanes.RESIDUALS else np.asarray(array, math_type(param))
            for name, array in wholes.items()
        }

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, Saved]
    ) -> dict[str, list[StateSpec]]:
        if _resharding.is_stocks(state_dict):
            for name, entry in saved.items():
                if "step" not in entry.values:
                    entry.values["step"] = np.array([self._steps_taken(self._roster[name], entry)])
        return super()._specs_to_load(state_dict, saved)

    def _steps_taken(self, param: Tensor, entry: Saved) -> int:
        """Stock counts in powers of the betas. The larger beta's is the last to vanish."""
        options = self._adam_options(self._group(param))
        beta = max(_POWERS, key=options.__getitem__)
        entry.check_state(StateSpec(_POWERS[beta], (1,), "float32"))
        power = converted(as_array(entry.values[_POWERS[beta]]), "float64").item()
        if not 0 <= power <= 1:
            key = entry.keys[_POWERS[beta]]
            raise ValueError(f"The checkpoint's {key!r} must be from 0 to 1, but is {power}.")
        return max(0, round(math.log(max(power, 1e-38), max(options[beta], 1e-38))) - 1)
