"""The optimizers under `compress`: what each one sends, and in which encoding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Any

from paddle_ext._paddle import (
    any_optimizer,
    fleet,
    gradients,
    owners,
    reads,
    sharding,
    sparse_embeddings,
)
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext.distributed._attach import policy
from paddle_ext.distributed._attach.lazy_rows import LazyRows
from paddle_ext.distributed._attach.passes import Passes
from paddle_ext.distributed._exchange.into_gradients import Average
from paddle_ext.distributed._exchange.job import Source
from paddle_ext.distributed._exchange.precision import (
    EDITED,
    NOT_FINITE,
    READ,
    UNSTABLE,
    VARYING,
    Precision,
)
from paddle_ext.distributed._exchange.replicas import Ballot, Step
from paddle_ext.distributed._ranks.agreement import checksum
from paddle_ext.distributed._wire import fingerprints
from paddle_ext.distributed._wire.codec import BY_BITS, DENSE, Encoding
from paddle_ext.distributed._wire.ownership import matrix_columns


class Member:
    def __init__(self, optimizer: Any, bits: int | None, is_found: bool = False) -> None:
        """One that `paddle-ext run` has found gets nothing that the dense job would not do."""
        self.optimizer, self.bits, self.is_found = optimizer, bits, is_found
        # Whether the user has asked for its bits. `bits="auto"` sets them only later.
        self.is_pinned = bits is not None
        self.notices = policy.Notices(type(optimizer).__name__)
        # The ids of the parameters that the job averages. None stands for all, until it has said.
        self.only: set[int] | None = set() if is_found else None
        # The ids of those that travel exactly.
        self.dense_ids: set[int] = set()
        # The ids of those that another pipeline stage has a copy of.
        self.tied_ids: set[int] = set()
        self.stage_1: Any = None
        self._slices: sharding.Slices | owners.AllParts | None = None
        # Where the sharding's own traffic is compressed.
        self.all_parts: owners.AllParts | None = None
        self.lazy_rows = LazyRows() if sparse_embeddings.is_lazy(optimizer) else None
        self.choose_encoding()
        self.passes, self.precision = Passes(), Precision()
        # The ids of Adam's second moments that are past their first steps.
        self.grown_moments: set[int] = set()
        # What is to be concluded from tables on the device, which are read with the next vote's.
        self.unread: list[Callable[[], None]] = []
        # Whether it has taken a step, and one on gradients that nothing has averaged.
        self.has_stepped = self.has_stepped_alone = False

    def settle(self) -> None:
        """Before `precision`, `passes` or the residuals are used."""
        while self.unread:
            self.unread.pop(0)()

    def choose_encoding(self) -> None:
        """Again before the first step, since `amp.decorate` may change the moments' type."""
        default, self._why_more_bits = policy.default_codec(self.optimizer)
        codec = BY_BITS[self.bits] if self.bits else default
        # Whoever asks for few bits vouches that a subclass updates as its base does.
        is_as_base = default.needs_correction or codec.needs_correction
        self.is_linear = is_as_base and any_optimizer.is_linear(self.optimizer)
        self.corrects_v = codec.needs_correction and any_optimizer.keeps_adams_moments(
            self.optimizer
        )
        self.encoding = Encoding(
            codec, not self.is_linear, by_tokens=self.corrects_v, narrows=codec.needs_correction
        )

    # The vote.

    def fill_in(self, ballot: Ballot) -> None:
        self.settle()
        precision = self.precision
        ballot.has_looked |= self.passes.has_looked
        ballot.echoes |= precision.echo.excess > 1
        ballot.remarks.edited.update(precision.noticed)
        if not self.is_pinned:
            ballot.varies |= precision.leak.is_large
            ballot.remarks.read.update(precision.noticed_reads)
            return
        if precision.leak.is_large:
            self.notices.of_override(VARYING)
        self.notices.of_override(READ, self._names(precision.noticed_reads))
        precision.noticed_reads.clear()

    def follow_vote(self, step: Step) -> str | None:
        if self._why_more_bits and not self.bits:
            self.notices.of_default(self.encoding.codec, self._why_more_bits)
        edited, read = self._own(step.remarks.edited), self._own(step.remarks.read)
        self.notices.of_fallback(EDITED, self._names(edited))
        self.notices.of_fallback(READ, self._names(read - self.precision.read))
        self.precision.note_tensors(edited, read)
        if step.remarks.unfit:
            return NOT_FINITE
        reason = self.precision.judge(step.norm, step.echoes, step.varies)
        if reason in (UNSTABLE, VARYING) and self.encoding.codec.needs_correction:
            self.notices.of_fallback(reason)
        return reason

    def _own(self, keys: set[int]) -> set[int]:
        return keys and keys & {id(param) for param, _ in self.travellers()}

    def _names(self, keys: Set[int]) -> list[str]:
        return [param.name for param, _ in self.travellers() if id(param) in keys] if keys else []

    # The parameters.

    def listed(self) -> list[Tensor]:
        """Those that this rank updates, but for experts. They may be slices."""
        return self._taken(any_optimizer.params(self.optimizer))

    def _taken(self, params: list[Tensor]) -> list[Tensor]:
        if self.all_parts:
            return [param for param in params if param.name in self.all_parts.parts()]
        return fleet.without_local(params)

    def params(self) -> list[Tensor]:
        """Those of them that the replicas share."""
        if self.only is None or self.stage_1:
            return self.listed()
        return [param for param in self.listed() if id(param) in self.only]

    def model_params(self) -> list[Tensor]:
        """All that the exchange knows. Under sharding, with those that other ranks update."""
        if self.stage_1:
            return self._taken(sharding.all_params(self.stage_1))
        return self.params() if self.is_found else self.listed()

    @property
    def is_watched(self) -> bool:
        """Whether the script may see the gradients without a look that we hear of."""
        if self.all_parts:
            return True
        return self.passes.is_watched or not reads.are_heard(self.listed()[:1])

    def is_shared(self, param: Tensor) -> bool:
        return self.only is None or bool(self.stage_1) or id(param) in self.only

    def follow_stage_1(self, stage_1: Any, is_compressed: bool) -> None:
        self.all_parts = owners.of(stage_1, matrix_columns) if is_compressed else None
        self._slices = self.all_parts or sharding.slices_of(stage_1, matrix_columns)
        self.stage_1 = stage_1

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
            prints = self._prints(lent) if self.may_echo(result) else None
        finally:
            # Fleet may free the gradients between steps.
            for part in lent:
                del part.main_grad
        parts = self._slices.parts()
        by_param = {id(param): [id(part.param) for part in parts[param.name]] for param in params}
        norms = result.norms and result.norms.joined(by_param)
        return replace(
            result,
            params=params,
            norms=norms,
            token_roots={},
            own={},
            commit=None,
            part_prints=prints,
        )

    def may_echo(self, average: Average) -> bool:
        """Other optimizers than linear ones take shorter steps as the noise grows."""
        is_noisy = self.encoding.codec.needs_correction and not (average.care or average.skipped)
        return self.is_linear and is_noisy

    def _prints(self, lent: list[Tensor]) -> Reading:
        """Of the mean in this rank's parts."""
        if everyones := self.all_parts:
            own = {id(part.param) for part in everyones.all if part.owner == everyones.rank}
            lent = [param for param in lent if id(param) in own]
        return fingerprints.reading(gradients.of(lent))


class Members(Source):
    watches_all_zeros = True

    def __init__(self, members: list[Member], is_sharded: bool) -> None:
        self.all, self._is_sharded = members, is_sharded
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
        if id(part.whole if part else param) in member.dense_ids:
            return Encoding(DENSE)
        # Each stage cuts its copy in other places, and the copies must stay equal.
        if part and id(part.whole) in member.tied_ids:
            return Encoding(DENSE)
        return replace(member.encoding, by_tokens=False) if part else member.encoding

    def optimizers(self) -> list[Any]:
        return [member.optimizer for member in self.all]

    def sharding_rank(self, param: Tensor) -> int:
        return part.owner if (part := self._travellers[id(param)][2]) else 0

    def is_averaged(self, param: Tensor) -> bool:
        is_known = self.in_model is None or id(param) in self.in_model
        return is_known and self.owner(id(param)).is_shared(param)

    def kept_equal(self, shared: list[Tensor]) -> list[Tensor]:
        averaged = filter(self.is_averaged, shared)
        if self._is_sharded:
            # From the first step on, the owners' weights decide.
            wholes = (p for p in averaged if not self._travellers[id(p)][2])
            return [param for param in wholes if not self.owner(id(param)).has_stepped]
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
            own["checksum of the state"] = 0 if self._is_sharded else sum(map(checksum, state))
            own["number of steps since the last load"] = member.precision.steps
            facts |= {f"the {name} of optimizer {i}": value for name, value in own.items()}
        return facts
