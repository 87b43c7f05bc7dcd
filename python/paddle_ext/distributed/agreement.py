"""How ranks make sure that they train the same thing, and take each step together."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_ext import _direct, _modes
from paddle_ext._modes import Array, Tensor
from paddle_ext.distributed.fleet import is_local
from paddle_ext.distributed.program_channel import ProgramChannel
from paddle_ext.distributed.topology import Team

# A control message is the learning rate, these flags, and one bit for each parameter.
_RATE_BYTES = 8
_SKIP, _CHANGED, _FLAGS = 0, 1, 2


@dataclass(frozen=True)
class Verdict:
    skip: bool
    # None if some rank has new parameters or has loaded a checkpoint: compare, and vote again.
    present: Array | None
    # The first replica's, so that a schedule which rounds otherwise elsewhere parts no replicas.
    rate: float


def checksum(tensor: Tensor) -> int:
    """0 for zeros, which is what state that has not been made yet stands for."""
    array = tensor.numpy()
    return zlib.crc32(array.tobytes()) if array.any() else 0


class RollCall:
    """Gives each parameter that the replicas share one bit of the control message."""

    def __init__(self, params: list[Tensor]) -> None:
        self._shared = [param for param in params if not is_local(param)]
        self._known = set(map(id, params))
        self._has_local = len(self._shared) < len(params)

    def marks(self, params: list[Tensor]) -> Array | None:
        """None if a parameter is new."""
        own = set(map(id, params))
        if not own <= self._known:
            return None
        return np.array([id(param) in own for param in self._shared], bool)

    def answering(self, marks: Array, own: list[Tensor]) -> list[Tensor]:
        """The marked parameters, then each of this rank's local ones once."""
        local = {id(param): param for param in own if is_local(param)} if self._has_local else {}
        return [*itertools.compress(self._shared, marks.tolist()), *local.values()]


class Agreement:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._rows = team.replica_rows()
        self._bits = _FLAGS

    @property
    def message_bytes(self) -> int:
        """What one vote sends from this rank."""
        voters = self._team.voters
        return (voters.size - 1) * (_RATE_BYTES + -(-self._bits // 8)) if voters else 0

    def compare(self, find_facts: Callable[[], Mapping[str, Any]], param_count: int) -> None:
        """Collective. Raises on every voter if any replicas differ in a fact."""
        replicas, voters = self._team.replicas, self._team.voters
        if voters is None:
            return
        difference, facts = None, find_facts() if replicas else {}
        # Digests first, so that agreeing costs a few bytes a rank however large the model is.
        if replicas and len(set(replicas.gather_json(zlib.crc32(repr(facts).encode())))) > 1:
            difference = first_difference(replicas.gather_json(facts), replicas.group.ranks)
        reports = voters.gather_json([difference, param_count])
        for report, _ in reports:
            if report:
                raise ValueError(report)
        self._bits = _FLAGS + max(count for _, count in reports)

    @paddle.no_grad()
    def adopt_first_replica(self, tensors: Sequence[Tensor]) -> None:
        """Collective. In dynamic mode, only the tensors that differ somewhere travel."""
        replicas = self._team.replicas
        if replicas is None:
            return
        if not _modes.is_dynamic():
            ProgramChannel(replicas).broadcast_at_startup(tensors)
            return
        digests = replicas.gather_json(list(map(checksum, tensors)))
        for tensor, *copies in zip(tensors, *digests, strict=True):
            if len(set(copies)) > 1:
                first = paddle.to_tensor(replicas.broadcast(tensor.numpy()))
                with _direct.contiguous([tensor], write_back=True) as (target,):
                    paddle.assign(first, target.detach())

    def vote(self, skip: bool, present: Array | None, rate: float = 0.0) -> Verdict:
        """The one control message of a step."""
        voters = self._team.voters
        if voters is None:
            return Verdict(skip, present, rate)
        bits = np.zeros(self._bits, bool)
        bits[_SKIP], bits[_CHANGED] = skip, present is None
        if present is not None:
            bits[_FLAGS : _FLAGS + present.size] = present
        message = np.concatenate([np.array([rate], "<f8").view(np.uint8), np.packbits(bits)])
        messages = voters.gather_bytes(message)
        votes = np.unpackbits(messages[:, _RATE_BYTES:], axis=1)
        rates = messages[self._rows, :_RATE_BYTES].view("<f8")[:, 0].tolist()
        if not math.isclose(min(rates), max(rates), rel_tol=1e-9, abs_tol=1e-12):
            ranks = [voters.group.ranks[row] for row in self._rows]
            raise ValueError(first_difference([{"the learning rate": r} for r in rates], ranks))
        anywhere: Any = None
        if present is not None and not votes[:, _CHANGED].any():
            anywhere = votes[self._rows, _FLAGS : _FLAGS + present.size].any(axis=0)
        return Verdict(bool(votes[:, _SKIP].any()), anywhere, rates[0])

    def vote_in_program(self, skip: Tensor) -> Tensor:
        if self._team.voters is None:
            return skip
        votes = ProgramChannel(self._team.voters).all_gather(paddle.cast(skip, "int32"))()
        return paddle.cast(votes.max(keepdim=True), "bool")


def first_difference(facts: list[dict[str, Any]], ranks: list[int]) -> str | None:
    for rank, theirs in zip(ranks, facts, strict=True):
        for name in facts[0] | theirs:
            if facts[0].get(name) != theirs.get(name):
                return (
                    f"The ranks disagree on {name}: rank {ranks[0]} has {facts[0].get(name)}, "
                    f"but rank {rank} has {theirs.get(name)}."
                )
    return None
