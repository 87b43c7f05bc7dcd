"""Fits the exchange into DataParallel and Fleet jobs, which would average the gradients too."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from paddle_ext._paddle import modes

SHARDERS = (GroupShardedOptimizerStage2, GroupShardedStage3)
_WRAPPERS = (paddle.DataParallel, HybridParallelOptimizer, *SHARDERS)


def topology() -> Any:
    """None outside a Fleet job."""
    return getattr(fleet.fleet, "_hcg", None)


def hybrid_configs() -> Any:
    return fleet.fleet._user_defined_strategy.hybrid_configs


def is_sharded() -> bool:
    return topology() is not None and topology().get_sharding_parallel_world_size() > 1


def splits_params() -> bool:
    return is_sharded() and bool(hybrid_configs()["sharding_configs"].split_param)


def data_parallel_group() -> Any:
    """Fleet's data-parallel group, or None outside a Fleet job."""
    if topology() is None:
        return None
    if (degree := topology().get_sep_parallel_world_size()) > 1:
        raise NotImplementedError(
            f"Fleet's sep_degree={degree} sums the gradients over its own group, which "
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


def network_of(model: Any) -> paddle.nn.Layer:
    network = model.network if isinstance(model, paddle.Model) else model
    if not isinstance(network, paddle.nn.Layer):
        raise TypeError(f"model must be a Layer or a paddle.Model, but is {type(model)}.")
    return network


def check_same_group(model: paddle.DataParallel, ranks: list[int]) -> None:
    if model.group is not None and list(model.group.ranks) != ranks:
        raise ValueError(
            f"The model averages over the ranks {model.group.ranks}, but the optimizer's "
            f"group is {ranks}: pass both the same group."
        )


class Wrappers:
    """For `take_over`: the wrappers that would all-reduce a compressed optimizer's gradients."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        # Held, because DataParallel's hooks outlive a dropped wrapper and then crash.
        self._taken_over: list[Any] = []
        self._hooks: list[Any] = []
        self._warned = False

    def take_over(self, network: paddle.nn.Layer, connect: Callable[[], Any]) -> list[int] | None:
        """`connect` gives the exchange's peers. Returns their ranks, if it has stopped anything."""
        if not modes.is_dynamic():
            return None
        ranks = connect().replica_ranks
        ours = set(map(id, self._optimizer._groups.listed()))
        trainable = [param for param in network.parameters() if not param.stop_gradient]
        others = [p.name for p in trainable if id(p) not in ours and not is_local(p)]
        if others and ours.isdisjoint(map(id, trainable)):
            raise ValueError(
                f"model ({type(network).__name__}) has none of this optimizer's parameters."
            )
        if ranks is None:
            return None
        if others:
            warnings.warn(
                f"{len(others)} of the model's parameters ({others[0]}, ...) are not this "
                "optimizer's. Their gradients are no longer averaged, unless another compressed "
                "optimizer has them.",
                stacklevel=3,
            )
        self._stop(ranks)
        self._taken_over.append(network)
        # Fleet may wrap the optimizer later, and would all-reduce before its first step.
        for param in trainable[:1]:
            self._hooks.append(param.register_hook(lambda _: self._stop(ranks)))
        return ranks

    def review(self, connect: Callable[[], Any]) -> None:
        """Called at the first step, when every wrapper exists."""
        ranks = connect().replica_ranks if modes.is_dynamic() else None
        while self._hooks:
            self._hooks.pop().remove()
        if ranks and self._taken_over:
            self._stop(ranks)
        elif ranks and (wrappers := self._averaging()) and not self._warned:
            self._warned = True
            warnings.warn(
                f"{type(wrappers[0]).__name__} still all-reduces the dense gradients, so "
                f"{type(self._optimizer).__name__} saves no traffic. "
                "Call optimizer.take_over(model).",
                stacklevel=2,
            )

    def _stop(self, ranks: list[int]) -> None:
        wrappers = self._averaging()
        models = [wrapper for wrapper in wrappers if isinstance(wrapper, paddle.DataParallel)]
        for model in models:
            check_same_group(model, ranks)
        for wrapper in wrappers:
            setattr(wrapper, "grad_need_sync" if wrapper in models else "_dp_enable", False)
        self._taken_over += wrappers

    def _averaging(self) -> list[Any]:
        """Wrappers leave no mark on what they wrap, so they are looked for among live objects."""
        ours = set(map(id, self._optimizer._groups.listed()))
        found = []
        for candidate in gc.get_objects():
            if not issubclass(type(candidate), _WRAPPERS):
                continue
            if isinstance(candidate, paddle.DataParallel):
                if candidate.grad_need_sync and ours & set(map(id, candidate.parameters())):
                    found.append(candidate)
            elif _innermost(candidate) is self._optimizer:
                if isinstance(candidate, SHARDERS):
                    refuse_stages_2_and_3()
                if candidate._dp_enable:
                    found.append(candidate)
        return found


def _innermost(wrapper: Any) -> Any:
    while inner := vars(wrapper).get("_inner_opt") or vars(wrapper).get("_optim"):
        wrapper = inner
    return wrapper


def refuse_stages_2_and_3() -> None:
    raise NotImplementedError(
        "Sharding stages 2 and 3 (group_sharded_parallel) reduce the gradients themselves, which "
        "compression can't replace. Use stage 1: Fleet's sharding_degree, or --sharding stage1."
    )
