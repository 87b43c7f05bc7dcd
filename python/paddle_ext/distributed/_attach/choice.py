"""`bits="auto"`: times the first steps under each codec, and keeps the most exact fast one."""

from __future__ import annotations

import math
import statistics
import time

import paddle.distributed as dist

from _paddle_ext_command import report
from paddle_ext.distributed._attach.members import Members
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.link_model import LinkModel
from paddle_ext.distributed._exchange.precision import FIRST_STEPS
from paddle_ext.distributed._wire.codec import BY_BITS, DENSE, Codec

AUTO = "auto"
_TOLERANCE = 1.05
# For each codec. The first step makes its plans, and is not counted.
_STEPS = 6


def fixed_bits(bits: int | str | None) -> int | None:
    """None stands for an optimizer's default, which is also where a choice starts."""
    return None if bits is None or bits == AUTO else int(bits)


class Choice:
    def __init__(self, members: Members, averager: Averager) -> None:
        self._members, self._averager = members, averager
        self._steps, self._last_end = 0, 0.0
        # The codecs that are still to be tried, from the one in use on; None before the first.
        self._left: list[Codec] | None = None
        self._periods: list[float] = []
        self._medians: dict[Codec, float] = {}
        # Of those that the link alone makes too slow.
        self._bounds: dict[Codec, float] = {}
        averager.overlap.set_forced(True)

    def end_step(self) -> None:
        """Collective."""
        self._steps += 1
        if self._left is None and self._steps >= FIRST_STEPS:
            self._begin()
        elif self._left:
            self._periods.append(time.perf_counter() - self._last_end)
            if len(self._periods) == _STEPS:
                self._go_on(self._left)
        self._last_end = time.perf_counter()

    def _begin(self) -> None:
        route = self._averager.replicas.route.outermost
        assert route.across
        self._link = LinkModel.measured(route.across)
        params = (p for member in self._members.all for p in member.model_params())
        numel = sum(math.prod(p.shape) for p in params if not p.stop_gradient)
        self._numel = numel / route.ranks_per_node
        # An optimizer that gets no correction starts from 4 bits.
        fewest = max(member.encoding.codec.bits for member in self._members.all)
        self._left = [codec for bits, codec in BY_BITS.items() if bits >= fewest]
        self._use(self._left[0])

    def _go_on(self, left: list[Codec]) -> None:
        voters = self._averager.replicas.connect().voters
        assert voters
        own = [statistics.median(self._periods[1:]), self._link.seconds(DENSE, self._numel)]
        periods, on_link = zip(*voters.gather_json(own), strict=True)
        self._medians[left.pop(0)], self._periods = max(periods), []
        limit = _TOLERANCE * min(self._medians.values())
        while left and (bound := LinkModel(max(on_link)).seconds(left[-1], 1)) > limit:
            self._bounds[left.pop()] = bound
        fast = (codec for codec, seconds in self._medians.items() if seconds <= limit)
        self._use(codec := left[0] if left else list(fast)[-1])
        if not left:
            self._averager.overlap.set_forced(False)
            self._announce(codec)

    def _use(self, codec: Codec) -> None:
        was_dense = self._members.all[0].encoding.codec == DENSE
        for member in self._members.all:
            member.bits = codec.bits
            member.choose_encoding()
        self._averager.planner.forget()
        # Dense tensors have no residuals.
        if was_dense != (codec == DENSE):
            self._averager.forget(self._members.params())

    def _announce(self, chosen: Codec) -> None:
        times = [
            f"{1e3 * seconds:,.0f} ms {_at(codec)}" for codec, seconds in self._medians.items()
        ]
        times += [
            f"over {1e3 * x:,.0f} ms {_at(codec)}" for codec, x in reversed(self._bounds.items())
        ]
        if dist.get_rank() == 0:
            report.say(
                f"a step takes {', '.join(times)}. The job goes on {_at(chosen)}, which "
                f"--bits {chosen.bits} repeats."
            )


def _at(codec: Codec) -> str:
    return "densely" if codec == DENSE else f"at {codec.bits} bit{'s' * (codec.bits > 1)}"
