"""Momentum with two bits an element on the wire."""

from paddle_ext import _ops
from paddle_ext.distributed._core import TERNARY
from paddle_ext.optimizer.binary_sgd import BinarySGD


class TernarySGD(BinarySGD):
    """``BinarySGD`` with the values −1, 0 and +1: a fifteenth of the bytes, and half the residual.

    It takes the same arguments as :class:`BinarySGD`. ``TrinarySGD`` is another name for it.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import TernarySGD
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = TernarySGD(0.01, momentum=0.9, parameters=model.parameters())
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
    """

    _codec = TERNARY
    _op = staticmethod(_ops.ternary_sgd_)


TrinarySGD = TernarySGD
