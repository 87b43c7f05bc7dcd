"""Adam with all parameters in one op."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_ext.optimizer._decay import CoupledDecay
from paddle_ext.optimizer._fused_adam import FusedAdam


class Adam(FusedAdam, paddle.optimizer.Adam):
    r"""``paddle.optimizer.Adam`` in one fused op, with stock's results and checkpoints.

    Each parameter keeps its own step count :math:`t`, so parameters that are updated at different
    rates each get the right bias correction (Kingma and Ba, "Adam", 2015):

    .. math::

        m \leftarrow \beta_1 m + (1 - \beta_1) g, \quad
        v \leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
        x \leftarrow x - \eta \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}

    Args:
        learning_rate: A number, a scheduler, or a tensor that is read at every step.
        beta1: :math:`\beta_1`, as a number or a tensor.
        beta2: :math:`\beta_2`, likewise.
        epsilon: :math:`\epsilon`, likewise.
        parameters: Tensors, or groups as dicts. A group may set ``learning_rate`` (a multiplier),
            ``beta1``, ``beta2``, ``epsilon``, ``lazy_mode``, ``weight_decay`` and ``grad_clip``.
        weight_decay: A number for L2 decay, or a regularizer. It joins the gradient.
        grad_clip: Applied before the weight decay.
        lazy_mode: With a sparse gradient, update only the rows that it has.
        multi_precision: Keep float32 master weights for half parameters.
        use_multi_tensor: Has no effect: the kernel always takes many tensors at once.
        amsgrad: Divide by the largest :math:`v` so far.
        name: A prefix for the names of the state.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import Adam
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = Adam(0.001, parameters=model.parameters())
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
        >>> isinstance(optimizer, paddle.optimizer.Adam)
        True
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        parameters: Any = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
    ) -> None:
        self._beta1, self._beta2, self._epsilon, self._lazy_mode = beta1, beta2, epsilon, lazy_mode
        self._amsgrad = amsgrad
        super().__init__(
            *(learning_rate, parameters, weight_decay, grad_clip, multi_precision, name),
            CoupledDecay(self),
        )
        self.type = "adam"
