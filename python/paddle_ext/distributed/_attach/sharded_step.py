"""Goes around a sharded optimizer's step, and shows a script the exact weights between steps."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence

import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import modes, reads
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.owners import AllParts
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._attach.cycle import Cycle
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.exact_weights import ExactWeights
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._ranks import waiting
from paddle_ext.distributed._ranks.waiting import Call


class ShardedStep:
    def __init__(
        self, cycle: Cycle, parts: AllParts, averager: Averager, average: Callable[[], None]
    ) -> None:
        """Collective."""
        self._cycle, self._parts, self._averager, self._average = cycle, parts, averager, average
        averager.connect()
        self._weights = ExactWeights(averager.replicas, parts.all, averager.options.seed)
        # By a parameter's id: the places of its parts.
        self._places: dict[int, list[int]] = {}
        for i, part in enumerate(parts.all):
            self._places.setdefault(id(part.whole), []).append(i)
        self._patches, self._until_forward = Patches(), Patches()
        self._is_in_step = False
        parts.stand_in(self._patches, self._reduce, self._updating)
        reads.hear_of_weights(self._patches, self._show)

    def _reduce(self) -> None:
        if self._cycle.shown is None:
            self._parts.point_at_weights(range(len(self._parts.all)))
            self._average()

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        shown, places = self._cycle.shown, self._parts.trainable()
        if shown is None:
            raise RuntimeError("The sharded optimizer takes a step before its reduce_gradients.")
        recipe, placement = Recipe(care=bool(shown.average.care)), self._averager.planner.placement
        params = (self._parts.all[i].param for i in places)
        codecs = [recipe.encoding(id(param), placement(param).encoding).codec for param in params]
        with _interrupts.held():
            with self._exchanging():
                self._weights.begin(set(places), self._parts.exact(places))
            self._is_in_step = True
            try:
                with self._parts.exact_in_place():
                    yield
            finally:
                self._is_in_step = False
                # Also after an error in this rank's clip, as the other ranks go on.
                if not waiting.is_out_of_step():
                    with self._exchanging():
                        self._weights.end(
                            dict(zip(places, codecs, strict=True)), self._parts.exact(places)
                        )

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        counters, replicas = self._averager.counters, self._averager.replicas
        self._until_forward.remove()
        with (
            paddle.no_grad(),
            modes.without_autocast(),
            counters.timing("exchange"),
            replicas.together(),
        ):
            yield

    @modes.untraced
    def _show(self, params: Sequence[Tensor]) -> None:
        places = (i for param in params for i in self._places.get(id(param), ()))
        if self._is_in_step or not (hidden := self._weights.hidden(places)):
            return
        if not self._until_forward:
            reads.hear_of_forward(self._until_forward, self._put_back)
        with modes.eagerly(), paddle.no_grad(), modes.without_autocast():
            self._parts.point_at_weights(hidden)
            self._weights.show(hidden)

    @paddle.no_grad()
    def _put_back(self) -> None:
        self._until_forward.remove()
        self._parts.point_at_weights(range(len(self._parts.all)))
        self._weights.put_back()

    def close(self) -> None:
        """Collective, since another rank may yet save."""
        # When the script has ended, nothing needs the exact weights.
        goes_on = threading.main_thread().is_alive()
        try:
            if self._all_close(goes_on) and goes_on:
                self._put_back()
                with self._exchanging():
                    self._weights.settle()
            elif goes_on:
                warnings.warn(
                    "The exchange is closed after an error on only some ranks, so this rank is "
                    "left with an approximation of the weights.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        finally:
            self._until_forward.remove()
            self._patches.remove()
            self._weights.close()

    def _all_close(self, goes_on: bool) -> bool:
        """A rank that has failed waits only briefly, as the others may be waiting for its end."""
        replicas = self._averager.replicas
        if waiting.is_out_of_step() or (not goes_on and hasattr(sys, "last_value")):
            return False
        if sys.exc_info()[0]:
            everyone = range(paddle.distributed.get_world_size())
            return waiting.all_come(f"{replicas.agreement.owner}/close", everyone)
        return replicas.agreement.has_same(Call.CLOSE, 0)
