"""The optimizers under `compress`: what each one sends, and in which encoding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Any

from paddle_ext._paddle import any_optimizer, fleet, reads, sharding, sparse_embeddings
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._attach.lazy_rows import LazyRows
from paddle_ext.distributed._attach.passes import Passes
from paddle_ext.distributed._exchange.into_gradients import Average
from paddle_ext.distributed._exchange.job import Source
from paddle_ext.distributed._exchange.precision import Precision
from paddle_ext.distributed._ranks.agreement import checksum
from paddle_ext.distributed._wire.codec import BINARY, BY_BITS, DENSE, FOUR_BIT, Encoding
from paddle_ext.distributed._wire.ownership import matrix_columns


class Member:
    def __init__(self, optimizer: Any, bits: int | None, is_found: bool = False) -> None:
        """One that `paddle-ext run` has found gets nothing that the dense job would not do."""
        self.optimizer, self._bits, self.is_found = optimizer, bits, is_found
        # The ids of the parameters that the job averages. None stands for all, until it has said.
        self.only: set[int] | None = set() if is_found else None
        self.stage_1: Any = None
        self._slices: sharding.Slices | None = None
        self.is_linear = any_optimizer.is_linear(optimizer)
        self.lazy_rows = LazyRows() if sparse_embeddings.is_lazy(optimizer) else None
        self.choose_encoding()
        self.passes, self.precision = Passes(), Precision()
        # The ids of Adam's second moments that are past their first steps.
        self.grown_moments: set[int] = set()
        # Whether it has taken a step, and one on gradients that nothing has averaged.
        self.has_stepped = self.has_stepped_alone = False

    def choose_encoding(self) -> None:
        """Again before the first step, since `amp.decorate` may change the moments' type."""
        is_adam = any_optimizer.keeps_adams_moments(self.optimizer)
        codec = (
            BY_BITS[self._bits] if self._bits else BINARY if is_adam or self.is_linear else FOUR_BIT
        )
        self.corrects_v = is_adam and codec.needs_correction
        self.encoding = Encoding(codec, units=not self.is_linear, by_tokens=self.corrects_v)

    def listed(self) -> list[Tensor]:
        """Those that this rank updates, but for experts. They may be slices."""
        return [p for p in any_optimizer.params(self.optimizer) if not fleet.is_local(p)]

    def params(self) -> list[Tensor]:
        """Those of them that the replicas share."""
        if self.only is None or self.stage_1:
            return self.listed()
        return [param for param in self.listed() if id(param) in self.only]

    def model_params(self) -> list[Tensor]:
        """All that the exchange knows. Under sharding, with those that other ranks update."""
        if self.stage_1:
            return [
                param for param in sharding.all_params(self.stage_1) if not fleet.is_local(param)
            ]
        return self.params() if self.is_found else self.listed()

    @property
    def is_watched(self) -> bool:
        """Whether the script may see the gradients without a look that we hear of."""
        return self.passes.is_watched or not reads.are_heard(self.listed()[:1])

    def is_shared(self, param: Tensor) -> bool:
        return self.only is None or bool(self.stage_1) or id(param) in self.only

    def follow_stage_1(self, stage_1: Any) -> None:
        self.stage_1, self._slices = stage_1, sharding.slices_of(stage_1, matrix_columns)

    def travellers(self) -> Iterator[tuple[Tensor, sharding.Part | None]]:
        """All that the exchange must know, each with the part of a slice that it stands for."""
        yield from ((param, None) for param in self.model_params())
        for parts in self._slices.parts().values() if self._slices else ():
            yield from ((part.param, part) for part in parts)

    def traveller_ids(self, keys: Set[int]) -> set[int]:
        """Of the parameters with these ids, or of their parts if they are slices."""
        if self._slices is None:
            return set(keys)
        parts = self._slices.parts()
        return {id(x.param) for p in self.params() if id(p) in keys for x in parts[p.name]}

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
            if known := [result.norms[id(p.param)] for p in parts if id(p.param) in result.norms]:
                true, decoded = zip(*known, strict=True)
                norms[id(param)] = math.hypot(*true), math.hypot(*decoded)
        return Average(params, result.skipped, result.care, norms)


class Members(Source):
    watches_all_zeros = True

    def __init__(self, members: list[Member]) -> None:
        self.all = members
        # By a traveller's id.
        self._travellers: dict[int, tuple[Tensor, Member, sharding.Part | None]] = {}
        self.param_ids: set[int] = set()
        # Until the first exchange shows what the job averages: the ids of the model's parameters.
        self.in_model: set[int] | None = None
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

    def is_averaged(self, param: Tensor) -> bool:
        is_known = self.in_model is None or id(param) in self.in_model
        return is_known and self.owner(id(param)).is_shared(param)

    def kept_equal(self, shared: list[Tensor]) -> list[Tensor]:
        averaged = filter(self.is_averaged, shared)
        return [param for param in averaged if not self.owner(id(param)).has_stepped_alone]

    def to_adopt(self, shared: list[Tensor]) -> list[Tensor]:
        return [param for param in self.kept_equal(shared) if not self.owner(id(param)).is_found]

    def adopted(self, params: list[Tensor]) -> None:
        for param in params:
            any_optimizer.restart_master(self.owner(id(param)).optimizer, param)

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"the number of optimizers": len(self.all)}
        for i, member in enumerate(self.all):
            # One number, such as a power of beta, may exist before the first step on some ranks.
            shared = any_optimizer.shared_state(member.optimizer, member.params())
            state = [x for x in shared if math.prod(x.shape) > 1 and not member.has_stepped_alone]
            own = any_optimizer.options(member.optimizer)
            own["checksum of the state"] = sum(map(checksum, state))
            own["number of steps since the last load"] = member.precision.steps
            facts |= {f"the {name} of optimizer {i}": value for name, value in own.items()}
        return facts
