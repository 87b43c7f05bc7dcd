"""One rank's forward and backward pass in a job of any size. Copies stand in for other ranks."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import paddle
import psutil
import torch

from paddle_ext.distributed._comm import mesh
from paddle_ext.nn import _peers, contrastive_loss

PAIRS, WIDTH, SCALE = 2048, 512, 14.3


def features(seed: int, pairs: int = PAIRS) -> list[Any]:
    """Unit rows. A pair's cosine is about 0.15, where a negative's is 0 ± 0.04."""
    image, noise = np.random.default_rng(seed).standard_normal((2, pairs, WIDTH), np.float32)
    return [x / np.linalg.norm(x, axis=1, keepdims=True) for x in (image, image + 6.5 * noise)]


class _Mirror:
    """A channel that fills the same buffers as a real one."""

    rank = 0

    def __init__(self, group: Any) -> None:
        self._size = len(group.ranks)

    def all_gather(self, x: Any) -> Any:
        return lambda: paddle.concat([x] * self._size)

    def all_to_all(self, x: Any) -> Any:
        return x.clone

    def gather_json(self, value: Any, call: Any) -> list[Any]:
        return [value] * self._size

    def gather_bytes(self, message: Any) -> Any:
        return np.stack([message] * self._size)


def _ours(_: Any, image: Any, text: Any, scale: Any, ranks: int) -> Any:
    group = SimpleNamespace(ranks=range(ranks)) if ranks > 1 else None
    with (
        mock.patch.object(mesh, "batch_group", return_value=group),
        mock.patch.object(_peers, "open_channel", _Mirror),
    ):
        return contrastive_loss(image, text, scale)


def _both_ways(framework: Any, per_image: Any, per_text: Any) -> Any:
    labels, loss = framework.arange(per_image.shape[0]), framework.nn.functional.cross_entropy
    return (loss(per_image, labels) + loss(per_text, labels)) / 2


def _gather_everything(framework: Any, image: Any, text: Any, scale: Any, ranks: int) -> Any:
    images, texts = (framework.concat([x, *[x.detach()] * (ranks - 1)]) for x in (image, text))
    logits = _product(framework, scale * images, texts)
    return _both_ways(framework, logits, logits.T)


def _local_rows(framework: Any, image: Any, text: Any, scale: Any, ranks: int) -> Any:
    images, texts = (framework.concat([x] * ranks) for x in (image, text))
    strips = _product(framework, scale * image, texts), _product(framework, scale * text, images)
    return _both_ways(framework, *strips)


def _product(framework: Any, x: Any, y: Any) -> Any:
    return x @ y.T if framework is torch else paddle.matmul(x, y, transpose_y=True)


# Each way, its framework, and the largest batch that it is given, to stay under 5 GB.
CONTENDERS: dict[str, tuple[Callable[..., Any], Any, int]] = {
    "contrastive_loss": (_ours, paddle, 2**16),
    "local rows, Paddle": (_local_rows, paddle, 2**16),
    "local rows, PyTorch": (_local_rows, torch, 2**16),
    "gather everything, Paddle": (_gather_everything, paddle, 2**14),
    "gather everything, PyTorch": (_gather_everything, torch, 2**14),
}


def _run(name: str, batch: int) -> tuple[float, float]:
    way, framework, _ = CONTENDERS[name]
    torch.set_num_threads(1)

    def step(pairs: int) -> float:
        arrays = *features(0, pairs), np.float32(SCALE)
        if framework is torch:
            inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
        else:
            inputs = [paddle.to_tensor(x, stop_gradient=False) for x in arrays]
        start = time.perf_counter()
        way(framework, *inputs, batch // PAIRS).backward()
        return time.perf_counter() - start

    step(8)
    before = psutil.Process().memory_info().rss
    seconds = min(step(PAIRS) for _ in range(4 if batch <= 2 * PAIRS else 1))
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, seconds


def measure(name: str, batch: int) -> tuple[float, float]:
    """The bytes by which the peak grew, and the seconds, in a process of their own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run, name, batch).result()
