"""A route's collectives, in any mode, with their bytes counted."""

from __future__ import annotations

import math

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._ranks.channel import Channel, Pending
from paddle_ext.distributed._ranks.program_channel import ProgramChannel
from paddle_ext.distributed._ranks.stats import Counters
from paddle_ext.distributed._ranks.topology import Route
from paddle_ext.distributed._wire.pipeline import Stages


class Link:
    """It carries uint8 tensors, unless a call gives another `item_bytes`."""

    def __init__(self, channel: Channel, counters: Counters, is_within: bool) -> None:
        self._channel, self._counters, self._is_within = channel, counters, is_within
        self.size, self.rank = channel.size, channel.rank

    def all_to_all(self, tensor: Tensor, item_bytes: int = 1) -> Pending:
        return self._sending(math.prod(tensor.shape) // self.size * item_bytes).all_to_all(tensor)

    def all_gather(self, tensor: Tensor, item_bytes: int = 1) -> Pending:
        return self._sending(math.prod(tensor.shape) * item_bytes).all_gather(tensor)

    def sum_at(self, root: int, tensor: Tensor) -> Pending:
        self._count(tensor.size * tensor.element_size() // self.size)
        return self._channel.sum_at(root, tensor)

    def spread_from(self, root: int, tensor: Tensor) -> Pending:
        self._count(tensor.size * tensor.element_size() // self.size)
        return self._channel.spread_from(root, tensor)

    def _sending(self, bytes_to_each: int) -> Channel | ProgramChannel:
        self._count(bytes_to_each)
        return self._channel if modes.is_dynamic() else ProgramChannel(self._channel)

    def _count(self, bytes_to_each: int) -> None:
        if self._is_within:
            self._counters.bytes_within += (self.size - 1) * bytes_to_each
        else:
            self._counters.bytes_across += (self.size - 1) * bytes_to_each


class Links:
    def __init__(self, route: Route, counters: Counters) -> None:
        self.within = route.within and Link(route.within, counters, True)
        self.across = route.across and Link(route.across, counters, False)
        # From the inside out.
        self.levels = [link for link in (self.within, self.across) if link]

    def gathered(self, part: Tensor, item_bytes: int = 1) -> Stages:
        """Returns all owners' parts, in the order of their shards."""
        for link in reversed(self.levels):
            part = yield link.all_gather(part, item_bytes)
        return part

    def dealt(self, whole: Tensor, item_bytes: int) -> Stages:
        """Returns this rank's part of every rank's flat tensor."""
        if self.within and self.across:
            whole = yield self.within.all_to_all(whole, item_bytes)
            whole = whole.reshape([self.within.size, self.across.size, -1])
            whole = whole.transpose([1, 0, 2]).flatten()
        return (yield self.across.all_to_all(whole, item_bytes)) if self.across else whole
