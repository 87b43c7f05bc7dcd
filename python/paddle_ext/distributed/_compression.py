"""Fits a gradient exchange to its optimizers, and to the places where a job would all-reduce."""

from __future__ import annotations

import atexit
import functools
import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import paddle

from paddle_ext._paddle import all_reduce, any_optimizer, fleet, sharding, take_over
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed import overlap
from paddle_ext.distributed._member import Member, fill_gradients
from paddle_ext.distributed.agreement import checksum
from paddle_ext.distributed.exchange import LARGEST_GRADIENT, LARGEST_SQUARED_GRADIENT, Options
from paddle_ext.distributed.gradient_exchange import Average, GradientExchange
from paddle_ext.distributed.layout import DENSE
from paddle_ext.distributed.placement import Encoding
from paddle_ext.distributed.stats import Traffic
from paddle_ext.distributed.waiting import Call


class Compression:
    """The exchange's `Source`, the `Client` of Paddle's all-reduces, and members' `Averager`."""

    # Held until they are closed: were they collected, that would be at another time on each rank.
    all_open: ClassVar[list[Compression]] = []

    def __init__(
        self, network: paddle.nn.Layer | None, members: list[Member], options: Options
    ) -> None:
        """`network` is only looked at for parameters that nothing averages."""
        self._network, self.members, self.options = network, members, options
        # By a parameter's id: the parameter, its optimizer, and whether it is compressed.
        self._owners: dict[int, tuple[Tensor, Member, bool]] = {}
        self.param_ids: set[int] = set()
        self._dense: tuple[list[int], GradientExchange] | None = None
        self._is_first_step, self._overlaps = True, overlap.is_enabled()
        self.params()
        self.exchange = GradientExchange._open(self, options, len(members))

    def open(self, ranks: list[int] | None) -> None:
        """Hooks in until the exchange is closed, unless there are no other ranks."""
        cleanup = self.exchange._cleanup
        self.all_open.append(self)
        cleanup.callback(self.all_open.remove, self)
        if ranks is None:
            return
        self.ranks = ranks
        take_over.forget(self.params())
        cleanup.enter_context(all_reduce.standing_in(self))
        patches = Patches()
        cleanup.callback(patches.remove)
        for member in self.members:
            member.hook(self, patches, cleanup)
            patches.wrap(member.optimizer, "set_state_dict", self._load)

    # What the exchange asks.

    def check_job(self) -> None:
        sharding.check()

    def params(self) -> list[Tensor]:
        for member in self.members:
            for param, is_compressed in member.travellers():
                self._owners.setdefault(id(param), (param, member, is_compressed))
            self.param_ids.update(map(id, member.model_params() + member.params()))
        return [param for param, *_ in self._owners.values()]

    def encoding(self, param: Tensor) -> Encoding:
        _, member, is_compressed = self._owners[id(param)]
        return member.encoding if is_compressed else Encoding(DENSE)

    def adopted(self, params: list[Tensor]) -> None:
        for param in params:
            any_optimizer.restart_master(self._owners[id(param)][1].optimizer, param)

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"the number of optimizers": len(self.members)}
        facts["PADDLE_EXT_OVERLAP"] = int(self._overlaps)
        for i, member in enumerate(self.members):
            # One number, such as a power of beta, may exist before the first step on some ranks.
            shared = any_optimizer.shared_state(member.optimizer, member.params())
            state = [x for x in shared if math.prod(x.shape) > 1]
            own = any_optimizer.options(member.optimizer)
            own["checksum of the state"] = sum(map(checksum, state))
            facts |= {f"the {name} of optimizer {i}": value for name, value in own.items()}
        return facts

    # Where the dense job would all-reduce.

    def before_backward(self, loss_scale: float) -> None:
        members = [member for member in self.members if member.averages_next_pass]
        if self._overlaps and members and not any(member.sharder for member in members):
            params = [param for member in members for param in member.params()]
            self.exchange._expect(params, any(m.needs_sketch for m in members), loss_scale)

    def note_gradient(self, key: int, grad: Tensor) -> None:
        self.exchange._overlap.note(key, grad)

    def abandon_backward(self) -> None:
        self.exchange._overlap.abandon()

    def after_backward(self, synced: bool | None, loss_scale: float) -> None:
        self.exchange._overlap.end_pass()
        self._average_early([m for m in self.members if m.count_backward(synced)], loss_scale)

    def all_reduce(self, param_ids: Collection[int], loss_scale: float) -> None:
        asked = {self._owners[key][1] for key in self._owners.keys() & param_ids}
        # Which gradients are a shard's is known only at its step.
        members = [m for m in self.members if m in asked and not (m.average or m.sharder)]
        self._average_early(members, loss_scale)

    def note_sharder(self, sharder: Any) -> None:
        for member in self.members:
            if member.sharder is not sharder and member.optimizer is any_optimizer.unwrapped(
                sharder
            ):
                member.shard(sharder)
                self.params()

    def _average_early(self, members: list[Member], loss_scale: float) -> None:
        """Before the step, so a scaler or the script may still look for bad values."""
        if members:
            self._network = None
            params = [param for member in members for param in member.params()]
            _spread_bad_values(self._average(members, params, loss_scale))

    def average_densely(self, params: list[Tensor]) -> None:
        if self._dense is None or self._dense[0] != list(map(id, params)):
            options = replace(self.options, ranks_per_node=1)
            self._dense = list(map(id, params)), GradientExchange._open(_Dense(params), options, 1)
        dense, before = self._dense[1], self._dense[1].stats.bytes_sent
        _spread_bad_values(dense._average(params, limit=LARGEST_GRADIENT))
        self.count_dense(dense.stats.bytes_sent - before)

    def count_dense(self, sent: int) -> None:
        self.exchange._exchange.counters.add(Traffic(across=sent, dense=sent))

    # What an optimizer's step asks.

    def average_at_step(self, member: Member, params: list[Tensor]) -> None:
        if self._network is not None:
            _warn_of_others(self._network)
            self._network = None
        self._average([member], params, 1.0)

    def confirm(self, skip: bool) -> bool:
        return self.exchange._exchange.confirm(skip, self._rates())

    def survives(self, error: Exception | None) -> bool:
        with self.exchange._exchange.counters.timing("exchange"):
            return self.exchange._exchange.survives(error)

    def mean(self, loss: Tensor) -> Tensor:
        replicas = self.exchange._exchange.connect().replicas
        assert replicas
        losses = replicas.gather_json(loss.item(), Call.CLOSURE)
        return paddle.full(loss.shape, math.fsum(losses) / len(losses), loss.dtype)

    def _rates(self) -> list[float]:
        return [member.optimizer.get_lr() for member in self.members]

    def _average(self, members: list[Member], params: list[Tensor], loss_scale: float) -> Average:
        if self._is_first_step:
            self._is_first_step = False
            for member in self.members:
                member.choose_encoding()
        is_linear = all(member.is_linear for member in members)
        exchange = functools.partial(
            self.exchange._average,
            limit=LARGEST_GRADIENT if is_linear else LARGEST_SQUARED_GRADIENT,
            sketch=any(member.needs_sketch for member in members),
            vocabularies={key for member in members for key in member.vocabularies},
            loss_scale=loss_scale,
            found_inf=any(bool(member.found_inf) for member in members),
            rates=self._rates(),
        )
        # A sharded member is averaged alone.
        average = members[0].in_parts(params, exchange)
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

    def check_job(self) -> None:
        pass

    def params(self) -> Sequence[Tensor]:
        return self._params

    def encoding(self, param: Tensor) -> Encoding:
        return Encoding(DENSE)

    def adopted(self, params: list[Tensor]) -> None:
        pass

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


@atexit.register
def _unhook_all() -> None:
    """Gradient hooks would keep Paddle's store alive past Python's end.

    Its server thread then aborts rank 0 if a peer disconnects while the process exits.
    """
    for compression in Compression.all_open[::-1]:
        compression.exchange._cleanup.close()
