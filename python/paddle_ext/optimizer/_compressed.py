"""What the compressed optimizers share: an exchange, whose packets their ops read directly."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import paddle
import paddle.distributed as dist

from paddle_ext import _arguments
from paddle_ext._paddle import any_optimizer, fleet, gradients, modes, storage
from paddle_ext._paddle.any_optimizer import is_by_norm
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.stock_methods import STOCK_METHODS
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._attach.claim import Claim
from paddle_ext.distributed._exchange import checkpoints, migrations, residuals
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.checkpoints import CONSOLIDATED
from paddle_ext.distributed._exchange.job import Options, Source
from paddle_ext.distributed._exchange.replicas import Ballot
from paddle_ext.distributed._ranks import nccl
from paddle_ext.distributed._ranks.agreement import checksum
from paddle_ext.distributed._ranks.stats import Stats
from paddle_ext.distributed._wire.codec import Codec, Encoding
from paddle_ext.distributed._wire.ownership import DOWN, RESIDUALS, UP
from paddle_ext.distributed._wire.pipeline import Stages
from paddle_ext.optimizer import _divergence, _resharding
from paddle_ext.optimizer._base import KernelOptimizer
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._decay import Group
from paddle_ext.optimizer._fused_sink import Delivery, FusedSink, Rule
from paddle_ext.optimizer._groups import Groups
from paddle_ext.optimizer._state import StateSpec


class CompressedOptimizer(KernelOptimizer):
    """A subclass adds its own state, and implements `_update_options` and `_update`."""

    _counter = "step"
    _codec: ClassVar[Codec]
    # From loading an earlier format until the next step.
    _has_unshrunk_residuals = False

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
        source = _Parameters(self._groups, encoding, self._facts, self)
        self._averager = Averager(source, options, residuals.Residuals(self._state.of))
        # The layout in the last state_dict(), which Paddle's load_state_dict would overwrite.
        self._lent_layout: Tensor | None = None
        # Held, because DataParallel's hooks outlive a dropped wrapper and then crash.
        self._networks: list[paddle.nn.Layer] = []
        self._check_clips()
        # Where that is possible, so that the first gradients are those of equal weights.
        if modes.is_dynamic() and dist.is_initialized():
            self._averager.replicas.connect()
        self._claim_params()

    def _check_clips(self) -> None:
        """Only a norm of the mean is known before the update, which decodes the mean itself."""
        if modes.is_legacy():
            # It is refused on several ranks in any case.
            return
        others = [clip for clip in self._groups.clips() if clip and not is_by_norm(clip)]
        group = self._averager.options.group
        if others and len(fleet.ranks_of(group) if group else fleet.data_parallel_ranks()) > 1:
            raise NotImplementedError(
                f"grad_clip is a {type(others[0]).__name__}, which {type(self).__name__} can't "
                "apply to the mean gradient of several ranks. Use a clip by norm, or give Paddle's "
                "own optimizer to paddle_ext.distributed.compress."
            )

    def _claim_params(self) -> None:
        self._claim = Claim(self, self._averager)
        self._claim.take(self._groups.known.values())

    def _not_copied(self) -> dict[str, Any]:
        return super()._not_copied() | {"_lent_layout": None, "_claim": None}

    def _finish_copy(self, originals: Iterable[Tensor]) -> None:
        super()._finish_copy(originals)
        self._claim_params()

    def _update(self, packets: Tensor, delivery: Delivery) -> None:
        raise NotImplementedError

    def _advance(self, received: Tensor, delivery: Delivery) -> Stages:
        """With sharded state: advances this rank's, and returns the packets of its direction."""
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
        return self._averager.counters.stats()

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
        if modes.is_dynamic() and (ranks := self._averager.replicas.connect().replica_ranks):
            if isinstance(network, paddle.DataParallel):
                fleet.check_same_group(network, ranks)
            self._networks.append(network)
            self._claim.take(self._groups.known.values())
        return model

    def _state_specs(self, param: Tensor) -> list[StateSpec]:
        shapes = residuals.state_shapes(self._averager.planner.placement(param))
        return [StateSpec(name, *like) for name, like in shapes.items()]

    def _optimize(self, params: Sequence[Tensor], grads: Sequence[Tensor], found_inf: Any) -> bool:
        averager, params = self._averager, TensorList.of(params)
        self._check_clips()
        if not averager.replicas.knows(params):
            self._groups.meet(params)
        if self._has_others_shards():
            averager.note_load()
        else:
            self._lent_layout = None
        averager.connect()
        self._claim.take(self._groups.known.values())
        state = self._moving_state, self._results, self._note_shrinking
        rule = Rule(self._select, self._rate_tensor, self._update, self._advance, *state)
        sink = FusedSink(rule, self._groups, averager.replicas, self._limit, self._encoding.units)
        grads = TensorList.of(gradients.densified(params, grads, lambda _: False))
        ballot = Ballot(found_inf, self._checked_rates())
        ballot.echoes = self._diverges(params, grads, ballot.rates)
        step = averager.step(params, grads, sink, ballot)
        self._has_unshrunk_residuals &= step.skipped
        is_edited = step.is_edited or sink.has_shrunk
        self._claim.end_step(averager, replace(step, is_edited=is_edited), sink.recipe)
        nccl.drain()
        if step.echoes:
            raise _divergence.error(ballot.rates[0])
        return step.skipped or sink.clipping.report()

    def _diverges(self, params: TensorList, grads: TensorList, rates: Sequence[float]) -> bool:
        """Whether this rank has found that the codec's noise feeds itself."""
        return False

    def _moving_state(self, param: Tensor) -> list[Tensor]:
        held = self._state.master(param), self._state.of(param).get(self._state_names[0])
        return [tensor for tensor in held if tensor is not None]

    def _results(self, params: Sequence[Tensor]) -> list[Tensor]:
        """A regularizer's term brings the weights into the state, and a script may change those."""
        groups = self._groups
        plain = [p for p in params if groups.decay.regularizer(p, groups.of(p)) is None]
        held = (self._state.of(param).get(self._state_names[0]) for param in plain)
        return [tensor for tensor in held if tensor is not None]

    def _note_shrinking(self, params: Sequence[Tensor], factors: Tensor) -> None:
        if not (self._has_unshrunk_residuals and modes.is_dynamic()):
            return
        for param, factor in zip(params, factors.tolist(), strict=True):
            state = self._state.of(param)
            for name in state.keys() & ({UP} if self._encoding.sends_direction else {*RESIDUALS}):
                state[name].scale_(factor)

    def _note_new_state(self) -> None:
        super()._note_new_state()
        self._averager.note_load()

    def _facts(self) -> dict[str, Any]:
        if self._has_others_shards():
            raise ValueError(_resharding.LACKS_SHARDS)
        facts: dict[str, Any] = {
            "multi_precision": bool(self._multi_precision),
            "shard_moments": self._encoding.sends_direction,
            "the norms to clip at": [
                getattr(clip, "clip_norm", None) for clip in self._groups.clips()
            ],
        }
        # Stock has no step count to show that only some ranks loaded a checkpoint.
        replicated = self._state_names[0]
        for i, param in enumerate(self._averager.replicas.shared):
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
        result, planner = super().state_dict(), self._averager.planner
        # Paddle's load_state_dict needs the same keys and shapes in jobs of every size.
        for param in () if self._encoding.sends_direction else self._checkpoint_params():
            state, placement = self._state.of(param), planner.placement(param)
            for name in RESIDUALS if UP in state else ():
                if name == DOWN or placement.route.within:
                    spread = checkpoints.spread(placement, state, name)
                    result[self._state.key(param, name)] = storage.from_host(spread)
        layout = planner.layout().stored()
        if self._shards_moments() and modes.is_dynamic():
            layout = self._lent_layout = layout if self._lent_layout is None else self._lent_layout
        return result | {_resharding.LAYOUT_KEY: layout}

    def _shards_moments(self) -> bool:
        return self._encoding.sends_direction and self._averager.replicas.route.world_size > 1

    def _has_others_shards(self) -> bool:
        """Whether another rank's checkpoint was read into the tensors of state_dict()."""
        lent = self._lent_layout
        return lent is not None and lent.tolist()[:-1] != list(self._averager.planner.layout())[:-1]

    def consolidated_state_dict(self) -> dict[str, Any]:
        """The state of the whole group, which loads at any world size. Every rank must call it.

        The ranks' residuals are merged, so no part of a gradient is lost.
        """
        result = super().state_dict() | {_resharding.LAYOUT_KEY: CONSOLIDATED.stored()}
        for param in filter(self._state.of, self._checkpoint_params()):
            for name in _resharding.held_apart(self._averager.planner.placement(param)):
                del result[self._state.key(param, name)]
            for name, whole in self._wholes(param).items():
                result[self._state.key(param, name)] = storage.from_host(whole)
        return result

    def _wholes(self, param: Tensor) -> dict[str, Array]:
        """Collective. What a consolidated checkpoint has in place of each rank's own state."""
        placement, state = self._averager.planner.placement(param), self._state.of(param)
        names = _resharding.held_apart(placement)
        wholes = checkpoints.consolidated(self._averager.replicas, placement, state, names)
        return {_resharding.MOMENTS.get(name, name): whole for name, whole in wholes.items()}

    def _checked(
        self, state_dict: Mapping[str, Any], params: Sequence[Tensor]
    ) -> tuple[dict[str, Saved], dict[str, list[StateSpec]]]:
        """A rank's shard of the moments loads only if every other rank's does."""
        replicas = self._averager.replicas
        replicas.connect()
        is_shard = self._shards_moments() and _resharding.is_one_shard(state_dict)
        with replicas.loading_together() if is_shard else contextlib.nullcontext():
            return super()._checked(state_dict, params)

    def _specs_to_load(
        self, state_dict: Mapping[str, Any], saved: dict[str, Saved]
    ) -> dict[str, list[StateSpec]]:
        planner, entries = self._averager.planner, []
        for name, entry in saved.items():
            param = self._groups.known[name]
            options = self._update_options(self._groups.of(param))
            entries.append(_resharding.Entry(entry, planner.placement(param), options))
        optional = _resharding.fit(state_dict, entries, planner.layout(), self._averager.replicas)
        return {
            name: [replace(spec, optional=spec.name in optional) for spec in specs]
            for name, specs in super()._specs_to_load(state_dict, saved).items()
        }

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a ``state_dict``, a ``consolidated_state_dict`` or the stock twin's state."""
        super().set_state_dict(state_dict)
        self._lent_layout, layout = None, _resharding.saved_layout(state_dict)
        self._has_unshrunk_residuals = not (layout and migrations.shrank_gradients(layout[0]))
        self._averager.forget(list(self._groups.known.values()))

    load_state_dict = set_state_dict


class _Parameters(Source):
    def __init__(
        self,
        groups: Groups,
        encoding: Encoding,
        facts: Callable[[], dict[str, Any]],
        optimizer: Any,
    ) -> None:
        self._groups, self._encoding, self._facts, self._optimizer = (
            groups,
            encoding,
            facts,
            optimizer,
        )

    def params(self) -> list[Tensor]:
        return list(self._groups.known.values())

    def encoding(self, param: Tensor) -> Encoding:
        is_compressed = self._groups.of(param).get("compress", True)
        return self._encoding if is_compressed else self._encoding.dense()

    def optimizers(self) -> list[Any]:
        return [self._optimizer]

    def check_job(self) -> None:
        fleet.refuse_what_needs_compress()

    def facts(self) -> dict[str, Any]:
        return self._facts()
