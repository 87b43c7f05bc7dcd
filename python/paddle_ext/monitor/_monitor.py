"""Decides which gradients this rank holds in a step, and hands them to the dumps."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_ext import _arguments
from paddle_ext._paddle import gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.step_observer import StepObserver
from paddle_ext._paddle.taps import Taps
from paddle_ext.monitor import _config, _names
from paddle_ext.monitor._dump import CompressionDump, GradientDump
from paddle_ext.monitor._files import safe_name
from paddle_ext.monitor._residuals import ResidualReport


class GradientMonitor:
    """Dumps statistics of the gradients that an optimizer is about to use.

    They are taken after unscaling and before clipping, as the optimizer gets them. Each rank writes
    only the gradients that it holds, in the format of mstt 8.3.3's ``grad_probe``;
    ``paddle-ext grad-compare`` compares two dumps. Training's results don't change.

    Args:
        model: A ``Layer``, wrapped or not, or a ``paddle.Model``. It names the parameters.
        dump_path: The folder. It must not hold an earlier dump.
        grad_level: ``"L0"``: a checksum, max, min, norm and shape. ``"L1"``: the last four, and
            each element's direction. ``"L2"``: as L1, with the share in each interval.
        param_list: Names from ``model.named_parameters()``. By default all.
        step: The steps to dump, counted from 0: numbers, ``range`` objects, or texts like
            ``"2-5"``. By default all.
        rank: The ranks that dump, likewise.
        bounds: The edges of L2's intervals.
        log_writer: A ``visualdl.LogWriter``, which also gets the scalars.

    Examples:
        >>> import os, tempfile, paddle
        >>> from paddle_ext.monitor import GradientMonitor
        >>> model, folder = paddle.nn.Linear(4, 1), tempfile.mkdtemp()
        >>> optimizer = paddle.optimizer.SGD(parameters=model.parameters())
        >>> monitor = GradientMonitor(model, folder, step=[0]).attach(optimizer)
        >>> model(paddle.randn([8, 4])).mean().backward()
        >>> optimizer.step()
        >>> monitor.detach()
        >>> sorted(os.listdir(f"{folder}/rank0"))
        ['grad_summary_0.csv', 'step0']
    """

    def __init__(
        self,
        model: Any,
        dump_path: str | os.PathLike[str],
        *,
        grad_level: str = "L1",
        param_list: Iterable[str] | None = None,
        step: Any = None,
        rank: Any = None,
        bounds: Iterable[float] = (-1, 0, 1),
        log_writer: Any = None,
    ) -> None:
        self._config = _config.checked(dump_path, grad_level, param_list, step, rank, bounds)
        if log_writer is not None and not hasattr(log_writer, "add_scalar"):
            raise TypeError(f"log_writer must be a visualdl.LogWriter, but is {log_writer!r}.")
        self._params, self._log_writer = _names.parameters_of(model), log_writer
        chosen = set(self._config.names or self._params)
        # From Paddle's name of each chosen parameter to its name in the dump.
        self._names = {
            p.name: safe_name(name) for name, p in self._params.items() if name in chosen
        }
        if len(set(self._names.values())) < len(self._names):
            raise ValueError("Two of the model's parameters would get the same file name.")
        self._hook: StepObserver | None = None
        self._taps, self._step = Taps(), -1
        self._gradients: GradientDump | None = None
        self._report: ResidualReport | None = None

    @classmethod
    def from_config(
        cls, model: Any, path: str | os.PathLike[str], *, log_writer: Any = None
    ) -> GradientMonitor:
        """Takes the other arguments from mstt's JSON config."""
        return cls(model, **_config.arguments_in(_arguments.path(path)), log_writer=log_writer)

    def attach(self, optimizer: Any) -> GradientMonitor:
        """Follows an optimizer: stock's, ours or Fleet's. In a static program, call it before
        ``minimize``. Returns the monitor."""
        if self._hook:
            raise RuntimeError("This monitor is attached already: detach it first.")
        if not modes.is_dynamic() and getattr(optimizer, "helper", None) is not None:
            raise RuntimeError("In a static program, attach the monitor before minimize.")
        self._folder = self._config.dump_path / f"rank{dist.get_rank()}"
        self._dumps_here = dist.get_rank() in self._config.ranks
        if self._dumps_here and self._step < 0:
            self._config.dump_path.mkdir(parents=True, exist_ok=True)
            if any(self._folder.glob("*")):
                raise FileExistsError(
                    f"dump_path already holds a dump, {self._folder}: move it, or use another."
                )
        self._census = _names.Census(self._config.names, list(self._params))
        self._hook = StepObserver(optimizer, self._on_step)
        self._report = ResidualReport(
            self._hook, self._names, self._taps, self._compression_dump, self._finish
        )
        return self

    def detach(self) -> None:
        """Stops dumping. After another ``attach``, the steps count on."""
        if self._hook and self._report:
            self._report.remove()
            self._hook.remove()
        self._taps.close()
        self._hook = None

    @paddle.no_grad()
    def _on_step(self, pairs: Any) -> None:
        names: list[str] = []

        def dense() -> list[Tensor]:
            held = self._held(pairs)
            names.extend(self._names[param.name] for param, _ in held)
            params, grads = [param for param, _ in held], [grad for _, grad in held]
            return list(gradients.densified(params, grads, lambda _: False))

        def wanted(first: int) -> bool:
            if first == 0:
                self._begin_step()
            return self._gradients is not None

        def visit(first: int, grads: list[Tensor]) -> None:
            assert self._gradients
            with self._writing():
                self._gradients.add(names[first : first + len(grads)], grads)
                if first + len(grads) == len(names):
                    self._finish(self._gradients)

        self._taps.add(dense, wanted, visit)

    def _held(self, pairs: Any) -> list[tuple[Tensor, Tensor]]:
        """In the model's order. A stage's program may declare gradients that another computes."""
        if pairs is None:
            assert self._hook
            params = self._hook.params()
            pairs = zip(params, gradients.of(params), strict=True)
        given = {
            param.name: (param, grad)
            for param, grad in pairs
            if grad is not None and not param.stop_gradient
        }
        chosen = [given[name] for name in self._names if name in given]
        computed = gradients.are_computed([grad for _, grad in chosen])
        return [pair for pair, is_computed in zip(chosen, computed, strict=True) if is_computed]

    def _begin_step(self) -> None:
        self._step += 1
        self._gradients = None
        if self._dumps(self._step):
            self._census.check()
            with self._writing():
                self._gradients = GradientDump(self._config, self._folder, self._step)

    def _dumps(self, step: int) -> bool:
        return self._dumps_here and step in self._config.steps

    def _compression_dump(self, is_before_step: bool) -> CompressionDump | None:
        step = self._step + is_before_step
        return CompressionDump(self._folder, step) if self._dumps(step) else None

    def _finish(self, dump: GradientDump | CompressionDump) -> None:
        with self._writing():
            dump.finish()
            for tag, value in dump.scalars.items() if self._log_writer is not None else ():
                self._log_writer.add_scalar(f"{self._folder.name}/{tag}", value, dump.step)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Raising on one rank would leave the others waiting, and a dump is not worth a run."""
        try:
            yield
        except OSError as error:
            self._gradients = None
            warnings.warn(
                f"Step {self._step} was not dumped: {error}.", RuntimeWarning, stacklevel=2
            )
