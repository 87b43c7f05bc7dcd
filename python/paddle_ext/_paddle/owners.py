"""Stands in for the collectives of sharding stage 1, in its own group and the experts'."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import paddle

from paddle_ext._paddle import fleet, gradients, sharding, views
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.parts import Part, Range
from paddle_ext._paddle.patches import Patches


class AllParts:
    """It has the parts of all the owners that this rank sends to."""

    def __init__(self, stage_1: Any, dense_ids: Set[int]) -> None:
        """The parameters with those ids are to travel exactly."""
        if not sharding.is_stock(stage_1):
            sharding.refuse_unknown(stage_1)
        self._stage_1, self._dense_ids = stage_1, dense_ids
        self._parts: dict[str, list[Part]] = {}
        self.all: list[Part] = []
        # By name: where this rank's range of a parameter begins, and the room for its target.
        self._begins: dict[str, int] = {}
        self._targets: dict[str, Tensor] = {}
        self._ids, self._is_reduced = set(map(id, sharding.all_params(stage_1))), False
        if self.awaits_buffers and any(map(fleet.is_local, sharding.all_params(stage_1))):
            raise NotImplementedError(
                "The pipeline's sharding_comm_overlap=True (pp_sharding_comm_overlap in "
                "PaddleFormers) mixes the experts with the other parameters. Turn it off."
            )
        self._find_parts()

    @property
    def awaits_buffers(self) -> bool:
        return fleet.splits_params() and sharding.pipeline_overlaps() and not self._parts

    def _find_parts(self) -> None:
        """Those of the sharding group come first, since checkpoints go by position."""
        ranges = [one for unit in self._units() for one in self._in_our_groups(unit)]
        for one in sorted(ranges, key=lambda one: one.group is not None):
            self._parts.setdefault(one.whole.name, []).extend(one.parts())
            if _is_own(one):
                self._begins[one.whole.name] = one.begin
        self.all = [part for parts in self._parts.values() for part in parts]

    def _units(self) -> list[list[Range]]:
        """Paddle sends each of these as one, so we take all of it or none."""
        wholes = [[one] for one in sharding.wholes(self._stage_1)]
        return wholes + [list(sharding.runs(one)) for one in sharding.buffers(self._stage_1)]

    def _in_our_groups(self, unit: list[Range]) -> list[Range]:
        """It is empty for what stays with Paddle."""
        if not unit or unit[0].group is None or unit[0].group.nranks == 1:
            return []
        params = [one.whole for one in unit]
        is_sharding_group = unit[0].group.ranks == fleet.sharding_group().ranks
        if is_sharding_group and not any(map(fleet.is_local, params)):
            return [one._replace(group=None) for one in unit]
        # With data parallelism as well, only Paddle knows which of them have further replicas.
        has_replicas = len(fleet.data_parallel_ranks()) > 1
        return [] if has_replicas or self._dense_ids >= set(map(id, params)) else unit

    def parts(self) -> dict[str, list[Part]]:
        return self._parts

    def has(self, param: Tensor) -> bool:
        return param.name in self._parts or self.awaits_buffers

    def has_buffer(self, buffer: Any) -> bool:
        return id(first := buffer.params[0]) in self._ids and self.has(first)

    def in_sharding_group(self) -> list[Tensor]:
        """Returns the whole parameters that all ranks of that group compute with."""
        elsewhere = {part.whole.name for part in self.all if part.group}
        params = filter(self.has, sharding.all_params(self._stage_1))
        return [param for param in params if param.name not in elsewhere]

    def trainable(self) -> list[Part]:
        return [part for part in self.all if not part.whole.stop_gradient]

    # The gradients.

    def gradient(self, part: Part) -> Tensor:
        """As in the dense job, one that is missing becomes zeros."""
        whole = part.whole
        for buffer in vars(self._stage_1).get("param2bucket", {}).get(whole.name, ()):
            first = int(buffer._sharding_param_grad_view[whole.name]._index)
            return views.elements(buffer.grad_storage, first + part.start, part.shape)
        (held,) = gradients.of([whole])
        (grad,) = [gradients.zeros(whole)] if held is None else gradients.plain([whole], [held])
        if grad is not held:
            gradients.put(whole, grad)
        return views.elements(grad, part.start, part.shape)

    def gradients(self, _: list[Tensor]) -> dict[Part, Tensor]:
        """Returns a view for each trainable part, whichever parameters this rank updates."""
        return {part: self.gradient(part) for part in self.trainable()}

    # The targets.

    def updated(self, names: Set[str]) -> list[Tensor]:
        """Returns what this rank's optimizer has for the parameters of these names."""
        slices = vars(self._stage_1).get("_slice_params", {})
        return [slices.get(name, self._parts[name][0].whole) for name in names]

    def targets(self) -> list[tuple[Part, Tensor]]:
        """Returns the trainable parts that this rank owns, each with the room for its target."""
        own = list(filter(_is_own, self.trainable()))
        before, self._targets = self._targets, {}
        for name, whole in {part.whole.name: part.whole for part in own}.items():
            room = before.pop(name, None)
            if room is None or room.dtype != whole.dtype:
                room = self.updated({name})[0].detach().clone()
            self._targets[name] = room
        return [(part, self._target(part)) for part in own]

    def _target(self, part: Part) -> Tensor:
        name = part.whole.name
        return views.elements(self._targets[name], part.start - self._begins[name], part.shape)

    @contextlib.contextmanager
    def targets_in_place(self) -> Iterator[None]:
        """The optimizer finds the targets in its parameters. Nothing is copied."""
        params, targets = self.updated(self._targets.keys()), self._targets.values()
        weights = [views.elements(param, 0, param.shape) for param in params]
        for param, target in zip(params, targets, strict=True):
            target._share_buffer_to(param)
        try:
            yield
        finally:
            for param, target, own in zip(params, targets, weights, strict=True):
                # An optimizer may have given the parameter other memory.
                if param.data_ptr() != target.data_ptr():
                    paddle.assign(param.detach(), target)
                own._share_buffer_to(param)

    # The sharder's methods. Those of its buffers are in `all_reduce.py`.

    def stand_in(
        self,
        patches: Patches,
        average: Callable[[], None],
        updating: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`average` replaces the reduce, and `updating` goes around the update."""
        stage_1, own = self._stage_1, vars(self._stage_1)
        has_slices = "_slice_params" in own

        @paddle.no_grad()
        def finish_reduce() -> None:
            if self.awaits_buffers:
                stage_1._collect_comm_buffers()
                self._find_parts()
            self._assign_slices(of_ours=True)
            self._is_reduced = True
            average()

        def reduce_gradients(reduce: Any, params: Any, topology: Any) -> None:
            """Paddle's own also brings released gradients into their buffers."""
            reduce(params if has_slices else self._others(params), topology)
            finish_reduce()

        def step(method: Any, *args: Any, **kwargs: Any) -> Any:
            if sharding.pipeline_overlaps() and not self._is_reduced:
                finish_reduce()
            self._is_reduced = False
            with updating():
                return method(*args, **kwargs)

        patches.wrap(stage_1, "reduce_gradients", reduce_gradients)
        for name in ("step", "minimize"):
            patches.wrap(stage_1, name, step)
        if has_slices:
            patches.wrap(
                stage_1, "_assign_slice_grad", lambda _: self._assign_slices(of_ours=False)
            )
            patches.wrap(stage_1, "clear_param_storage", self._clear_param_storage)
        if "_rank2params" in own:
            patches.wrap(stage_1, "_sharding_sync_parameters", self._broadcast_others)
        if "_params_2d_by_color" in own:
            self._stand_in_for_muon(patches)
        for kind in {type(buffer) for buffer in sharding.buffers(stage_1)}:
            if hasattr(kind, "param_buffer_ipc_meta"):
                patches.set(kind, "param_buffer_ipc_meta", property(_refuse_shared_memory))

    def _assign_slices(self, of_ours: bool) -> None:
        """Our slices need their gradients at the reduce, where Paddle's get them at the step."""
        for buffer in sharding.buffers(self._stage_1):
            for param in buffer.params if self.has_buffer(buffer) == of_ours else ():
                own = self._stage_1._slice_params[param.name]
                # `release_gradients` has freed the last step's.
                if hasattr(own, "main_grad") and not own.main_grad._is_initialized():
                    del own.main_grad
                buffer.assign_slice_grad(param, own)

    def _others(self, params: Sequence[Tensor]) -> list[Tensor]:
        return [param for param in params if not self.has(param)]

    def _others_by_rank(self, by_rank: dict[int, list[Tensor]]) -> dict[int, list[Tensor]]:
        return {rank: self._others(params) for rank, params in by_rank.items()}

    def _broadcast_others(self, broadcast: Any) -> None:
        own = vars(self._stage_1)
        before = {name: own[name] for name in ("_rank2params", "_broadcast_overlap")}
        own.update(_rank2params=self._others_by_rank(own["_rank2params"]), _broadcast_overlap=False)
        try:
            broadcast()
        finally:
            own.update(before)

    def _stand_in_for_muon(self, patches: Patches) -> None:
        def reduce_matrices(reduce: Any, params: Any, owners: Any, group: Any) -> None:
            reduce(self._others(params), owners, group)

        def broadcast_matrices(broadcast: Any, by_rank: Any, group: Any) -> Any:
            return broadcast(self._others_by_rank(by_rank), group)

        patches.wrap(self._stage_1, "_reduce_2d_grads", reduce_matrices)
        patches.wrap(self._stage_1, "_broadcast_2d_params", broadcast_matrices)
        # It goes round those two methods to send in two levels, which we do in any case.
        patches.set(self._stage_1, "use_group_call_opt", False)

    def _clear_param_storage(self, clear: Any, color: Any) -> None:
        """Only the owners' masters would be left, and a delta needs the weights on every rank."""
        own = vars(self._stage_1)
        params = [p for one in own["_color_to_comm_buffer_list"].get(color, ()) for p in one.params]
        params += own.get("_params_2d_by_color", {}).get(color, [])
        if compressed := list(filter(self.has, params)):
            is_expert = self._parts[compressed[0].name][0].group is not None
            raise NotImplementedError(
                f"clear_param_storage({color!r}) frees {compressed[0].name}, whose updates are "
                "compressed. PaddleFormers calls it for fp8, for offline_quant_expert_weight and "
                "for stage: dsv3_pretrain. Turn that off"
                + (", or name the experts in --dense." if is_expert else ".")
            )
        clear(color)


def _is_own(found: Part | Range) -> bool:
    return found.owner == (found.group or fleet.sharding_group()).rank


def _refuse_shared_memory(buffer: Any) -> NoReturn:
    raise NotImplementedError(
        "enable_zero_cost_checkpoint takes over the memory of the sharded weights, which "
        "compression has not been made to work with. Turn it off."
    )
