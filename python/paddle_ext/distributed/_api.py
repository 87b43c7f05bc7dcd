"""`compress`, and the `GradientExchange` that it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext._paddle import any_optimizer, fleet, group_sharded, modes, sharding, support
from paddle_ext.distributed._comm.groups import open_channel
from paddle_ext.distributed._core.codec import BY_BITS
from paddle_ext.distributed._hooks import checkpoint
from paddle_ext.distributed._hooks.auto_bits import AUTO
from paddle_ext.distributed._hooks.claim import compresses_itself
from paddle_ext.distributed._hooks.hook import Hook, open_hooks
from paddle_ext.distributed._hooks.parameters import Parameters, checked_patterns, matching
from paddle_ext.distributed._options import BUCKET_NUMEL, Options
from paddle_ext.distributed._stats import Stats

_UNDER_SHARDING = " Under sharding, pass what fleet.distributed_optimizer has returned."


class GradientExchange:
    """Averages the ranks' gradients in compressed form. :func:`compress` makes one.

    It is also a context manager, which calls :meth:`close` at its end.

    Examples:
        >>> import paddle
        >>> from paddle_ext.distributed import compress
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        >>> with compress(model, optimizer) as exchange:
        ...     model(paddle.randn([8, 4])).square().mean().backward()
        ...     optimizer.step()
        >>> exchange.stats.bytes_sent  # one process has no one to send to
        0
    """

    _hook: Hook

    def __init__(self) -> None:
        raise TypeError("Call paddle_ext.distributed.compress to make a GradientExchange.")

    @property
    def stats(self) -> Stats:
        """This rank's steps, traffic and time since the exchange was made."""
        return self._hook.exchange.counters.stats()

    def close(self) -> None:
        """Brings the dense all-reduce back, and frees the residuals. Every rank must call it."""
        self._hook.close()

    def __enter__(self) -> GradientExchange:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals. A job that does not save them loses about one step's gradient."""
        return checkpoint.save(self._hook.averager)

    def consolidated_state_dict(self) -> dict[str, Any]:
        """All ranks' residuals, merged, which load at any world size. Every rank must call it."""
        if self._hook.options.is_sharded:
            raise NotImplementedError(
                "A sharded job's residuals can't be merged. Let each rank save its own "
                "state_dict(), as it does the optimizer's."
            )
        return checkpoint.save_consolidated(self._hook.averager)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a ``state_dict`` or a ``consolidated_state_dict``, whole or not at all.

        A ``state_dict`` that is another rank's, or from a job of another size, gives a warning, and
        the residuals start from zero.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, but is {type(state_dict)}.")
        checkpoint.load(self._hook.averager, state_dict)


def handle_of(hook: Hook) -> GradientExchange:
    handle = object.__new__(GradientExchange)
    handle._hook = hook
    return handle


def open_exchanges() -> list[GradientExchange]:
    """Returns the exchanges that :func:`compress` or ``paddle-ext run`` has made and not closed.

    Under ``paddle-ext run``, an optimizer has one from its first step on. In a job that is not
    compressed the list is empty, so a script may ask in any case.

    Examples:
        >>> from paddle_ext.distributed import open_exchanges
        >>> sum(exchange.stats.bytes_sent for exchange in open_exchanges())
        0
    """
    return list(map(handle_of, open_hooks))


def compress(
    model: Any,
    optimizer: Any,
    *,
    bits: int | str | None = None,
    dense: str | Sequence[str] | None = None,
    group: Any = None,
    ranks_per_node: int | None = None,
    bucket_numel: int = BUCKET_NUMEL,
    seed: int = 0,
) -> GradientExchange:
    """Replaces the data-parallel all-reduce of an optimizer's gradients by a compressed exchange.

    The optimizer stays your own object, with its own class and checkpoints, and the training loop
    does not change. Every rank must make this call. In one process it does nothing.

    Args:
        model: A ``Layer``, bare or under ``DataParallel`` or Fleet, or a ``paddle.Model``. It may
            also be wrapped after this call.
        optimizer: Any Paddle optimizer, bare or wrapped, or a list of them.
        bits: 1, 2 or 4 bits for each element, or 32 to send the gradients exactly. By default 1
            for ``SGD``, ``Momentum``, ``Adam``, ``AdamW`` and the subclasses that keep their
            update, 32 for ``LBFGS``, and 4 for other optimizers and wherever a script needs them.
            ``"auto"`` times the first 26 steps, and then keeps the most exact setting whose step
            is within 5% of the fastest one.
        dense: One or more patterns, such as ``"head.*"``, of the names in the model's
            ``state_dict``. Those parameters' gradients travel exactly. A layer's name stands for
            all its parameters. A pattern that matches nothing is an error.
        group: The ranks to average over. By default those of the ``DataParallel`` model, or
            Fleet's data-parallel and sharding groups, or else all.
        ranks_per_node: How many consecutive ranks share a node. They average densely, and only
            their mean is compressed. By default it is taken from the launcher.
        bucket_numel: The most elements that travel together, unless one tensor has more. It does
            not change the results.
        seed: Seeds the random rotations.

    Returns:
        The :class:`GradientExchange`, which works until it is closed.

    Examples:
        >>> import paddle
        >>> from paddle_ext.distributed import compress
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = paddle.optimizer.AdamW(0.001, parameters=model.parameters())
        >>> exchange = compress(model, optimizer)
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
        >>> exchange.close()
    """
    if not modes.is_dynamic():
        raise RuntimeError(
            "compress works in dynamic mode, but Paddle is in static mode. In a static program, "
            "use BinarySGD, TernarySGD, BinaryAdamW or TernaryAdamW."
        )
    if isinstance(bits, bool | float) or bits not in (*BY_BITS, AUTO, None):
        raise ValueError(f"bits must be 1, 2, 4, 32, 'auto' or None, but is {bits!r}.")
    options = Options.checked(group, ranks_per_node, bucket_numel, seed)
    network = fleet.network_of(model)
    if dist.get_world_size() > 1:
        support.check_params(network.parameters())
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    inner = list(map(any_optimizer.unwrapped, given))
    dense_ids = matching(checked_patterns(dense), [network])
    wrapper = group_sharded.wrapper_in(network)
    options = options.for_stage_2_or_3(wrapper) if wrapper else options.for_sharding()
    ties = sharding.tied_across_stages([network])
    only = fleet.averaged_ids(network) if fleet.data_parallel_layers(network) else None
    optimizers = [Parameters(one, dense_ids, ties, only) for one in inner]
    for parameters, stage_1 in zip(optimizers, map(sharding.stage_1_of, given), strict=True):
        if stage_1:
            parameters.follow_stage_1(stage_1, options.is_sharded)
    if wrapper:
        _follow_stage_2_or_3(wrapper, optimizers)
    elif any(map(group_sharded.is_sharded_optimizer, given)):
        raise ValueError(
            "optimizer is one of sharding stage 2 or 3, but model is not. Pass both as "
            "group_sharded_parallel has returned them."
        )
    _check_optimizers(network, optimizers)
    if options.is_sharded and not all(parameters.stage_1 for parameters in optimizers):
        _check_unsharded(optimizers)
    if isinstance(network, paddle.DataParallel) and network.group is not None:
        fleet.check_same_group(network, list((group or network.group).ranks))
        if network.group.nranks < dist.get_world_size():
            options = replace(options, group=group or network.group)

    hook = Hook(optimizers, bits, options, network)
    hook.averager.connect()
    hook.open(ranks := hook.exchange.replicas.peers.replica_ranks)
    if ranks:
        hook.averager.connect_overlap()
        for one in inner:
            one.__deepcopy__ = _refuse_copy
            hook.cleanup.callback(delattr, one, "__deepcopy__")
    return handle_of(hook)


def _refuse_copy(memo: Any) -> None:
    raise TypeError(
        "An optimizer under compress can't be copied: nothing would average the copy's gradients. "
        "Copy its state_dict(), or close the exchange first and compress the copy."
    )


def _follow_stage_2_or_3(wrapper: Any, optimizers: list[Parameters]) -> None:
    shards = {id(shard.optimizer): shard for shard in group_sharded.shards_of(wrapper)}
    if shards.keys() != {id(one.optimizer) for one in optimizers}:
        raise ValueError(
            "optimizer must be all that group_sharded_parallel has wrapped with model."
        )
    for one in optimizers:
        one.follow_stage_2_or_3(shards[id(one.optimizer)])


def _check_unsharded(optimizers: list[Parameters]) -> None:
    """All ranks call this. Stage 1 leaves no mark on an optimizer, but takes out parameters."""
    own = [[list(p.shape) for p in one.updated()] for one in optimizers if not one.stage_1]
    if any(theirs != own for theirs in open_channel(fleet.sharding_group()).gather_json(own)):
        raise ValueError("optimizer has other parameters on each rank." + _UNDER_SHARDING)


def _check_optimizers(network: paddle.nn.Layer, optimizers: list[Parameters]) -> None:
    if not optimizers:
        raise ValueError("optimizer must not be an empty list.")
    in_model = set(map(id, network.parameters()))
    taken = {key for hook in open_hooks for key in hook.param_ids}
    listed: set[int] = set()
    for one in optimizers:
        optimizer, name = one.optimizer, type(one.optimizer).__name__
        params = one.of_model() if one.is_sharded else any_optimizer.params(optimizer)
        if any(param.is_dist() for param in params):
            fleet.refuse_auto_parallel()
        if compresses_itself(optimizer):
            raise ValueError(
                f"optimizer is a {name}, which compresses its gradients itself. Use it "
                "alone, or give compress a stock optimizer."
            )
        if in_model.isdisjoint(map(id, params)):
            raise ValueError(
                f"optimizer ({name}) has none of the parameters of model "
                f"({type(network).__name__})." + _UNDER_SHARDING * fleet.splits_params()
            )
        for param in params:
            if id(param) in taken:
                raise ValueError(
                    f"{param.name} is compressed already: close the exchange that the earlier "
                    "call of compress returned."
                )
            if id(param) in listed:
                raise ValueError(f"{param.name} belongs to more than one of the optimizers.")
        listed |= set(map(id, params))
