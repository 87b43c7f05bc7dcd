"""How ranks make sure that they train the same thing, and take each step together."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import direct, modes
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed.program_channel import ProgramChannel
from paddle_ext.distributed.topology import Peers

# A vote is the learning rates, these flags, and one bit for each parameter.
_SKIP, _CHANGED, _FLAGS = 0, 1, 2


@dataclass(frozen=True)
class Verdict:
    skip: bool
    # Which parameters have a gradient on any replica. None if some rank has new parameters or has
    # loaded a checkpoint: compare, and vote again.
    present: Array | None
    # The first replica's, so that a schedule which rounds otherwise elsewhere parts no replicas.
    rates: list[float]


def checksum(tensor: Tensor | Array) -> int:
    """0 for zeros, which is what state that has not been made yet stands for."""
    array = np.asarray(tensor)
    return zlib.crc32(array.tobytes()) if array.any() else 0


class Agreement:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._replicas = peers.replica_places()
        # The stages of a pipeline have different numbers of these, but their votes are one size.
        self._bits, self._rates = _FLAGS, 0

    @property
    def vote_bytes(self) -> int:
        """What one vote sends from this rank."""
        voters = self._peers.voters
        return (voters.size - 1) * (8 * self._rates + -(-self._bits // 8)) if voters else 0

    def compare(self, find_facts: Callable[[], Mapping[str, Any]], params: int, rates: int) -> None:
        """Collective. Raises on every voter if any replicas differ in a fact."""
        replicas, voters = self._peers.replicas, self._peers.voters
        if voters is None:
            return
        difference, facts = None, find_facts() if replicas else {}
        # Digests first, so that agreeing costs a few bytes a rank however large the model is.
        if replicas and len(set(replicas.gather_json(zlib.crc32(repr(facts).encode())))) > 1:
            difference = first_difference(replicas.gather_json(facts), replicas.group.ranks)
        reports, param_counts, rate_counts = zip(
            *voters.gather_json([difference, params, rates]), strict=True
        )
        for report in filter(None, reports):
            raise ValueError(report)
        self._bits, self._rates = _FLAGS + max(param_counts), max(rate_counts)

    @paddle.no_grad()
    def adopt_first_replica(self, tensors: Sequence[Tensor]) -> None:
        """Collective. In dynamic mode, only the tensors that differ somewhere travel."""
        replicas = self._peers.replicas
        if replicas is None:
            return
        if not modes.is_dynamic():
            ProgramChannel(replicas).broadcast_at_startup(tensors)
            return
        tensors = [tensor for tensor in tensors if tensor._is_initialized()]
        digests = replicas.gather_json(list(map(checksum, tensors)))
        for tensor, *copies in zip(tensors, *digests, strict=True):
            if len(set(copies)) > 1:
                first = paddle.to_tensor(replicas.broadcast(tensor.numpy()))
                with direct.contiguous([tensor], write_back=True) as (target,):
                    paddle.assign(first, target.detach())

    def vote(self, skip: bool, present: Array | None, rates: Sequence[float] = ()) -> Verdict:
        """The one control message of a step."""
        voters = self._peers.voters
        if voters is None:
            return Verdict(skip, present, list(rates))
        bits, numbers = np.zeros(self._bits, bool), np.zeros(self._rates, "<f8")
        bits[_SKIP], bits[_CHANGED], numbers[: len(rates)] = skip, present is None, rates
        if present is not None:
            bits[_FLAGS : _FLAGS + present.size] = present
        messages = voters.gather_bytes(np.concatenate([numbers.view(np.uint8), np.packbits(bits)]))
        votes = np.unpackbits(messages[:, numbers.nbytes :], axis=1)
        by_replica = messages[self._replicas, : numbers.nbytes].view("<f8")
        for theirs in by_replica.T.tolist():
            if not math.isclose(min(theirs), max(theirs), rel_tol=1e-9, abs_tol=1e-12):
                ranks = [voters.group.ranks[place] for place in self._replicas]
                facts = [{"the learning rate": rate} for rate in theirs]
                raise ValueError(first_difference(facts, ranks))
        anywhere: Any = None
        if present is not None and not votes[:, _CHANGED].any():
            anywhere = votes[self._replicas, _FLAGS : _FLAGS + present.size].any(axis=0)
        return Verdict(bool(votes[:, _SKIP].any()), anywhere, by_replica[0].tolist())

    def vote_in_program(self, skip: Tensor) -> Tensor:
        if self._peers.voters is None:
            return skip
        votes = ProgramChannel(self._peers.voters).all_gather(paddle.cast(skip, "int32"))()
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
