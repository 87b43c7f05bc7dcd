"""Small models for the demo."""

import paddle
from paddle import nn

from paddle_ext.examples.data import CLASSES


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Layer:
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, size, stride, size // 2, bias_attr=False),
        nn.BatchNorm2D(outputs),
    )


class _Residual(nn.Layer):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return nn.functional.relu(self.branch(x) + self.shortcut(x))


def build(name: str, height: int, width: int) -> nn.Layer:
    if name == "mlp":
        layers = nn.Linear(height * width, 256), nn.ReLU(), nn.Linear(256, CLASSES)
        return nn.Sequential(nn.Flatten(), *layers)
    depth = (int(name.removeprefix("resnet")) - 2) // 6
    widths = [16] + [channels for channels in (16, 32, 64) for _ in range(depth)]
    return nn.Sequential(
        # Halving a large image first makes an epoch several times cheaper.
        _convolution(1, 16, 3, 2 if height > 16 else 1),
        nn.ReLU(),
        *map(_Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2D(1),
        nn.Flatten(),
        nn.Linear(64, CLASSES),
    )
