"""Reads Fleet's sharding stage 1, under which a rank updates only its own shard of the model.

It has two forms, which Muon's sharder has side by side. A *whole* parameter has one owner. With
`split_param`, parameters are packed into a *buffer*, of which each rank owns an equal run.
"""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import paddle
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from paddle_ext._paddle import fleet, modes, wrapped
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.parts import OwnParts, Range

PIPELINE = PipelineLayer
# What the Trainers call the options that are refused without `split_param`.
_SPELLINGS = {"tensor_fusion": "stage1_tensor_fusion", "comm_overlap": "stage1_overlap"}
_OPTIONS_OF_LATER_RELEASES = ("param_allgather_fuse_mb", "gin_overlap")


def check(is_compressed: bool) -> None:
    """Raises if a sharded job can't be compressed. The argument is about the sharding's traffic."""
    if not fleet.is_sharded():
        return
    if not is_compressed and len(fleet.data_parallel_ranks()) == 1:
        raise NotImplementedError(
            f"sharding_degree={fleet.sharding_group().nranks} (sharding_parallel_size in "
            "PaddleFormers) stays inside a node, and dp_degree=1, so no gradient crosses between "
            "the nodes and nothing is left to compress."
        )
    configs = fleet.hybrid_configs()["sharding_configs"]
    for option, spelling in _SPELLINGS.items():
        if getattr(configs, option) and not configs.split_param:
            raise NotImplementedError(
                f"Sharding's {option}=True ({spelling} in PaddleFormers, enable_{spelling} in "
                f"PaddleNLP) joins tensors, whose shapes compression needs. Set {option}=False, or "
                "split_param=True."
            )
    for option in _OPTIONS_OF_LATER_RELEASES if is_compressed else ():
        if getattr(configs, option, 0) > 0:
            raise NotImplementedError(
                f"Sharding's {option}={getattr(configs, option)} sends the weights itself, which "
                "compression can't replace. Turn it off."
            )


def refuse_unknown(optimizer: Any) -> NoReturn:
    raise NotImplementedError(
        f"The job has sharding_degree={fleet.sharding_group().nranks}, but "
        f"{type(optimizer).__name__} is not sharded in a way that compression knows. Use "
        "fleet.distributed_optimizer, or --sharding stage1."
    )


def _classes() -> tuple[type, ...]:
    classes = DygraphShardingOptimizer, DygraphShardingOptimizerV2
    return (*classes, pkgutil.resolve_name(wrapped.MUON)) if wrapped.has_muon() else classes


def is_stock(stage_1: Any) -> bool:
    """A subclass, or a registered backend, may communicate in ways of its own."""
    return type(stage_1) in _classes() and vars(stage_1).get("_grad_comm_backend") is None


def stage_1_of(wrapper: Any) -> Any:
    """Returns the stage 1 optimizer among an optimizer's wrappers, or None."""
    while wrapper is not None and not isinstance(wrapper, _classes()):
        if "ShardingOptimizer" in type(wrapper).__name__:
            refuse_unknown(wrapper)
        wrapper = getattr(wrapper, "__dict__", {}).get("_inner_opt")
    return wrapper


def all_params(stage_1: Any) -> list[Tensor]:
    """They include those that other ranks update."""
    return stage_1._parameter_list


def is_empty_slice(param: Tensor) -> bool:
    """`split_param` gives a slice its shape at the first step, and only on a rank that holds it."""
    return modes.is_dynamic() and not param._is_initialized() and fleet.splits_params()


def pipeline_overlaps() -> bool:
    """The pipeline then reduces the gradients, in buffers that it makes at its first batch."""
    return bool(fleet.hybrid_configs()["pp_configs"].sharding_comm_overlap)


def overlaps() -> bool:
    """Says whether the dense job would reduce the gradients during the backward pass."""
    return pipeline_overlaps() or bool(fleet.hybrid_configs()["sharding_configs"].comm_overlap)


def buffers(stage_1: Any) -> list[Any]:
    return vars(stage_1).get("_comm_buffer_list", [])


def wholes(stage_1: Any) -> Iterator[Range]:
    """Yields each parameter that has one owner."""
    if isinstance(stage_1, DygraphShardingOptimizer):
        group = fleet.sharding_group()
        for param in stage_1._parameter_list:
            yield Range(param, 0, math.prod(param.shape), stage_1._param2rank[param.name], group)
    for color, params in vars(stage_1).get("_params_2d_by_color", {}).items():
        owners = stage_1._param2rank_2d_by_color[color]
        group = stage_1._color_to_group_info[color]["group"]
        for param in params:
            yield Range(param, 0, math.prod(param.shape), owners[param.name], group)


def runs(buffer: Any) -> Iterator[Range]:
    """Yields the range that each owner has of each of the buffer's parameters."""
    group = buffer._comm_group
    run = int(buffer.buffer_size) // group.nranks
    for view in buffer._sharding_param_grad_view.values():
        first, numel = int(view._index), math.prod(view._param.shape)
        for owner in range(first // run, -(-(first + numel) // run)):
            begin = owner * run - first
            yield Range(view._param, max(begin, 0), min(begin + run, numel), owner, group)


def ranges(stage_1: Any) -> Iterator[Range]:
    yield from wholes(stage_1)
    for buffer in buffers(stage_1):
        yield from runs(buffer)


def own_parts(stage_1: Any) -> OwnParts | None:
    """It is None where the optimizer has only whole parameters."""

    def find_ranges() -> Iterator[tuple[str, Range]]:
        # A slice may hold nothing but padding.
        for buffer in buffers(stage_1):
            yield from ((param.name, Range(param, 0, 0)) for param in buffer.params)
        for one in ranges(stage_1):
            if one.owner == one.group.rank and not fleet.is_local(one.whole):
                yield one.whole.name, Range(one.whole, one.begin, one.end)

    return None if isinstance(stage_1, DygraphShardingOptimizer) else OwnParts(find_ranges)


class Tie(NamedTuple):
    """The pipeline stages on these ranks each have a copy of the weight."""

    param: Tensor
    ranks: list[int]


def tied_across_stages(models: Iterable[Any]) -> dict[int, Tie]:
    """Returns them by their weights' ids. Paddle's own mark, `is_firstly_shared`, is missing in
    some releases, and in others is set even with one stage."""
    layers = (one for model in models for one in model.sublayers(include_self=True))
    pipelines = [layer for layer in layers if isinstance(layer, PipelineLayer)]
    return {id(tie.param): tie for pipeline in pipelines for tie in _ties(pipeline)}


def _ties(pipeline: Any) -> Iterator[Tie]:
    for tie in pipeline.shared_comm.values():
        for name in tie["weight_attr"]:
            found = getattr(tie["layer"], name)
            # PaddleFleet may tie a whole layer, by a property that gives its named parameters.
            params = [found] if isinstance(found, paddle.Tensor) else dict(found).values()
            yield from (Tie(param, list(tie["group"].ranks)) for param in params)
    # It ties the embedding of its multi-token prediction apart from the others.
    if group := getattr(pipeline, "_mtp_embed_global_group", None):
        yield Tie(pipeline._get_mtp_embed_primary_weight(), list(group.ranks))
