"""Fleet's sharding stage 1, under which a rank updates only its own shard of the model."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)

from paddle_ext._paddle import fleet, gradients, modes, views
from paddle_ext._paddle.modes import Tensor

STAGE_1 = (DygraphShardingOptimizer, DygraphShardingOptimizerV2)


def check() -> None:
    """Raises if a sharded job has no all-reduce that can be compressed."""
    topology = fleet.topology()
    if topology is None or (degree := topology.get_sharding_parallel_world_size()) == 1:
        return
    node_size = int(os.environ.get("PADDLE_LOCAL_SIZE", topology.nranks))
    if topology.get_data_parallel_world_size() == 1:
        model_size = topology.nranks // degree
        inside = max(1, node_size // model_size) if node_size < topology.nranks else 1
        raise NotImplementedError(
            f"sharding_degree={degree} and dp_degree=1 leave no all-reduce to compress. On "
            f"{-(-topology.nranks // node_size)} node(s) of {node_size} rank(s), set "
            f"sharding_degree={inside} and dp_degree={degree // inside}. In PaddleFormers that is "
            f"--sharding_parallel_size {inside}, and in PaddleNLP --sharding_parallel_degree "
            f"{inside}."
        )
    configs = fleet.hybrid_configs()["sharding_configs"]
    for option in ("tensor_fusion", "comm_overlap"):
        if getattr(configs, option) and not configs.split_param:
            raise NotImplementedError(
                f"Sharding's {option}=True joins tensors, whose shapes compression needs. Set "
                f"{option}=False, or split_param=True."
            )
    if len({rank // node_size for rank in topology.get_sharding_parallel_group().ranks}) > 1:
        warnings.warn(
            f"With sharding_degree={degree}, a sharding group spans several nodes, and its "
            "traffic between them is not compressed.",
            stacklevel=2,
        )


def stage_1_of(wrapper: Any) -> Any:
    """The stage 1 optimizer among an optimizer's wrappers, or None."""
    while wrapper is not None and not isinstance(wrapper, STAGE_1):
        wrapper = getattr(wrapper, "__dict__", {}).get("_inner_opt")
    return wrapper


def all_params(stage_1: Any) -> list[Tensor]:
    """With those that other ranks update."""
    return stage_1._parameter_list


def is_empty_slice(param: Tensor) -> bool:
    """`split_param` gives a slice its shape at the first step, and only on a rank that holds it."""
    return modes.is_dynamic() and not param._is_initialized() and fleet.splits_params()


def slices_of(stage_1: Any, columns_of: Callable[[Sequence[int]], int]) -> Slices | None:
    return Slices(stage_1, columns_of) if isinstance(stage_1, DygraphShardingOptimizerV2) else None


def is_tied_across_stages(param: Tensor) -> bool:
    return hasattr(param, "is_firstly_shared")


def cut(begin: int, end: int, columns: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The start and shape of a flat range's whole rows, and of what lies before and after them."""
    first = min(end, -(-begin // columns) * columns) if columns else end
    last = max(first, end // columns * columns) if columns else end
    if begin < first:
        yield begin, (first - begin,)
    if first < last:
        yield first, ((last - first) // columns, columns)
    if last < end:
        yield last, (end - last,)


@dataclass(frozen=True)
class Part:
    """Some elements of a slice, which the exchange treats as a parameter of their own."""

    # It has a shape and a type, but no memory.
    param: Tensor
    whole: Tensor
    # In the slice.
    start: int


class Slices:
    """With `split_param` the optimizer has flat, padded slices. Units need rows and columns."""

    def __init__(self, stage_1: Any, columns_of: Callable[[Sequence[int]], int]) -> None:
        self._stage_1, self._columns_of = stage_1, columns_of
        # By the parameter's name.
        self._parts: dict[str, list[Part]] | None = None

    def parts(self) -> dict[str, list[Part]]:
        """Empty while a pipeline has yet to hand over its buffers."""
        if self._parts is None and self._stage_1._comm_buffer_list:
            self._parts = {
                name: self._cut(view)
                for buffer in self._stage_1._comm_buffer_list
                for name, view in buffer._sharding_param_grad_view.items()
                if not fleet.is_local(view._param)
            }
        return self._parts or {}

    def _cut(self, view: Any) -> list[Part]:
        whole, begin = view._param, view._param_begin - view._index
        end = min(view._param_end - view._index, math.prod(whole.shape))
        ranges = cut(begin, end, self._columns_of(whole.shape)) if begin < end else ()
        return [
            Part(
                EagerParamBase(shape=shape, dtype=whole.dtype, name=whole.name),
                whole,
                start - begin,
            )
            for start, shape in ranges
        ]

    def lend_gradients(self, slices: list[Tensor]) -> list[Tensor]:
        """Gives the slices' parts views of their gradients, and returns those parts."""
        lent = []
        for one, grad in zip(slices, gradients.of(slices), strict=True):
            for part in self.parts()[one.name] if grad is not None else ():
                shape = list(part.param.shape)
                part.param.main_grad = views.elements(grad, part.start, shape)
                lent.append(part.param)
        return lent
