"""A small vision Transformer, and a small language model."""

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
    """Its head is not tied to the embedding, so most rows of that get no gradient in a step."""

    def __init__(self, words: int, context: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, WIDTH, weight_attr=_small())
        self.positions = self.create_parameter([context, WIDTH], _small())
        self.layers, self.norm = _encoder(), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, words, _small())
        self._no_peeking = paddle.triu(paddle.full([context, context], -1e4), 1)

    def forward(self, words: paddle.Tensor) -> paddle.Tensor:
        x = self.words(words) + self.positions
        for layer in self.layers:
            x = layer(x, self._no_peeking)
        return self.head(self.norm(x))
