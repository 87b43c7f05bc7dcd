"""The step of a data-parallel job, for the optimizers that share one exchange."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import _interrupts
from paddle_ext._paddle import any_optimizer, fleet, gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._comm.consistency import checksum
from paddle_ext.distributed._core.codec import Precision
from paddle_ext.distributed._core.entries import observers_of
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.vote import Checked, Flags, Step
from paddle_ext.distributed._hooks.decoded import IntoGradients
from paddle_ext.distributed._hooks.parameters import Parameters
from paddle_ext.distributed._hooks.policy import choose_precision
from paddle_ext.distributed._hooks.reducer import Reducer
from paddle_ext.distributed._options import Options


class Averager:
    """It has the exchange, and a reducer for each optimizer. All ranks make the same calls."""

    def __init__(
        self,
        optimizers: Sequence[Parameters],
        bits: int | None,
        options: Options,
        in_model: Set[int] | None,
        has_stepped_alone: bool,
    ) -> None:
        """Until the first exchange shows what the job averages, it is taken to be `in_model`."""
        self.exchange = Exchange(
            options, rate_count=len(optimizers), masks_all_zeros=True, will_close=True
        )
        self.reducers = [Reducer(one, bits, self.exchange, has_stepped_alone) for one in optimizers]
        # They are those of all the script's tensors that it has known.
        self.param_ids: set[int] = set()
        self.reducer_of: dict[int, Reducer] = {}
        self._in_model, self.has_averaged = in_model, False
        # It loads a checkpoint that has come before a pipeline's buffers, and so too early.
        self.pending_load: Callable[[], None] | None = None
        self.register()

    @paddle.no_grad()
    @modes.without_autocast()
    def average(
        self,
        reducers: list[Reducer],
        params: list[Tensor] | None = None,
        *,
        loss_scale: float = 1.0,
        is_early: bool = False,
        is_provisional: bool = False,
    ) -> None:
        """Replaces the gradients by their mean: those of `params`, or else all. An early mean comes
        before the optimizer's step, and another backward pass may follow a provisional one."""
        exchange, policies = self.exchange, [reducer.policy for reducer in reducers]
        positions, held = self._gradients(reducers, params)
        found_inf = any(bool(reducer.found_inf) for reducer in reducers)
        has_sketches = self._needs_sketches(reducers)
        with _interrupts.held(), exchange.counters.timing("exchange"):
            own = self._check(reducers, positions, held, loss_scale, is_early)
            flags = functools.reduce(Flags.union, [reducer.flags() for reducer in reducers])
            while (step := exchange.vote(own, flags, found_inf, self.rates())) is None:
                self._compare()
            step = step if step.skipped else choose_precision(step, policies, has_sketches)
            may_echo = any(policy.may_echo(step) for policy in policies)
            is_whole = not any(reducer.parameters.is_in_parts for reducer in reducers)
            decoded = IntoGradients(exchange, step, takes_sketches=may_echo and is_whole)
            if not step.skipped:
                with exchange.sending(step, observers_of(self._optimizers())):
                    for work in exchange.share_metadata(step):
                        if is_provisional:
                            decoded.make_provisional(work)
                        exchange.all_reduce(work, decoded.consume)
                    decoded.apply_masks()
                self._audit(step)
            decoded.put_missing(held)
        for reducer in reducers:
            reducer.receive(own, step, decoded, is_early)
        self._finish(step, is_early)

    def _gradients(
        self, reducers: list[Reducer], params: list[Tensor] | None
    ) -> tuple[Index, TensorList]:
        if not self.has_averaged:
            self._prepare_first_step()
        found = []
        for reducer in reducers:
            reducer.stop_listening()
            parameters = reducer.parameters
            own = parameters.averaged() if params is None else params
            if parameters.lazy_rows and not parameters.is_sharded:
                parameters.lazy_rows.average(self.exchange.replicas, parameters.averaged())
                own = [param for param in own if id(param) not in parameters.lazy_rows.ids]
            if not parameters.are_registered(own):
                self.register()
            found.append(parameters.gradients(own))
        positions, grads = zip(*found, strict=True)
        return np.concatenate(positions), TensorList(itertools.chain(*grads))

    def _prepare_first_step(self) -> None:
        self._in_model, self.has_averaged = None, True
        for reducer in self.reducers:
            reducer.policy.choose_encoding()
        self.register()
        self.connect()
        self.connect_overlap()

    def _needs_sketches(self, reducers: list[Reducer]) -> bool:
        """In a hybrid job, the stages that have a tied weight must find the same norm for it."""
        replicas = self.exchange.replicas.peers.replica_ranks or [dist.get_rank()]
        is_hybrid = self.exchange.options.is_sharded or len(replicas) < dist.get_world_size()
        return is_hybrid or any(reducer.needs_each_norm for reducer in reducers)

    def _check(
        self,
        reducers: list[Reducer],
        positions: Index,
        held: TensorList,
        loss_scale: float,
        is_early: bool,
    ) -> Checked:
        grads = gradients.plain(self.exchange.entries.params.take(positions), held)
        limit = min(reducer.policy.limit for reducer in reducers)
        # A script may repair bad values. A scaler would skip, and needs only to hear of them.
        passes_bad = is_early and (loss_scale == 1 or any(one.repairs for one in reducers))
        return self.exchange.check_and_sketch(positions, grads, limit, loss_scale, passes_bad)

    def _audit(self, step: Step) -> None:
        if self.exchange.is_audit_due:
            self.exchange.audit([] if step.flags.non_finite else step.grads, self._equal_weights())

    def _finish(self, step: Step, is_early: bool) -> None:
        # A dense all-reduce spreads bad values too, but the padding of slices must stay zero.
        if step.skipped and is_early and not self.exchange.options.is_sharded:
            gradients.fill(self.exchange.entries.params.take(step.positions))
        four_bit = sum(len(reducer.policy.fallback.four_bit) for reducer in self.reducers)
        self.exchange.counters.note_four_bit_tensors(four_bit)

    def rates(self) -> list[float]:
        return [optimizer.get_lr() for optimizer in self._optimizers()]

    def _optimizers(self) -> list[Any]:
        return [reducer.parameters.optimizer for reducer in self.reducers]

    # Overlap.

    def connect_overlap(self) -> None:
        """Fleet's other kinds of job have no backward pass that we may overlap."""
        if self.exchange.options.may_overlap and fleet.is_data_parallel():
            self.exchange.overlap.connect_ahead(self._trainable(self.reducers))

    @paddle.no_grad()
    def begin_overlap(self, reducers: list[Reducer], loss_scale: float) -> None:
        """Their buckets may leave during the coming pass."""
        self.connect()
        positions = self._trainable(reducers)
        self.exchange.residuals.follow(positions, loss_scale)
        self.exchange.overlap.begin(positions, self.likely_precision(reducers))

    def likely_precision(self, reducers: list[Reducer]) -> Precision:
        fallbacks = [reducer.policy.fallback for reducer in reducers]
        return Precision(
            has_sketches=self._needs_sketches(reducers),
            falls_back=any(fallback.lasting_reason for fallback in fallbacks),
            four_bit=frozenset().union(*(fallback.four_bit for fallback in fallbacks)),
        )

    def _trainable(self, reducers: list[Reducer]) -> Index:
        positions = []
        for parameters in (reducer.parameters for reducer in reducers):
            params = [param for param in parameters.averaged() if not param.stop_gradient]
            if not parameters.are_registered(params):
                self.register()
            positions += parameters.positions_of_wholes(params).tolist()
        return np.array(list(dict.fromkeys(positions)), np.int64)

    # The entries, and what the replicas must agree on.

    def register(self) -> None:
        """Brings the exchange's entries up to date with the optimizers. It sends nothing."""
        for reducer in self.reducers:
            parameters = reducer.parameters
            parameters.register(self.exchange.entries, reducer.policy.encoding, self._in_model)
            self.reducer_of |= dict.fromkeys(parameters.wholes, reducer)
            self.param_ids.update(parameters.lasting_ids())

    def connect(self) -> None:
        """It does something only the first time."""
        if not self.exchange.replicas.is_connected:
            self.register()
            self.exchange.connect(self._facts)
            self._adopt()

    def take_parts(self) -> None:
        """All ranks call this when a sharder's parts have become known."""
        self.connect()
        self.register()
        self.exchange.join_groups()
        load, self.pending_load = self.pending_load, None
        if load:
            load()

    def _compare(self) -> None:
        self.register()
        self.exchange.compare(self._facts)
        self._adopt()

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"the number of optimizers": len(self.reducers)}
        for i, reducer in enumerate(self.reducers):
            optimizer, state = reducer.parameters.optimizer, []
            if not (reducer.has_stepped_alone or self.exchange.options.is_sharded):
                state = any_optimizer.shared_state(optimizer, reducer.parameters.averaged())
            own = any_optimizer.options(optimizer)
            # One number, such as a power of beta, may exist before the first step on some ranks.
            own["checksum of the state"] = sum(checksum(x) for x in state if math.prod(x.shape) > 1)
            own["number of steps since the last load"] = reducer.policy.fallback.steps
            facts |= {f"the {name} of optimizer {i}": value for name, value in own.items()}
        return facts

    def _equal_weights(self) -> list[Tensor]:
        """These should be the same on all replicas. In a sharded job, that is the owners' concern
        from the first step on."""
        entries, is_sharded, params = self.exchange.entries, self.exchange.options.is_sharded, []
        for entry in map(entries.__getitem__, entries.shared.tolist()):
            if entry.is_averaged and not entry.part:
                reducer = self.reducer_of[id(entry.param)]
                if not (reducer.has_stepped if is_sharded else reducer.has_stepped_alone):
                    params.append(entry.param)
        return params

    def _adopt(self) -> None:
        """`compress` starts from the first replica's weights, as DataParallel does."""
        is_found = self.reducers[0].parameters.is_found
        for param in self.exchange.adopt([] if is_found else self._equal_weights()):
            any_optimizer.restart_master(self.reducer_of[id(param)].parameters.optimizer, param)
