"""A gradient's way from this rank's backward pass to the mean that all ranks hold.

1. `Exchange.agree` checks the gradients, and the ranks vote on the step (agreement.py).
2. `Plan.measure` shares the units and the sketches (side_info.py).
3. `Plan.send` encodes the buckets and moves their packets (transfer.py).
4. The caller decodes each bucket: into the gradients, or straight into an update.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import paddle.distributed as dist

from paddle_ext import _arguments, _ops
from paddle_ext._paddle import gradients, modes, storage
from paddle_ext._paddle.fleet import is_local
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed import channel, layout, subgroups, topology, waiting
from paddle_ext.distributed.agreement import Agreement, Verdict
from paddle_ext.distributed.layout import DENSE
from paddle_ext.distributed.placement import LAYOUT, Encoding, Layout, Placement
from paddle_ext.distributed.plan import Measured, Plan
from paddle_ext.distributed.stats import Counters
from paddle_ext.distributed.table import Table
from paddle_ext.distributed.topology import Peers, Route
from paddle_ext.distributed.waiting import Call

# Leaves room for a residual hundreds of times the gradient, under the transform's gain of 4096.
LARGEST_GRADIENT = 1e32
# For an optimizer that keeps squares, which must fit a float32.
LARGEST_SQUARED_GRADIENT = 1e19


@dataclass(frozen=True)
class Options:
    group: Any
    ranks_per_node: int | None
    bucket_numel: int
    seed: int

    @classmethod
    def checked(cls, group: Any, ranks_per_node: Any, bucket_numel: Any, seed: Any) -> Options:
        topology.check_group(group)
        if ranks_per_node is not None:
            ranks_per_node = _arguments.integer("ranks_per_node", ranks_per_node, 1, 2**31)
        bucket_numel = _arguments.integer("bucket_numel", bucket_numel, 1, 2**62)
        return cls(
            group, ranks_per_node, bucket_numel, _arguments.integer("seed", seed, 0, 2**63 - 1)
        )


class Source(Protocol):
    """What an exchange needs to know about the gradients' owner."""

    def check_job(self) -> None:
        """Raises if Fleet is set up in a way that this owner can't work with."""

    def params(self) -> Sequence[Tensor]:
        """Each once, in the same order on every replica. The list may grow at its end."""

    def encoding(self, param: Tensor) -> Encoding: ...

    def adopted(self, params: list[Tensor]) -> None:
        """These have been overwritten with the first replica's."""

    def facts(self) -> Mapping[str, Any]:
        """What must be equal on all replicas, beyond the shapes, types and encodings."""


@dataclass(frozen=True)
class Step:
    """What the ranks have agreed on."""

    # Those that any replica has a gradient for, and then this rank's local ones.
    params: TensorList
    # Zeros where this rank has none.
    grads: TensorList
    skipped: bool
    # In a program, whether to skip is known only when it runs.
    skip_update: Tensor | None
    # The first replica's learning rates; none in a program.
    rates: list[float]
    # For each set of ids that `agree` was given: the parameters that any replica has in it.
    remarks: tuple[set[int], ...] = ()
    # Of these very gradients, if they were measured while they were checked.
    measured: Measured | None = None


class Exchange:
    def __init__(
        self,
        source: Source,
        state_of: Callable[[Tensor], Mapping[str, Tensor]],
        options: Options,
        rate_count: int = 1,
        will_close: bool = False,
    ) -> None:
        """A parameter's state is its "step" count and its residuals, or nothing before a step."""
        self._state_of, self._will_close = state_of, will_close
        self._source, self._options, self._rate_count = source, options, rate_count
        self.counters = Counters()
        self.route = Route()
        self._overlap_route: Route | None = None
        self._peers: Peers | None = None
        self._placements: dict[int, Placement] = {}
        # The parameters that the ranks have compared, and those of them that the replicas share.
        self._known: TensorList | None = None
        self._shared: list[Tensor] = []
        # Where each known one stands among the shared, or else -1.
        self._shared_places = np.zeros(0, np.int64)

    def __deepcopy__(self, memo: dict[int, Any]) -> Exchange:
        """The copy talks to the same ranks, and compares its own parameters at its first step."""
        twin = memo[id(self)] = copy.copy(self)
        for name in ("_state_of", "_source", "counters", "_shared"):
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        twin._placements, twin._known = {}, None
        if self._peers:
            twin._agreement = self._agreement.for_copy(twin.counters)
        return twin

    def connect(self) -> Peers:
        """Collective, the first time."""
        if self._peers is None:
            self._source.check_job()
            with modes.eagerly():
                peers = topology.find_peers(self._options.group)
                self._agreement = Agreement(peers, self.counters)
                self._compare()
                self.route = topology.find_route(
                    peers.replicas, self._options.ranks_per_node, shared=not self._will_close
                )
            self._peers = peers
            self._source.adopted(self._agreement.adopt_first_replica(self._shared))
        return self._peers

    def close(self) -> None:
        channel.stop_threads()
        self.route.close()
        if self._overlap_route and self._overlap_route is not self.route:
            subgroups.close(self._overlap_route.across)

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

    def raise_everywhere(self, fault: str | None) -> None:
        """Collective, while a checkpoint loads. Raises the first fault that any replica has."""
        replicas = self.connect().replicas
        with modes.eagerly():
            faults = replicas.gather_json(fault, Call.LOAD) if replicas else [fault]
        for found in filter(None, faults):
            raise ValueError(found)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Around the collectives of a step that the ranks have agreed on."""
        replicas = self.connect().replicas
        if replicas is None or not modes.is_dynamic():
            return contextlib.nullcontext()
        return waiting.together(replicas.group.ranks)

    def survives(self, error: Exception | None) -> bool:
        """Collective, after a clip. Raises this rank's error, and returns False for another's."""
        with self.counters.timing("wait"):
            failed = self._agreement.failed_ranks(error is not None)
        if failed:
            self.counters.count_as_skipped()
        if error is not None:
            raise error
        if failed:
            warnings.warn(
                f"grad_clip raised an error on {waiting.name_ranks(failed)}, so every rank skips "
                "this step.",
                RuntimeWarning,
                stacklevel=2,
            )
        return not failed

    def _compare(self) -> None:
        params = self._source.params()
        self._shared = [param for param in params if not is_local(param)]
        self._agreement.compare(self._facts, len(params), self._rate_count)

    def _facts(self) -> dict[str, Any]:
        encodings = list(map(self._source.encoding, self._shared))
        facts: dict[str, Any] = {
            "the codec": " and ".join(sorted({layout.CODEC_NAMES[e.bits] for e in encodings})),
            "seed": self._options.seed,
            "bucket_numel": self._options.bucket_numel,
            "ranks_per_node": self._options.ranks_per_node,
            "the number of parameters": len(self._shared),
        }
        for i, (param, encoding) in enumerate(zip(self._shared, encodings, strict=True)):
            state = self._state_of(param)
            own = {
                "shape": list(param.shape),
                "dtype": storage.dtype_of(param),
                "bits": encoding.bits,
                "step count": state["step"].item() if state else 0,
            }
            facts |= {f"the {name} of parameter {i}": value for name, value in own.items()}
        return facts | dict(self._source.facts())

    def placement(self, param: Tensor) -> Placement:
        """A tensor's first shard follows from the tensors before it, so the shards fill evenly."""
        if id(param) not in self._placements:
            self.connect()
            slots: dict[tuple[bool, Route], int] = {}
            for member in self._source.params():
                encoding, route = self._source.encoding(member), self.route
                if is_local(member):
                    encoding, route = Encoding(DENSE, False, encoding.sends_direction), Route()
                kind = encoding.bits == DENSE, route
                slot, shape = slots.get(kind, 0), tuple(member.shape)
                placement = Placement(encoding, route, slot % route.world_size, shape)
                self._placements[id(member)] = placement
                slots[kind] = slot + layout.blocks_of(placement.numel)
        return self._placements[id(param)]

    def layout(self) -> Layout:
        self.connect()
        return Layout.of(self.route, map(self.placement, self._source.params()))

    def agree(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        found_inf: Any,
        limit: float,
        rates: Sequence[float],
        remarks: Sequence[set[int]] = (),
        likely_plan: Plan | None = None,
    ) -> Step:
        """Collective. Skips the step if any rank's gradient is above `limit`, or not finite.

        With a plan for these parameters, one pass both checks and measures their gradients.
        """
        if modes.is_legacy() and dist.get_world_size() > 1:
            raise NotImplementedError(
                f"Compressing on {dist.get_world_size()} ranks needs dynamic mode or PIR: the "
                "legacy IR has no collectives for it."
            )
        self.connect()
        params, grads = TensorList.of(params), TensorList.of(grads)
        unfit = storage.scratch([1], "bool")
        measured = None
        if likely_plan and likely_plan.checks and self.knows(params):
            measured = likely_plan.measure_own(grads, None, found=unfit, limit=limit)
        elif grads:
            (unfit,) = _ops.check_range_(grad=grads, found=unfit, limit=limit)
        skipped, skip_update, agreed_rates = False, None, list[float]()
        agreed: tuple[set[int], ...] = ()
        if modes.is_dynamic():
            verdict = self._vote(params, bool(found_inf or unfit.item()), rates, remarks)
            assert verdict.marks is not None
            skipped, agreed_rates, (present, *marks) = verdict.skip, verdict.rates, verdict.marks
            agreed = tuple({id(self._shared[i]) for i in row.nonzero()[0]} for row in marks)
            if np.array_equal(self._places(params), present.nonzero()[0]):
                return Step(params, grads, skipped, None, agreed_rates, agreed, measured)
        else:
            if isinstance(found_inf, modes.TENSOR_TYPES):
                # Paddle 3.3's logical_or takes no legacy variables.
                unfit = (unfit.astype("int32") + found_inf.astype("int32")).astype("bool")
            present, skip_update = self._vote_in_program(params, unfit)
        own = dict(zip(map(id, params), grads, strict=True))
        local = {id(param): param for param in params if is_local(param)}
        params = TensorList([*itertools.compress(self._shared, present.tolist()), *local.values()])
        grads = TensorList(own[id(p)] if id(p) in own else gradients.zeros(p) for p in params)
        return Step(params, grads, skipped, skip_update, agreed_rates, agreed)

    def confirm(self, skip: bool, rates: Sequence[float]) -> bool:
        """Collective. Votes again on a step whose gradients have travelled, since a scaler and a
        schedule may have their say only then. Returns whether to skip the update."""
        self.connect()
        with self.counters.timing("exchange"), self.counters.timing("wait"):
            skipped = self._agreement.vote(skip, np.zeros(0, bool), rates, Call.CONFIRM).skip
        if skipped:
            self.counters.count_as_skipped()
        return skipped

    def _know(self) -> None:
        self._known = TensorList(self._source.params())
        places = {id(param): i for i, param in enumerate(self._shared)}
        self._shared_places = np.array([places.get(id(p), -1) for p in self._known], np.int64)

    def _places(self, params: TensorList) -> Index:
        """Of known parameters, among the shared."""
        assert self._known is not None
        return self._shared_places[self._known.find(params)]

    def _marks(self, params: TensorList, remarks: Sequence[set[int]] = ()) -> Array:
        """A row that says which shared parameters are present, and one for each set of ids."""
        marks = np.zeros((1 + len(remarks), len(self._shared) + 1), bool)
        marks[0, self._places(params)] = True
        for row, ids in zip(marks[1:], remarks, strict=True):
            row[:-1] = [id(param) in ids for param in self._shared] if ids else False
        return marks[:, :-1]

    def _vote(
        self, params: TensorList, skip: bool, rates: Sequence[float], remarks: Sequence[set[int]]
    ) -> Verdict:
        while True:
            marks = self._marks(params, remarks) if self.knows(params) else None
            with self.counters.timing("wait"):
                verdict = self._agreement.vote(skip, marks, rates)
            if verdict.marks is not None:
                self.counters.count(verdict.skip)
                return verdict
            # Weights and types may have changed since the start, as well as the parameters.
            self._compare()
            self._source.adopted(self._agreement.adopt_first_replica(self._shared))
            self._know()
            self._placements.clear()

    def _vote_in_program(self, params: TensorList, unfit: Tensor) -> tuple[Array, Tensor]:
        """Which parameters have gradients is settled now; whether to skip, in every run."""
        self._shared = [param for param in self._source.params() if not is_local(param)]
        self._know()
        with modes.eagerly():
            # Its bytes are not those of a run.
            agreement = self._agreement.for_copy(Counters())
            marks = agreement.vote(False, self._marks(params)).marks
        assert marks is not None
        skip_update = self._agreement.vote_in_program(unfit)
        self.counters.count_in_program(skip_update)
        self.route.keep()
        # Kept in the program only so that paddle.static.save writes it beside the residuals.
        storage.new_state(LAYOUT, [len(Layout._fields)], "int32", self.layout())
        return marks[0], skip_update

    def table(self, params: Sequence[Tensor]) -> Table:
        """Of parameters whose state exists."""
        placements, states = list(map(self.placement, params)), list(map(self._state_of, params))
        return Table(placements, states, [not is_local(param) for param in params])

    def plan(self, table: Table, index: Index, sketch: bool) -> Plan:
        """For a step's parameters. It can be used again."""
        options = self._options
        return Plan(table, index, sketch, options.bucket_numel, options.seed, self.counters)

    def bucket_limit(self, numel: int, parts: int) -> int:
        return layout.bucket_limit(numel, self.route.world_size, self._options.bucket_numel, parts)

    @property
    def has_overlapped(self) -> bool:
        return self._overlap_route is not None

    def start_overlap(self, digest: int) -> bool:
        """Collective. Whether all replicas mean to send the same buckets during this pass."""
        with self.counters.timing("wait"):
            if not self._agreement.has_same(Call.BACKWARD, digest):
                return False
            if self._overlap_route is None:
                self._overlap_route = topology.apart(self.route)
        return True

    def plans_for_overlap(
        self, params: Sequence[Tensor], cuts: Iterable[slice], sketch: bool
    ) -> list[Plan]:
        """One for each run of shared parameters."""
        assert self._overlap_route
        placements = [replace(self.placement(p), route=self._overlap_route) for p in params]
        table = Table(placements, list(map(self._state_of, params)), [True] * len(params))
        rows, seed = np.arange(len(params)), self._options.seed
        return [Plan(table, rows[cut], sketch, None, seed, self.counters) for cut in cuts]
