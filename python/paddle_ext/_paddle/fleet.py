"""Fits the exchange into DataParallel and Fleet jobs, which would average the gradients too."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import filterfalse, repeat
from typing import Any, NoReturn

import paddle
from paddle.distributed import fleet
from paddle.distributed.auto_parallel.api import _ShardOptimizer
from paddle.distributed.fleet.base.topology import HybridCommunicateGroup
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase


def topology() -> Any:
    """None outside a Fleet job in dynamic mode. A static job has only a table of groups."""
    found = getattr(fleet.fleet, "_hcg", None)
    return found if isinstance(found, HybridCommunicateGroup) else None


def hybrid_configs() -> Any:
    return fleet.fleet._user_defined_strategy.hybrid_configs


def is_data_parallel() -> bool:
    """Whether the job is nothing else."""
    return len(data_parallel_ranks()) == paddle.distributed.get_world_size()


def is_sharded() -> bool:
    return topology() is not None and topology().get_sharding_parallel_world_size() > 1


def sharding_group() -> Any:
    return topology().get_sharding_parallel_group()


def replica_ranks() -> list[int]:
    """Returns the ranks that data parallelism and sharding together give these parameters."""
    data, groups = set(data_parallel_ranks()), topology().topology().get_comm_list("sharding")
    return sorted(rank for ranks in groups if data & set(ranks) for rank in ranks)


def splits_params() -> bool:
    return is_sharded() and bool(hybrid_configs()["sharding_configs"].split_param)


def data_parallel_group() -> Any:
    """Fleet's data-parallel group, or None outside a Fleet job."""
    if topology() is None:
        return None
    if (degree := topology().get_sep_parallel_world_size()) > 1:
        raise NotImplementedError(
            f"Fleet's sep_degree={degree} (sep_parallel_size in PaddleFormers, sep_parallel_degree "
            "or context_parallel_degree in PaddleNLP) sums the gradients over its own group, which "
            "compression can't replace. Set sep_degree=1."
        )
    return topology().get_data_parallel_group()


def data_parallel_ranks() -> list[int]:
    """The ranks that hold the same parameters as this one, unless a job says otherwise."""
    return ranks_of(topology() and topology().get_data_parallel_group())


def ranks_of(group: Any) -> list[int]:
    return list(group.ranks if group else range(paddle.distributed.get_world_size()))


def refuse_what_needs_compress() -> None:
    """For the compressed optimizers, which exchange gradients only inside their own step."""
    if topology() is None:
        _refuse_split_programs()
        return
    for option, value, plain in (
        ("sharding_degree", topology().get_sharding_parallel_world_size(), 1),
        ("dp_comm_overlap", hybrid_configs()["pp_configs"].dp_comm_overlap, False),
    ):
        if value != plain:
            raise NotImplementedError(
                f"The compressed optimizers don't work with Fleet's {option}={value}. Use "
                "paddle_ext.distributed.compress with a stock optimizer."
            )


def _refuse_split_programs() -> None:
    """The ranks of such a static job hold different parameters, and Fleet doesn't say which."""
    strategy = fleet.fleet._user_defined_strategy if hasattr(fleet.fleet, "_hcg") else None
    for option in ("tensor_parallel", "pipeline", "sharding"):
        if getattr(strategy, option, False):
            raise NotImplementedError(
                f"The compressed optimizers don't work with Fleet's {option}=True in a static "
                "program. Use dynamic mode, with Fleet's hybrid_configs."
            )


def batch_group() -> Any:
    """In a Fleet job that splits the model, the ranks that hold this part of it. Else None."""
    if (job := topology()) is None:
        return None
    data, sharding = job.get_data_parallel_group(), job.get_sharding_parallel_group()
    if data.nranks * sharding.nranks == job.nranks:
        return None
    if data.nranks > 1 and sharding.nranks > 1:
        raise ValueError(
            f"group is None, but Fleet has no group that spans both dp_degree={data.nranks} and "
            f"sharding_degree={sharding.nranks}: pass one."
        )
    return sharding if sharding.nranks > 1 else data


def is_local(param: Any) -> bool:
    """An expert of a mixture, which each rank has its own of."""
    return bool(getattr(param, "no_sync", False))


def without_local(params: Sequence[Any]) -> list[Any]:
    has_any = any(map(getattr, params, repeat("no_sync"), repeat(False)))
    return list(filterfalse(is_local, params) if has_any else params)


def network_of(model: Any) -> paddle.nn.Layer:
    network = model.network if isinstance(model, paddle.Model) else model
    if not isinstance(network, paddle.nn.Layer):
        raise TypeError(f"model must be a Layer or a paddle.Model, but is {type(model)}.")
    return network


def data_parallel_layers(network: paddle.nn.Layer) -> list[paddle.DataParallel]:
    layers = network.sublayers(include_self=True)
    return [layer for layer in layers if isinstance(layer, paddle.DataParallel)]


def averaged_ids(network: paddle.nn.Layer) -> set[int]:
    """Returns the ids of the parameters inside DataParallel, or of all if there is no wrapper."""
    layers = data_parallel_layers(network) or [network]
    return {id(param) for layer in layers for param in layer.parameters()}


def unwrapped(network: paddle.nn.Layer) -> paddle.nn.Layer:
    while isinstance(network, paddle.DataParallel | MetaParallelBase):
        network = network._layers
    return network


def own_clip(clip: Any) -> Any:
    """Without Fleet's wrappers, which sum a norm over other ranks."""
    return own_clip(clip._clip) if hasattr(clip, "_clip") else clip


def check_same_group(model: paddle.DataParallel, ranks: list[int]) -> None:
    if model.group is not None and list(model.group.ranks) != ranks:
        raise ValueError(
            f"The model averages over the ranks {model.group.ranks}, but the optimizer's "
            f"group is {ranks}: pass both the same group."
        )


def is_auto_parallel(optimizer: Any) -> bool:
    return isinstance(optimizer, _ShardOptimizer)


def refuse_auto_parallel() -> NoReturn:
    raise NotImplementedError(
        "Auto-parallel averages the gradients itself, which compression can't replace. Use "
        "DataParallel or Fleet: in the Trainers, --enable_auto_parallel false."
    )
