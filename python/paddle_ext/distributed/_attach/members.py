"""The optimizers under `compress`: what each one sends, and in which encoding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Any

from paddle_ext._paddle import any_optimizer, fleet, sharding
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._attach.stand_in import Passes
from paddle_ext.distributed._exchange.job import Source
from paddle_ext.distributed._exchange.sinks import Average
from paddle_ext.distributed._ranks.agreement import checksum
from paddle_ext.distributed._wire.codec import (
    BINARY,
    BY_BITS,
    DENSE,
    FOUR_BIT,
    Encoding,
)
from paddle_ext.distributed._wire.ownership import (
    matrix_columns,
)


class Member:
    def __init__(self, optimizer: Any, bits: int | None, only: set[int] | None = None) -> None:
        """`only` has the ids of the parameters to average, if that is not all. It may grow."""
        self.optimizer, self._bits, self.only = optimizer, bits, only
        self.stage_1: Any = None
        self._slices: sharding.Slices | None = None
        self.is_linear = any_optimizer.is_linear(optimizer)
        self.choose_encoding()
        self.passes = Passes()
        # None while the gradients are this rank's own.
        self.average: Average | None = None
        self.has_new_gradient = self.has_stepped = False
        # Of the step under way, or else of the last one.
        self.skipped = False

    def choose_encoding(self) -> None:
        """Again before the first step, since `amp.decorate` may change the moments' type."""
        is_adam = any_optimizer.keeps_adams_moments(self.optimizer)
        codec = (
            BY_BITS[self._bits] if self._bits else BINARY if is_adam or self.is_linear else FOUR_BIT
        )
        self.corrects_v = is_adam and codec.needs_correction
        self.encoding = Encoding(codec, units=not self.is_linear, by_tokens=self.corrects_v)

    def params(self) -> list[Tensor]:
        """Those that this rank updates and its replicas share. They may be slices."""
        listed = any_optimizer.params(self.optimizer)
        if self.only is not None and not self.stage_1:
            listed = [param for param in listed if id(param) in self.only]
        return [param for param in listed if not fleet.is_local(param)]

    def model_params(self) -> list[Tensor]:
        """Under sharding, with those that other ranks update."""
        if self.stage_1:
            return [
                param for param in sharding.all_params(self.stage_1) if not fleet.is_local(param)
            ]
        return self.params()

    def follow_stage_1(self, stage_1: Any) -> None:
        self.stage_1, self._slices = stage_1, sharding.slices_of(stage_1, matrix_columns)

    def travellers(self) -> Iterator[tuple[Tensor, sharding.Part | None]]:
        """All that the exchange must know, each with the part of a slice that it stands for."""
        yield from ((param, None) for param in self.model_params())
        for parts in self._slices.parts().values() if self._slices else ():
            yield from ((part.param, part) for part in parts)

    def in_parts(self, params: list[Tensor], average: Callable[[list[Tensor]], Average]) -> Average:
        """Calls `average` on the parameters, or on their parts if they are slices."""
        if self._slices is None:
            return average(params)
        lent = self._slices.lend_gradients(params)
        try:
            result = average(lent)
        finally:
            # Fleet may free the gradients between steps.
            for part in lent:
                del part.main_grad
        norms = {}
        for param in params:
            parts = self._slices.parts()[param.name]
            known = [result.norms[id(p.param)] for p in parts if id(p.param) in result.norms]
            if known and not sharding.is_tied_across_stages(parts[0].whole):
                true, decoded = zip(*known, strict=True)
                norms[id(param)] = math.hypot(*true), math.hypot(*decoded)
        return Average(params, result.skipped, norms)

    @property
    def needs_sketch(self) -> bool:
        return not self.is_linear or any_optimizer.has_clip(self.optimizer)

    @property
    def found_inf(self) -> Any:
        """What a scaler has found, which it says just before the step."""
        found = any_optimizer.found_inf(self.optimizer)
        return None if self.skipped and found is True else found

    def count_backward(self, synced: bool | None) -> bool:
        """Returns whether to average now."""
        if self.has_new_gradient or synced is not None:
            self.average, self.has_new_gradient = None, False
        return bool(synced) and self.passes.add()

    def receive(self, average: Average) -> None:
        self.average = average
        if average.skipped:
            # The script may now drop this batch without a step.
            self.passes.drop_last()

    def inherit(self, averages: list[Average | None]) -> None:
        """Those of the members that this one replaces in the middle of a step."""
        if done := [average for average in averages if average is not None]:
            norms = {key: pair for average in done for key, pair in average.norms.items()}
            roots = {key: own for average in done for key, own in average.token_roots.items()}
            if len(done) == len(averages):
                self.average = Average(
                    self.params(), any(one.skipped for one in done), norms, roots
                )


class Members(Source):
    def __init__(self, members: list[Member]) -> None:
        self.all = members
        # By a traveller's id.
        self._travellers: dict[int, tuple[Tensor, Member, sharding.Part | None]] = {}
        self.param_ids: set[int] = set()
        self.params()

    def owner(self, key: int) -> Member:
        return self._travellers[key][1]

    def having(self, param_ids: Set[int]) -> list[Member]:
        asked = {self._travellers[key][1] for key in self._travellers.keys() & param_ids}
        return [member for member in self.all if member in asked]

    def params(self) -> list[Tensor]:
        for member in self.all:
            for param, part in member.travellers():
                self._travellers.setdefault(id(param), (param, member, part))
            self.param_ids.update(map(id, member.model_params() + member.params()))
        return [param for param, *_ in self._travellers.values()]

    def encoding(self, param: Tensor) -> Encoding:
        _, member, part = self._travellers[id(param)]
        # Each stage cuts its copy in other places, and the copies must stay equal.
        if part and sharding.is_tied_across_stages(part.whole):
            return Encoding(DENSE)
        return replace(member.encoding, by_tokens=False) if part else member.encoding

    def optimizers(self) -> list[Any]:
        return [member.optimizer for member in self.all]

    def check_job(self) -> None:
        sharding.check()

    def adopted(self, params: list[Tensor]) -> None:
        for param in params:
            any_optimizer.restart_master(self._travellers[id(param)][1].optimizer, param)

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"the number of optimizers": len(self.all)}
        for i, member in enumerate(self.all):
            # One number, such as a power of beta, may exist before the first step on some ranks.
            shared = any_optimizer.shared_state(member.optimizer, member.params())
            state = [x for x in shared if math.prod(x.shape) > 1]
            own = any_optimizer.options(member.optimizer)
            own["checksum of the state"] = sum(map(checksum, state))
            facts |= {f"the {name} of optimizer {i}": value for name, value in own.items()}
        return facts
