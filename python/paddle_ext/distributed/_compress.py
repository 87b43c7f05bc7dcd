"""Fits a gradient exchange to a model and its optimizers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext._paddle import all_reduce, any_optimizer, fleet, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._member import Member, fill_gradients
from paddle_ext.distributed.agreement import checksum
from paddle_ext.distributed.exchange import LARGEST_GRADIENT, LARGEST_SQUARED_GRADIENT, Options
from paddle_ext.distributed.gradient_exchange import Average, GradientExchange
from paddle_ext.distributed.layout import DENSE
from paddle_ext.distributed.placement import Encoding

# Held until they are closed: were they collected, that would happen at another time on each rank.
_open: list[_Compression] = []


def compress(
    model: Any,
    optimizer: Any,
    *,
    bits: int | None = None,
    group: Any = None,
    ranks_per_node: int | None = None,
    bucket_numel: int = 2**24,
    seed: int = 0,
) -> GradientExchange:
    """Replaces the data-parallel all-reduce of an optimizer's gradients by a compressed exchange.

    The optimizer stays your own object, with its own class and checkpoints, and the training loop
    does not change. Every rank must make this call. In one process it does nothing.

    Args:
        model: A ``Layer``, bare or under ``DataParallel`` or Fleet, or a ``paddle.Model``. It may
            also be wrapped after this call.
        optimizer: Any Paddle optimizer, bare or wrapped, or a list of them.
        bits: 1, 2 or 4 bits for each element. By default 1 for ``SGD``, ``Momentum``, ``Adam``,
            ``AdamW`` and the subclasses that keep their moments, and 4 for other optimizers.
        group: The ranks to average over. By default those of the ``DataParallel`` model, or
            Fleet's data-parallel group, or else all.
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
    if bits is not None and (isinstance(bits, bool | float) or bits not in (1, 2, 4)):
        raise ValueError(f"bits must be 1, 2, 4 or None, but is {bits!r}.")
    options = Options.checked(group, ranks_per_node, bucket_numel, seed)
    network = fleet.network_of(model)
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = list(map(any_optimizer.unwrapped, given))
    _check_optimizers(network, optimizers)
    if isinstance(network, paddle.DataParallel) and network.group is not None:
        fleet.check_same_group(network, list((group or network.group).ranks))
        if network.group.nranks < dist.get_world_size():
            options = replace(options, group=group or network.group)
    members = [Member(one, bits and int(bits)) for one in optimizers]
    return _Compression(network, members, options).exchange


def _check_optimizers(network: paddle.nn.Layer, optimizers: list[Any]) -> None:
    if not optimizers:
        raise ValueError("optimizer must not be an empty list.")
    in_model = set(map(id, network.parameters()))
    taken = {key for compression in _open for key in compression.param_ids}
    listed: set[int] = set()
    for optimizer in optimizers:
        name, params = type(optimizer).__name__, any_optimizer.params(optimizer)
        if hasattr(optimizer, "take_over"):
            raise ValueError(
                f"optimizer is a {name}, which compresses its gradients itself. Call its "
                "take_over, or give compress a stock optimizer."
            )
        if in_model.isdisjoint(map(id, params)):
            raise ValueError(
                f"optimizer ({name}) has none of the parameters of model "
                f"({type(network).__name__})."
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


class _Compression:
    """The exchange's `Source`, the `Client` of Paddle's all-reduces, and members' `Averager`."""

    def __init__(self, network: paddle.nn.Layer, members: list[Member], options: Options) -> None:
        self._network: paddle.nn.Layer | None = network
        self._members, self._options = members, options
        # Each parameter and its optimizer, by the parameter's id.
        self._owners: dict[int, tuple[Tensor, Member]] = {}
        self.param_ids: Collection[int] = self._owners
        self._dense: tuple[list[int], GradientExchange] | None = None
        self._is_first_step = True
        self.params()
        self.exchange = GradientExchange._open(self, options, len(members))
        cleanup = self.exchange._cleanup
        _open.append(self)
        cleanup.callback(_open.remove, self)
        self._replicas = self.exchange._exchange.connect().replicas
        if self._replicas is None:
            return
        self.ranks = list(self._replicas.group.ranks)
        cleanup.enter_context(all_reduce.standing_in(self))
        patches = Patches()
        cleanup.callback(patches.remove)
        for member in members:
            member.hook(self, patches, cleanup)
            patches.wrap(member.optimizer, "set_state_dict", self._load)

    # What the exchange asks.

    def params(self) -> list[Tensor]:
        for member in self._members:
            for param in member.params():
                self._owners.setdefault(id(param), (param, member))
        return [param for param, _ in self._owners.values()]

    def encoding(self, param: Tensor) -> Encoding:
        return self._owners[id(param)][1].encoding

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"the number of optimizers": len(self._members)}
        for i, member in enumerate(self._members):
            # One number, such as a power of beta, may exist before the first step on some ranks.
            state = [
                x for x in any_optimizer.shared_state(member.optimizer) if math.prod(x.shape) > 1
            ]
            own = any_optimizer.options(member.optimizer)
            own["checksum of the state"] = sum(map(checksum, state))
            facts |= {f"the {name} of optimizer {i}": value for name, value in own.items()}
        return facts

    # Where the dense job would all-reduce.

    def after_backward(self, synced: bool | None, loss_scale: float) -> None:
        self._average_early([m for m in self._members if m.count_backward(synced)], loss_scale)

    def all_reduce(self, param_ids: Collection[int], loss_scale: float) -> None:
        asked = {self._owners[key][1] for key in param_ids}
        self._average_early([m for m in self._members if m in asked and not m.average], loss_scale)

    def _average_early(self, members: list[Member], loss_scale: float) -> None:
        """Before the step, so a scaler or the script may still look for bad values."""
        if members:
            self._network = None
            params = [param for member in members for param in member.params()]
            _spread_bad_values(self._average(members, params, loss_scale))

    def average_densely(self, params: list[Tensor]) -> None:
        if self._dense is None or self._dense[0] != list(map(id, params)):
            options = replace(self._options, ranks_per_node=1)
            self._dense = list(map(id, params)), GradientExchange._open(_Dense(params), options, 1)
        _spread_bad_values(self._dense[1]._average(params, limit=LARGEST_GRADIENT))

    # What an optimizer's step asks.

    def average_at_step(self, member: Member, params: list[Tensor]) -> None:
        if self._network is not None:
            _warn_of_others(self._network)
            self._network = None
        self._average([member], params, 1.0)

    def confirm(self, skip: bool) -> bool:
        return self.exchange._exchange.confirm(skip, self._rates())

    def mean(self, loss: Tensor) -> Tensor:
        assert self._replicas
        losses = self._replicas.gather_json(loss.item())
        return paddle.full(loss.shape, math.fsum(losses) / len(losses), loss.dtype)

    def _rates(self) -> list[float]:
        return [member.optimizer.get_lr() for member in self._members]

    def _average(self, members: list[Member], params: list[Tensor], loss_scale: float) -> Average:
        if self._is_first_step:
            self._is_first_step = False
            for member in self._members:
                member.choose_encoding()
        is_linear = all(member.is_linear for member in members)
        average = self.exchange._average(
            params,
            limit=LARGEST_GRADIENT if is_linear else LARGEST_SQUARED_GRADIENT,
            sketch=any(member.needs_sketch for member in members),
            loss_scale=loss_scale,
            found_inf=any(bool(member.found_inf) for member in members),
            rates=self._rates(),
        )
        for member in members:
            member.receive(average)
        return average

    def _load(self, set_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        self.exchange._exchange.compare_again()
        return set_state_dict(*args, **kwargs)


class _Dense:
    """The `Source` of parameters that are averaged without compression."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params

    def params(self) -> Sequence[Tensor]:
        return self._params

    def encoding(self, param: Tensor) -> Encoding:
        return Encoding(DENSE)

    def facts(self) -> dict[str, Any]:
        return {}


def _spread_bad_values(average: Average) -> None:
    """As a dense all-reduce does, so that every rank comes to the same decision."""
    if average.skipped:
        fill_gradients(average.params)


def _warn_of_others(network: paddle.nn.Layer) -> None:
    params = [p for p in network.parameters() if not (p.stop_gradient or fleet.is_local(p))]
    if others := [param.name for param in params if not all_reduce.is_averaged(param)]:
        warnings.warn(
            f"{len(others)} of the model's parameters ({others[0]}, ...) belong to no optimizer "
            "that compress was given, so nothing averages their gradients.",
            stacklevel=2,
        )
