"""Shows a dump the gradients and residuals around each compressed exchange."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

from paddle_ext._paddle import any_optimizer, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.step_observer import StepObserver
from paddle_ext._paddle.taps import Taps
from paddle_ext.distributed._core import entries
from paddle_ext.monitor._dump import CompressionDump


class ResidualReport:
    def __init__(
        self,
        hook: StepObserver,
        names: Mapping[str, str],
        taps: Taps,
        new_dump: Callable[[bool], CompressionDump | None],
        finish: Callable[[CompressionDump], None],
    ) -> None:
        """`new_dump` is told whether the exchange comes before its step has begun."""
        self._hook, self._names, self._taps = hook, names, taps
        self._new_dump, self._finish = new_dump, finish
        self._dump: CompressionDump | None = None
        self.subject = hook.optimizer
        while inner := any_optimizer.inner(self.subject):
            self.subject = inner
        entries.observers.add(self)

    def remove(self) -> None:
        entries.observers.discard(self)

    @contextlib.contextmanager
    def around(self, sent: list[entries.Sent], loss_scale: float) -> Iterator[None]:
        # One exchange may serve several optimizers.
        own = {p.name for p in self._hook.params()} if modes.is_dynamic() else self._names
        chosen = [one for one in sent if one.param.name in self._names and one.param.name in own]
        names = [self._names[one.param.name] for one in chosen]
        before = [
            (name, tensor)
            for name, (_, grad, residual) in zip(names, chosen, strict=True)
            for tensor in (() if grad is None else (grad, residual))
        ]
        is_before_step = not self._hook.is_in_step

        def begins(first: int) -> bool:
            if first == 0:
                self._dump = self._new_dump(is_before_step)
            return self._dump is not None

        def visit_before(first: int, tensors: list[Tensor]) -> None:
            assert self._dump
            for (name, _), tensor in zip(before[first:], tensors, strict=False):
                self._dump.add_before(name, tensor)

        def visit_after(first: int, tensors: list[Tensor]) -> None:
            assert self._dump
            for name, residual in zip(names[first:], tensors, strict=False):
                self._dump.add_after(name, residual, loss_scale)
            if first + len(tensors) == len(names):
                self._finish(self._dump)

        if before:
            self._taps.add(lambda: [tensor for _, tensor in before], begins, visit_before)
        yield
        wanted = (lambda _: self._dump is not None) if before else begins
        self._taps.add(lambda: [one.up_residual for one in chosen], wanted, visit_after)
