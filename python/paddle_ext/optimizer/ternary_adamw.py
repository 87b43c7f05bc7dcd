"""AdamW with two bits an element on the wire."""

from paddle_ext.distributed._core import TERNARY
from paddle_ext.optimizer.binary_adamw import BinaryAdamW


class TernaryAdamW(BinaryAdamW):
    """:class:`BinaryAdamW` with the levels -1, 0 and 1: twice the bytes, and under half the noise.

    It takes the same arguments.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import TernaryAdamW
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = TernaryAdamW(0.001, parameters=model.parameters())
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
    """

    _codec = TERNARY
