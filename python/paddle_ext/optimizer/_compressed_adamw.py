"""AdamW on compressed gradients, with whole moments on every rank or a shard on each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from paddle_ext import _arguments, _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import Index
from paddle_ext.distributed.exchange import LARGEST_SQUARED_GRADIENT, Options
from paddle_ext.distributed.layout import CODEC_NAMES, DENSE
from paddle_ext.distributed.pipeline import Stages
from paddle_ext.distributed.placement import DOWN, RESIDUALS, UP, Encoding
from paddle_ext.distributed.transfer import Transfer
from paddle_ext.optimizer import _resharding
from paddle_ext.optimizer._adam_options import POWERS, numbers, option
from paddle_ext.optimizer._checkpoint import Saved, as_array
from paddle_ext.optimizer._compressed import Batches, CompressedOptimizer, Update
from paddle_ext.optimizer._decay import DecoupledDecay, Group
from paddle_ext.optimizer._resharding import MOMENTS
from paddle_ext.optimizer._state import StateSpec, converted, math_type


class CompressedAdamW(CompressedOptimizer):
    _bits: ClassVar[int]
    _state_names = (*MOMENTS.values(), *POWERS.values(), *MOMENTS, "step", *RESIDUALS)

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
        shard_moments: bool = False,
    ) -> None:
        self._beta1, self._beta2, self._epsilon, self._lazy_mode = beta1, beta2, epsilon, lazy_mode
        self._amsgrad, self._use_lowprecision_moment = amsgrad, use_lowprecision_moment
        self._shard_moments = _arguments.boolean("shard_moments", shard_moments)
        super().__init__(
            *(learning_rate, parameters, None, grad_clip, multi_precision, name),
            DecoupledDecay(self, weight_decay, lr_ratio, apply_decay_param_fun),
            options=Options.checked(group, ranks_per_node, bucket_numel, seed),
            encoding=Encoding(self._bits, units=True, sends_direction=self._shard_moments),
            limit=LARGEST_SQUARED_GRADIENT,
        )
        self.type = f"{CODEC_NAMES[self._bits]}_adamw"

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        for name in ("lazy_mode", "amsgrad", "use_lowprecision_moment"):
            if value := option(self, group, name):
                raise NotImplementedError(f"{type(self).__name__} has no {name}={value!r}.")

    def _update_options(self, group: Group) -> dict[str, Any]:
        return numbers(self, group)

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        if self._shard_moments:
            placement = self._exchange.placement(param)
            own = [StateSpec(name, placement.shape_of(name), "float32") for name in MOMENTS]
        else:
            dtype, betas = math_type(param), numbers(self, self._groups.of(param))
            own = [StateSpec(name, tuple(param.shape), dtype) for name in MOMENTS.values()]
            own += [
                StateSpec(name, (1,), dtype, start=betas[beta]) for beta, name in POWERS.items()
            ]
        return [*own, *super()._state_specs(param)]

    # A step.

    def _stages(self, transfer: Transfer, batches: Batches, update: Update) -> Stages:
        side, skip = update.side, update.skip_update
        owner = (
            functools.partial(self._own, transfer, batches, update) if self._shard_moments else None
        )
        packets = yield from transfer.travel(update.grads, side, skip, owner)
        common = {"packets": packets, "learning_rate": update.learning_rate}
        common |= {"side_info": side.packed, "skip_update": skip}
        if owner:
            for batch, places, _ in batches:
                _ops.decode_descend_(
                    bits=transfer.encoding.bits, **common, **batch.arguments(), **places
                )
            return
        is_dense = transfer.encoding.bits == DENSE
        decoded_norm = None if is_dense else transfer.decode(packets, side, skip, None)
        for batch, places, index in batches:
            _ops.decode_adamw_(
                moment1=batch.state["moment1"],
                moment2=batch.state["moment2"],
                beta1_pow=batch.state["beta1_pow_acc"],
                beta2_pow=batch.state["beta2_pow_acc"],
                **_corrections(transfer, update, decoded_norm, index),
                **numbers(self, batch.group),
                **batch.arguments(),
                **transfer.arrival,
                **common,
                **places,
            )

    def _own(
        self, transfer: Transfer, batches: Batches, update: Update, *, packets: Tensor, **shard: Any
    ) -> Stages:
        """Advances this rank's shard of the moments, and returns the packets of its direction."""
        side, skip, decoded_norm = update.side, update.skip_update, None
        if transfer.encoding.bits != DENSE:
            decoded_norm = yield from transfer.mean_norms(shard["received"], side, skip)
        for batch, places, index in batches:
            packets, *_ = _ops.reduce_adam_(
                packets=packets,
                residual=batch.state.get(DOWN),
                moment1=batch.state["moment1_share"],
                moment2=batch.state["moment2_share"],
                side_info=side.packed,
                skip_update=skip,
                bits=transfer.encoding.bits,
                numel=transfer.bucket.numels[batch.positions],
                **_corrections(transfer, update, decoded_norm, index),
                **numbers(self, batch.group),
                **shard,
                **places,
            )
        return packets

    # Checkpoints.

    def _is_half_in_stock(self, name: str) -> bool:
        return False

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, which resumes bit-exactly on the same rank of a like job.

        Unless the moments are sharded, it also loads on any other rank, and into stock ``AdamW``.
        """
        result = super().state_dict()
        # Paddle's load_state_dict needs the same keys and shapes in jobs of every size.
        for param in () if self._shard_moments else self._checkpoint_params():
            state, placement = self._state.of(param), self._exchange.placement(param)
            if UP not in state:
                continue
            for name in RESIDUALS if placement.route.within else [DOWN]:
                held = storage.read(state[name]) if name in state else None
                spread = (
                    np.zeros(param.shape, "float32")
                    if held is None
                    else placement.spread(name, held)
                )
                result[self._state.key(param, name)] = storage.from_host(spread)
        return result

    def _wholes(self, param: Tensor) -> dict[str, Array]:
        """With the beta powers and in stock's types, so that stock AdamW can take over too."""
        wholes = super()._wholes(param)
        if self._shard_moments:
            wholes |= self._powers(param, storage.read(self._state.of(param)["step"]).item())
        return {
            name: array if name in RESIDUALS else np.asarray(array, math_type(param))
            for name, array in wholes.items()
        }

    def _powers(self, param: Tensor, steps: int) -> dict[str, Array]:
        betas = numbers(self, self._groups.of(param))
        return {name: np.array([betas[beta] ** (steps + 1)]) for beta, name in POWERS.items()}

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, Saved]
    ) -> dict[str, list[StateSpec]]:
        """Stock counts steps in the betas' powers alone, and sharded moments in `step` alone."""
        is_stocks = _resharding.saved_layout(state_dict) is None
        for name, entry in saved.items():
            param = self._groups.known[name]
            if is_stocks and "step" not in entry.values:
                entry.values["step"] = np.array([self._steps_taken(param, entry)])
            elif entry.values.keys() & MOMENTS:
                entry.check_state(StateSpec("step", (1,), "int64"))
                entry.values |= self._powers(param, as_array(entry.values["step"]).item())
        return super()._specs_to_load(state_dict, saved)

    def _steps_taken(self, param: Tensor, entry: Saved) -> int:
        """The larger beta's power is the last to vanish."""
        betas = numbers(self, self._groups.of(param))
        beta = max(POWERS, key=betas.__getitem__)
        entry.check_state(StateSpec(POWERS[beta], (1,), "float32"))
        power = converted(as_array(entry.values[POWERS[beta]]), "float64").item()
        if not 0 <= power <= 1:
            key = entry.keys[POWERS[beta]]
            raise ValueError(f"The checkpoint's {key!r} must be from 0 to 1, but is {power}.")
        return max(0, round(math.log(max(power, 1e-38), max(betas[beta], 1e-38))) - 1)


def _corrections(
    transfer: Transfer, update: Update, decoded_norm: Tensor | None, index: Index
) -> dict[str, Any]:
    return {
        "clip_factor": update.clip_factor if transfer.is_sketched else None,
        "true_norm": None if decoded_norm is None else update.side.true_norm,
        "decoded_norm": decoded_norm,
        "index": index,
    }
