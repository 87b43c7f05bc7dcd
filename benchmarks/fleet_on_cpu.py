"""What Fleet's jobs lack on CPU ranks."""

import contextlib
import functools
import socket
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import paddle
import paddle.distributed as dist
from paddle.distributed import collective, fleet
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
    group_sharded_storage,
)
from paddle.distributed.fleet.utils import mix_precision_utils, tensor_fusion_helper
from paddle.distributed.sharding import group_sharded

from paddle_ext import _library
from paddle_ext._paddle import views
from paddle_ext.distributed._comm.addresses import own_address
from paddle_ext.distributed._comm.gloo import GlooChannel
from paddle_ext.distributed._comm.watchdog import TIMEOUT_SECONDS

_PIECE = 2**19


@functools.cache
def use_a_store_for_each_group() -> None:
    """On Gloo, Paddle's groups read each other's addresses from the one store that they share."""
    kept, make_group = [], collective._new_process_group_impl

    def with_own_store(
        backend: str, store: Any, rank: int, size: int, name: str, *args: Any, **options: Any
    ) -> Any:
        if size < dist.get_world_size() or options.get("group_id"):
            key, host = f"address of {name}", own_address()
            if rank == 0:
                with socket.create_server((host, 0)) as probe:
                    port = probe.getsockname()[1]
                kept.append(paddle.base.core.TCPStore(host, port, True, 1, 60))
                store.set(key, f"{host}:{port}")
            else:
                host, port = store.get(key).decode().split(":")
                kept.append(paddle.base.core.TCPStore(host, int(port), False, 1, 60))
            store = kept[-1]
        return make_group(backend, store, rank, size, name, *args, **options)

    collective._new_process_group_impl = with_own_store


def join(**degrees: Any) -> Any:
    """Returns the topology."""
    use_a_store_for_each_group()
    # Otherwise Fleet keeps its first groups.
    fleet.base.topology._HYBRID_PARALLEL_GROUP = None
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = degrees | {"pp_configs": {"use_batch_p2p_comm": False}}
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 4}
    dist.ParallelEnv.device_id = 0
    fleet.init(is_collective=True, strategy=strategy)
    return fleet.get_hybrid_communicate_group()


def shard_over_all() -> None:
    group = join(dp_degree=1, sharding_degree=dist.get_world_size()).get_sharding_parallel_group()
    _library.set_gloo_timeout(group.id, TIMEOUT_SECONDS)


def shard_with_experts(ep_degree: int) -> None:
    """It has PaddleFormers' order of the axes, so a group of experts is consecutive ranks."""
    size = dist.get_world_size()
    order = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
    degrees = {"ep_degree": ep_degree, "moe_sharding_degree": size // ep_degree}
    topology = join(dp_degree=1, sharding_degree=size, order=order, **degrees)
    _library.set_gloo_timeout(topology.get_sharding_parallel_group().id, TIMEOUT_SECONDS)


def expert_group() -> Any:
    """Returns the ranks that have different experts, or None without `ep_degree`."""
    topology: Any = getattr(fleet.fleet, "_hcg", None)
    return topology.get_expert_parallel_group() if hasattr(topology, "_ep_degree") else None


def as_expert(param: Any) -> Any:
    """Marks it as PaddleFormers does under `ep_degree`."""
    if expert_group():
        owners = fleet.get_hybrid_communicate_group().get_moe_sharding_parallel_group()
        param.color = {"color": "moe_expert", "group": owners}
        param.no_sync = param.expert = param.is_moe_param = True
    return param


def configure(part: str, **options: Any) -> None:
    for name, setting in options.items():
        setattr(fleet.fleet._user_defined_strategy.hybrid_configs[part], name, setting)


def _reduce_scatter(out: Any, whole: Any, op: Any, group: Any, sync_op: bool) -> Any:
    """Like NCCL's, it sends each element once, and takes little memory."""
    if group.nranks == 1:
        return SimpleNamespace(wait=lambda: None)
    size, channel = int(out.size), GlooChannel(group)
    for start in range(0, size, _PIECE):
        shape = [min(_PIECE, size - start)]
        pieces = [views.elements(whole, rank * size + start, shape) for rank in range(group.nranks)]
        received = channel.all_to_all(paddle.concat(pieces))()
        parts = [views.elements(received, rank * shape[0], shape) for rank in range(group.nranks)]
        paddle.assign(functools.reduce(paddle.add, parts), views.elements(out, start, shape))
    return SimpleNamespace(wait=lambda: None)


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Fleet's flat buffers know no CPU, and Gloo has no reduce-scatter."""
    with (
        mock.patch.object(tensor_fusion_helper, "get_current_device_type", lambda: "cpu"),
        mock.patch.dict(tensor_fusion_helper.alignment, cpu=256),
        mock.patch.object(dist, "reduce_scatter", _reduce_scatter),
    ):
        yield


@contextlib.contextmanager
def split_params(model: Any, optimizer: Any) -> Iterator[Any]:
    """The optimizer as PaddleFormers shards it by default."""
    configure("sharding_configs", split_param=True)
    mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
    with as_on_a_gpu():
        yield fleet.distributed_optimizer(mix_precision_utils.MixPrecisionOptimizer(optimizer))


class _Changed:
    """It is a module with other values for some names, as only one of its users sees it."""

    def __init__(self, module: Any, **values: Any) -> None:
        vars(self).update(values, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextlib.contextmanager
def stages_2_and_3_as_on_a_gpu() -> Iterator[None]:
    """They assert a GPU, parse its number, and copy their buffers to it and from it."""

    class Cpu(str):
        def split(self, *_: Any) -> list[str]:
            return ["cpu", "0"]

    core = _Changed(paddle.base.core, is_compiled_with_cuda=lambda: True)
    devices = _Changed(paddle.device, get_all_custom_device_type=lambda: ["cpu"])
    with (
        mock.patch.object(group_sharded, "paddle", _Changed(paddle, device=devices)),
        mock.patch.object(group_sharded_optimizer_stage2, "core", core),
        mock.patch.object(group_sharded_stage3, "core", core),
        mock.patch.object(group_sharded_storage, "cvt_to_device", lambda tensor, _: tensor),
        mock.patch.object(paddle, "get_device", lambda: Cpu("cpu")),
        mock.patch.object(paddle.Tensor, "cpu", paddle.Tensor.clone),
        mock.patch.object(paddle.Tensor, "cuda", lambda tensor, _: tensor),
    ):
        yield


class InBfloat16(paddle.nn.Layer):
    """Stores a model's weights in bfloat16. A CPU computes in float32."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.to(dtype="bfloat16")

    def forward(self, inputs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for layer in self.model.sublayers(include_self=True):
                own = layer._parameters.items()
                wide = {name: x.astype("float32") for name, x in own if x is not None}
                stack.enter_context(mock.patch.dict(layer._parameters, wide))
            return self.model(inputs)
