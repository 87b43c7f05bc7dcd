"""AdamW with two bits an element on the wire."""

from paddle_ext.optimizer._compressed_adamw import CompressedAdamW


class TernaryAdamW(CompressedAdamW):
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

    _bits = 2
