"""`bits="auto"`: times the first steps under each codec, and keeps the most exact fast one."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import dataclass

import paddle.distributed as dist

from _paddle_ext_command import report
from paddle_ext._paddle import storage
from paddle_ext.distributed._comm.channel import Channel
from paddle_ext.distributed._core.codec import BY_BITS, DENSE, Codec
from paddle_ext.distributed._core.fallback import FIRST_STEPS
from paddle_ext.distributed._hooks.averager import Averager

AUTO = "auto"
_TOLERANCE = 1.05
# Each codec gets so many. The first step makes its plans, and is not counted.
_STEPS = 6
_FIRST_BYTES, _MOST_BYTES, _LONG_ENOUGH = 2**16, 2**25, 0.05


@dataclass(frozen=True)
class LinkModel:
    """Time on the link follows the bytes. `paddle-ext probe` goes by it too."""

    # The mean of one float32 element takes so long.
    dense_seconds: float

    def seconds(self, codec: Codec, numel: float) -> float:
        return self.dense_seconds * numel * codec.packet_bytes / DENSE.packet_bytes

    @classmethod
    def measured(cls, ranks: Channel) -> LinkModel:
        """All ranks call this. The messages grow until they can be timed well."""
        size = _FIRST_BYTES
        while True:
            message = storage.scratch([ranks.size, size // ranks.size], "uint8")
            ranks.gather_json(None)
            start = time.perf_counter()
            # Reading a byte waits for the device.
            ranks.all_to_all(message)()[0, 0].item()
            seconds = min(ranks.gather_json(time.perf_counter() - start))
            if seconds > _LONG_ENOUGH or size >= _MOST_BYTES:
                # A mean takes two such collectives, of four bytes an element.
                return cls(8 * seconds / size)
            size *= 4


class AutoBits:
    def __init__(self, averager: Averager) -> None:
        self._averager, self._reducers, self._exchange = (
            averager,
            averager.reducers,
            averager.exchange,
        )
        self._steps, self._last_end = 0, 0.0
        # The codecs that are still to be tried, from the one in use on; None before the first.
        self._left: list[Codec] | None = None
        self._periods: list[float] = []
        self._medians: dict[Codec, float] = {}
        # The link alone makes these too slow.
        self._bounds: dict[Codec, float] = {}
        self._exchange.overlap.set_forced(True)

    def end_step(self) -> None:
        """All ranks call this."""
        self._steps += 1
        if self._left is None and self._steps >= FIRST_STEPS:
            self._begin()
        elif self._left:
            self._periods.append(time.perf_counter() - self._last_end)
            if len(self._periods) == _STEPS:
                self._go_on(self._left)
        self._last_end = time.perf_counter()

    def _begin(self) -> None:
        mesh = self._exchange.replicas.mesh.outermost
        assert mesh.across
        self._link = LinkModel.measured(mesh.across)
        params = (p for reducer in self._reducers for p in reducer.parameters.of_model())
        numel = sum(math.prod(p.shape) for p in params if not p.stop_gradient)
        self._numel = numel / mesh.ranks_per_node
        # An optimizer that gets no correction starts from 4 bits.
        fewest = max(one.policy.encoding.codec.bits for one in self._reducers)
        self._left = [codec for bits, codec in BY_BITS.items() if bits >= fewest]
        self._use(self._left[0])

    def _go_on(self, left: list[Codec]) -> None:
        voters = self._exchange.replicas.peers.voters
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
            self._exchange.overlap.set_forced(False)
            self._announce(codec)

    def _use(self, codec: Codec) -> None:
        was_dense = self._reducers[0].policy.encoding.codec == DENSE
        for reducer in self._reducers:
            reducer.policy.choose_encoding(codec.bits)
        self._averager.register()
        # Dense tensors have no residuals.
        if was_dense != (codec == DENSE):
            self._exchange.forget(range(len(self._exchange.entries)))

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
