"""Momentum with one bit an element on the wire."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from paddle_ext import _arguments, _ops
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._core import BINARY, LARGEST_GRADIENT, RESIDUALS, Encoding, Options
from paddle_ext.optimizer._compressed import CompressedOptimizer
from paddle_ext.optimizer._decay import CoupledDecay, Group
from paddle_ext.optimizer._divergence import Divergence, Watched
from paddle_ext.optimizer._fused_update import Delivery
from paddle_ext.optimizer._state import StateSpec, math_type


class BinarySGD(CompressedOptimizer):
    r"""``Momentum`` that averages the ranks' gradients itself, in a thirtieth of the bytes.

    Each block of 256 elements is rotated at random and sent as its signs and one scale (Vargaftik
    et al., "DRIVE: One-bit Distributed Mean Estimation", 2021). What the codec :math:`Q` loses is
    sent in later steps. For rank :math:`k` of :math:`W`:

    .. math::

        p_k = Q(g_k + e_k), \quad e_k \leftarrow g_k + e_k - p_k \\
        u = \frac{1}{W} \sum_k p_k, \quad p = Q(u + r), \quad r \leftarrow u + r - p \\
        v \leftarrow \mu v + p + \lambda x, \quad x \leftarrow x - \eta v

    With one or two ranks, :math:`p = u`. Every rank of the group must make the optimizer and call
    ``step``. All start from the first rank's parameters. A non-finite gradient on any rank skips
    the step on all.

    Args:
        learning_rate: A number, a scheduler, or a tensor that is read at every step.
        momentum: :math:`\mu`.
        parameters: Tensors, or groups as dicts. A group may set ``learning_rate`` (a multiplier),
            ``momentum``, ``use_nesterov``, ``rescale_grad``, ``weight_decay``, ``grad_clip``, and
            ``"compress": False`` to travel as float32.
        use_nesterov: Use Nesterov's momentum.
        weight_decay: A number for L2 decay, or a regularizer.
        grad_clip: A clip by norm acts on the mean gradient, whose norm is estimated. Any other
            is refused on several ranks.
        multi_precision: Keep float32 master weights for half parameters.
        rescale_grad: Multiplies the mean gradient.
        use_multi_tensor: Has no effect: the kernels always take many tensors at once.
        name: A prefix for the names of the state.
        group: The ranks to average over. By default Fleet's data-parallel group, or else all.
        ranks_per_node: How many consecutive ranks share a node. They average densely, and only
            their mean is compressed. By default it is taken from the launcher.
        bucket_numel: The most elements that travel together, unless one tensor has more. It does
            not change the results.
        seed: Seeds the rotations.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import BinarySGD
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = BinarySGD(0.01, momentum=0.9, parameters=model.parameters())
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.stats.steps
        1
    """

    _codec = BINARY
    _op = staticmethod(_ops.binary_sgd_)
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
        self._divergence = Divergence()
        weakref.finalize(self, self._divergence.close)
        super().__init__(
            *(learning_rate, parameters, weight_decay, grad_clip, multi_precision, name),
            CoupledDecay(self, group_can_turn_off=True),
            options=Options.checked(group, ranks_per_node, bucket_numel, seed),
            encoding=Encoding(self._codec),
            limit=LARGEST_GRADIENT,
        )
        self.type = f"{self._codec.name}_sgd"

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

    def _not_copied(self) -> dict[str, Any]:
        return super()._not_copied() | {"_divergence": Divergence()}

    def _diverges(self, params: TensorList, grads: TensorList, rates: Sequence[float]) -> bool:
        def watched() -> Watched:
            found = Watched([], [], [], self._rate_tensor(rates))
            for batch in self._select(params).batches:
                found.grads.extend(grads.take(batch.positions))
                found.velocities.extend(batch.state["velocity"])
                momentum = self._update_options(batch.group)["momentum"]
                found.momenta.extend([momentum] * len(batch.params))
            return found

        return bool(params) and self._divergence.watch(watched)

    def _update(self, packets: Tensor, delivery: Delivery) -> None:
        for batch, places, index in delivery.batches:
            self._op(
                packets=packets,
                learning_rate=delivery.learning_rate,
                velocity=batch.state["velocity"],
                clip_factor=delivery.clip_factor,
                index=() if delivery.clip_factor is None else index,
                skip_update=delivery.work.skip_update,
                **self._update_options(batch.group),
                **batch.arguments(),
                **delivery.bucket.arrival,
                **places,
            )
