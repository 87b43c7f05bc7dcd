"""Fits the exchange into DataParallel and Fleet jobs, which would average the gradients too."""

from __future__ import annotations

import gc
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

_SHARDERS = (GroupShardedOptimizerStage2, GroupShardedStage3)
_WRAPPERS = (paddle.DataParallel, HybridParallelOptimizer, *_SHARDERS)


def data_parallel_group() -> Any:
    """Fleet's data-parallel group, or None outside a Fleet job."""
    topology = getattr(fleet.fleet, "_hcg", None)
    if topology is None:
        return None
    pipeline = fleet.fleet._user_defined_strategy.hybrid_configs["pp_configs"]
    for option, value, plain in (
        ("sharding_degree", topology.get_sharding_parallel_world_size(), 1),
        ("sep_degree", topology.get_sep_parallel_world_size(), 1),
        ("dp_comm_overlap", pipeline.dp_comm_overlap, False),
    ):
        if value != plain:
            _refuse(f"Fleet's {option}={value}")
    return topology.get_data_parallel_group()


def averaging_wrappers(optimizer: Any, params: list[Any]) -> list[Any]:
    """The wrappers that still all-reduce this optimizer's gradients.

    They leave no mark on what they wrap, so they are looked for among the live objects.
    """
    ours = set(map(id, params))
    found = []
    for candidate in gc.get_objects():
        if not issubclass(type(candidate), _WRAPPERS):
            continue
        if isinstance(candidate, paddle.DataParallel):
            if candidate.grad_need_sync and not ours.isdisjoint(map(id, candidate.parameters())):
                found.append(candidate)
        elif _innermost(candidate) is optimizer:
            if isinstance(candidate, _SHARDERS):
                _refuse("group_sharded_parallel")
            if candidate._dp_enable:
                found.append(candidate)
    return found


def stop_averaging(wrappers: list[Any], ranks: list[int]) -> None:
    models = [wrapper for wrapper in wrappers if isinstance(wrapper, paddle.DataParallel)]
    for model in models:
        if model.group is not None and list(model.group.ranks) != ranks:
            raise ValueError(
                f"The model averages over the ranks {model.group.ranks}, but the optimizer's group "
                f"is {ranks}: pass both the same group."
            )
    for wrapper in wrappers:
        setattr(wrapper, "grad_need_sync" if wrapper in models else "_dp_enable", False)


def _innermost(wrapper: Any) -> Any:
    while inner := vars(wrapper).get("_inner_opt") or vars(wrapper).get("_optim"):
        wrapper = inner
    return wrapper


def _refuse(feature: str) -> None:
    raise NotImplementedError(
        f"{feature} reduces the gradients itself, so it can't be used with a compressed optimizer."
    )
