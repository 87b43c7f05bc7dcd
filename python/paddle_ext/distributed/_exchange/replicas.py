"""Keeps the replicas alike: compares what they train, and lets them vote on each step."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._paddle import fleet, gradients, modes, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._exchange.job import Options, Source
from paddle_ext.distributed._exchange.residuals import Residuals
from paddle_ext.distributed._ranks import topology, waiting
from paddle_ext.distributed._ranks.agreement import Agreement, Verdict
from paddle_ext.distributed._ranks.channel import HEADER
from paddle_ext.distributed._ranks.stats import Counters
from paddle_ext.distributed._ranks.topology import Peers, Route
from paddle_ext.distributed._ranks.waiting import Call
from paddle_ext.distributed._wire.codec import blocks_of

_FLAGS = 1, 2, 4


class Remarks(NamedTuple):
    """Sets of parameters' ids. A vote gives every rank the union of each."""

    # Those that changed after they were sent early, and those that must not be sent early.
    stale: set[int]
    irregular: set[int]
    # Those that have new marks, and those in which weights have been set to zero.
    marked: set[int]
    pruned: set[int]
    # Those whose gradients the script edits, and those whose gradients it reads between passes.
    edited: set[int]
    read: set[int]
    # Those whose gradients are to travel as they are.
    unfit: set[int]

    @classmethod
    def none(cls) -> Remarks:
        return cls(*(set() for _ in cls._fields))


@dataclass
class Ballot:
    """This rank's vote on a step. It is skipped if `found_inf` or `unfit` is set on any rank."""

    found_inf: Any = None
    rates: Sequence[float] = ()
    loss_scale: float = 1.0
    # A tensor in a program.
    unfit: Any = False
    # Of this rank's gradients, without the loss scale.
    norm: float = 0.0
    # Whether they echo the noise, and whether the factor on them varies too much.
    echoes: bool = False
    varies: bool = False
    # Whether the script has ever looked at them. After the vote, whether it has on any rank.
    has_looked: bool = False
    remarks: Remarks = field(default_factory=Remarks.none)


@dataclass(frozen=True)
class Step:
    """What the ranks have agreed on."""

    # Those that any replica has a gradient for, and then this rank's local ones.
    params: TensorList
    # Zeros where this rank has none.
    grads: TensorList
    # How many of them are not local.
    shared: int
    skipped: bool
    # In a program, whether to skip is known only when it runs.
    skip_update: Tensor | None = None
    # The first replica's learning rates; none in a program.
    rates: Sequence[float] = ()
    remarks: Remarks = field(default_factory=Remarks.none)
    # The root mean square of the ballots' norms, and the loss scale that it lacks.
    norm: float = 0.0
    loss_scale: float = 1.0
    # As in the ballots, on any rank.
    echoes: bool = False
    varies: bool = False
    # Why it is careful, if it is.
    care: str | None = None
    # Whether the shared gradients are no longer those that the ranks have voted on.
    is_edited: bool = False


class Replicas:
    def __init__(
        self,
        source: Source,
        residuals: Residuals,
        options: Options,
        rate_count: int,
        will_close: bool,
    ) -> None:
        self._source, self._residuals, self._options = source, residuals, options
        self._rate_count, self._will_close = rate_count, will_close
        self.counters, self.route = Counters(), Route()
        self._peers: Peers | None = None
        # How often the ranks have compared their parameters since they connected.
        self.comparisons = 0
        # The parameters that the ranks have compared, and those of them that the replicas share.
        self._known: TensorList | None = None
        self.shared: list[Tensor] = []
        # Those that any replica trained at that time.
        self.trainable: list[Tensor] = []
        # Where each known one stands among the shared, or else -1.
        self._shared_places = np.zeros(0, np.int64)

    def __deepcopy__(self, memo: dict[int, Any]) -> Replicas:
        """The copy talks to the same ranks, and compares its own parameters at its first step."""
        twin = memo[id(self)] = copy.copy(self)
        names = "_source", "_residuals", "counters", "shared", "trainable"
        vars(twin).update({name: copy.deepcopy(vars(self)[name], memo) for name in names})
        twin.compare_again()
        if self._peers:
            twin.agreement = self.agreement.for_copy(twin.counters)
        return twin

    def connect(self) -> Peers:
        """Collective, the first time."""
        if self._peers is None:
            self._source.check_job()
            with modes.eagerly():
                peers = topology.find_peers(self._options.group, self._options.is_sharded)
                self.agreement = Agreement(peers, self.counters)
                self._compare()
                layout = self._options.ranks_per_node, not self._will_close
                self.route = (
                    topology.find_sharded_route(*layout)
                    if self._options.is_sharded
                    else topology.find_route(peers.replicas, *layout)
                )
            self._peers = peers
            self._adopt()
        return self._peers

    def _adopt(self) -> None:
        self._source.adopted(self.agreement.adopt_first_replica(self._source.to_adopt(self.shared)))

    def compare_again(self) -> None:
        """At the next step, as a loaded checkpoint calls for."""
        self._known = None

    def knows(self, params: Sequence[Tensor]) -> bool:
        """Whether the ranks have compared these, and no checkpoint has been loaded since."""
        return self._known is not None and self._known.find(TensorList.of(params)) is not None

    def totals(self, call: Call, parts: Mapping[str, Array]) -> dict[str, Array]:
        """Collective. Sums over the replicas, on the host."""
        if (replicas := self.connect().replicas) is None:
            return dict(parts)
        with modes.eagerly():
            sizes = replicas.begin(call, value=sum(part.nbytes for part in parts.values()))["value"]
            if len(set(sizes)) > 1:
                raise ValueError(f"The ranks are in {call.describe()} of different optimizers.")
            return {name: replicas.total(part) for name, part in parts.items()}

    def mean_of(self, sums: Array) -> Array:
        """Collective, within a step. Of a few numbers, which travel as a byte each and a scale."""
        replicas, scale = self.connect().replicas, np.abs(sums).max(keepdims=True) / 127
        assert replicas
        levels = np.rint(sums / (scale or 1)).astype(np.int8)
        message = np.append(scale.astype("<f4").view(np.int8), levels).view(np.uint8)
        with self.counters.timing("exchange"), self.counters.timing("wait"), self.together():
            messages = replicas.gather_bytes(message)
        self.counters.bytes_across += (replicas.size - 1) * message.nbytes
        scales = np.ascontiguousarray(messages[:, :4]).view("<f4").astype(float)
        return np.mean(scales * messages[:, 4:].view(np.int8), axis=0)

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Collective, within a step. Every replica's."""
        if (replicas := self.connect().replicas) is None:
            return [message]
        with self.counters.timing("wait"):
            messages = replicas.gather_ragged(message, Call.STEP, interruptible=False)
        longest = max(map(len, messages))
        self.counters.bytes_across += (replicas.size - 1) * (HEADER.itemsize + longest)
        return messages

    @contextlib.contextmanager
    def loading_together(self) -> Iterator[None]:
        """Collective. A ValueError inside, on any replica, is raised on all."""
        replicas, fault = self.connect().replicas, None
        try:
            yield
        except ValueError as error:
            fault = str(error)
        with modes.eagerly():
            faults = replicas.gather_json(fault, Call.LOAD) if replicas else [fault]
        for found in filter(None, [fault, *faults]):
            raise ValueError(found)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Around the collectives of a step that the ranks have agreed on."""
        replicas = self.connect().replicas
        if replicas is None or not modes.is_dynamic():
            return contextlib.nullcontext()
        return waiting.together(replicas.group.ranks)

    def vote(self, params: TensorList, grads: TensorList, ballot: Ballot) -> Step:
        """Collective."""
        if modes.is_dynamic():
            verdict = self._vote(params, ballot)
            assert verdict.marks is not None
            present, *marks = verdict.marks
            echoes, varies, ballot.has_looked = (bool(verdict.flags & flag) for flag in _FLAGS)
            agreed = Remarks(*({id(self.shared[i]) for i in row.nonzero()[0]} for row in marks))
            found = verdict.rates, agreed, verdict.norm, ballot.loss_scale, echoes, varies
            step = Step(params, grads, len(params), verdict.skip, None, *found)
            if np.array_equal(self._places(params), present.nonzero()[0]):
                return step
        else:
            unfit = ballot.unfit
            if isinstance(ballot.found_inf, modes.TENSOR_TYPES):
                # Paddle 3.3's logical_or takes no legacy variables.
                unfit = (unfit.astype("int32") + ballot.found_inf.astype("int32")).astype("bool")
            present, skip_update = self._vote_in_program(params, unfit)
            step = Step(params, grads, len(params), False, skip_update)
        own = dict(zip(map(id, params), grads, strict=True))
        local = {id(param): param for param in params if fleet.is_local(param)}
        params = TensorList([*itertools.compress(self.shared, present.tolist()), *local.values()])
        grads = TensorList(own[id(p)] if id(p) in own else gradients.zeros(p) for p in params)
        return replace(step, params=params, grads=grads, shared=len(params) - len(local))

    def confirm(self, skip: bool, rates: Sequence[float], has_looked: bool) -> tuple[bool, bool]:
        """Collective. Votes again on a step whose gradients have travelled, since a scaler and a
        schedule may have their say only then. Returns whether to skip, and whether any
        rank has looked at the gradients."""
        self.connect()
        with self.counters.timing("exchange"), self.counters.timing("wait"):
            verdict = self.agreement.vote(skip, np.zeros(0, bool), rates, Call.CONFIRM, has_looked)
        if verdict.skip:
            self.counters.count_as_skipped()
        return verdict.skip, bool(verdict.flags)

    def _compare(self) -> None:
        params = self._source.params()
        self.shared = [param for param in params if not fleet.is_local(param)]
        self.agreement.compare(self._facts, len(params), self._rate_count)
        own = np.array([[not param.stop_gradient for param in self.shared]], bool)
        anywhere = self.agreement.for_copy(Counters()).vote(False, own).marks
        assert anywhere is not None
        self.trainable = list(itertools.compress(self.shared, anywhere[0]))

    def _facts(self) -> dict[str, Any]:
        encodings = list(map(self._source.encoding, self.shared))
        facts: dict[str, Any] = {
            "the codec": " and ".join(sorted({one.codec.name for one in encodings})),
            "seed": self._options.seed,
            "bucket_numel": self._options.bucket_numel,
            "ranks_per_node": self._options.ranks_per_node,
            "PADDLE_EXT_OVERLAP": {None: "no value", False: 0, True: 1}[self._options.overlap],
            "the number of parameters": len(self.shared),
        }
        steps, blocks = {}, 0
        for i, (param, encoding) in enumerate(zip(self.shared, encodings, strict=True)):
            state = self._residuals.of(param)
            own = {
                "shape": list(param.shape),
                "dtype": storage.dtype_of(param),
                "bits": encoding.codec.bits,
                # They decide its owners, also where the tensors before it are each rank's own.
                "blocks ahead": blocks,
            }
            blocks += blocks_of(math.prod(param.shape))
            if self._source.is_averaged(param):
                facts |= {f"the {name} of parameter {i}": value for name, value in own.items()}
                steps[f"the step count of parameter {i}"] = state["step"].item() if state else 0
        return facts | dict(self._source.facts()) | steps

    def _know(self) -> None:
        self._known = TensorList(self._source.params())
        places = {id(param): i for i, param in enumerate(self.shared)}
        self._shared_places = np.array([places.get(id(p), -1) for p in self._known], np.int64)

    def _places(self, params: TensorList) -> Index:
        """Of known parameters, among the shared."""
        assert self._known is not None
        return self._shared_places[self._known.find(params)]

    def _marks(self, params: TensorList, remarks: Sequence[set[int]] = ()) -> Array:
        """A row that says which shared parameters are present, and one for each set of ids."""
        marks = np.zeros((1 + len(remarks), len(self.shared) + 1), bool)
        marks[0, self._places(params)] = True
        for row, ids in zip(marks[1:], remarks, strict=True):
            if ids:
                row[:-1] = [id(param) in ids for param in self.shared]
        return marks[:, :-1]

    def _vote(self, params: TensorList, ballot: Ballot) -> Verdict:
        skip = bool(ballot.found_inf or ballot.unfit)
        flags = sum(itertools.compress(_FLAGS, (ballot.echoes, ballot.varies, ballot.has_looked)))
        while True:
            marks = self._marks(params, ballot.remarks) if self.knows(params) else None
            with self.counters.timing("wait"):
                verdict = self.agreement.vote(
                    skip, marks, ballot.rates, Call.STEP, flags, ballot.norm
                )
            if verdict.marks is not None:
                self.counters.count(verdict.skip)
                return verdict
            # Weights and types may have changed since the start, as well as the parameters.
            self._compare()
            self._adopt()
            self._know()
            self.comparisons += 1

    def _vote_in_program(self, params: TensorList, unfit: Tensor) -> tuple[Array, Tensor]:
        """Which parameters have gradients is settled now; whether to skip, in every run."""
        self.shared = [param for param in self._source.params() if not fleet.is_local(param)]
        self._know()
        with modes.eagerly():
            # Its bytes are not those of a run.
            agreement = self.agreement.for_copy(Counters())
            marks = agreement.vote(False, self._marks(params)).marks
        assert marks is not None
        skip_update = self.agreement.vote_in_program(unfit)
        self.counters.count_in_program(skip_update)
        self.route.keep()
        return marks[0], skip_update
