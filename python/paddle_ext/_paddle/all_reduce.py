"""Stands in at the places where Paddle all-reduces data-parallel gradients.

Paddle has no hook for that, and a wrapper leaves no mark on what it wraps. So while there is any
client or watcher, the functions in `wrapped.py` are wrapped. They leave other parameters alone.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence, Set
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import paddle
import paddle.distributed as dist
from paddle.base import framework
from paddle.distributed.fleet.utils import hybrid_parallel_util
from paddle.distributed.fleet.utils.tensor_fusion_helper import HOOK_ACTION

from paddle_ext import _interrupts
from paddle_ext._paddle import (
    any_optimizer,
    fleet,
    gradients,
    modes,
    reads,
    sparse_embeddings,
    wrapped,
)
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext._paddle.wrapped import When


class Backward(NamedTuple):
    """One backward pass."""

    # For each DataParallel model that it concerns: the parameters' ids, and whether it all-reduces.
    models: Sequence[tuple[Set[int], bool]]
    loss_scale: float

    @property
    def synced_ids(self) -> set[int]:
        return set().union(*(own for own, synced in self.models if synced))

    def syncs(self, param_ids: Iterable[int]) -> bool | None:
        """Whether any of these are all-reduced. False is for `no_sync`, and None for no model."""
        asked = set(param_ids)
        found = [synced for own, synced in self.models if not asked.isdisjoint(own)]
        return any(found) if found else None


class Client:
    """Averages some parameters' gradients in Paddle's place."""

    # The ids of those parameters.
    param_ids: Set[int]
    # Whether it needs `note_optimizer` to be called.
    follows_optimizers = False

    @property
    def ranks(self) -> list[int]:
        """Those that it averages over."""
        raise NotImplementedError

    def before_backward(self, backward: Backward) -> None:
        """With the models that the pass may reach."""

    def after_backward(self, backward: Backward) -> None:
        """With those that it has reached."""

    def leave_backward(self) -> None:
        """Ends every pass, also after an error, and must finish any collectives of that pass."""

    def all_reduce(self, param_ids: Set[int], loss_scale: float) -> None:
        """Fleet or a training suite asks for these parameters' gradients to be averaged."""

    def all_reduce_by_step(self, param_ids: Set[int]) -> None:
        """The same, where nothing looks at them before the step."""

    def average_densely(self, params: list[Tensor]) -> None:
        """The parameters of a DataParallel model that no client has."""

    def replaces(self, buffer: Any) -> bool:
        """Says whether it sends the gradients and the weights of this buffer of stage 1."""
        return False

    def count_dense(self, sent: int) -> None:
        """Fleet has sent this many bytes for parameters that no client has."""

    def guarded(self) -> list[Tensor]:
        """The parameters whose gradients a script must not all-reduce itself."""
        return []

    def note_stage_1(self, stage_1: Any) -> None:
        """Sharding stage 1 has wrapped some optimizer."""

    def note_optimizer(self, optimizer: Any, steps: bool) -> None:
        """Some optimizer has been made, or is about to step."""


class Watcher(Protocol):
    """Makes clients, for a script that makes none."""

    def guarded(self) -> list[Tensor]:
        """The parameters that it may make a client for."""

    def before_average(self, params: list[Tensor], group: Any, model: Any = None) -> None:
        """The job is going to average these parameters' gradients, perhaps by a DataParallel."""

    def before_stage_1(self, optimizer: Any, group: Any) -> None:
        """Stage 1 is going to wrap this optimizer, whose replicas are in the group."""

    def after_stage_2_or_3(self, wrapper: Any) -> None:
        """That layer has wrapped a model and its optimizers."""


# Replaced and never changed, since the collector may take a client off at any time.
_clients: tuple[Client, ...] = ()
_watchers: list[Watcher] = []
_patches = Patches()
# The conditions whose functions have been wrapped.
_met: set[When] = set()


class _Backward:
    """What is known about the coming backward pass."""

    # Recomputation runs backward passes inside the outer one. Paddle's own final hooks fire after
    # those too, which is why `backward` is wrapped.
    depth = 0
    # The DataParallel models that have run, and whether they are to all-reduce. As in Paddle, each
    # waits for a pass that reaches it: a GAN's generator sits out the discriminator's.
    models: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # noqa: RUF012
    # The ids of the parameters that the pass has reached.
    reached: set[int] = set()  # noqa: RUF012 - one for the process
    last: Any = None
    scaler: Callable[[], Any] | None = None
    # The last one that was read: its tensor, that one's version, and its value.
    loss_scale: tuple[Tensor, int, float] = None, 0, 1.0


_params_of: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()
_hooks_of: weakref.WeakKeyDictionary[Any, gradients.Hooks] = weakref.WeakKeyDictionary()


def _patch() -> None:
    """Wraps the functions whose condition has come to hold."""
    has_fleet = bool(_watchers) or fleet.topology() is not None
    holds = {
        When.ALWAYS: True,
        When.FLEET: has_fleet,
        When.MUON: has_fleet and wrapped.has_muon(),
        When.CLAIMED: any(client.follows_optimizers for client in _clients),
    }
    for when in [when for when in holds if holds[when] and when not in _met]:
        _met.add(when)
        for owner, name, role in wrapped.functions(when):
            if role == "read":
                reads.patch(_patches, name)
            else:
                _patches.wrap(owner, name, _AROUND[role])


def _unpatch() -> None:
    if not (_clients or _watchers):
        _patches.remove()
        _met.clear()
        _Backward.models.clear()
        _Backward.last = _Backward.scaler = None
        while _hooks_of:
            _hooks_of.popitem()[1].remove()


def stand_in(client: Client) -> None:
    global _clients
    if client not in _clients:
        _clients += (client,)
        _patch()


def stand_down(client: Client) -> None:
    global _clients
    _clients = tuple(other for other in _clients if other is not client)
    _unpatch()


def clients() -> tuple[Client, ...]:
    return _clients


def watch(watcher: Watcher) -> None:
    _watchers.append(watcher)
    _patch()


def stop_watching(watcher: Watcher) -> None:
    _watchers.remove(watcher)
    _unpatch()


def is_averaged(param: Tensor) -> bool:
    return any(id(param) in client.param_ids for client in _clients)


def _members(model: Any) -> dict[int, Tensor]:
    if model not in _params_of:
        _params_of[model] = {id(param): param for param in model.parameters()}
    return _params_of[model]


def _clients_of(model: Any) -> list[Client]:
    own = _members(model).keys()
    return [client for client in _clients if not own.isdisjoint(client.param_ids)]


@modes.untraced
def _expect_backward(model: Any) -> bool:
    """Returns whether any client stands in for the model's reducer."""
    clients, own = _clients_of(model), _members(model)
    for client in clients:
        fleet.check_same_group(model, client.ranks)
    # A watcher makes its client after the backward pass: a forward pass may run on one rank alone.
    stands_in = bool(clients) or any(id(p) in own for one in _watchers for p in one.guarded())
    if stands_in and framework._dygraph_tracer()._has_grad:
        _Backward.models[model] = _Backward.models.get(model) or model.grad_need_sync
        _hooks_of.setdefault(model, gradients.Hooks(_note_gradient)).add(own.values())
        # The script may drop its wrapper before the backward pass.
        _Backward.last = model
    sparse_embeddings.divert(model, stands_in, _patches)
    return stands_in


def _note_gradient(key: int, _: Tensor) -> None:
    _Backward.reached.add(key)


def _forward(forward: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    # The reducer does nothing unless DataParallel's own forward has prepared it.
    if _expect_backward(model):
        return model._layers(*args, **kwargs)
    return forward(model, *args, **kwargs)


@modes.untraced
def _backward(backward: Any, *args: Any, **kwargs: Any) -> Any:
    if _Backward.depth or not modes.is_dynamic():
        return backward(*args, **kwargs)
    # A handler would run inside a gradient hook, where Paddle turns SystemExit into an error.
    with _interrupts.held():
        return _outermost_backward(backward, *args, **kwargs)


def _outermost_backward(backward: Any, *args: Any, **kwargs: Any) -> Any:
    # A script may set Fleet up after it has called compress.
    if When.FLEET not in _met and fleet.topology() is not None:
        _patch()
    models = list(_Backward.models.items())
    clients = [c for c in _clients if any(c in _clients_of(model) for model, _ in models)]
    try:
        coming = _described(models)
        for client in clients:
            client.before_backward(coming)
        _Backward.reached.clear()
        _Backward.depth += 1
        try:
            result = backward(*args, **kwargs)
        finally:
            _Backward.depth -= 1
        _after_backward()
    finally:
        for client in _clients:
            client.leave_backward()
    return result


def _described(models: list[tuple[Any, bool]]) -> Backward:
    """Only a model's pass needs the loss scale."""
    own = [(_members(model).keys(), synced) for model, synced in models]
    return Backward(own, loss_scale() if own else 1.0)


def _after_backward() -> None:
    reached = [m for m in _Backward.models if not _Backward.reached.isdisjoint(_members(m))]
    models, _Backward.last = [(model, _Backward.models.pop(model)) for model in reached], None
    for (model, synced), watcher in itertools.product(models, _watchers):
        if synced:
            watcher.before_average(list(_members(model).values()), model.group, model)
    ended = _described(models)
    for client in _clients:
        client.after_backward(ended)
    for model, synced in models:
        own, taken = _members(model), set[int]().union(*(one.param_ids for one in _clients))
        left = map(own.__getitem__, itertools.filterfalse(taken.__contains__, own))
        others = [p for p in left if not (p.stop_gradient or fleet.is_local(p))]
        if synced and others and (clients := _clients_of(model)):
            clients[0].average_densely(others)
        elif synced and others:
            hybrid_parallel_util.fused_allreduce_gradients_with_group(others, model.group)


def _scale(scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    _Backward.scaler = weakref.ref(scaler)
    return scale(scaler, *args, **kwargs)


def loss_scale() -> float:
    scaler = _Backward.scaler and _Backward.scaler()
    if not (scaler and scaler._enable):
        return 1.0
    # Reading it waits for the forward pass, and Paddle makes a new tensor when it changes.
    scale, (known, version, _) = scaler._scale, _Backward.loss_scale
    if known is not scale or version != scale.inplace_version:
        _Backward.loss_scale = scale, scale.inplace_version, float(scale.item())
    return _Backward.loss_scale[2]


def _fused(fused: Any, parameters: Any, group: Any, bucket_size: int, scale: Any = None) -> None:
    """`fused_allreduce_gradients`, which multiplies the ranks' sum by `scale`."""
    params, ranks = list(parameters), fleet.ranks_of(group)
    is_mean = scale in (None, 1 / len(ranks))
    # Sequence parallelism calls it too, for a sum over another group.
    for watcher in _watchers if is_mean or ranks == fleet.data_parallel_ranks() else ():
        watcher.before_average(params, group)
    counting = []
    for client in _clients:
        ours = [param for param in params if id(param) in client.param_ids]
        if ours and client.ranks == ranks:
            # Fleet's hybrid optimizer calls it after the scaler has unscaled the gradients.
            is_unscaled = len(ranks) < dist.get_world_size()
            client.all_reduce(set(map(id, ours)), 1.0 if is_unscaled else loss_scale())
            counting.append(client)
            for grad in () if is_mean else _gradients_of(ours):
                grad.scale_(scale * len(ranks))
            params = [param for param in params if id(param) not in client.param_ids]
        elif ours and is_mean and len(ranks) > 1:
            raise ValueError(
                f"fused_allreduce_gradients averages over the ranks {ranks}, but {ours[0].name} "
                f"is compressed among {client.ranks}: pass both the same group."
            )
    # Paddle 3.0 raises if there are none.
    if not (dense := _gradients_of(params)):
        return
    fused(params, group, bucket_size, scale)
    for client in (counting or [one for one in _clients[::-1] if one.ranks == ranks])[:1]:
        size = sum(math.prod(grad.shape) * grad.element_size() for grad in dense)
        client.count_dense(2 * size * (len(ranks) - 1) // len(ranks))


def _gradients_of(params: list[Tensor]) -> list[Tensor]:
    grads = gradients.of([param for param in params if not param.stop_gradient])
    return [grad for grad in grads if grad is not None]


def _stands_in_for(buffer: Any) -> bool:
    """A pipeline's `dp_comm_overlap`. Its gradients are averaged at the step instead."""
    if buffer._act != HOOK_ACTION.ALL_REDUCE:
        return False
    for watcher in _watchers:
        watcher.before_average(buffer.params, buffer._comm_group)
    clients = [one for one in _clients if one.ranks == fleet.ranks_of(buffer._comm_group)]
    for client in clients:
        client.all_reduce_by_step(set(map(id, buffer.params)))
    return bool(clients)


def _is_replaced(buffer: Any) -> bool:
    is_sharded = buffer._act != HOOK_ACTION.ALL_REDUCE
    return is_sharded and any(client.replaces(buffer) for client in _clients)


def _gather_buffer(gather: Any, buffer: Any, *args: Any, **kwargs: Any) -> None:
    if _is_replaced(buffer):
        buffer.sync_param_task = SimpleNamespace(wait=lambda: None)
    else:
        gather(buffer, *args, **kwargs)


def _start_buffer(start: Any, buffer: Any) -> None:
    if not (_is_replaced(buffer) or _stands_in_for(buffer)):
        start(buffer)


def _finish_buffer(finish: Any, buffer: Any, *args: Any, **kwargs: Any) -> None:
    if _is_replaced(buffer):
        buffer._reset_params_checked_in()
        return
    if not _stands_in_for(buffer):
        finish(buffer, *args, **kwargs)
        return
    others = [param for param in buffer.params if not is_averaged(param)]
    hybrid_parallel_util.fused_allreduce_gradients_with_group(others, buffer._comm_group)
    buffer._reset_params_checked_in()


def _by_hand(all_reduce: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """A script's own loop sends one gradient at a time, and may scale each before or after."""
    ranks = fleet.ranks_of(args[1] if len(args) > 1 else kwargs.get("group"))
    owners: list[Client | Watcher] = [client for client in _clients if client.ranks == ranks]
    owners += _watchers if ranks == fleet.data_parallel_ranks() else ()
    # Losses and norms come this way in every step, and need no search.
    if isinstance(tensor, paddle.Tensor) and math.prod(tensor.shape) > 1 and len(ranks) > 1:
        alike = [p for owner in owners for p in owner.guarded() if p.shape == tensor.shape]
        for param, grad in zip(alike, gradients.of(alike), strict=True):
            if grad is not None and gradients.is_same(grad, tensor):
                raise NotImplementedError(
                    f"The script all-reduces the gradient of {param.name} itself, which "
                    "compression can't replace. Call fused_allreduce_gradients(parameters, None) "
                    "instead, or wrap the model in paddle.DataParallel."
                )
    return all_reduce(tensor, *args, **kwargs)


def _make_optimizer(init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    init(optimizer, *args, **kwargs)
    _note_optimizer(optimizer, False)


def _step(step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _note_optimizer(optimizer, True)
    return step(optimizer, *args, **kwargs)


@modes.untraced
def _note_optimizer(optimizer: Any, steps: bool) -> None:
    for client in _clients:
        client.note_optimizer(optimizer, steps)


def _make_stage_1(init: Any, wrapper: Any, optimizer: Any, hcg: Any = None) -> None:
    for watcher in _watchers:
        watcher.before_stage_1(
            any_optimizer.unwrapped(optimizer), (hcg or fleet.topology()).get_data_parallel_group()
        )
    init(wrapper, optimizer, hcg)
    for client in _clients:
        client.note_stage_1(wrapper)


def _reduce_stage_1(reduce: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """For a client that was given the bare optimizer after Fleet had wrapped it."""
    for client in _clients:
        client.note_stage_1(wrapper)
    reduce(wrapper, *args, **kwargs)


def _make_stage_2_or_3(init: Any, wrapper: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    if any(map(is_averaged, layer.parameters())):
        raise NotImplementedError(
            "The model is compressed already, among other ranks than sharding stage 2 or 3 would "
            "need. Use a stock optimizer, and call compress after group_sharded_parallel, with "
            "what that has returned."
        )
    init(wrapper, layer, *args, **kwargs)
    for watcher in _watchers:
        watcher.after_stage_2_or_3(wrapper)


def _make_refused_wrapper(init: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    for argument in (*args, *kwargs.values()):
        if _watchers or any(map(is_averaged, getattr(argument, "_parameter_list", None) or ())):
            fleet.refuse_auto_parallel()
    init(wrapper, *args, **kwargs)


# By the roles in `wrapped.py`.
_AROUND: dict[str, Callable[..., Any]] = {
    "forward": _forward,
    "backward": _backward,
    "fused all-reduce": _fused,
    "loss scale": _scale,
    "all-reduce by hand": _by_hand,
    "refused": _make_refused_wrapper,
    "new stage 2 or 3": _make_stage_2_or_3,
    "gather buffer": _gather_buffer,
    "start buffer": _start_buffer,
    "finish buffer": _finish_buffer,
    "new stage 1": _make_stage_1,
    "reduce": _reduce_stage_1,
    "new optimizer": _make_optimizer,
    "step": _step,
}
