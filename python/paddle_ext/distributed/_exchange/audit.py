"""Compares the replicas' weights now and then, so that they never part in silence."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Sequence

from paddle_ext._paddle import gradients, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._exchange.job import Source
from paddle_ext.distributed._exchange.replicas import Replicas
from paddle_ext.distributed._ranks import waiting
from paddle_ext.distributed._wire import fingerprints

_FIRST, _EVERY = 10, 100


class Audit:
    def __init__(self, replicas: Replicas, source: Source) -> None:
        self._replicas, self._source = replicas, source
        self._exchanges, self._has_warned = 0, False

    def after_exchange(self, results: Callable[[], Sequence[Tensor]]) -> None:
        """Collective. `results` are tensors that nothing but the exchange has a say in."""
        self._exchanges += 1
        if self._exchanges % _EVERY != _FIRST or self._replicas.connect().voters is None:
            return
        weights = filter(storage.has_memory, self._source.kept_equal(self._replicas.shared))
        # Under sharding, each rank gets another part of the mean.
        means = () if self._replicas.route.owners else results()
        ours, theirs = self._replicas.agreement.apart(_digest(means), _digest(list(weights)))
        if ours:
            raise RuntimeError(
                f"The exchange has given {waiting.name_ranks(ours)} another mean gradient than the "
                "first replica, so the replicas have parted. Start the job again from a "
                "checkpoint, with the same build of paddle-ext on every machine."
            )
        if theirs and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The weights on {waiting.name_ranks(theirs)} differ from the first replica's, "
                "though all get the same mean gradient. The script treats its ranks differently: "
                "it may load, clip or change weights or gradients on only some of them.",
                RuntimeWarning,
                stacklevel=2,
            )


def _digest(tensors: Sequence[Tensor]) -> int:
    return zlib.crc32(fingerprints.of(gradients.plain(tensors, tensors)).tobytes())
