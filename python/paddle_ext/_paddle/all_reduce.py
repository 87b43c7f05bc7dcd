"""Stands in at the places where Paddle all-reduces data-parallel gradients.

Paddle has no hook for that, and a wrapper leaves no mark on what it wraps. So while any client is
registered, a few of Paddle's functions are wrapped. They leave other parameters alone.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import paddle
import paddle.distributed as dist
from paddle.base import framework
from paddle.distributed.fleet.utils import hybrid_parallel_util

from paddle_ext._paddle import fleet, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches


class Client(Protocol):
    # The ids of the parameters that it averages, and the ranks that it averages them over.
    param_ids: Collection[int]
    ranks: list[int]

    def after_backward(self, synced: bool | None, loss_scale: float) -> None:
        """`synced` is True where DataParallel would all-reduce now, and False under `no_sync`."""

    def all_reduce(self, param_ids: Collection[int], loss_scale: float) -> None:
        """Fleet or a training suite asks for these parameters' gradients to be averaged."""

    def average_densely(self, params: list[Tensor]) -> None:
        """The parameters of a DataParallel model that no client has."""


_clients: list[Client] = []
_patches = Patches()


class _Backward:
    """What is known about the coming backward pass."""

    # Recomputation runs backward passes inside the outer one.
    depth = 0
    # The DataParallel models that have run, by id, and whether they are to all-reduce.
    models: dict[int, tuple[Any, bool]] = {}  # noqa: RUF012 - one for the process
    scaler: Callable[[], Any] | None = None


_params_of: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def standing_in(client: Client) -> Iterator[None]:
    if not _clients:
        _patches.wrap(paddle.DataParallel, "forward", _forward)
        _patches.wrap(paddle.Tensor, "backward", _backward)
        _patches.wrap(paddle.autograd, "backward", _backward)
        _patches.wrap(paddle.amp.AmpScaler, "scale", _scale)
        # Callers bind `fused_allreduce_gradients` at import, but it looks this up at each call.
        _patches.wrap(hybrid_parallel_util, "fused_allreduce_gradients_with_group", _fused)
        for sharder in fleet.SHARDERS:
            _patches.wrap(sharder, "__init__", _shard)
    _clients.append(client)
    try:
        yield
    finally:
        _clients.remove(client)
        if not _clients:
            _patches.remove()
            _Backward.models, _Backward.scaler = {}, None


def is_averaged(param: Tensor) -> bool:
    return any(id(param) in client.param_ids for client in _clients)


def _clients_of(model: Any) -> list[Client]:
    if model not in _params_of:
        _params_of[model] = {id(param): param for param in model.parameters()}
    own = _params_of[model].keys()
    return [client for client in _clients if not own.isdisjoint(client.param_ids)]


@modes.untraced
def _expect_backward(model: Any) -> bool:
    """Returns whether any client stands in for the model's reducer."""
    clients = _clients_of(model)
    for client in clients:
        fleet.check_same_group(model, client.ranks)
    if clients and framework._dygraph_tracer()._has_grad:
        _, synced = _Backward.models.get(id(model), (model, False))
        _Backward.models[id(model)] = model, synced or model.grad_need_sync
    return bool(clients)


def _forward(forward: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    # The reducer does nothing unless DataParallel's own forward has prepared it.
    if _expect_backward(model):
        return model._layers(*args, **kwargs)
    return forward(model, *args, **kwargs)


@modes.untraced
def _backward(backward: Any, *args: Any, **kwargs: Any) -> Any:
    _Backward.depth += 1
    try:
        result = backward(*args, **kwargs)
    finally:
        _Backward.depth -= 1
    if _Backward.depth or not modes.is_dynamic():
        return result
    models, _Backward.models = _Backward.models.values(), {}
    for client in _clients:
        syncs = [synced for model, synced in models if client in _clients_of(model)]
        client.after_backward(any(syncs) if syncs else None, _loss_scale())
    for model, synced in models:
        params = (p for p in _params_of[model].values() if not p.stop_gradient)
        others = [p for p in params if not (is_averaged(p) or fleet.is_local(p))]
        for client in _clients_of(model)[:1] if synced and others else ():
            client.average_densely(others)
    return result


def _scale(scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    _Backward.scaler = weakref.ref(scaler)
    return scale(scaler, *args, **kwargs)


def _loss_scale() -> float:
    scaler = _Backward.scaler and _Backward.scaler()
    return float(scaler._scale.item()) if scaler and scaler._enable else 1.0


def _fused(
    fused: Any, parameter_list: Any, group: Any, bucket_size: int = 2**27, scale: Any = None
) -> None:
    params = list(parameter_list)
    ranks = list(group.ranks if group else range(dist.get_world_size()))
    # Sequence parallelism calls it too, for a sum over another group.
    for client in _clients if scale in (None, 1 / len(ranks)) else ():
        ours = {id(param) for param in params if id(param) in client.param_ids}
        if ours and client.ranks == ranks:
            # Fleet's hybrid optimizer calls it after the scaler has unscaled the gradients.
            client.all_reduce(ours, 1.0 if len(ranks) < dist.get_world_size() else _loss_scale())
            params = [param for param in params if id(param) not in ours]
    fused(params, group, bucket_size, scale)


def _shard(init: Any, sharder: Any, *args: Any, **kwargs: Any) -> None:
    for argument in (*args, *kwargs.values()):
        if any(map(is_averaged, getattr(argument, "_parameter_list", None) or ())):
            fleet.refuse("group_sharded_parallel")
    init(sharder, *args, **kwargs)
