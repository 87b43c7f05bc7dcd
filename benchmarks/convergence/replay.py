"""Many ranks of `compress` with AdamW, replayed in one process on the product's plans and kernels.

It leaves out the votes, so only the first steps fall back to 4 bits, and no tensor has a mask.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._comm.channel import Channel, Pending
from paddle_ext.distributed._comm.mesh import Mesh
from paddle_ext.distributed._comm.pipeline import Stages
from paddle_ext.distributed._core.bucket import Table, Work
from paddle_ext.distributed._core.codec import BINARY, UNCORRECTED_STEPS, Encoding, blocks_of
from paddle_ext.distributed._core.fallback import FIRST_STEPS
from paddle_ext.distributed._core.layout import Placement, sketch_lengths
from paddle_ext.distributed._core.plan import Plan
from paddle_ext.distributed._core.sketch import ratios
from paddle_ext.distributed._stats import Counters

_ENCODING = Encoding(BINARY, has_scales=True)


class _Posted(Channel):
    """A collective only hands over its tensor, and says whether all of it goes to every rank."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(SimpleNamespace(rank=rank, nranks=size), paddle.CPUPlace())

    def all_to_all(self, tensor: Any) -> Pending:
        return Pending(lambda: (tensor.numpy(), False))

    def all_gather(self, tensor: Any) -> Pending:
        return Pending(lambda: (tensor.numpy(), True))


def _in_lockstep(ranks: Sequence[Stages]) -> list[Any]:
    """Runs every rank's stages, and returns their results."""
    arrived: list[Any] = [None] * len(ranks)
    while True:
        posted, results = [], []
        for stages, tensor in zip(ranks, arrived, strict=True):
            try:
                posted.append(stages.send(tensor)())
            except StopIteration as end:
                results.append(end.value)
        if results:
            return results
        arrays, is_gather = np.stack([array for array, _ in posted]), posted[0][1]
        if is_gather:
            arrived = [paddle.to_tensor(np.concatenate(arrays))] * len(ranks)
        else:
            parts = arrays.reshape(len(ranks), len(ranks), -1).swapaxes(0, 1)
            arrived = [paddle.to_tensor(own.reshape(arrays.shape[1:])) for own in parts]


class Replay:
    """Takes the place of the optimizer's `step`, and of its clip."""

    def __init__(self, optimizer: Any, size: int, clip_norm: float) -> None:
        self._optimizer, self._size, self._clip_norm = optimizer, size, clip_norm
        self._params = TensorList(any_optimizer.params(optimizer))
        # All ranks count the same steps, so only the first one decodes.
        self._counts = [paddle.zeros([1], "int64") for _ in self._params]
        self._steps, self._counters = 0, [Counters() for _ in range(size)]
        self._plans = self._plans_in(_ENCODING.four_bit())

    @property
    def bytes_sent(self) -> int:
        return self._counters[0].bytes_sent

    def _plans_in(self, encoding: Encoding) -> list[Plan]:
        """With empty residuals."""
        params, plans = self._params, []
        numels = [int(param.size) for param in params]
        slots = itertools.accumulate(map(blocks_of, numels), initial=0)
        usual = [
            Placement(encoding, Mesh(), slot % self._size, tuple(param.shape), sketch_length=length)
            for param, slot, length in zip(
                params, slots, sketch_lengths(numels, numels), strict=False
            )
        ]
        for rank, counters in enumerate(self._counters):
            mesh = Mesh(_Posted(rank, self._size))
            placements = [replace(one, mesh=mesh) for one in usual]
            states = [
                {"step": count} | {x: paddle.zeros(one.shape_of(x)) for x in one.residuals()}
                for one, count in zip(placements, self._counts, strict=True)
            ]
            table = Table(placements, states)
            plans.append(Plan(table, np.arange(len(params)), len(params), None, 0, counters))
        return plans

    def _travel(self, plan: Plan, grads: TensorList) -> Stages:
        work = yield from plan.share(grads, plan.measure(grads))
        (bucket,) = plan.buckets
        received = yield from bucket.reduce_scatter(work)
        return work, (yield from bucket.all_gather(bucket.mean(received, work)))

    def step(self, losses: Iterable[Any]) -> None:
        """On each rank's loss."""
        stages = [
            self._travel(plan, TensorList(paddle.grad(loss, list(self._params))))
            for plan, loss in zip(self._plans, losses, strict=True)
        ]
        with paddle.no_grad():
            work, packets = _in_lockstep(stages)[0]
            self._update(work, work.plan.buckets[0].decode(packets, work).decoded_norm)
        self._steps += 1
        if self._steps <= FIRST_STEPS:
            falls_back = self._steps < FIRST_STEPS
            self._plans = self._plans_in(_ENCODING.four_bit() if falls_back else _ENCODING)

    def _update(self, work: Work, decoded: Any) -> None:
        adam, true = self._optimizer, decoded if self._steps < FIRST_STEPS else work.true_norm
        assert true is not None
        factor = self._clip_norm / max(self._clip_norm, float(np.linalg.norm(true.numpy())))
        correction: dict[str, Any] = {}
        if self._steps >= UNCORRECTED_STEPS:
            beta2 = any_optimizer.beta2(adam, {})
            moments, _ = any_optimizer.second_moments(adam, self._params, {})
            correction = {"moment2": moments, "root": ratios(true, decoded), "gain": 1 / beta2 - 1}
        _ops.rescale_(x=work.grads, factor=paddle.full_like(true, factor), **correction)
        adam.apply_gradients(list(zip(self._params, work.grads, strict=True)))
