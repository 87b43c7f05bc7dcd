"""Small CTC text readers, trained from scratch with Adam and no warm-up. The loss first stays on a
plateau, and noise in the first steps makes it stay there longer."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from PIL import Image, ImageDraw, ImageFont

from benchmarks.scripts.job import Job

MOST_STEPS, _BATCH, _LONGEST_WORD, _COLUMNS = 400, 8, 4, 16


def drawn_word(random: np.random.Generator) -> tuple[Image.Image, str]:
    """Two to four dark digits on a light ground of 64 × 32."""
    word = "".join(map(str, random.integers(10, size=random.integers(2, _LONGEST_WORD + 1))))
    ground, ink, left, top, size = random.integers(
        [170, 0, 1, 0, 18], [256, 90, 11, 7, 23]
    ).tolist()
    image = Image.new("L", (64, 32), ground)
    ImageDraw.Draw(image).text((left, top), word, ink, ImageFont.load_default(size))
    return image, word


@functools.cache
def _words() -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    images, words = zip(*(drawn_word(random) for _ in range(3200)), strict=True)
    pixels = np.array([[np.asarray(image.resize((64, 16)))] for image in images], np.float32)
    # 0 is CTC's blank.
    labels = [[int(c) + 1 for c in word] + [0] * (_LONGEST_WORD - len(word)) for word in words]
    return pixels / 127.5 - 1, np.array(labels, np.int32)


class _Stage(nn.Layer):
    def __init__(self, width: int, next_width: int) -> None:
        super().__init__()
        small = paddle.ParamAttr(initializer=nn.initializer.Normal(0, 0.02))
        self.mix = nn.TransformerEncoderLayer(
            width, 2, 4 * width, 0.0, "gelu", normalize_before=True, weight_attr=small
        )
        self.shrink, self.norm = (
            nn.Conv2D(width, next_width, 3, (2, 1), 1),
            nn.LayerNorm(next_width),
        )

    def forward(self, x: Any) -> Any:
        mixed = self.mix(x.flatten(1, 2)).reshape(x.shape).transpose([0, 3, 1, 2])
        return self.norm(self.shrink(mixed).transpose([0, 2, 3, 1]))


class _Reader(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        for inputs, outputs in ((1, 16), (16, 32)):
            self.stem.extend(
                [nn.Conv2D(inputs, outputs, 3, 2, 1), nn.BatchNorm2D(outputs), nn.GELU()]
            )
        small = nn.initializer.Normal(0, 0.02)
        self.position = self.create_parameter([4, _COLUMNS, 32], default_initializer=small)
        self.stages = nn.Sequential(_Stage(32, 48), _Stage(48, 64))
        wide = nn.Linear(64, 96, nn.initializer.KaimingNormal(), False)
        self.head = nn.Sequential(wide, nn.Hardswish(), nn.Linear(96, 11))

    def forward(self, images: Any) -> Any:
        features = self.stem(images).transpose([0, 2, 3, 1]) + self.position
        return self.head(self.stages(features).mean(axis=1)).transpose([1, 0, 2])


class _Crnn(nn.Layer):
    """Convolutions, and then two LSTM layers in both directions: 150k parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        for inputs, outputs, stride in (
            (1, 16, 2),
            (16, 32, 2),
            (32, 64, (2, 1)),
            (64, 56, (2, 1)),
        ):
            convolution = nn.Conv2D(inputs, outputs, 3, stride, 1, bias_attr=False)
            self.stem.extend([convolution, nn.BatchNorm2D(outputs), nn.ReLU()])
        self.lstm, self.head = nn.LSTM(56, 48, 2, "bidirect", True), nn.Linear(96, 11)

    def forward(self, images: Any) -> Any:
        return self.head(self.lstm(self.stem(images).squeeze(2).transpose([2, 0, 1]))[0])


def leaves_the_plateau(job: Job) -> int:
    """trains a small Transformer to read: steps to leave the plateau"""
    return _steps_on_the_plateau(job, _Reader())


def crnn_leaves_the_plateau(job: Job) -> int:
    """trains a CRNN to read: steps to leave the plateau"""
    return _steps_on_the_plateau(job, _Crnn())


def _steps_on_the_plateau(job: Job, network: nn.Layer) -> int:
    model, (images, labels), losses = job.wrap(network), _words(), []
    optimizer = job.optimizer(model, "AdamW", 0.007, weight_decay=0.0)
    for step in range(MOST_STEPS):
        chosen = job.random(step).integers(len(labels), size=_BATCH)
        lengths = paddle.full([_BATCH], _COLUMNS, "int64"), (labels[chosen] > 0).sum(axis=1)
        arguments = map(paddle.to_tensor, (labels[chosen], *lengths))
        scores = model(paddle.to_tensor(images[chosen]))
        loss = nn.functional.ctc_loss(scores, *arguments, reduction="none").mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / dist.get_world_size())
        if np.mean(losses[-10:]) < 5:
            break
    job.models.clear()
    return len(losses)
