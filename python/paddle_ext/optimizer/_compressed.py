"""What the compressed optimizers share: an exchange, whose packets their ops read directly."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import paddle
import paddle.distributed as dist

from paddle_ext import _arguments
from paddle_ext._paddle import any_optimizer, fleet, gradients, modes, storage
from paddle_ext._paddle.any_optimizer import is_by_norm
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext._paddle.stock_methods import STOCK_METHODS
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._core import (
    DOWN,
    RESIDUALS,
    UP,
    Bucket,
    Codec,
    Encoding,
    Entry,
    Exchange,
    Flags,
    Options,
    Placement,
    Precision,
    Stages,
    Stats,
    Step,
    Work,
    checksum,
    migrations,
    observers_of,
    resharding,
)
from paddle_ext.distributed._hooks.claim import Claim
from paddle_ext.optimizer import _clipping, _divergence, _migration, _resharding
from paddle_ext.optimizer._base import KernelOptimizer
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._clipping import Clipping
from paddle_ext.optimizer._decay import Group
from paddle_ext.optimizer._fused_update import Deliveries, Delivery
from paddle_ext.optimizer._state import StateSpec, math_type


class CompressedOptimizer(KernelOptimizer):
    """A subclass adds its own state, and implements `_update_options` and `_update`."""

    _counter = "step"
    _codec: ClassVar[Codec]

    def __init__(self, *arguments: Any, options: Options, encoding: Encoding, limit: float) -> None:
        """`limit` is the largest gradient that does not skip the step."""
        if methods := any_optimizer.overridden(self, STOCK_METHODS):
            raise NotImplementedError(
                f"{type(self).__name__} overrides {min(methods)}, which a compressed optimizer "
                "never calls, since it decodes and updates in one op. Subclass a plain optimizer, "
                "and give it to paddle_ext.distributed.compress."
            )
        super().__init__(*arguments)
        self._limit, self._encoding = limit, encoding
        self._exchange = Exchange(options, state_of=self._state.of)
        # What finishes the loading of an earlier format.
        self._migration = Patches()
        # Held, because DataParallel's hooks outlive a dropped wrapper and then crash.
        self._networks: list[paddle.nn.Layer] = []
        self._check_clips()
        # Where that is possible, so that the first gradients are those of equal weights.
        if modes.is_dynamic() and dist.is_initialized():
            self._connect()
        self._claim_params()

    def _check_clips(self) -> None:
        """Only a norm of the mean is known before the update, which decodes the mean itself."""
        if modes.is_legacy():
            # It is refused on several ranks in any case.
            return
        others = [clip for clip in self._groups.clips() if clip and not is_by_norm(clip)]
        group = self._exchange.options.group
        if others and len(fleet.ranks_of(group) if group else fleet.data_parallel_ranks()) > 1:
            raise NotImplementedError(
                f"grad_clip is a {type(others[0]).__name__}, which {type(self).__name__} can't "
                "apply to the mean gradient of several ranks. Use a clip by norm, or give Paddle's "
                "own optimizer to paddle_ext.distributed.compress."
            )

    def _claim_params(self) -> None:
        self._claim = Claim(self, self._exchange)
        self._claim.take(self._groups.known.values())

    def _not_copied(self) -> dict[str, Any]:
        return super()._not_copied() | {"_migration": Patches(), "_claim": None}

    def _finish_copy(self, originals: Iterable[Tensor]) -> None:
        super()._finish_copy(originals)
        self._claim_params()

    def _update(self, packets: Tensor, delivery: Delivery) -> None:
        raise NotImplementedError

    def _at_owner(self, received: Tensor, delivery: Delivery) -> Stages:
        """An encoding that `sends_direction` needs this, which returns the direction's packets."""
        raise NotImplementedError

    def _update_options(self, group: Group) -> dict[str, Any]:
        """Returns the update's own arguments, checked. They must be equal on all ranks."""
        raise NotImplementedError

    def _check_options(self, group: Group) -> None:
        _arguments.boolean("A group's compress", group.get("compress", True))
        self._update_options(group)

    @property
    def stats(self) -> Stats:
        """This rank's steps and traffic since the optimizer was made."""
        return self._exchange.counters.stats()

    def take_over(self, model: Any) -> Any:
        """Stops a ``DataParallel``, Fleet or ``paddle.Model`` job's own all-reduce now.

        The optimizer does that by itself when it is made, and at each step. This call takes the
        parameters back sooner from another optimizer, and checks the model. Returns the model.
        """
        network = fleet.network_of(model)
        trainable = [p for p in network.parameters() if not (p.stop_gradient or fleet.is_local(p))]
        if trainable and set(map(id, self._groups.listed())).isdisjoint(
            map(id, network.parameters())
        ):
            raise ValueError(
                f"model ({type(network).__name__}) has none of this optimizer's parameters."
            )
        if modes.is_dynamic():
            self._connect()
        if modes.is_dynamic() and (ranks := self._exchange.replicas.peers.replica_ranks):
            if isinstance(network, paddle.DataParallel):
                fleet.check_same_group(network, ranks)
            self._networks.append(network)
            self._claim.take(self._groups.known.values())
        return model

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        shapes = self._placement(param).state_shapes()
        return [StateSpec(name, *like) for name, like in shapes.items()]

    def _note_new_state(self) -> None:
        super()._note_new_state()
        self._exchange.note_new_state()

    # A step.

    def _optimize(self, params: Sequence[Tensor], grads: Sequence[Tensor], found_inf: Any) -> bool:
        exchange, params = self._exchange, TensorList.of(params)
        positions, rates = self._begin_step(params), self._checked_rates()
        grads = TensorList.of(gradients.densified(params, grads, lambda _: False))
        may_fail = not all(map(any_optimizer.is_stock_clip, filter(None, self._groups.clips())))
        flags = Flags(echoes=self._diverges(params, grads, rates), may_fail=may_fail)
        has_sketches = self._encoding.has_scales or _clipping.clips_mean(self._groups, exchange)
        precision = Precision(has_sketches)
        with exchange.counters.timing("exchange"):
            own = exchange.check(positions, grads, self._limit, precision)
            while (step := exchange.vote(own, flags, found_inf, rates)) is None:
                self._compare()
            clipping = Clipping(self._groups, exchange, step := replace(step, precision=precision))
            if not step.skipped:
                step = self._exchange_and_update(step, clipping)
        self._claim.end_step(exchange, step)
        exchange.drain()
        if step.flags.echoes:
            raise _divergence.error(rates[0])
        return step.skipped or clipping.guard.report()

    def _exchange_and_update(self, step: Step, clipping: Clipping) -> Step:
        """Returns the step as it was sent."""
        exchange = self._exchange
        params = exchange.entries.params.take(step.positions)
        with exchange.replicas.together():
            selection = self._select(params)
            step = clipping.prepare(step, selection.unfused)
        with exchange.sending(step, observers_of([self])):
            works = clipping.clip(step, list(exchange.share_metadata(step)), self._shrink)
            deliveries = Deliveries(
                step, selection, self._rate_tensor(step.rates), clipping.factors
            )

            def update(bucket: Bucket, packets: Tensor, work: Work) -> None:
                self._update(packets, deliveries.of(bucket, work))

            def at_owner(bucket: Bucket, received: Tensor, work: Work) -> Stages:
                return self._at_owner(received, deliveries.of(bucket, work))

            for work in works:
                exchange.all_reduce(
                    work, update, at_owner if self._encoding.sends_direction else None
                )
            self._keep_pruned(step.positions)
        if exchange.is_audit_due:
            exchange.audit(self._results(params[: step.shared]), exchange.shared_params())
        return replace(step, is_edited=step.is_edited or clipping.has_shrunk)

    def _begin_step(self, params: TensorList) -> Index:
        """Returns the parameters' positions in the exchange."""
        if modes.is_legacy() and dist.get_world_size() > 1:
            raise NotImplementedError(
                f"Compressing on {dist.get_world_size()} ranks needs dynamic mode or PIR: the "
                "legacy IR has no collectives for it."
            )
        self._check_clips()
        if (positions := self._exchange.entries.params.find(params)) is None:
            self._groups.meet(params)
            self._register()
            positions = self._exchange.entries.params.find(params)
        assert positions is not None
        self._connect()
        self._claim.take(self._groups.known.values())
        return positions

    def _diverges(self, params: TensorList, grads: TensorList, rates: Sequence[float]) -> bool:
        """Says whether this rank has found that the codec's noise feeds itself."""
        return False

    def _shrink(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], factors: Tensor
    ) -> TensorList:
        """Multiplies the gradients of these parameters, which come first, by a table's factors."""
        grads = list(grads)
        for i, factor in enumerate(paddle.split(factors, len(params))):
            dtype = math_type(grads[i])
            grads[i] = paddle.cast(grads[i], dtype) * paddle.cast(factor, dtype).reshape([])
        return TensorList(grads)

    def _keep_pruned(self, positions: Index) -> None:
        """Only pruned weights have a mask, so what the update has made of them can be undone."""
        masks, state = self._exchange.masks, self._state
        for position in positions[masks.masked(positions)].tolist() if modes.is_dynamic() else []:
            param = self._exchange.entries[position].param
            held = param, state.master(param), state.of(param).get(self._state_names[0])
            tensors = [tensor for tensor in held if tensor is not None]
            masks.apply([position] * len(tensors), tensors)

    def _results(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Returns the state that follows from the mean gradients alone. A regularizer's term brings
        the weights into the state, and a script may change those."""
        groups = self._groups
        plain = [p for p in params if groups.decay.regularizer(p, groups.of(p)) is None]
        held = (self._state.of(param).get(self._state_names[0]) for param in plain)
        return [tensor for tensor in held if tensor is not None]

    # The entries, and what the replicas must agree on.

    def _register(self) -> None:
        for position, param in enumerate(self._groups.known.values()):
            is_compressed = self._groups.of(param).get("compress", True)
            encoding = self._encoding if is_compressed else self._encoding.dense()
            self._exchange.entries.put(position, Entry(param, encoding))

    def _connect(self) -> None:
        """All ranks call this, which does something only the first time."""
        if not self._exchange.replicas.is_connected:
            fleet.refuse_what_needs_compress()
            self._register()
            self._exchange.connect(self._facts)
            self._exchange.adopt(self._exchange.shared_params())

    def _compare(self) -> None:
        self._register()
        self._exchange.compare(self._facts)
        self._exchange.adopt(self._exchange.shared_params())

    def _placement(self, param: Tensor) -> Placement:
        self._connect()
        entries, one = self._exchange.entries, TensorList([param])
        if entries.params.find(one) is None:
            self._register()
        positions = entries.params.find(one)
        assert positions is not None
        return self._exchange.planner.placements[positions[0]]

    def _layout(self) -> resharding.Layout:
        self._connect()
        self._register()
        return self._exchange.layout()

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "multi_precision": bool(self._multi_precision),
            "shard_moments": self._encoding.sends_direction,
            "the norms to clip at": [
                getattr(clip, "clip_norm", None) for clip in self._groups.clips()
            ],
        }
        # Stock has no step count to show that only some ranks loaded a checkpoint.
        replicated = self._state_names[0]
        for i, param in enumerate(fleet.without_local(list(self._groups.known.values()))):
            group, tensor = self._groups.of(param), self._state.of(param).get(replicated)
            options = self._update_options(group) | {
                "weight_decay": self._groups.weight_decay(param),
                "regularizer": any_optimizer.coefficient(
                    self._groups.decay.regularizer(param, group)
                ),
                "learning_rate": self._groups.lr_scale(param),
                f"checksum of the {replicated}": 0 if tensor is None else checksum(tensor),
            }
            facts |= {f"the {name} of parameter {i}": value for name, value in options.items()}
        return facts

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, which resumes bit-exactly on the same rank of a like job.

        Unless the moments are sharded, it also loads on any other rank.
        """
        result = super().state_dict()
        # Paddle's load_state_dict needs the same keys and shapes in jobs of every size.
        for param in [] if self._encoding.sends_direction else self._checkpoint_params():
            state, placement = self._state.of(param), self._placement(param)
            for name in RESIDUALS:
                if UP in state and (name == DOWN or placement.mesh.within):
                    spread = resharding.spread(placement, state, name)
                    result[self._state.key(param, name)] = storage.from_host(spread)
        return result | {_resharding.LAYOUT_KEY: self._layout().stored()}

    def consolidated_state_dict(self) -> dict[str, Any]:
        """The state of the whole group, which loads at any world size. Every rank must call it.

        The ranks' residuals are merged, so no part of a gradient is lost.
        """
        result = super().state_dict() | {_resharding.LAYOUT_KEY: resharding.CONSOLIDATED.stored()}
        for param in filter(self._state.of, self._checkpoint_params()):
            for name in _resharding.held_apart(self._placement(param)):
                del result[self._state.key(param, name)]
            for name, whole in self._wholes(param).items():
                result[self._state.key(param, name)] = storage.from_host(whole)
        return result

    def _wholes(self, param: Tensor) -> dict[str, Array]:
        """All ranks call this, and get what stands for their own states in a checkpoint."""
        placement, state = self._placement(param), self._state.of(param)
        names = _resharding.held_apart(placement)
        wholes = resharding.consolidated(self._exchange.replicas, placement, state, names)
        return {_resharding.MOMENTS.get(name, name): whole for name, whole in wholes.items()}

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, Saved]
    ) -> dict[str, list[StateSpec]]:
        entries = []
        for name, entry in saved.items():
            param = self._groups.known[name]
            options = self._update_options(self._groups.of(param))
            entries.append(_resharding.Loaded(entry, self._placement(param), options))
        optional = _resharding.fit(state_dict, entries, self._layout(), self._exchange)
        return {
            name: [replace(spec, optional=spec.name in optional) for spec in specs]
            for name, specs in super()._specs_to_load(state_dict, saved).items()
        }

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a ``state_dict``, a ``consolidated_state_dict`` or the stock twin's state."""
        super().set_state_dict(state_dict)
        self._exchange.forget(range(len(self._exchange.entries)))
        self._migration.remove()
        layout = _resharding.saved_layout(state_dict)
        if layout and not migrations.shrank_gradients(layout.format_version):
            _migration.shrink_residuals_once(self._migration, self, self._gradient_residuals)

    load_state_dict = set_state_dict

    def _gradient_residuals(self, param: Tensor) -> list[Tensor]:
        """An owner that sends a direction has a residual of that, and not of the gradient."""
        names = [UP] if self._encoding.sends_direction else RESIDUALS
        return [tensor for name, tensor in self._state.of(param).items() if name in names]
