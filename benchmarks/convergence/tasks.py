"""The data, models and hyperparameters, which every method shares."""

import functools
import re
import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from tokenizers import Tokenizer

from benchmarks.convergence import experts, pretrained
from benchmarks.convergence.models import LanguageModel, VisionTransformer, llama
from benchmarks.fleet_on_cpu import InBfloat16
from paddle_ext.examples import data, models

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
WORDS, WORD_CONTEXT, BYTE_CONTEXT = 2048, 32, 64

# Inputs, and their targets.
Examples = tuple[Any, Any]


@functools.cache
def _images() -> tuple[Examples, Examples]:
    train, test = data.load(FASHION_MNIST)
    return (train.pixels, train.labels), (test.pixels, test.labels)


def _bible() -> str:
    verses = subprocess.check_output(["bible", "-f", "gen1:1-rev22:21"], text=True)
    return re.sub(r"(?m)^\S+ ", "", verses)


def _windows(text: Any, context: int, held_out_tokens: int) -> tuple[Examples, Examples]:
    """A twentieth is held out, in runs of 20 windows. An even sample of it is evaluated."""
    windows = np.lib.stride_tricks.sliding_window_view(text, context + 1)[::context]
    held_out = np.arange(len(windows)) // 20 % 20 == 0
    train, test = windows[~held_out], windows[held_out]
    test = test[:: max(1, len(test) * context // held_out_tokens)]
    return (train[:, :-1], train[:, 1:]), (test[:, :-1], test[:, 1:])


@functools.cache
def _words() -> tuple[Examples, Examples]:
    tokens = re.findall(r"[a-z']+|[^\w\s]", _bible().lower())
    # In alphabetical order, rare words share their blocks with the commonest: the hard case.
    known = sorted(word for word, _ in Counter(tokens).most_common(WORDS - 1))
    numbers = {word: number for number, word in enumerate(known, 1)}
    return _windows(np.array([numbers.get(token, 0) for token in tokens]), WORD_CONTEXT, 40_000)


@functools.cache
def _bytes() -> tuple[Examples, Examples]:
    return _windows(np.frombuffer(_bible().encode(), np.uint8).astype(int), BYTE_CONTEXT, 40_000)


def _evenly(load: Callable[[], tuple[Examples, Examples]], count: int) -> tuple[Examples, Examples]:
    """Ranks that share experts must have equally many held-out examples."""
    train, (inputs, targets) = load()
    return train, (inputs[:count], targets[:count])


@functools.cache
def _token_ids() -> Any:
    tokenizer = Tokenizer.from_file(str(pretrained.folder("GPT2_WEIGHTS") / "tokenizer.json"))
    return np.array(tokenizer.encode(_bible()).ids)


def _tokens() -> tuple[Examples, Examples]:
    return _windows(_token_ids(), BYTE_CONTEXT, 4096)


def _renumbered_tokens() -> tuple[Examples, Examples]:
    return _windows(np.unique(_token_ids(), return_inverse=True)[1], BYTE_CONTEXT, 4096)


@dataclass(frozen=True)
class Task:
    title: str
    load: Callable[[], tuple[Examples, Examples]]
    build: Callable[[], paddle.nn.Layer]
    # "accuracy" or "loss", on the held-out examples.
    metric: str
    # A class of paddle.optimizer, and its options.
    optimizer: str
    options: dict[str, Any]
    peak_rate: float
    # Over all ranks.
    batch: int
    steps: int
    clip_norm: float | None = 1.0
    # Whether the rate falls to 0 along a cosine, or stays at its peak.
    decays: bool = True
    # Whether each rank has only the examples of its own few labels.
    skewed: bool = False
    # Whether the dense result depends on the number of ranks, beyond rounding.
    depends_on_ranks: bool = False
    # The held-out loss is taken after each so many steps, and not only at the end.
    evaluated_every: int | None = None


_WORDS = Task(
    "Words, separate embeddings",
    _words,
    lambda: LanguageModel(WORDS, WORD_CONTEXT, tied=False),
    "loss",
    "AdamW",
    {"weight_decay": 0.05, "beta2": 0.99},
    peak_rate=0.004,
    batch=32,
    steps=800,
)
_LLAMA = Task(
    "Llama, 300 steps of 8",
    _bytes,
    lambda: llama(128, BYTE_CONTEXT),
    "loss",
    "AdamW",
    {"weight_decay": 0.0},
    peak_rate=0.001,
    batch=8,
    steps=300,
)
TASKS = {
    "words": _WORDS,
    "tied": replace(
        _WORDS,
        title="Words, tied embeddings",
        build=lambda: LanguageModel(WORDS, WORD_CONTEXT, tied=True),
    ),
    "constant": replace(_WORDS, title="Words, at a constant rate", steps=300, decays=False),
    "experts_on_words": replace(
        _WORDS,
        title="Words, a mixture of 8 experts",
        load=lambda: _evenly(_words, 1200),
        build=lambda: experts.language_model(WORDS, WORD_CONTEXT),
        steps=300,
    ),
    "experts_on_bytes": replace(
        _WORDS,
        title="Bytes, a mixture of 8 experts",
        load=lambda: _evenly(_bytes, 600),
        build=lambda: experts.language_model(256, BYTE_CONTEXT),
        batch=16,
        steps=400,
    ),
    "muon": replace(
        _WORDS, title="Words, Muon", optimizer="Muon", options={"decay": 0.05}, steps=300
    ),
    "short": replace(
        _LLAMA, title="Llama, 100 steps of 32, rate 0.00025", batch=32, steps=100, peak_rate=0.00025
    ),
    "long": replace(
        _LLAMA, title="Llama, 10,000 steps of 8", steps=10_000, peak_rate=0.002, evaluated_every=500
    ),
    "lamb": replace(_LLAMA, title="Llama, Lamb", optimizer="Lamb", options={}, peak_rate=0.02),
    "rmsprop": replace(
        _LLAMA,
        title="Llama, RMSProp",
        optimizer="RMSProp",
        options={"rho": 0.99, "epsilon": 1e-12},
        peak_rate=0.001,
    ),
    "resnet": Task(
        "ResNet-8, Momentum",
        _images,
        lambda: models.build("resnet8", 28, 28),
        "accuracy",
        "Momentum",
        {"weight_decay": 5e-4},
        peak_rate=0.1,
        batch=128,
        steps=700,
        clip_norm=None,
        # Each rank normalises its own part of a batch.
        depends_on_ranks=True,
    ),
    "vit_skewed": Task(
        "ViT, AdamW, skewed shards",
        _images,
        lambda: VisionTransformer(28, data.CLASSES),
        "accuracy",
        "AdamW",
        {"weight_decay": 0.05},
        peak_rate=0.004,
        batch=128,
        steps=700,
        skewed=True,
        depends_on_ranks=True,
    ),
}
FINE_TUNING = {
    f"gpt2_{rate}": Task(
        f"distilgpt2, rate {rate}",
        _tokens,
        pretrained.gpt2,
        "loss",
        "AdamW",
        {"weight_decay": 0.01},
        peak_rate=float(rate),
        batch=4,
        steps=60,
    )
    for rate in ("2e-5", "1e-4")
}
RATES = {
    f"llama_{rate}": replace(_LLAMA, title=f"{_LLAMA.title}, rate {rate}", peak_rate=rate)
    for rate in (0.0005, 0.001, 0.002, 0.004, 0.008)
}
IN_BFLOAT16 = {
    f"{name}_bfloat16": replace(
        task,
        build=lambda: InBfloat16(pretrained.gpt2()),
        options=task.options | {"multi_precision": True},
    )
    for name, task in FINE_TUNING.items()
}
TASKS |= FINE_TUNING | IN_BFLOAT16 | RATES
TASKS["timed"] = replace(TASKS["gpt2_1e-4"], evaluated_every=10)
TASKS["lora"] = replace(
    TASKS["gpt2_1e-4"],
    title="distilgpt2, LoRA of rank 8",
    load=_renumbered_tokens,
    build=lambda: pretrained.gpt2_with_lora(8, np.unique(_token_ids())),
    peak_rate=0.002,
)
TASKS["resnet18"] = replace(
    TASKS["resnet"],
    title="ResNet-18, pretrained",
    build=lambda: pretrained.resnet18_for_grey_images(data.CLASSES),
    steps=200,
)
