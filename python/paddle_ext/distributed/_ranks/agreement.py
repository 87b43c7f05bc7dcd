"""How ranks make sure that they train the same thing, and take each step together."""

from __future__ import annotations

import hashlib
import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext._paddle import direct, modes, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._ranks.channel import HEADER
from paddle_ext.distributed._ranks.program_channel import ProgramChannel
from paddle_ext.distributed._ranks.stats import Counters
from paddle_ext.distributed._ranks.topology import Peers
from paddle_ext.distributed._ranks.waiting import Call

# The flags of a vote. The caller's own come after them.
_SKIP, _CHANGED, _CALLERS = 1, 2, 4
# For each parameter.
_MOST_MARKS = 8
# A header's value has a digest, and above it the logarithm of a norm in 256ths, or 0 for 0.
_DIGEST_BITS, _LOG_STEPS, _LOG_OF_ONE = 48, 256, 2**15
_owners = itertools.count(1)


@dataclass(frozen=True)
class Verdict:
    skip: bool
    # The marks that any replica has set: a column for each parameter. None if some rank has new
    # parameters or has loaded a checkpoint: compare, and vote again.
    marks: Array | None
    # The first replica's, so that a schedule which rounds otherwise elsewhere parts no replicas.
    rates: list[float]
    # The caller's, which any voter has set.
    flags: int = 0
    # The root mean square of the voters'.
    norm: float = 0.0


def checksum(tensor: Tensor | Array) -> int:
    """0 for zeros, which is what state that has not been made yet stands for."""
    array = np.asarray(tensor)
    return zlib.crc32(array.tobytes()) if array.any() else 0


class Agreement:
    def __init__(self, peers: Peers, counters: Counters) -> None:
        self._peers, self._counters = peers, counters
        self._replicas = peers.replica_places()
        # The stages of a pipeline have different numbers of these, but their votes are one size.
        self._params, self._rates = 0, 0
        # The same on all voters, and another for each exchange that they have.
        self.owner = 0

    def for_copy(self, counters: Counters) -> Agreement:
        twin = Agreement(self._peers, counters)
        twin._params, twin._rates, twin.owner = self._params, self._rates, self.owner
        return twin

    def compare(self, find_facts: Callable[[], Mapping[str, Any]], params: int, rates: int) -> None:
        """Collective. Raises on every voter if any replicas differ in a fact, or if `find_facts`
        raises a ValueError on one."""
        replicas, voters = self._peers.replicas, self._peers.voters
        if voters is None:
            return
        fault = None
        facts: Mapping[str, Any] = {}
        try:
            facts = find_facts() if replicas else {}
        except ValueError as error:
            fault = str(error)
        difference = None
        # Digests first, so that agreeing costs a few bytes a rank however large the model is.
        if replicas and len(set(replicas.gather_json(zlib.crc32(repr(facts).encode())))) > 1:
            difference = first_difference(replicas.gather_json(facts), replicas.group.ranks)
        own = [fault, difference, params, rates, self.owner or next(_owners)]
        faults, differences, param_counts, rate_counts, owners = zip(
            *voters.gather_json(own), strict=True
        )
        for report in filter(None, faults + differences):
            raise ValueError(report)
        self._params, self._rates, self.owner = (
            max(param_counts),
            max(rate_counts),
            owners[0] % 2**16,
        )

    @paddle.no_grad()
    def adopt_first_replica(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Collective. In dynamic mode, only the tensors that differ travel, and are returned."""
        replicas = self._peers.replicas
        if replicas is None:
            return []
        if not modes.is_dynamic():
            ProgramChannel(replicas).broadcast_at_startup(tensors)
            return []
        tensors = [tensor for tensor in tensors if storage.has_memory(tensor)]
        by_tensor = zip(tensors, *replicas.gather_json(list(map(checksum, tensors))), strict=True)
        differing = [tensor for tensor, *digests in by_tensor if len(set(digests)) > 1]
        for tensor in differing:
            first = paddle.to_tensor(replicas.broadcast(tensor.numpy()))
            with direct.contiguous([tensor], write_back=True) as (target,):
                paddle.assign(first, target.detach())
        return differing

    def vote(
        self,
        skip: bool,
        marks: Array | None,
        rates: Sequence[float] = (),
        call: Call = Call.STEP,
        flags: int = 0,
        norm: float = 0.0,
    ) -> Verdict:
        """Sends a digest, and the rates and marks themselves only where digests differ."""
        voters = self._peers.voters
        if voters is None:
            return Verdict(skip, marks, list(rates), flags, norm)
        bits, numbers = np.zeros(_MOST_MARKS * self._params + 1, bool), np.zeros(self._rates, "<f8")
        numbers[: len(rates)] = rates
        if marks is not None:
            bits[: marks.size] = marks.ravel()
        message = np.concatenate([numbers.view(np.uint8), np.packbits(bits)])
        digest = hashlib.blake2b(message.tobytes(), digest_size=_DIGEST_BITS // 8).digest()
        log = (
            min(max(round(_LOG_STEPS * math.log2(norm)) + _LOG_OF_ONE, 1), 2**16 - 1) if norm else 0
        )
        headers = voters.begin(
            call,
            owner=self.owner,
            flags=skip * _SKIP | (marks is None) * _CHANGED | flags * _CALLERS,
            replica_set=self._replicas[0],
            value=int.from_bytes(digest, "little") | log << _DIGEST_BITS,
        )
        flags = int(np.bitwise_or.reduce(headers["flags"]))
        logs, digests = zip(
            *(divmod(x, 2**_DIGEST_BITS) for x in headers["value"].tolist()), strict=True
        )
        if marks is None or flags & _CHANGED:
            return Verdict(bool(flags & _SKIP), None, [])
        self._count(voters.size, HEADER.itemsize)
        messages = message[None]
        if any(
            own != digests[first]
            for own, first in zip(digests, headers["replica_set"], strict=True)
        ):
            messages = voters.gather_bytes(message)[self._replicas]
            self._count(voters.size, message.nbytes)
        by_replica = np.ascontiguousarray(messages[:, : numbers.nbytes]).view("<f8")
        for theirs in by_replica.T.tolist():
            if not math.isclose(min(theirs), max(theirs), rel_tol=1e-9, abs_tol=1e-12):
                ranks = [voters.group.ranks[place] for place in self._replicas]
                facts = [{"the learning rate": rate} for rate in theirs]
                raise ValueError(first_difference(facts, ranks))
        votes = np.unpackbits(messages[:, numbers.nbytes :], axis=1, count=marks.size)
        anywhere = np.reshape(votes.any(axis=0), marks.shape)
        norms = [2 ** ((log - _LOG_OF_ONE) / _LOG_STEPS) for log in logs if log]
        # To few digits, so that machines whose powers round differently decide alike.
        norm = float(np.float32(math.hypot(*norms) / math.sqrt(voters.size)))
        return Verdict(
            bool(flags & _SKIP), anywhere, by_replica[0].tolist(), flags // _CALLERS, norm
        )

    def apart(self, *digests: int) -> list[list[int]]:
        """Collective. For each of two 32-bit digests, the ranks that lack their first replica's."""
        voters = self._peers.voters
        assert voters
        own = {"replica_set": self._replicas[0], "value": digests[0] | digests[1] << 32}
        headers = voters.begin(Call.AUDIT, False, owner=self.owner, **own)
        self._count(voters.size, HEADER.itemsize)
        found = np.ascontiguousarray(headers["value"]).view("<u4").reshape(-1, 2)
        differs = found != found[headers["replica_set"]]
        return [list(itertools.compress(voters.group.ranks, column)) for column in differs.T]

    def has_same(self, call: Call, value: int) -> bool:
        """Collective. Whether every replica has this value."""
        replicas = self._peers.replicas
        assert replicas
        values = replicas.begin(call, owner=self.owner, value=value)["value"]
        self._count(replicas.size, HEADER.itemsize)
        return bool((values == value).all())

    def failed_ranks(self, has_failed: bool) -> list[int]:
        """Collective. The replicas whose clip has raised."""
        if (replicas := self._peers.replicas) is None:
            return [dist.get_rank()] * has_failed
        flags = replicas.begin(Call.CLIP, False, owner=self.owner, flags=has_failed)["flags"]
        self._count(replicas.size, HEADER.itemsize)
        return list(itertools.compress(replicas.group.ranks, flags))

    def _count(self, ranks: int, message_bytes: int) -> None:
        self._counters.bytes_across += (ranks - 1) * message_bytes

    def vote_in_program(self, skip: Tensor) -> Tensor:
        return ProgramChannel(self._peers.voters).vote(skip) if self._peers.voters else skip


def first_difference(facts: list[dict[str, Any]], ranks: list[int]) -> str | None:
    for rank, theirs in zip(ranks, facts, strict=True):
        for name in facts[0] | theirs:
            if facts[0].get(name) != theirs.get(name):
                return (
                    f"The ranks disagree on {name}: rank {ranks[0]} has {facts[0].get(name)}, "
                    f"but rank {rank} has {theirs.get(name)}."
                )
    return None
