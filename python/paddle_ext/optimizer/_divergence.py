"""Stops a compressed SGD whose rate is so high that the codec's noise feeds itself.

That noise moves the weights, and so comes back in the next gradient. `compress` then sends more
bits, which an optimizer with a fixed codec can't. The check changes no result, and sends nothing.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paddle_ext._paddle import gradients, modes
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.taps import Taps
from paddle_ext.distributed._core import sketch

# Two steps in a row are looked at, once in so many.
_EVERY = 16
# A run diverges if its gradient's norm is so many times its smallest of the last looks, and the
# mean echo since then is above this. An echo alone is also found in a run that converges.
_GROWTH, _ECHO = 10.0, 0.3
_FEWEST_LOOKS, _MOST_LOOKS = 4, 64
_MOST_MOMENTUM = 0.95


class Watched(NamedTuple):
    """An update's tensors, and each one's momentum."""

    grads: list[Tensor]
    velocities: list[Tensor]
    momenta: list[float]
    rate: Tensor


class Divergence:
    def __init__(self) -> None:
        self._taps, self._steps = Taps(raises=True), 0
        # The sketches of the gradients and then of the velocities, in a look's first step.
        self._before: Array | None = None
        # The gradient's norm and the echo in each of the last looks.
        self._looks: deque[tuple[float, float]] = deque(maxlen=_MOST_LOOKS)

    def watch(self, find: Callable[[], Watched]) -> bool:
        """Comes before an update, and returns whether training diverges. A program raises."""
        if not modes.is_dynamic():
            self._watch_program(find())
        elif self._is_due():
            grads, velocities, momenta, _ = find()
            return self._diverges(_sketches([*grads, *velocities]), momenta)
        return False

    def _watch_program(self, watched: Watched) -> None:
        grads, velocities, momenta, rate = watched
        count, rows = 2 * len(grads), list[Array]()

        def wanted(first: int) -> bool:
            return self._is_due() if first == 0 else self._steps % _EVERY < 2

        def visit(first: int, tensors: list[Tensor]) -> None:
            rows[first:] = _sketches(tensors[: count - first])
            if first + len(tensors) > count and self._diverges(np.array(rows), momenta):
                raise error(tensors[-1].item())

        self._taps.add(lambda: [*grads, *velocities, rate], wanted, visit)

    def _is_due(self) -> bool:
        """Counts a step."""
        self._steps += 1
        return self._steps % _EVERY < 2

    def _diverges(self, now: Array, momenta: Sequence[float]) -> bool:
        before, self._before = self._before, now if self._steps % _EVERY == 0 else None
        if before is None or before.shape != now.shape:
            return False
        (last_grad, last_velocity), (grad, velocity) = np.split(before, 2), np.split(now, 2)
        decoded = velocity - np.array(momenta)[:, None] * last_velocity
        # Momentum repeats older noise as well, so the last step's is a smaller share.
        gain = 1 / math.sqrt(1 - min(max(momenta), _MOST_MOMENTUM) ** 2)
        echo = gain * _echo(grad.ravel(), decoded.ravel(), last_grad.ravel())
        if math.isnan(echo):
            return False
        self._looks.append((float(np.linalg.norm(grad)), echo))
        norms, echoes = np.array(self._looks).T
        since = echoes[norms.argmin() :]
        # One large norm may be a bad batch's.
        has_grown = norms[-2:].min() > _GROWTH * norms.min()
        return bool(has_grown and len(since) >= _FEWEST_LOOKS and since.mean() > _ECHO)

    def close(self) -> None:
        self._taps.close()


def _sketches(tensors: list[Tensor]) -> Array:
    return sketch.of(gradients.plain(tensors, tensors))


@np.errstate(all="ignore")
def _echo(grad: Array, decoded: Array, last_grad: Array) -> float:
    """The cosine between this gradient and the way that the last step's noise has moved the
    weights. It is NaN where a gradient is zero or not finite."""
    noise = decoded - last_grad * (decoded @ last_grad) / (last_grad @ last_grad)
    return float(-grad @ noise / (np.linalg.norm(grad) * np.linalg.norm(noise)))


def error(rate: float) -> RuntimeError:
    return RuntimeError(
        f"Training diverges at learning_rate={rate:g}: the codec's noise comes back larger in "
        "every gradient. Lower the rate, or give Paddle's own optimizer to "
        "paddle_ext.distributed.compress, which sends more bits at such rates."
    )
