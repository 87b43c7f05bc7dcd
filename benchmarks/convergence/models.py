"""Small Transformers: for images, for words, and one like Llama for bytes."""

import numpy as np
import paddle
from paddle import nn

WIDTH, DEPTH, HEADS, PATCH = 64, 2, 4, 7


def _encoder() -> nn.Layer:
    # nn.TransformerEncoder would start every layer as a copy of one.
    return nn.LayerList(
        nn.TransformerEncoderLayer(
            WIDTH, HEADS, 2 * WIDTH, dropout=0.0, normalize_before=True, bias_attr=False
        )
        for _ in range(DEPTH)
    )


def _small() -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(std=0.02))


def _causal_mask(context: int) -> paddle.Tensor:
    return paddle.triu(paddle.full([context, context], -1e4), 1)


class VisionTransformer(nn.Layer):
    def __init__(self, side: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Linear(PATCH**2, WIDTH)
        self.positions = self.create_parameter([(side // PATCH) ** 2, WIDTH], _small())
        self.layers, self.norm = _encoder(), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        x = self.patches(nn.functional.unfold(images, PATCH, PATCH).transpose([0, 2, 1]))
        x = x + self.positions
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x).mean(axis=1))


class LanguageModel(nn.Layer):
    """Unless the head is tied to the embedding, most rows of that get no gradient in a step."""

    def __init__(self, words: int, context: int, *, tied: bool) -> None:
        super().__init__()
        self.words = nn.Embedding(words, WIDTH, weight_attr=_small())
        self.positions = self.create_parameter([context, WIDTH], _small())
        self.layers, self.norm = _encoder(), nn.LayerNorm(WIDTH)
        self.head = None if tied else nn.Linear(WIDTH, words, _small(), bias_attr=False)
        self._mask = _causal_mask(context)

    def forward(self, words: paddle.Tensor) -> paddle.Tensor:
        x = self.words(words) + self.positions
        for layer in self.layers:
            x = layer(x, self._mask)
        x = self.norm(x)
        return self.head(x) if self.head else paddle.matmul(x, self.words.weight, transpose_y=True)


def _linear(inputs: int, outputs: int) -> nn.Layer:
    return nn.Linear(inputs, outputs, _small(), bias_attr=False)


class _RmsNorm(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * self.weight


class _LlamaLayer(nn.Layer):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        inner, head = 8 * (width // 3 + 1), width // HEADS
        self.attention_norm, self.mlp_norm = _RmsNorm(width), _RmsNorm(width)
        self.query, self.key, self.value, self.out = (_linear(width, width) for _ in range(4))
        self.gate, self.up = _linear(width, inner), _linear(width, inner)
        self.down = _linear(inner, width)
        angles = np.outer(np.arange(context), np.tile(1e4 ** -(np.arange(0, head, 2) / head), 2))
        self._cos, self._sin = (paddle.to_tensor(f(angles), "float32") for f in (np.cos, np.sin))
        # A product with this turns each pair of features by a quarter.
        self._quarter = paddle.to_tensor(np.kron([[0, 1], [-1, 0]], np.eye(head // 2)), "float32")
        self._mask = _causal_mask(context)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).reshape([*x.shape[:2], HEADS, -1]).transpose([0, 2, 1, 3])
            for layer in (self.query, self.key, self.value)
        )
        query, key = (y * self._cos + y @ self._quarter * self._sin for y in (query, key))
        scores = paddle.matmul(query * query.shape[-1] ** -0.5, key, transpose_y=True)
        mixed = nn.functional.softmax(scores + self._mask) @ value
        x = x + self.out(mixed.transpose([0, 2, 1, 3]).reshape(x.shape))
        normed = self.mlp_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def llama(width: int, context: int) -> nn.Layer:
    """RMS norms, rotary positions and gated MLPs (Touvron et al., 2023), on the 256 bytes."""
    layers = [_LlamaLayer(width, context) for _ in range(DEPTH)]
    embedding = nn.Embedding(256, width, weight_attr=_small())
    return nn.Sequential(embedding, *layers, _RmsNorm(width), _linear(width, 256))
