"""Fits the exchange into sharding stages 2 and 3, which `group_sharded_parallel` sets up.

Both reduce inside the sharding group in every micro-batch, and that stays with Paddle. The exchange
replaces their all-reduce between the replicas, and runs once a step, on what this rank updates.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from paddle_ext._paddle import any_optimizer
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.parts import OwnParts, Range
from paddle_ext._paddle.patches import Patches

_SLICE = "slice@"
# `fully_shard` gives an optimizer such tensors in place of the model's parameters.
_OF_FULLY_SHARD = _SLICE, "fuse_params_"


def wrapper_in(network: Any) -> Any:
    """Returns the layer of stage 2 or 3, or None."""
    layers = network.sublayers(include_self=True)
    return next((x for x in layers if isinstance(x, GroupShardedStage2 | GroupShardedStage3)), None)


def is_sharded_optimizer(given: Any) -> bool:
    return "_optim" in getattr(given, "__dict__", {})


def shards_of(wrapper: Any) -> list[Shard]:
    """There is one for each of its optimizers."""
    if isinstance(wrapper, GroupShardedStage3):
        return [_Stage3(wrapper, wrapper._optim)]
    return [_Stage2(wrapper, optimizer) for optimizer in wrapper._sharding_optimizers]


def groups_of(wrapper: Any) -> tuple[Any, Any]:
    """Returns the sharding group, and the replicas' group if there are any."""
    replicas = wrapper._dp_group
    return wrapper._group, replicas if replicas and replicas.nranks > 1 else None


def check(wrapper: Any, spans_nodes: bool) -> None:
    stage = 3 if isinstance(wrapper, GroupShardedStage3) else 2
    sharding, replicas = groups_of(wrapper)
    if spans_nodes or not replicas:
        why = "spans several nodes" if spans_nodes else "has no replicas (dp_group)"
        raise NotImplementedError(
            f"Sharding stage {stage} is compressed only between its replicas, but its group of "
            f"{sharding.nranks} ranks {why}. Use --sharding stage1, or keep the group inside a "
            "node: set sharding_parallel_size to a node's number of ranks and amp_master_grad to "
            "false (in PaddleNLP, sharding_parallel_degree; in a script, group and dp_group)."
        )
    if wrapper._offload:
        raise NotImplementedError(
            f"Sharding stage {stage} with offload (--sharding 'stage{stage} offload') updates on "
            "the host, which compression has not been made to work with. Turn offload off."
        )


def is_slice(name: str) -> bool:
    """Stage 3 makes a slice anew for each step, and takes the last one's name away."""
    return name.startswith(_SLICE)


def placeholder_for(slice_param: Tensor) -> Tensor:
    """It has no memory, but the name, shape and type that a checkpoint needs between steps."""
    return EagerParamBase(slice_param.shape, slice_param.dtype, name=slice_param.name)


def name_of_whole(name: str) -> str:
    return name.removeprefix(_SLICE)


def is_sliced(param: Tensor) -> bool:
    """An optimizer has such a parameter only until stage 3 gives it the slice, at a step."""
    return hasattr(param, "fw_storage")


def refuse_slices(params: list[Tensor]) -> None:
    """These are an optimizer's that no known sharder has, so the ranks' may be different shards."""
    for param in params:
        if param.name.startswith(_OF_FULLY_SHARD):
            raise NotImplementedError(
                f"The optimizer has the shard {param.name}. Compression can't replace the "
                "collectives of fully_shard (--sharding fsdp): use --sharding stage1. For stage 3, "
                "give compress the model that group_sharded_parallel has returned."
            )


class Shard(OwnParts):
    """It is what this rank updates of one optimizer's parameters."""

    def __init__(self, wrapper: Any, given: Any) -> None:
        super().__init__(self._ranges)
        self._wrapper, self._given = wrapper, given
        self.optimizer = any_optimizer.unwrapped(given)

    def _ranges(self) -> Iterator[tuple[str, Range]]:
        raise NotImplementedError

    def of_model(self) -> list[Tensor]:
        raise NotImplementedError

    def updated(self) -> list[Tensor]:
        raise NotImplementedError

    def stand_in(self, patches: Patches) -> None:
        """Without its replicas' group, Paddle neither divides by their number nor all-reduces."""
        wrapper, group = self._wrapper, self._wrapper._dp_group

        def sync_buffers(sync: Any) -> None:
            wrapper._dp_group = group
            try:
                sync()
            finally:
                wrapper._dp_group = None

        if group is not None:
            patches.set(wrapper, "_dp_group", None)
            patches.wrap(wrapper, self._SYNC_BUFFERS, sync_buffers)

    _SYNC_BUFFERS: str


class _Stage2(Shard):
    _SYNC_BUFFERS = "_GroupShardedStage2__sync_buffers"

    def _ranges(self) -> Iterator[tuple[str, Range]]:
        for param in self.updated():
            yield param.name, Range(param, 0, math.prod(param.shape))

    def of_model(self) -> list[Tensor]:
        return self._given.local_params

    def updated(self) -> list[Tensor]:
        owners, rank = self._given.param2rank, self._wrapper._rank
        return [param for param in self.of_model() if owners[param.name] == rank]


class _Stage3(Shard):
    _SYNC_BUFFERS = "_sync_buffers"

    def _ranges(self) -> Iterator[tuple[str, Range]]:
        """Every rank of the sharding group updates the small parameters. They come first, so that
        all give them the same positions, and so the same mean."""
        wrapper = self._wrapper
        for param in wrapper._unslice_params:
            yield param.name, Range(param, 0, math.prod(param.shape))
        for param in self._sliced():
            yield (
                _SLICE + param.name,
                Range(param, *wrapper._param2buffer[param.name][wrapper._rank]),
            )

    def _sliced(self) -> list[Tensor]:
        return [param for param in self.of_model() if param.name in self._wrapper._param2buffer]

    def of_model(self) -> list[Tensor]:
        return self._wrapper._layer.parameters()

    def updated(self) -> list[Tensor]:
        slices = [param.fw_storage for param in self._sliced() if param.trainable]
        return [*self._wrapper._unslice_params, *(one for one in slices if is_slice(one.name))]

    def stand_in(self, patches: Patches) -> None:
        """The slices must have their gradients before the exchange, as they must for a scaler."""
        super().stand_in(patches)
        given = self._given

        def step(method: Any, *args: Any, **kwargs: Any) -> Any:
            if given.update_scaler:
                return method(*args, **kwargs)
            given.update_slice()
            given.update_scaler = True
            try:
                return method(*args, **kwargs)
            finally:
                given.update_scaler = False

        patches.wrap(given, "step", step)
