"""Fleet's sharding stage 1, under which a rank updates only its own shard of the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from paddle_ext._paddle import fleet, gradients, modes, views
from paddle_ext._paddle.modes import Tensor

PIPELINE = PipelineLayer
STAGE_1 = (DygraphShardingOptimizer, DygraphShardingOptimizerV2)
_OPTIONS_OF_LATER_RELEASES = ("param_allgather_fuse_mb", "gin_overlap")


def check(is_compressed: bool) -> None:
    """Raises if a sharded job can't be compressed. The argument is about the sharding's traffic."""
    if not fleet.is_sharded():
        return
    if not is_compressed and len(fleet.data_parallel_ranks()) == 1:
        raise NotImplementedError(
            f"sharding_degree={fleet.sharding_group().nranks} stays inside a node, and "
            "dp_degree=1, so no gradient crosses between the nodes and nothing is left to compress."
        )
    configs = fleet.hybrid_configs()["sharding_configs"]
    for option in ("tensor_fusion", "comm_overlap"):
        if getattr(configs, option) and not configs.split_param:
            raise NotImplementedError(
                f"Sharding's {option}=True joins tensors, whose shapes compression needs. Set "
                f"{option}=False, or split_param=True."
            )
    for option in _OPTIONS_OF_LATER_RELEASES if is_compressed else ():
        if getattr(configs, option, 0) > 0:
            raise NotImplementedError(
                f"Sharding's {option}={getattr(configs, option)} sends the weights itself, which "
                "compression can't replace. Turn it off."
            )
    if is_compressed and fleet.hybrid_configs()["pp_configs"].sharding_comm_overlap:
        raise NotImplementedError(
            "The pipeline's sharding_comm_overlap=True reduces the gradients itself, which "
            "compression can't replace. Set sharding_comm_overlap=False."
        )


def refuse_unknown(optimizer: Any) -> NoReturn:
    raise NotImplementedError(
        f"The job has sharding_degree={fleet.sharding_group().nranks}, but "
        f"{type(optimizer).__name__} is not sharded by Fleet's own stage 1, the only kind that "
        "compression can replace. Use fleet.distributed_optimizer, or --sharding stage1."
    )


def stage_1_of(wrapper: Any) -> Any:
    """The stage 1 optimizer among an optimizer's wrappers, or None."""
    while wrapper is not None and not isinstance(wrapper, STAGE_1):
        if type(wrapper).__name__.endswith("ShardingOptimizer"):
            refuse_unknown(wrapper)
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


def tied_across_stages(models: Iterable[Any]) -> set[int]:
    """The ids of the weights of which another pipeline stage has a copy. Paddle's own mark,
    `is_firstly_shared`, is missing in some releases, and in others is set even with one stage."""
    tied: set[int] = set()
    for layer in (one for model in models for one in model.sublayers(include_self=True)):
        for tie in layer.shared_comm.values() if isinstance(layer, PipelineLayer) else ():
            tied.update(id(getattr(tie["layer"], name)) for name in tie["weight_attr"])
    return tied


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


@dataclass(frozen=True, eq=False)
class Part:
    """A part is consecutive elements of a parameter, with one owner, that travel as a tensor."""

    whole: Tensor
    start: int
    shape: tuple[int, ...]
    # Of the sharding group.
    owner: int = 0

    def weights(self) -> Tensor:
        """The view is new each time, since a script may give a parameter other memory."""
        return views.elements(self.whole, self.start, self.shape)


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
        return [Part(whole, start, shape) for start, shape in ranges]

    def gradients(self, slices: list[Tensor]) -> dict[Part, Tensor]:
        """Returns a view for each part of those slices that have a gradient."""
        found: dict[Part, Tensor] = {}
        for one, grad in zip(slices, gradients.of(slices), strict=True):
            if grad is not None:
                parts = self.parts()[one.name]
                found |= {x: views.elements(grad, x.start - parts[0].start, x.shape) for x in parts}
        return found
