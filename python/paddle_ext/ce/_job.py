"""Measurements that a job takes of itself."""

from __future__ import annotations

import json
import resource
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from paddle import profiler

from paddle_ext import _arguments

PROFILE = "op_profile.json"
_OP_EVENTS = (profiler.TracerEventType.Operator, profiler.TracerEventType.PythonOp)


def record(name: str, value: float) -> None:
    r"""Prints one record of a KPI, as CE's jobs do: ``kpis<TAB>name<TAB>value``.

    Examples:
        >>> from paddle_ext.ce import record
        >>> record("train_cost", 0.25)  # doctest: +NORMALIZE_WHITESPACE
        kpis train_cost 0.25
    """
    print(f"kpis\t{name}\t{float(value)!r}", flush=True)


def record_peak_memory(name: str = "peak_memory") -> None:
    """Records the most host memory that this process has held, in MiB.

    Examples:
        >>> from paddle_ext.ce import record_peak_memory
        >>> record_peak_memory()  # doctest: +ELLIPSIS, +NORMALIZE_WHITESPACE
        kpis peak_memory ...
    """
    record(name, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def profile_ops(
    step: Callable[[], Any], steps: int = 3, path: str | Path | None = PROFILE
) -> float:
    """Runs ``step`` under Paddle's profiler, and returns how many ops one call ran.

    Args:
        step: One training step, in any mode. It should have run before.
        steps: How many calls to average over.
        path: Where each op type's count and host time are written. With the default,
            ``paddle-ext kpi`` uses them to explain a regression. None writes nothing.

    Examples:
        >>> import paddle
        >>> from paddle_ext.ce import profile_ops
        >>> x = paddle.ones([4])
        >>> profile_ops(lambda: x.exp().tanh(), path=None)
        2.0
    """
    steps = _arguments.integer("steps", steps, 1, 2**31)
    session = profiler.Profiler(
        targets=[profiler.ProfilerTarget.CPU], on_trace_ready=lambda _: None
    )
    if session.profiler is None:
        raise RuntimeError("Another paddle.profiler.Profiler exists, and Paddle allows only one.")
    try:
        with session:
            for _ in range(steps):
                step()
    finally:
        # A traceback would keep it alive, and so block the next profiler.
        session.profiler = None
    times: dict[str, list[int]] = defaultdict(list)
    for thread in session.profiler_result.get_data().values():
        for op in _outermost_ops(thread):
            name = (
                op.name.removeprefix("pd_op.").removeprefix("custom_op.").removesuffix(" dygraph")
            )
            times[name].append(op.end_ns - op.start_ns)
    ops = {
        name: {"count": len(spans) / steps, "ms": round(sum(spans) / steps / 1e6, 4)}
        for name, spans in sorted(times.items())
    }
    if path is not None:
        _arguments.path(path).write_text(
            json.dumps({"format_version": 1, "ops": ops}, indent=1) + "\n"
        )
    return sum(map(len, times.values())) / steps


def _outermost_ops(event: Any) -> Iterator[Any]:
    for child in event.children_node:
        yield from [child] if child.type in _OP_EVENTS else _outermost_ops(child)
