"""What the compressed optimizers share: agreeing on a step, and exchanging its gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import _arguments, _modes, _ops
from paddle_ext._modes import Array, Tensor
from paddle_ext.distributed import exchange, fleet, layout, topology
from paddle_ext.distributed.agreement import Agreement, RollCall, Verdict, checksum
from paddle_ext.distributed.exchange import DENSE, Codec, Shipment, Traffic
from paddle_ext.distributed.topology import Route
from paddle_ext.optimizer import _lanes, _resharding
from paddle_ext.optimizer._base import Batch, Group
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._lanes import Lane
from paddle_ext.optimizer._resumable import ResumableOptimizer
from paddle_ext.optimizer._state import StateSpec
from paddle_ext.optimizer._stats import Ledger, Stats


@dataclass(frozen=True)
class Load:
    """A shipment, whose gradients it is, and each op's batch with its places in the packets."""

    shipment: Shipment
    positions: list[int]
    batches: list[tuple[Batch, dict[str, Any]]]


@dataclass(frozen=True)
class _Plan:
    loads: list[Load]
    unfused: list[int]
    traffic: Traffic


class CompressedOptimizer(ResumableOptimizer):
    """A subclass names its codec, adds its own state, and implements `_apply`."""

    _codec: ClassVar[Codec]
    _counter = "step"
    # Leaves room for a residual hundreds of times the gradient, under the transform's gain of 4096.
    _largest_gradient: ClassVar[float] = 1e32
    # Whether the owner of a block does more than average it.
    _owner_has_state: ClassVar[bool] = False

    def __init__(
        self,
        *stock_arguments: Any,
        group: Any,
        ranks_per_node: int | None,
        bucket_numel: int,
        seed: int,
    ) -> None:
        topology.check_group(group)
        if ranks_per_node is not None:
            ranks_per_node = _arguments.integer("ranks_per_node", ranks_per_node, 1, 2**31)
        self._comm_group, self._ranks_per_node = group, ranks_per_node
        self._bucket_numel = _arguments.integer("bucket_numel", bucket_numel, 1, 2**62)
        self._seed = _arguments.integer("seed", seed, 0, 2**63 - 1)
        super().__init__(*stock_arguments)
        self._ledger = Ledger()
        # Gradient monitors' context managers, which are entered around each exchange.
        self._observers: list[Callable[..., Any]] = []
        self._team: topology.Team | None = None
        self._lanes: dict[str, Lane] = {}
        self._wrappers = fleet.Wrappers(self)
        # None until the ranks have compared their rosters, and again after a checkpoint is loaded.
        self._roll: RollCall | None = None
        if _modes.is_dynamic() and dist.is_initialized():
            self._connect()

    def _apply(self, batch: Batch, shipment: Shipment, **op_arguments: Any) -> None:
        """Updates a batch, given the arguments that all apply ops have."""
        raise NotImplementedError

    def _own(self, load: Load, *, packets: Tensor, **share: Any) -> Tensor:
        """The load's `exchange.Owner`, for a class whose owners have state."""
        raise NotImplementedError

    def _group_facts(self, group: Group) -> dict[str, Any]:
        """The options of the update that must be equal on all ranks."""
        raise NotImplementedError

    @property
    def stats(self) -> Stats:
        """This rank's steps and traffic since the optimizer was made."""
        return self._ledger.stats()

    def take_over(self, model: Any) -> Any:
        """Stops a ``DataParallel``, Fleet or ``paddle.Model`` job's own all-reduce.

        Otherwise the dense gradients still travel, and nothing is saved. Returns the model.
        """
        network = model.network if isinstance(model, paddle.Model) else model
        if not isinstance(network, paddle.nn.Layer):
            raise TypeError(f"model must be a Layer or a paddle.Model, but is {type(model)}.")
        if _modes.is_dynamic():
            self._wrappers.take_over(network, self._connect().replicas)
        return model

    # Joining the other ranks.

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        _arguments.boolean("A group's compress", group.get("compress", True))

    def _connect(self) -> topology.Team:
        """Collective, the first time."""
        if self._team is None:
            with _modes.eagerly():
                team = topology.find_team(self._comm_group)
                self._agreement = Agreement(team)
                self._agreement.compare(self._facts, len(self._roster))
                self._route = topology.find_route(team.replicas, self._ranks_per_node)
            self._team = team
            self._agreement.adopt_first_replica(self._shared())
        return self._team

    def _shared(self) -> list[Tensor]:
        return [param for param in self._roster.values() if not fleet.is_local(param)]

    def _facts(self) -> dict[str, Any]:
        shared = self._shared()
        facts: dict[str, Any] = {
            "the codec": self._codec.name,
            "seed": self._seed,
            "bucket_numel": self._bucket_numel,
            "ranks_per_node": self._ranks_per_node,
            "multi_precision": bool(self._multi_precision),
            "the number of parameters": len(shared),
        }
        for i, param in enumerate(shared):
            group, state = self._group(param), self._state.of(param)
            options = self._group_facts(group) | {
                "shape": list(param.shape),
                "dtype": _modes.dtype_of(param),
                "compress": bool(group.get("compress", True)),
                "weight_decay": self._kernel_decay(param),
                "regularizer": getattr(self._regularizer(param), "_coeff", 0.0),
                "learning_rate": self._lr_scale(param),
                "step count": state["step"].item() if state else 0,
                # Stock Momentum has no step count to show that only some ranks loaded one.
                "checksum of the velocity": checksum(state["velocity"])
                if "velocity" in state
                else 0,
            }
            facts |= {f"the {name} of parameter {i}": value for name, value in options.items()}
        return facts

    def _agree(self, params: list[Tensor], skip: bool) -> tuple[Verdict, list[Tensor]]:
        """Returns the verdict, and the parameters that any replica has a gradient for."""
        rate = self._checked_rate()
        while True:
            present = self._roll.marks(params) if self._roll else None
            verdict = self._agreement.vote(skip, present, rate)
            if self._roll and verdict.present is not None:
                return verdict, self._roll.answering(verdict.present, params)
            # Weights and types may have changed since the constructor, as well as the roster.
            self._enrol(params)
            self._agreement.compare(self._facts, len(self._roster))
            self._agreement.adopt_first_replica(self._shared())
            self._wrappers.review(self._connect().replicas)
            self._roll = RollCall(list(self._roster.values()))

    # A step.

    def _lane(self, param: Tensor) -> Lane:
        """A tensor's first row follows from the tensors before it, so owners get equal shares."""
        if param.name not in self._lanes:
            self._connect()
            slots: dict[tuple[Codec, Route], int] = {}
            for member in self._roster.values():
                route = Route() if fleet.is_local(member) else self._route
                compress = self._group(member).get("compress", True) and not fleet.is_local(member)
                codec = self._codec if compress else DENSE
                slot = slots.get((codec, route), 0)
                lane = Lane(
                    codec,
                    route,
                    slot % route.world_size,
                    tuple(member.shape),
                    self._owner_has_state,
                )
                self._lanes[member.name] = lane
                slots[codec, route] = slot + layout.blocks_of(lane.numel)
        return self._lanes[param.name]

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        return [StateSpec("step", (1,), "int64"), *self._lane(param).specs()]

    def _make_plan(self, params: list[Tensor]) -> _Plan:
        self._create_state(params)
        kinds: dict[tuple[Codec, Route], list[int]] = {}
        for position, lane in enumerate(map(self._lane, params)):
            kinds.setdefault((lane.codec, lane.route), []).append(position)
        loads = []
        for (codec, route), positions in kinds.items():
            lanes = [self._lane(params[position]) for position in positions]
            numels, rows = [lane.numel for lane in lanes], [lane.first_row for lane in lanes]
            for bucket in layout.split(numels, rows, route.world_size, self._bucket_numel):
                members = [positions[i] for i in bucket.positions]
                loads.append(self._make_load(params, members, bucket, codec, route))
        traffic = sum((load.shipment.traffic() for load in loads), Traffic())
        return _Plan(loads, self._unfused(params), traffic)

    def _make_load(
        self,
        params: list[Tensor],
        members: list[int],
        bucket: layout.Bucket,
        codec: Codec,
        route: Route,
    ) -> Load:
        states = [self._state.of(params[position]) for position in members]
        up, down = (
            [state[name] for state in states] if name in states[0] else None
            for name in _lanes.RESIDUALS
        )
        steps = [state["step"] for state in states]
        own = [params[position] for position in members]
        rows = [self._lane(param).masked_row_numel for param in own]
        shipment = Shipment(bucket, codec, route, self._seed, steps, up, down, rows)
        batches = [(batch, shipment.places(batch.positions)) for batch in self._batches(own)]
        return Load(shipment, members, batches)

    def _update(self, params: list[Tensor], grads: list[Tensor], found_inf: Any) -> bool:
        if _modes.is_legacy() and dist.get_world_size() > 1:
            raise NotImplementedError(
                f"{type(self).__name__} on {dist.get_world_size()} ranks needs dynamic mode or "
                "PIR: the legacy IR has no collectives for it."
            )
        self._connect()
        from_scaler = isinstance(found_inf, _modes.TENSOR_TYPES)
        unfit = paddle.assign(found_inf) if from_scaler else _modes.scratch([1], "bool")
        # Before clipping, which can hide an infinity.
        if grads:
            (unfit,) = _ops.check_range_(grad=grads, found=unfit, limit=self._largest_gradient)
        if _modes.is_dynamic():
            verdict, stepping = self._agree(params, found_inf is True or bool(unfit))
            self._ledger.count(verdict.skip, Traffic(across=self._agreement.message_bytes))
            if verdict.skip:
                return True
            skip, learning_rate = None, self._rate_tensor(verdict.rate)
        else:
            stepping, skip = self._agree_in_program(params, unfit)
            learning_rate = self._rate_tensor()
        own = dict(zip(map(id, params), grads, strict=True))
        grads = [own[id(p)] if id(p) in own else paddle.zeros(p.shape, p.dtype) for p in stepping]
        plan = self._plan(stepping)
        grads = self._prepared(stepping, grads, plan.unfused)
        with contextlib.ExitStack() as stack:
            for observer in self._observers:
                stack.enter_context(observer(self._encoded(stepping, grads)))
            exchange.interleave(
                self._journey(one, grads, learning_rate, skip) for one in plan.loads
            )
        self._ledger.add(plan.traffic)
        return False

    def _encoded(self, params: list[Tensor], grads: list[Tensor]) -> list[tuple[Any, ...]]:
        """For observers. In two levels a rank encodes part of its node's mean, not its own."""
        return [
            (param, None if self._route.within else grad, self._state.of(param)[_lanes.UP])
            for param, grad in zip(params, grads, strict=True)
            if self._lane(param).codec is not DENSE
        ]

    def _agree_in_program(self, params: list[Tensor], unfit: Tensor) -> tuple[list[Tensor], Tensor]:
        """Which parameters have gradients is settled now; whether to skip, in every run."""
        names = {param.name for param in params}
        shared = self._shared()
        with _modes.eagerly():
            present = np.array([param.name in names for param in shared], bool)
            anywhere = self._agreement.vote(False, present).present
        assert anywhere is not None
        names |= {param.name for param, has in zip(shared, anywhere, strict=True) if has}
        skip = self._agreement.vote_in_program(unfit)
        self._ledger.count_in_program(skip)
        # Kept in the program only so that paddle.static.save writes it beside the residuals.
        saved_layout = self._layout()
        _modes.new_state(_resharding.LAYOUT, [len(saved_layout)], "int32", saved_layout)
        return [param for param in self._roster.values() if param.name in names], skip

    def _journey(
        self, load: Load, grads: list[Tensor], learning_rate: Tensor, skip: Tensor | None
    ) -> exchange.Journey:
        owner = functools.partial(self._own, load) if self._owner_has_state else None
        packets = yield from load.shipment.travel([grads[i] for i in load.positions], skip, owner)
        for batch, places in load.batches:
            self._apply(
                batch,
                load.shipment,
                param=batch.params,
                packets=packets,
                learning_rate=learning_rate,
                master_param=batch.masters or None,
                skip_update=skip,
                lr_scale=batch.lr_scale,
                weight_decay=batch.weight_decay,
                **places,
            )

    # Checkpoints.

    def _layout(self) -> _resharding.Layout:
        self._connect()
        return _resharding.layout_of(self._route, [self._lane(p) for p in self._roster.values()])

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, which resumes bit-exactly on the same rank of a like job."""
        return super().state_dict() | _resharding.entry(self._layout())

    def consolidated_state_dict(self) -> dict[str, Any]:
        """The state of the whole group, which loads at any world size. Every rank must call it.

        The ranks' residuals are merged, so no part of a gradient is lost.
        """
        result = self.state_dict() | _resharding.entry(_resharding.CONSOLIDATED)
        for param in filter(self._state.of, self._checkpoint_params()):
            for spec in self._lane(param).specs():
                del result[self._state.key(param, spec.name)]
            for name, whole in self._wholes(param).items():
                value = paddle.to_tensor(whole) if _modes.is_dynamic() else whole
                result[self._state.key(param, name)] = value
        return result

    def _wholes(self, param: Tensor) -> dict[str, Array]:
        """Collective. What a consolidated checkpoint has in place of each rank's own state."""
        lane, state, replicas = self._lane(param), self._state.of(param), self._connect().replicas
        parts = lane.parts({spec.name: _modes.read(state[spec.name]) for spec in lane.specs()})
        # The ranks agree on step counts, but not on which unused state they have made.
        if not (replicas and lane.route.across and _modes.read(state["step"]).item()):
            return parts
        with _modes.eagerly():
            return {name: replicas.total(part) for name, part in parts.items()}

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, Saved]
    ) -> dict[str, list[StateSpec]]:
        specs = super()._specs_to_load(state_dict, saved)
        lanes = {name: self._lane(self._roster[name]) for name in saved}
        return _resharding.fit(state_dict, self._layout(), saved, lanes, specs)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a ``state_dict``, a ``consolidated_state_dict`` or the stock twin's state."""
        super().set_state_dict(state_dict)
        self._roll = None

    load_state_dict = set_state_dict
