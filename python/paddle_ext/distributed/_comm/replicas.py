"""The small messages by which the ranks take each step together."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle.distributed as dist

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._comm import consistency, mesh, watchdog
from paddle_ext.distributed._comm.channel import HEADER, Channel
from paddle_ext.distributed._comm.groups import open_channel
from paddle_ext.distributed._comm.mesh import Mesh, Peers
from paddle_ext.distributed._comm.program import ProgramChannel
from paddle_ext.distributed._comm.watchdog import Call
from paddle_ext.distributed._options import Options
from paddle_ext.distributed._stats import Counters

# The bits of a header's flags. The caller's own come after them.
_SKIP, _CHANGED, _FIRST_OF_CALLER = 1, 2, 4
_MOST_FLAGS_OF_TENSOR = 8
# A header's value has a digest, and above it the logarithm of a norm in 256ths, or 0 for 0.
_DIGEST_BITS, _LOG_STEPS, _LOG_OF_ONE = 48, 256, 2**15
_exchange_numbers = itertools.count(1)


@dataclass(frozen=True)
class Vote:
    """This is one rank's vote, or the result, in which a flag is set if any rank has set it."""

    skip: bool = False
    # Flags of the whole step.
    flags: Sequence[bool] = ()
    # Flags with a column for each tensor. None asks the ranks to compare their tensors first.
    table: Array | None = None
    # The result has the first replica's, since a schedule may round otherwise on another machine.
    rates: Sequence[float] = ()
    # The result has the root mean square.
    norm: float = 0.0


class Replicas:
    """Every rank must call these methods in the same order, once it has connected."""

    def __init__(
        self, counters: Counters, peers: Peers | None = None, own_mesh: Mesh | None = None
    ) -> None:
        self.counters, self.peers, self.mesh = counters, peers or Peers(), own_mesh or Mesh()
        self.is_connected = False
        self._places = [0]
        # The stages of a pipeline have different numbers of these, but their votes are one size.
        self._most_tensors = self._most_rates = 0
        # It is the same on all voters, and another for each exchange that they have.
        self._number = 0
        # By the id of a group of experts: the same for its ranks alone.
        self._groups: dict[int, Replicas] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Replicas:
        """The copy talks to the same ranks."""
        twin = copy.copy(self)
        twin.counters = copy.deepcopy(self.counters, memo)
        return twin

    def connect(self, options: Options, compare: Callable[[], None], shares_groups: bool) -> None:
        """`compare` runs before the mesh is made, for which the ranks must agree on the options."""
        with modes.eagerly():
            self.peers = mesh.find_peers(options.group, options.is_sharded, options.all_vote)
            self._places = self.peers.replica_places()
            compare()
            if options.is_sharded:
                self.mesh = mesh.find_sharded_mesh(options.ranks_per_node, shares_groups)
            else:
                replicas = self.peers.replicas
                self.mesh = mesh.find_mesh(replicas, options.ranks_per_node, shares_groups)
        self.is_connected = True

    def join(self, group: Any, options: Options, shares_groups: bool) -> None:
        """All ranks of a group of experts call this. It does something only the first time."""
        if group.id not in self._groups:
            channel = open_channel(group)
            found = mesh.find_group_mesh(channel, options.ranks_per_node, shares_groups)
            self._groups[group.id] = Replicas(self.counters, Peers(channel, channel), found)

    def of_group(self, group: Any) -> Replicas:
        """Returns the ranks that hold an entry of this group. They take no votes of their own."""
        return self if group is None else self._groups[group.id]

    def close(self) -> None:
        for replicas in (self, *self._groups.values()):
            replicas.mesh.close()

    @property
    def is_first(self) -> bool:
        """The first of several replicas speaks for them."""
        return self.peers.replicas is not None and self.peers.replicas.rank == 0

    def compare(
        self, find_facts: Callable[[], Mapping[str, Any]], tensors: int, rates: int
    ) -> None:
        """Raises on every voter if any replicas differ in a fact. Later votes have room for so
        many tensors and rates."""
        if (voters := self.peers.voters) is None:
            return
        own = [tensors, rates, self._number or next(_exchange_numbers)]
        fault, difference = consistency.compare_facts(self.peers.replicas, find_facts)
        faults, differences, sizes = zip(*voters.gather_json([fault, difference, own]), strict=True)
        for report in filter(None, faults + differences):
            raise ValueError(report)
        self._most_tensors, self._most_rates, _ = np.max(sizes, axis=0).tolist()
        self._number = sizes[0][2] % 2**16

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the collectives of a step that the ranks have agreed on."""
        if self.peers.replicas is None or not modes.is_dynamic():
            return contextlib.nullcontext()
        return watchdog.together(self.peers.replicas.group.ranks)

    def loading_together(self) -> contextlib.AbstractContextManager[None]:
        return consistency.loading_together(self.peers.replicas)

    def totals_to_load(self, parts: Mapping[str, Array]) -> dict[str, Array]:
        return consistency.totals(self.peers.replicas, Call.LOAD, parts)

    # The vote.

    def vote(self, own: Vote, call: Call = Call.STEP, is_counted: bool = True) -> Vote:
        """Sends a digest, and the rates and the table themselves only where the digests differ."""
        if (voters := self.peers.voters) is None:
            return own
        message = self._message(own)
        digest = hashlib.blake2b(message.tobytes(), digest_size=_DIGEST_BITS // 8).digest()
        flags = sum(_FIRST_OF_CALLER << i for i, is_set in enumerate(own.flags) if is_set)
        with self.counters.timing("wait"):
            headers = voters.begin(
                call,
                exchange=self._number,
                flags=flags | own.skip * _SKIP | (own.table is None) * _CHANGED,
                first=self._places[0],
                value=int.from_bytes(digest, "little") | _log_of(own.norm) << _DIGEST_BITS,
            )
            flags = int(np.bitwise_or.reduce(headers["flags"]))
            if own.table is None or flags & _CHANGED:
                return Vote(bool(flags & _SKIP))
            logs, digests = np.divmod(headers["value"], np.uint64(2**_DIGEST_BITS))
            messages, sent = message[None], HEADER.itemsize
            if (digests != digests[headers["first"]]).any():
                messages, sent = voters.gather_bytes(message)[self._places], sent + message.nbytes
        if is_counted:
            self._count(voters, sent)
        rate_bytes = 8 * self._most_rates
        tables = np.unpackbits(messages[:, rate_bytes:], axis=1, count=own.table.size)
        return Vote(
            skip=bool(flags & _SKIP),
            flags=[bool(flags & _FIRST_OF_CALLER << i) for i in range(len(own.flags))],
            table=np.reshape(tables.any(axis=0), own.table.shape),
            rates=self._agreed_rates(voters, messages[:, :rate_bytes]),
            norm=_root_mean_square(logs.tolist()),
        )

    def _message(self, own: Vote) -> Array:
        rates = np.zeros(self._most_rates, "<f8")
        rates[: len(own.rates)] = own.rates
        bits = np.zeros(_MOST_FLAGS_OF_TENSOR * self._most_tensors + 1, bool)
        if own.table is not None:
            bits[: own.table.size] = own.table.ravel()
        return np.concatenate([rates.view(np.uint8), np.packbits(bits)])

    def _agreed_rates(self, voters: Channel, messages: Array) -> list[float]:
        by_replica = np.ascontiguousarray(messages).view("<f8")
        for theirs in by_replica.T.tolist():
            if not math.isclose(min(theirs), max(theirs), rel_tol=1e-9, abs_tol=1e-12):
                ranks = [voters.group.ranks[place] for place in self._places]
                facts = [{"the learning rate": rate} for rate in theirs]
                raise ValueError(consistency.first_difference(facts, ranks))
        return by_replica[0].tolist()

    def on_any(self, own: Array) -> Array:
        """Says for each tensor whether any replica has set its flag. It is no part of a step."""
        with modes.eagerly():
            table = self.vote(Vote(table=own), is_counted=False).table
        assert table is not None
        return table

    def vote_in_program(self, skip: Tensor) -> Tensor:
        self.mesh.keep()
        return ProgramChannel(self.peers.voters).vote(skip) if self.peers.voters else skip

    # Other messages of a step.

    def has_same(self, call: Call, value: int) -> bool:
        """Says whether every replica has this value."""
        if (replicas := self.peers.replicas) is None:
            return True
        return bool((self._headers(replicas, call, value=value)["value"] == value).all())

    def ranks_with(self, call: Call, flag: bool) -> list[int]:
        """Returns the replicas that have set the flag."""
        if (replicas := self.peers.replicas) is None:
            return [dist.get_rank()] if flag else []
        flags = self._headers(replicas, call, interruptible=False, flags=flag)["flags"]
        return list(itertools.compress(replicas.group.ranks, flags))

    def differing_ranks(self, first: int, second: int) -> list[list[int]]:
        """Returns, for each of two 32-bit digests, the ranks that lack their first replica's."""
        voters = self.peers.voters
        assert voters
        own = {"first": self._places[0], "value": first | second << 32}
        headers = self._headers(voters, Call.AUDIT, interruptible=False, **own)
        digests = np.ascontiguousarray(headers["value"]).view("<u4").reshape(-1, 2)
        differs = digests != digests[headers["first"]]
        return [list(itertools.compress(voters.group.ranks, column)) for column in differs.T]

    def mean_of(self, sums: Array) -> Array:
        """Averages a few numbers, which travel as a byte each and one scale."""
        if (replicas := self.peers.replicas) is None:
            return sums
        scale = np.abs(sums).max(keepdims=True) / 127
        levels = np.rint(sums / (scale or 1)).astype(np.int8)
        message = np.append(scale.astype("<f4").view(np.int8), levels).view(np.uint8)
        with self.counters.timing("wait"), self.together():
            messages = replicas.gather_bytes(message)
        self._count(replicas, message.nbytes)
        scales = np.ascontiguousarray(messages[:, :4]).view("<f4").astype(float)
        return np.mean(scales * messages[:, 4:].view(np.int8), axis=0)

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Returns every replica's message. They may differ in length."""
        if (replicas := self.peers.replicas) is None:
            return [message]
        with self.counters.timing("wait"):
            messages = replicas.gather_ragged(message, Call.STEP, interruptible=False)
        self._count(replicas, HEADER.itemsize + max(map(len, messages)))
        return messages

    def _headers(
        self, channel: Channel, call: Call, interruptible: bool = True, **fields: int
    ) -> Array:
        with self.counters.timing("wait"):
            headers = channel.begin(call, interruptible, exchange=self._number, **fields)
        self._count(channel, HEADER.itemsize)
        return headers

    def _count(self, channel: Channel, message_bytes: int) -> None:
        self.counters.count_sent((channel.size - 1) * message_bytes)


def _log_of(norm: float) -> int:
    if not norm:
        return 0
    return min(max(round(_LOG_STEPS * math.log2(norm)) + _LOG_OF_ONE, 1), 2**16 - 1)


def _root_mean_square(logs: list[int]) -> float:
    """It keeps few digits, so that machines whose powers round differently decide alike."""
    norms = [2 ** ((log - _LOG_OF_ONE) / _LOG_STEPS) for log in logs if log]
    return float(np.float32(math.hypot(*norms) / math.sqrt(len(logs))))
