"""AdamW with one bit an element on the wire, and whole moments or a shard of them on each rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paddle_ext import _arguments, _ops
from paddle_ext._paddle import any_optimizer, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._core import (
    BINARY,
    DENSE,
    LARGEST_SQUARED_GRADIENT,
    RESIDUALS,
    UNCORRECTED_STEPS,
    DecodedNorms,
    Encoding,
    Options,
)
from paddle_ext.optimizer import _resharding
from paddle_ext.optimizer._adam_options import POWERS, numbers
from paddle_ext.optimizer._checkpoint import Saved, as_array
from paddle_ext.optimizer._decay import DecoupledDecay, Group
from paddle_ext.optimizer._fused_update import Delivery, PlacedBatch
from paddle_ext.optimizer._resharding import MOMENTS
from paddle_ext.optimizer._sharded_moments import MomentSharding
from paddle_ext.optimizer._state import StateSpec, converted, math_type


class BinaryAdamW(MomentSharding):
    r"""``AdamW`` that averages the ranks' gradients itself, in a thirtieth of the bytes.

    It follows the rule of :func:`paddle_ext.distributed.compress`, in one fused update that also
    runs in static programs. Gradients travel as in :class:`BinarySGD`, each matrix divided by a
    scale for each row and column. The decoded mean :math:`u` is longer than the true mean
    :math:`\bar g`, whose norm is estimated from a sketch:

    .. math::

        \rho = \mathrm{clamp}(\lVert \bar g \rVert^2 / \lVert u \rVert^2, 1/20, 1) \\
        m \leftarrow \beta_1 m + (1 - \beta_1) u, \quad
        v \leftarrow \beta_2 v + (1 - \beta_2) \rho u^2 \\
        x \leftarrow x - \eta \left(
            \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon} + \lambda x \right)

    A vocabulary matrix has a :math:`\rho` for each token, and in a tensor's first five steps
    :math:`\rho` is 1. A matrix row that never gets a gradient moves only by its weight decay.

    Args:
        learning_rate: A number, a scheduler, or a tensor that is read at every step.
        beta1: :math:`\beta_1`.
        beta2: :math:`\beta_2`.
        epsilon: :math:`\epsilon`.
        parameters: Tensors, or groups as dicts. A group may set ``learning_rate`` (a multiplier),
            ``beta1``, ``beta2``, ``epsilon``, ``weight_decay``, ``grad_clip``, and
            ``"compress": False`` to travel as float32 and get plain AdamW.
        weight_decay: :math:`\lambda`.
        use_lowprecision_moment: Must be False.
        lr_ratio: Given a parameter, returns a multiplier of its rate.
        apply_decay_param_fun: Given a parameter's name, says whether it decays.
        grad_clip: A clip by norm acts on the mean gradient, whose norm is estimated. Any other
            is refused on several ranks.
        lazy_mode: Must be False.
        multi_precision: Keep float32 master weights for half parameters.
        amsgrad: Must be False.
        name: A prefix for the names of the state.
        group: The ranks to average over. By default Fleet's data-parallel group, or else all.
        ranks_per_node: How many consecutive ranks share a node. They average densely, and only
            their mean is compressed. By default it is taken from the launcher.
        bucket_numel: The most elements that travel together, unless one tensor has more. It does
            not change the results.
        seed: Seeds the rotations.
        shard_moments: Keep only :math:`1/W` of the moments on each of :math:`W` ranks. Then save
            ``consolidated_state_dict()``, or every rank's ``state_dict()``.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import BinaryAdamW
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = BinaryAdamW(0.001, parameters=model.parameters(), weight_decay=0.05)
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.stats.steps
        1
    """

    _codec = BINARY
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
            encoding=Encoding(
                self._codec, has_scales=True, by_tokens=True, sends_direction=self._shard_moments
            ),
            limit=LARGEST_SQUARED_GRADIENT,
        )
        self.type = f"{self._codec.name}_adamw"

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        for name in ("lazy_mode", "amsgrad", "use_lowprecision_moment"):
            if value := any_optimizer.option(self, group, name):
                raise NotImplementedError(f"{type(self).__name__} has no {name}={value!r}.")

    def _update_options(self, group: Group) -> dict[str, Any]:
        return numbers(self, group)

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        if self._shard_moments:
            own = self._shard_specs(param)
        else:
            dtype, betas = math_type(param), numbers(self, self._groups.of(param))
            own = [StateSpec(name, tuple(param.shape), dtype) for name in MOMENTS.values()]
            own += [
                StateSpec(name, (1,), dtype, start=betas[beta]) for beta, name in POWERS.items()
            ]
        return [*own, *super()._state_specs(param)]

    # A step.

    def _update(self, packets: Tensor, delivery: Delivery) -> None:
        if self._shard_moments:
            self._descend(packets, delivery)
            return
        bucket, work = delivery.bucket, delivery.work
        is_dense = bucket.encoding.codec == DENSE
        norms = DecodedNorms() if is_dense else bucket.decoded_norms(packets, work)
        for placed in delivery.batches:
            _ops.decode_adamw_(
                packets=packets,
                bits=bucket.encoding.codec.bits,
                learning_rate=delivery.learning_rate,
                moment1=placed.batch.state["moment1"],
                moment2=placed.batch.state["moment2"],
                beta1_pow=placed.batch.state["beta1_pow_acc"],
                beta2_pow=placed.batch.state["beta2_pow_acc"],
                **self._adam_arguments(delivery, placed, norms),
                **placed.batch.arguments(),
                **bucket.arrival,
                **work.arguments,
            )

    def _adam_arguments(
        self, delivery: Delivery, placed: PlacedBatch, norms: DecodedNorms
    ) -> dict[str, Any]:
        first_tokens = delivery.bucket.first_tokens[placed.batch.positions]
        return {
            "clip_factor": delivery.clip_factor,
            "true_norm": None if norms.decoded_norm is None else delivery.work.true_norm,
            "index": placed.rows,
            "first_token": () if norms.token_roots is None else first_tokens,
            "uncorrected_steps": UNCORRECTED_STEPS,
            **norms._asdict(),
            **numbers(self, placed.batch.group),
            **placed.places,
        }

    # Checkpoints.

    def _is_half_in_stock(self, name: str) -> bool:
        return False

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
