"""Stops DataParallel and Fleet from all-reducing gradients that a compressed optimizer averages.

A wrapper leaves no mark on what it wraps. So the parameters are marked, and once one is, the
functions that would all-reduce them are wrapped. The marks change only in calls that every rank
makes, and never when an optimizer is collected, which happens at another time on each rank.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import framework
from paddle.distributed.fleet.utils import hybrid_parallel_util

from paddle_ext._paddle import all_reduce, any_optimizer, fleet, gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.optimizer import OptimizerBase
from paddle_ext._paddle.patches import Patches


@dataclass
class _Mark:
    group: Any
    is_taken: bool = False
    # Whether the last all-reduce passed over this gradient.
    is_unaveraged: bool = False
    # Or else what made that all-reduce.
    averaged_by: str | None = None


# By a parameter's id.
_marks: dict[int, _Mark] = {}


class TakeOver:
    """One compressed optimizer's part in this."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        # Held, because DataParallel's hooks outlive a dropped wrapper and then crash.
        self._networks: list[paddle.nn.Layer] = []
        self._has_warned = False

    def _marks(self, group: Any) -> list[_Mark]:
        _patch()
        params = [p for p in any_optimizer.params(self._optimizer) if not fleet.is_local(p)]
        for param in params:
            if (mark := _marks.get(id(param))) is None:
                weakref.finalize(param, _marks.pop, id(param), None)
            if mark is None or mark.group.ranks != group.ranks:
                _marks[id(param)] = _Mark(group)
        return [_marks[id(param)] for param in params]

    def watch(self, group: Any) -> None:
        """`group` has the optimizer's replicas, or is None."""
        if group is not None:
            self._marks(group)

    def take(self, network: paddle.nn.Layer, group: Any) -> None:
        ours = set(map(id, any_optimizer.params(self._optimizer)))
        trainable = [param for param in network.parameters() if not param.stop_gradient]
        others = [p.name for p in trainable if id(p) not in ours and not fleet.is_local(p)]
        if others and ours.isdisjoint(map(id, trainable)):
            raise ValueError(
                f"model ({type(network).__name__}) has none of this optimizer's parameters."
            )
        if group is None:
            return
        if isinstance(network, paddle.DataParallel):
            fleet.check_same_group(network, list(group.ranks))
        if others:
            warnings.warn(
                f"{len(others)} of the model's parameters ({others[0]}, ...) are not this "
                "optimizer's. Their gradients are no longer averaged, unless another compressed "
                "optimizer has them.",
                stacklevel=3,
            )
        self._networks.append(network)
        self.before_step(group)

    def before_step(self, group: Any) -> None:
        """Takes the parameters back, if another optimizer has had a turn."""
        if group is None:
            return
        marks = self._marks(group)
        for mark in marks if self._networks else ():
            mark.is_taken = True
        sender = next((mark.averaged_by for mark in marks if mark.averaged_by), None)
        if sender and not (self._networks or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"{sender} still all-reduces the dense gradients, so "
                f"{type(self._optimizer).__name__} saves no traffic. "
                "Call optimizer.take_over(model).",
                stacklevel=2,
            )


def forget(params: Iterable[Tensor]) -> None:
    """Something else averages these from now on."""
    for mark in _marks_of(params):
        mark.is_taken = mark.is_unaveraged = False


def _marks_of(params: Iterable[Tensor]) -> list[_Mark]:
    return [_marks[key] for key in map(id, params) if key in _marks]


@functools.cache
def _patch() -> None:
    patches, stock = Patches(), paddle.optimizer
    patches.wrap(paddle.DataParallel, "forward", _forward)
    patches.wrap(hybrid_parallel_util, all_reduce.FUSED, _fused)
    for sharder in fleet.SHARDERS:
        patches.wrap(sharder, "__init__", _make_stage_2_or_3)
    # Stock's AdamW does not call its base's constructor.
    for kind in (stock.Optimizer, stock.AdamW):
        patches.wrap(kind, "__init__", _make_optimizer)
    for kind in (stock.Optimizer, stock.Adam, stock.AdamW, stock.LBFGS, OptimizerBase):
        for name in vars(kind).keys() & {"step", "minimize", "_apply_optimize"}:
            patches.wrap(kind, name, _step)


@modes.untraced
def _passes_over(model: paddle.DataParallel) -> bool:
    """The reducer takes all of a model's gradients or none."""
    marks = _marks_of(all_reduce.params_of(model).values())
    taken = next((mark for mark in marks if mark.is_taken), None)
    if taken:
        fleet.check_same_group(model, list(taken.group.ranks))
    if model.grad_need_sync and framework._dygraph_tracer()._has_grad:
        for mark in marks:
            mark.is_unaveraged, mark.averaged_by = bool(taken), None if taken else "DataParallel"
    return bool(taken)


def _forward(forward: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    # The reducer does nothing unless DataParallel's own forward has prepared it.
    if modes.is_dynamic() and _passes_over(model):
        return model._layers(*args, **kwargs)
    return forward(model, *args, **kwargs)


def _fused(fused: Any, params: Any, group: Any, size: int, scale: Any = None) -> None:
    params, ranks, kept = list(params), fleet.ranks_of(group), []
    for param in params:
        mark = _marks.get(id(param))
        if mark and list(mark.group.ranks) == ranks and scale in (None, 1 / len(ranks)):
            mark.is_unaveraged = mark.is_taken
            mark.averaged_by = None if mark.is_taken else "Fleet"
            if mark.is_taken:
                continue
        kept.append(param)
    # Paddle 3.0 raises if there are no gradients.
    if len(kept) == len(params) or all_reduce.gradients_of(kept):
        fused(kept, group, size, scale)


def _make_stage_2_or_3(init: Any, sharder: Any, *args: Any, **kwargs: Any) -> None:
    if any(map(_compresses, (*args, *kwargs.values()))):
        fleet.refuse_stages_2_and_3()
    init(sharder, *args, **kwargs)


def _compresses(optimizer: Any) -> bool:
    return hasattr(optimizer, "take_over")


def _make_optimizer(init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    init(optimizer, *args, **kwargs)
    for mark in () if _compresses(optimizer) else _marks_of(any_optimizer.params(optimizer)):
        mark.is_taken = False


def _step(step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if _marks and not _compresses(optimizer):
        _hand_back(optimizer)
    return step(optimizer, *args, **kwargs)


@modes.untraced
@paddle.no_grad()
def _hand_back(optimizer: Any) -> None:
    """An optimizer that averages nothing is about to step. If the all-reduce has passed over its
    gradients, it is made up for now."""
    params = [param for param in any_optimizer.params(optimizer) if id(param) in _marks]
    late = [p for p in params if _marks[id(p)].is_unaveraged and not p.stop_gradient]
    forget(params)
    if not (late and modes.is_dynamic()):
        return
    group, found_inf = _marks[id(late[0])].group, optimizer._get_auxiliary_var("found_inf")
    grads = gradients.of(late)
    votes = paddle.to_tensor([bool(found_inf), *(grad is not None for grad in grads)], "int32")
    dist.all_reduce(votes, group=group)
    skips, *anywhere = votes.tolist()
    if skips:
        optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([True]))
    for param, grad, is_present in zip(late, grads, anywhere, strict=True):
        if is_present:
            own: Tensor = gradients.zeros(param) if grad is None else grad
            (own,) = gradients.densified([param], [own], lambda _: False)
            mean = (
                own.astype("float64" if own.dtype == paddle.float64 else "float32") / group.nranks
            )
            dist.all_reduce(mean, group=group)
            paddle.assign(mean.astype(own.dtype), own)
            if own is not grad:
                gradients.put(param, own)
