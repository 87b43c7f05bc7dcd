"""`compress`, and the checks of its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext._paddle import any_optimizer, fleet, modes, sharding, support
from paddle_ext.distributed._attach import patterns
from paddle_ext.distributed._attach.attachment import Attachment, open_attachments
from paddle_ext.distributed._attach.choice import AUTO, fixed_bits
from paddle_ext.distributed._attach.claim import compresses_itself
from paddle_ext.distributed._attach.handle import GradientExchange, handle_of
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._exchange.job import Options
from paddle_ext.distributed._ranks.groups import open_channel
from paddle_ext.distributed._wire.codec import BY_BITS

BUCKET_NUMEL = 2**24
_UNDER_SHARDING = " Under sharding, pass what fleet.distributed_optimizer has returned."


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
    members = [Member(any_optimizer.unwrapped(one), fixed_bits(bits)) for one in given]
    dense_ids = patterns.matching(patterns.checked(dense), [network])
    options = options.for_sharding()
    for member, stage_1 in zip(members, map(sharding.stage_1_of, given), strict=True):
        member.dense_ids, member.tied_ids = dense_ids, sharding.tied_across_stages([network])
        if stage_1:
            member.follow_stage_1(stage_1, options.is_sharded)
    _check_members(network, members)
    if options.is_sharded and not all(member.stage_1 for member in members):
        _check_unsharded(members)
    if isinstance(network, paddle.DataParallel) and network.group is not None:
        fleet.check_same_group(network, list((group or network.group).ranks))
        if network.group.nranks < dist.get_world_size():
            options = replace(options, group=group or network.group)
    attachment = Attachment(network, members, options)
    wrappers = fleet.data_parallel_layers(network)
    attachment.members.in_model = {id(p) for one in wrappers or [network] for p in one.parameters()}
    for member in members if wrappers else ():
        member.only = set(attachment.members.in_model)
    attachment.open(ranks := attachment.averager.replicas.connect().replica_ranks, bits == AUTO)
    if ranks:
        attachment.connect_overlap()
    for member in members if ranks else ():
        member.optimizer.__deepcopy__ = _refuse_copy
        attachment.cleanup.callback(delattr, member.optimizer, "__deepcopy__")
    return handle_of(attachment)


def _refuse_copy(memo: Any) -> None:
    raise TypeError(
        "An optimizer under compress can't be copied: nothing would average the copy's gradients. "
        "Copy its state_dict(), or close the exchange first and compress the copy."
    )


def _check_unsharded(members: list[Member]) -> None:
    """Collective. Stage 1 leaves no mark on an optimizer, but takes most parameters out of it."""
    own = [
        [list(param.shape) for param in member.listed()] for member in members if not member.stage_1
    ]
    if any(theirs != own for theirs in open_channel(fleet.sharding_group()).gather_json(own)):
        raise ValueError("optimizer has other parameters on each rank." + _UNDER_SHARDING)


def _check_members(network: paddle.nn.Layer, members: list[Member]) -> None:
    if not members:
        raise ValueError("optimizer must not be an empty list.")
    in_model = set(map(id, network.parameters()))
    taken = {key for attachment in open_attachments for key in attachment.param_ids}
    listed: set[int] = set()
    for member in members:
        optimizer, name = member.optimizer, type(member.optimizer).__name__
        params = member.model_params() if member.stage_1 else any_optimizer.params(optimizer)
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
