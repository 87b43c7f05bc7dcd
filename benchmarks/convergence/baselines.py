"""Other ways to run AdamW on the ranks' gradients, in NumPy on one flat vector.

They average decoded values with a dense all-reduce, and count the bytes that their own wire
format would take in an all-to-all and an all-gather.
"""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

BETA1, BETA2, EPSILON, CLIP_NORM = 0.9, 0.999, 1e-8, 1.0
# Tang et al. keep 15% to 20% of the steps dense.
DENSE_SHARE = 0.2
# How many times fewer bytes than dense `compress` sends on the Llama.
_OUR_SAVING = 26


def ring_bytes(payload: int, world: int) -> int:
    return 2 * (world - 1) * payload // world


def _clipped(grad: Any) -> Any:
    return grad * (CLIP_NORM / max(CLIP_NORM, float(np.linalg.norm(grad))))


class Baseline:
    """A subclass gives the direction in which a step moves the weights."""

    def __init__(self, params: list[Any], schedule: Any, task: Any) -> None:
        self._params, self._schedule, self._task = params, schedule, task
        self._sizes = np.array([int(param.size) for param in params])
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._weights = np.concatenate([param.numpy().ravel() for param in params])
        self._m, self._v, self._up, self._down = np.zeros((4, self._weights.size), np.float32)
        self._steps = self.bytes_sent = 0

    def _direction(self, grad: Any) -> Any:
        raise NotImplementedError

    def step(self) -> None:
        self._steps += 1
        direction = self._direction(np.concatenate([p.grad.numpy().ravel() for p in self._params]))
        direction = direction + self._task.options["weight_decay"] * self._weights
        self._weights -= self._schedule() * direction
        for param, part in zip(
            self._params, np.split(self._weights, self._starts[1:]), strict=True
        ):
            param.get_tensor().set(part.reshape(param.shape), paddle.CPUPlace())

    def _mean(self, x: Any, payload: int) -> Any:
        self.bytes_sent += ring_bytes(payload, dist.get_world_size())
        total = paddle.to_tensor(x)
        dist.all_reduce(total)
        return total.numpy() / dist.get_world_size()

    def _signs(self, x: Any, residual: Any, norm: int) -> Any:
        """A tensor's scale is the mean (norm 1) or root mean square (2) of its magnitudes."""
        residual += x
        scales = (np.add.reduceat(np.abs(residual) ** norm, self._starts) / self._sizes) ** (
            1 / norm
        )
        sent = np.copysign(np.repeat(scales.astype(np.float32), self._sizes), residual)
        residual -= sent
        return sent

    def _one_bit_mean(self, x: Any, norm: int) -> Any:
        payload = int((-(-self._sizes // 8) + 4).sum())
        return self._signs(self._mean(self._signs(x, self._up, norm), payload), self._down, norm)

    def _adam(self, grad: Any) -> Any:
        self._m += (1 - BETA1) * (grad - self._m)
        self._v += (1 - BETA2) * (grad * grad - self._v)
        return self._normalised(self._steps)

    def _normalised(self, v_steps: int) -> Any:
        root = np.sqrt(self._v / (1 - BETA2**v_steps))
        return self._m / (1 - BETA1**self._steps) / (root + EPSILON)


class SignFeedback(Baseline):
    """Scaled signs of the gradient with error feedback, both ways; then dense Adam."""

    def _direction(self, grad: Any) -> Any:
        return self._adam(self._one_bit_mean(_clipped(grad), norm=1))


class OneBitAdam(Baseline):
    """Tang et al., 2021: dense Adam at first; then v is frozen, and the signs of m travel."""

    def _direction(self, grad: Any) -> Any:
        dense_steps = round(DENSE_SHARE * self._task.steps)
        if self._steps <= dense_steps:
            return self._adam(_clipped(self._mean(grad, grad.nbytes)))
        self._m = self._one_bit_mean(BETA1 * self._m + (1 - BETA1) * _clipped(grad), norm=2)
        # A sign can't say zero, so DeepSpeed has users mask the elements that get no gradient.
        self._m *= self._v > EPSILON**2
        return self._normalised(dense_steps)


class LocalMoments(Baseline):
    """Each rank runs Adam on its own gradient, and the updates are averaged uncompressed."""

    def _direction(self, grad: Any) -> Any:
        return self._mean(self._adam(_clipped(grad)), grad.nbytes)


class PowerSgd(Baseline):
    """Vogels et al., 2019, with error feedback and a warm start; then dense Adam. Its rank is the
    lowest at which it sends at least our bytes. Vectors travel dense."""

    def __init__(self, params: list[Any], schedule: Any, task: Any) -> None:
        super().__init__(params, schedule, task)
        self._shapes = [param.shape for param in params]
        sides = sum(sum(shape) for shape in self._shapes if len(shape) == 2)
        rank = -(-self._weights.size // (_OUR_SAVING * sides))
        random = np.random.default_rng(0)
        self._right = [random.standard_normal((s[-1], rank), np.float32) for s in self._shapes]

    def _means(self, parts: list[Any]) -> list[Any]:
        flat = np.concatenate(parts, None)
        means = np.split(self._mean(flat, flat.nbytes), np.cumsum([x.size for x in parts])[:-1])
        return [mean.reshape(part.shape) for mean, part in zip(means, parts, strict=True)]

    def _direction(self, grad: Any) -> Any:
        self._up += grad
        owed = list(map(np.reshape, np.split(self._up, self._starts[1:]), self._shapes))
        matrices = [i for i, x in enumerate(owed) if x.ndim == 2]
        sent = self._means(
            [x @ q if x.ndim == 2 else x for x, q in zip(owed, self._right, strict=True)]
        )
        left = [np.linalg.qr(sent[i])[0] for i in matrices]
        right = self._means([owed[i].T @ p for i, p in zip(matrices, left, strict=True)])
        for i, p, q in zip(matrices, left, right, strict=True):
            self._right[i], sent[i] = q, p @ q.T
        for x, mean in zip(owed, sent, strict=True):
            x -= mean if x.ndim == 2 else x
        return self._adam(_clipped(np.concatenate(sent, None)))
