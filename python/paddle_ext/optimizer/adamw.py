"""AdamW with all parameters in one op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from paddle_ext._paddle.modes import Tensor
from paddle_ext.optimizer._adam_options import NUMBERS
from paddle_ext.optimizer._decay import DecoupledDecay
from paddle_ext.optimizer._fused_adam import FusedAdam


class AdamW(FusedAdam, paddle.optimizer.AdamW):
    r"""``paddle.optimizer.AdamW`` in one fused op, with stock's results and checkpoints.

    It is :class:`Adam`, with the decay kept out of the moments (Loshchilov and Hutter, "Decoupled
    Weight Decay Regularization", 2019):

    .. math::

        x \leftarrow x - \eta \left(
            \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon} + \lambda x \right)

    Args:
        learning_rate: A number, a scheduler, or a tensor that is read at every step.
        beta1: :math:`\beta_1`, as a number or a tensor.
        beta2: :math:`\beta_2`, likewise.
        epsilon: :math:`\epsilon`, likewise.
        parameters: Tensors, or groups as dicts. A group may set ``learning_rate`` (a multiplier),
            ``beta1``, ``beta2``, ``epsilon``, ``lazy_mode``, ``weight_decay`` and ``grad_clip``.
        weight_decay: :math:`\lambda`.
        use_lowprecision_moment: Keep a half parameter's moments in its own type.
        lr_ratio: Given a parameter, returns a multiplier of its rate. It works on the CPU too.
        apply_decay_param_fun: Given a parameter's name, says whether it decays.
        grad_clip: Applied to the gradients first.
        lazy_mode: With a sparse gradient, update only the rows that it has.
        multi_precision: Keep float32 master weights for half parameters.
        amsgrad: Divide by the largest :math:`v` so far.
        name: A prefix for the names of the state.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import AdamW
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = AdamW(0.001, parameters=model.parameters(), weight_decay=0.05)
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
    """

    _group_options = (*NUMBERS, "lazy_mode", "weight_decay")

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
    ) -> None:
        self._beta1, self._beta2, self._epsilon, self._lazy_mode = beta1, beta2, epsilon, lazy_mode
        self._amsgrad, self._use_lowprecision_moment = amsgrad, use_lowprecision_moment
        decay = DecoupledDecay(self, weight_decay, lr_ratio, apply_decay_param_fun)
        super().__init__(learning_rate, parameters, None, grad_clip, multi_precision, name, decay)
        self.type = "adamw"
        # Stock's __str__ lists these.
        self._params_name: set[str] = set()
