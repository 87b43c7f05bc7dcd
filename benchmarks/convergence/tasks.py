"""The data, models and hyperparameters, which every method shares."""

import functools
import re
import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from benchmarks.convergence.models import LanguageModel, VisionTransformer
from paddle_ext.examples import data, models

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
WORDS, CONTEXT = 3000, 32

# Inputs, and their targets.
Examples = tuple[Any, Any]


@functools.cache
def _images() -> tuple[Examples, Examples]:
    train, test = data.load(FASHION_MNIST)
    return (train.pixels, train.labels), (test.pixels, test.labels)


@functools.cache
def _text() -> tuple[Examples, Examples]:
    verses = subprocess.check_output(["bible", "-f", "gen1:1-rev22:21"], text=True)
    tokens = re.findall(r"[a-z']+|[^\w\s]", re.sub(r"(?m)^\S+", "", verses).lower())
    # In alphabetical order, rare words share their blocks with the commonest: the hard case.
    known = sorted(word for word, _ in Counter(tokens).most_common(WORDS - 1))
    numbers = {word: number for number, word in enumerate(known, 1)}
    text = np.array([numbers.get(token, 0) for token in tokens])
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)[::CONTEXT]
    held_out = np.arange(len(windows)) // 20 % 20 == 0
    train, test = windows[~held_out], windows[held_out]
    return (train[:, :-1], train[:, 1:]), (test[:, :-1], test[:, 1:])


@dataclass(frozen=True)
class Task:
    title: str
    load: Callable[[], tuple[Examples, Examples]]
    build: Callable[[], paddle.nn.Layer]
    # "accuracy" or "loss", on the held-out examples.
    metric: str
    adamw: bool
    peak_rate: float
    weight_decay: float
    batch: int
    steps: int


TASKS = {
    "resnet": Task(
        "ResNet-8, Momentum",
        _images,
        lambda: models.build("resnet8", 28, 28),
        "accuracy",
        adamw=False,
        peak_rate=0.1,
        weight_decay=5e-4,
        batch=128,
        steps=700,
    ),
    "vit": Task(
        "ViT, AdamW",
        _images,
        lambda: VisionTransformer(28, data.CLASSES),
        "accuracy",
        adamw=True,
        peak_rate=0.004,
        weight_decay=0.05,
        batch=128,
        steps=1400,
    ),
    "lm": Task(
        "Language model, AdamW",
        _text,
        lambda: LanguageModel(WORDS, CONTEXT),
        "loss",
        adamw=True,
        peak_rate=0.006,
        weight_decay=0.05,
        batch=32,
        steps=1200,
    ),
}
