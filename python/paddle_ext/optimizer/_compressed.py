"""What the compressed optimizers share: an exchange, whose packets their ops read directly."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist

from paddle_ext import _arguments
from paddle_ext._paddle import any_optimizer, fleet, gradients, modes, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.take_over import TakeOver
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed.agreement import checksum
from paddle_ext.distributed.exchange import Exchange, Options, Step
from paddle_ext.distributed.layout import DENSE
from paddle_ext.distributed.pipeline import Stages
from paddle_ext.distributed.placement import CONSOLIDATED, UP, Encoding
from paddle_ext.distributed.plan import Plan
from paddle_ext.distributed.side_info import SideInfo
from paddle_ext.distributed.stats import Stats
from paddle_ext.distributed.table import Table
from paddle_ext.distributed.transfer import Transfer
from paddle_ext.distributed.waiting import Call
from paddle_ext.optimizer import _mean_clip, _resharding
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._decay import Group
from paddle_ext.optimizer._extensible import STOCK_METHODS
from paddle_ext.optimizer._groups import Batch
from paddle_ext.optimizer._resumable import ResumableOptimizer
from paddle_ext.optimizer._roster import Roster
from paddle_ext.optimizer._state import StateSpec

# A bucket's batches, each with the arguments that say where its tensors lie in the bucket and in
# the step's tables.
Batches = list[tuple[Batch, dict[str, Any], Index]]


@dataclass(frozen=True)
class Update:
    """What the ops of one step take, whatever their bucket."""

    grads: TensorList
    side: SideInfo
    learning_rate: Tensor
    # A table like the true norms, or None.
    clip_factor: Tensor | None
    skip_update: Tensor | None


class CompressedOptimizer(ResumableOptimizer):
    """A subclass adds its own state, and implements `_stages`."""

    _counter = "step"

    def __init__(self, *arguments: Any, options: Options, encoding: Encoding, limit: float) -> None:
        """`limit` is the largest gradient that does not skip the step."""
        if methods := any_optimizer.overridden(self, STOCK_METHODS):
            raise NotImplementedError(
                f"{type(self).__name__} overrides {min(methods)}, which a compressed optimizer "
                "never calls, since it decodes and updates in one op. Subclass a plain optimizer, "
                "and give it to paddle_ext.distributed.compress."
            )
        super().__init__(*arguments)
        self._limit = limit
        self._source = _Source(self, encoding)
        self._exchange = Exchange(self._source, self._state.of, options)
        # Gradient monitors' context managers, which are entered around each exchange.
        self._observers: list[Callable[..., Any]] = []
        self._take_over = TakeOver(self)
        # Of the roster's parameters.
        self._table: Table | None = None
        # The layout in the last state_dict(), which Paddle's load_state_dict would overwrite.
        self._lent_layout: Tensor | None = None
        # Where that is possible, so that the first gradients are those of equal weights.
        if modes.is_dynamic() and dist.is_initialized():
            self._take_over.watch(self._replica_group())

    def _replica_group(self) -> Any:
        replicas = self._exchange.connect().replicas
        return replicas and replicas.group

    def _not_copied(self) -> dict[str, Any]:
        return super()._not_copied() | {"_observers": [], "_lent_layout": None, "_table": None}

    def _stages(self, transfer: Transfer, batches: Batches, update: Update) -> Stages:
        """Takes a bucket through the exchange, and updates its parameters."""
        raise NotImplementedError

    def _update_options(self, group: Group) -> dict[str, Any]:
        """The update's own arguments, checked. They must be equal on all ranks."""
        raise NotImplementedError

    def _check_options(self, group: Group) -> None:
        _arguments.boolean("A group's compress", group.get("compress", True))
        self._update_options(group)

    @property
    def stats(self) -> Stats:
        """This rank's steps and traffic since the optimizer was made."""
        return self._exchange.counters.stats()

    def take_over(self, model: Any) -> Any:
        """Stops a ``DataParallel``, Fleet or ``paddle.Model`` job's own all-reduce.

        Otherwise the dense gradients still travel, and nothing is saved. The all-reduce comes back
        for parameters that another optimizer is given or steps. Returns the model.
        """
        network = fleet.network_of(model)
        if modes.is_dynamic():
            self._take_over.take(network, self._replica_group())
        return model

    # A step.

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        placement = self._exchange.placement(param)
        residuals = [StateSpec(n, placement.shape_of(n), "float32") for n in placement.residuals()]
        return [StateSpec("step", (1,), "int64"), *residuals]

    def _needs_sketch(self) -> bool:
        clips_mean = self._exchange.route.across and any(
            map(_mean_clip.by_norm, self._groups.clips())
        )
        return bool(self._source.compressed.units or clips_mean)

    def _enrol(self, params: Sequence[Tensor], also: Any) -> Roster:
        roster = super()._enrol(params, also)
        self._table = self._exchange.table(roster.params)
        return roster

    def _make_plan(self, roster: Roster, index: Index) -> tuple[Plan, list[Batches], list[int]]:
        assert self._table
        plan, by_bucket = self._exchange.plan(self._table, index, self._needs_sketch()), []
        for transfer in plan.transfers:
            positions = transfer.bucket.positions
            batches = roster.batches(index[positions])
            by_bucket.append(
                [(b, transfer.places(b.positions), positions[b.positions]) for b in batches]
            )
        return plan, by_bucket, roster.unfused(index)

    def _optimize(self, params: Sequence[Tensor], grads: Sequence[Tensor], found_inf: Any) -> bool:
        with self._exchange.counters.timing("exchange"):
            step = self._agree(
                params, gradients.densified(params, grads, lambda _: False), found_inf
            )
            if step.skipped:
                return True
            exchange = self._exchange
            with exchange.together():
                plan, by_bucket, unfused = self._plan(step.params, self._needs_sketch())
                clipper = _mean_clip.Clipper(self._groups, keeps_errors=modes.is_dynamic())
                grads, side, factor = _mean_clip.prepare(clipper, step, plan, unfused)
            if (
                modes.is_dynamic()
                and any(self._groups.clips())
                and not exchange.survives(clipper.error)
            ):
                return True
            update = Update(
                TensorList.of(grads), side, self._rate_tensor(step.rates), factor, step.skip_update
            )
            with exchange.together(), contextlib.ExitStack() as stack:
                for observer in self._observers:
                    stack.enter_context(observer(self._encoded(step.params, grads)))
                buckets = zip(plan.transfers, by_bucket, strict=True)
                plan.send(self._stages(transfer, batches, update) for transfer, batches in buckets)
        return False

    def _agree(self, params: Sequence[Tensor], grads: Sequence[Tensor], found_inf: Any) -> Step:
        if not self._exchange.knows(params):
            self._groups.meet(params)
        if modes.is_dynamic():
            self._take_over.before_step(self._replica_group())
        if self._has_others_shards():
            self._exchange.compare_again()
        else:
            self._lent_layout = None
        # Before clipping, which can hide an infinity.
        params, rates = TensorList.of(params), self._checked_rates()
        likely = self._likely_plan(params)
        return self._exchange.agree(params, grads, found_inf, self._limit, rates, (), likely)

    def _likely_plan(self, params: TensorList) -> Plan | None:
        """The last step's, if it is for these, and their gradients will be encoded as they are."""
        if self._roster is None or self._planned[0] != params.words:
            return None
        plan, _, unfused = self._planned[1]
        return None if unfused or _mean_clip.clips_own(self._groups, plan) else plan

    def _encoded(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> list[tuple[Any, ...]]:
        """For observers. In two levels a rank encodes part of its node's mean, not its own."""
        return [
            (param, None if self._exchange.route.within else grad, self._state.of(param)[UP])
            for param, grad in zip(params, grads, strict=True)
            if UP in self._state.of(param)
        ]

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, which resumes bit-exactly on the same rank of a like job."""
        state, layout = super().state_dict(), _resharding.entry(self._exchange.layout())
        if self._shards_moments() and modes.is_dynamic():
            if self._lent_layout is None:
                (self._lent_layout,) = layout.values()
            layout = dict.fromkeys(layout, self._lent_layout)
        return state | layout

    def _shards_moments(self) -> bool:
        return self._source.compressed.sends_direction and self._exchange.route.world_size > 1

    def _has_others_shards(self) -> bool:
        """Whether another rank's checkpoint was read into the tensors of state_dict()."""
        lent = self._lent_layout
        return lent is not None and lent.tolist()[:-1] != list(self._exchange.layout())[:-1]

    def consolidated_state_dict(self) -> dict[str, Any]:
        """The state of the whole group, which loads at any world size. Every rank must call it.

        The ranks' residuals are merged, so no part of a gradient is lost.
        """
        result = ResumableOptimizer.state_dict(self) | _resharding.entry(CONSOLIDATED)
        for param in filter(self._state.of, self._checkpoint_params()):
            for name in _resharding.held_apart(self._exchange.placement(param)):
                del result[self._state.key(param, name)]
            for name, whole in self._wholes(param).items():
                result[self._state.key(param, name)] = storage.from_host(whole)
        return result

    def _wholes(self, param: Tensor) -> dict[str, Array]:
        """Collective. What a consolidated checkpoint has in place of each rank's own state."""
        placement, state = self._exchange.placement(param), self._state.of(param)
        held = {name: storage.read(state[name]) for name in _resharding.held_apart(placement)}
        parts = _resharding.parts(placement, held)
        # The ranks agree on step counts, but not on which unused state they have made.
        has_stepped = placement.route.across and storage.read(state["step"]).item()
        return self._exchange.totals(Call.CONSOLIDATE, parts) if has_stepped else parts

    def _checked(
        self, state_dict: Mapping[str, Any], params: Sequence[Tensor]
    ) -> tuple[dict[str, Saved], dict[str, list[StateSpec]]]:
        """A rank's shard of the moments loads only if every other rank's does."""
        self._exchange.connect()
        if not (self._shards_moments() and _resharding.is_one_shard(state_dict)):
            return super()._checked(state_dict, params)
        try:
            checked = super()._checked(state_dict, params)
        except ValueError as error:
            self._exchange.raise_everywhere(str(error))
            raise
        self._exchange.raise_everywhere(None)
        return checked

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, Saved]
    ) -> dict[str, list[StateSpec]]:
        specs = super()._specs_to_load(state_dict, saved)
        params = {name: self._groups.known[name] for name in saved}
        options = {name: self._update_options(self._groups.of(p)) for name, p in params.items()}
        return _resharding.fit(state_dict, self._exchange, params, options, saved, specs)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a ``state_dict``, a ``consolidated_state_dict`` or the stock twin's state."""
        super().set_state_dict(state_dict)
        self._lent_layout = None
        self._exchange.compare_again()

    load_state_dict = set_state_dict


class _Source:
    """A compressed optimizer, as its exchange sees it."""

    def __init__(self, optimizer: CompressedOptimizer, compressed: Encoding) -> None:
        self._optimizer, self._groups, self.compressed = optimizer, optimizer._groups, compressed

    def check_job(self) -> None:
        fleet.refuse_what_needs_compress()

    def params(self) -> list[Tensor]:
        return list(self._groups.known.values())

    def encoding(self, param: Tensor) -> Encoding:
        if self._groups.of(param).get("compress", True):
            return self.compressed
        return Encoding(DENSE, False, self.compressed.sends_direction)

    def adopted(self, params: Sequence[Tensor]) -> None:
        """The kernels notice a master weight that has gone stale."""

    def facts(self) -> dict[str, Any]:
        optimizer, groups = self._optimizer, self._groups
        if optimizer._has_others_shards():
            raise ValueError(_resharding.LACKS_SHARDS)
        facts: dict[str, Any] = {
            "multi_precision": bool(optimizer._multi_precision),
            "shard_moments": self.compressed.sends_direction,
            "the norms to clip at": [getattr(clip, "clip_norm", None) for clip in groups.clips()],
        }
        # Stock has no step count to show that only some ranks loaded a checkpoint.
        replicated = optimizer._state_names[0]
        for i, param in enumerate(param for param in self.params() if not fleet.is_local(param)):
            group, tensor = groups.of(param), optimizer._state.of(param).get(replicated)
            options = optimizer._update_options(group) | {
                "weight_decay": groups.weight_decay(param),
                "regularizer": getattr(groups.decay.regularizer(param, group), "_coeff", 0.0),
                "learning_rate": groups.lr_scale(param),
                f"checksum of the {replicated}": 0 if tensor is None else checksum(tensor),
            }
            facts |= {f"the {name} of parameter {i}": value for name, value in options.items()}
        return facts
