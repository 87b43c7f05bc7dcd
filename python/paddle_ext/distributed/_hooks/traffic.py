"""Counts what Paddle still sends densely for a model, and says so if that is much."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from _paddle_ext_command import report
from paddle_ext._paddle import gradients, sharding
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._comm import mesh
from paddle_ext.distributed._core.codec import DENSE
from paddle_ext.distributed._hooks.averager import Averager
from paddle_ext.distributed._hooks.parameters import Parameters

_WORTH_SAYING = 0.1
_TIED = "weights that pipeline stages share, whose copies must stay equal"
_ASKED = "the parameters that dense= (--dense under paddle-ext run) names"
_OWN_GROUP = "experts and other parameters whose own group is not compressed beside dp_degree > 1"


class DenseTraffic:
    def __init__(self, averager: Averager) -> None:
        self._averager, self._exchange = averager, averager.exchange
        # By an optimizer's number: a step's bytes, by their reason.
        self._sizes: dict[int, Counter[str]] = {}

    def end_step(self, number: int) -> None:
        """All ranks call this after each step of that optimizer."""
        counters, is_first_step = self._exchange.counters, not self._sizes
        if number not in self._sizes:
            self._sizes[number] = Counter[str]()
            for why, size in _left_to_paddle(self._averager.reducers[number].parameters):
                self._sizes[number][why] += size
        for why, size in self._sizes[number].items():
            counters.count_uncompressed(size, why)
        if is_first_step and self._exchange.replicas.is_first:
            self._explain()

    def _explain(self) -> None:
        counters = self._exchange.counters
        total, sizes = counters.stats().dense_bytes, counters.uncompressed.copy()
        through_exchange = total - sizes.total()
        for why, share in self._exact_shares().items():
            sizes[why] += round(share * through_exchange)
        if sizes.total() > _WORTH_SAYING * total:
            reasons = (f"{size / total:.0%} for {why}" for why, size in (+sizes).most_common())
            report.say(
                f"{sizes.total() / total:.0%} of the dense job's bytes still travel densely, which "
                f"limits the saving to {total / sizes.total():.1f} times: {'; '.join(reasons)}."
            )

    def _exact_shares(self) -> dict[str, float]:
        """Returns the shares of the exchange's elements that it sends exactly against its rule."""
        entries, exact, total = self._exchange.entries, Counter[str](), 0
        for reducer in self._averager.reducers:
            parameters = reducer.parameters
            for position in (parameters.parts or parameters.wholes).values():
                entry = entries[position]
                numel = 0 if entry.param.stop_gradient else entry.numel
                total += numel
                if numel and entry.encoding.codec == DENSE != reducer.policy.encoding.codec:
                    exact[_ASKED if id(entry.param) in parameters.dense_ids else _TIED] += numel
        return {why: numel / total for why, numel in exact.items()}


def _left_to_paddle(parameters: Parameters) -> Iterator[tuple[str, int]]:
    """Yields the bytes that ring collectives would send between the nodes in a step."""
    for param, ranks in parameters.ties.values():
        if mesh.crosses_nodes(ranks) and not param.stop_gradient:
            size = 2 * math.prod(param.shape) * _gradient_bytes(param)
            yield _TIED, size * (len(ranks) - 1) // len(ranks)
    all_parts = parameters.all_parts
    for param, begin, end, _, group in sharding.ranges(parameters.stage_1) if all_parts else ():
        is_left = all_parts and not (all_parts.has(param) or param.stop_gradient)
        if is_left and group and mesh.crosses_nodes(group.ranks):
            size = (end - begin) * (_gradient_bytes(param) + param.element_size())
            why = _ASKED if id(param) in parameters.dense_ids else _OWN_GROUP
            yield why, size * (group.nranks - 1) // group.nranks


def _gradient_bytes(param: Tensor) -> int:
    return 4 if gradients.has_main_grad(param) else param.element_size()
