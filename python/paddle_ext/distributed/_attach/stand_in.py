"""What both `compress` and the compressed optimizers do in the place of Paddle's all-reduce."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import all_reduce, gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.into_gradients import Average, IntoGradients
from paddle_ext.distributed._exchange.job import Options, Source
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.replicas import Ballot
from paddle_ext.distributed._exchange.sinks import LARGEST_GRADIENT
from paddle_ext.distributed._ranks.stats import Counters


class StandIn(all_reduce.Client):
    def __init__(self, options: Options, counters: Counters) -> None:
        self.options, self._counters = options, counters
        self._dense: Averager | None = None

    def average_densely(self, params: list[Tensor]) -> None:
        if self._dense is None or list(map(id, self._dense.source.params())) != list(
            map(id, params)
        ):
            self._dense = self._dense_averager(params)
        self._run_densely(self._dense)

    def count_dense(self, sent: int) -> None:
        self._counters.bytes_across += sent
        self._counters.dense_bytes += sent

    def _dense_averager(self, params: list[Tensor]) -> Averager:
        return Averager(_Listed(params), replace(self.options, ranks_per_node=1, is_sharded=False))

    def _run_densely(self, averager: Averager, found_inf: bool = False) -> Average:
        before, sink = averager.counters.bytes_across, IntoGradients(LARGEST_GRADIENT, Recipe())
        average = into_gradients(averager, averager.source.params(), sink, Ballot(found_inf))
        self.count_dense(averager.counters.bytes_across - before)
        spread_bad_values(average)
        return average


class _Listed(Source):
    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params

    def params(self) -> Sequence[Tensor]:
        return self._params


@paddle.no_grad()
def into_gradients(
    averager: Averager, params: Sequence[Tensor], sink: IntoGradients, ballot: Ballot
) -> Average:
    """Collective. Replaces these gradients by their mean."""
    params, own = gradients.present({id(param): param for param in params}.values())
    with _interrupts.held(), modes.without_autocast():
        step = averager.step(params, gradients.plain(params, own), sink, ballot)
        if step.grads.words != own.words:
            held = set(map(id, own))
            for param, grad in zip(step.params, step.grads, strict=True):
                if id(grad) not in held:
                    gradients.put(param, grad)
        return sink.average(step)


def spread_bad_values(average: Average) -> None:
    """As a dense all-reduce does, so that every rank comes to the same decision."""
    if average.skipped:
        gradients.fill(average.params)
