"""How long gradients are on the link, which `probe` and the choice of the bits both go by."""

from __future__ import annotations

import time
from dataclasses import dataclass

from paddle_ext._paddle import storage
from paddle_ext.distributed._ranks.channel import Channel
from paddle_ext.distributed._wire.codec import DENSE, Codec

_FIRST_BYTES, _MOST_BYTES, _LONG_ENOUGH = 2**16, 2**25, 0.05


@dataclass(frozen=True)
class LinkModel:
    """Time follows the bytes."""

    # For the mean of one float32 element.
    dense_seconds: float

    def seconds(self, codec: Codec, numel: float) -> float:
        return self.dense_seconds * numel * codec.packet_bytes / DENSE.packet_bytes

    @classmethod
    def measured(cls, ranks: Channel) -> LinkModel:
        """Collective. The messages grow until they can be timed well."""
        size = _FIRST_BYTES
        while True:
            message = storage.scratch([ranks.size, size // ranks.size], "uint8")
            ranks.gather_json(None)
            start = time.perf_counter()
            # Reading a byte waits for the device.
            ranks.all_to_all(message)()[0, 0].item()
            seconds = min(ranks.gather_json(time.perf_counter() - start))
            if seconds > _LONG_ENOUGH or size >= _MOST_BYTES:
                # A mean takes two such legs, of four bytes an element.
                return cls(8 * seconds / size)
            size *= 4
