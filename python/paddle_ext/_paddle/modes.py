"""Tells dynamic mode, PIR and the legacy IR apart, and steps from one into another."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import paddle
from numpy.typing import NDArray
from paddle.base import core, framework

# A paddle.Tensor, a PIR value or a legacy variable.
Tensor: TypeAlias = Any
# Parameters with their gradients.
Pairs: TypeAlias = Sequence[tuple[Tensor, Tensor]]
Array: TypeAlias = NDArray[Any]
LegacyProgram = framework.Program
TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value, framework.Variable)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

is_dynamic = paddle.in_dynamic_mode


def is_legacy() -> bool:
    return not framework.in_dynamic_or_pir_mode()


def program() -> Any:
    """The program being built, or None in dynamic mode."""
    return None if is_dynamic() else paddle.static.default_main_program()


@contextlib.contextmanager
def optimizer_ops() -> Iterator[list[Any]]:
    """Marks the ops made inside as the optimizer's, and lists them on leaving."""
    ops: list[Any] = []
    if is_dynamic():
        yield ops
        return
    main = program()
    block = main.global_block()
    last = block.ops[-1] if len(block.ops) else None
    role = main._optimized_guard([]) if is_legacy() else contextlib.nullcontext()
    with role:
        yield ops
    ops += block.ops[0 if last is None else block.ops.index(last) + 1 :]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs ops at once, even while a program is being built."""
    with contextlib.nullcontext() if is_dynamic() else paddle.base.dygraph.guard():
        yield


def eagerly_on_this_thread() -> Any:
    """Static mode and an executor's thread have no tracer, and crash on making a tensor."""
    return framework._dygraph_guard(paddle.base.dygraph.tracer.Tracer())


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Not by `auto_cast`, which leaves the global type at float16 for a scaler to find. A legacy
    program is cast by a later pass."""
    if is_legacy():
        yield
        return
    state = framework._dygraph_tracer() if is_dynamic() else core._get_amp_attrs()
    level, state._amp_level = state._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        state._amp_level = level


@contextlib.contextmanager
def building(pir_program: Any, startup: Any = None) -> Iterator[None]:
    """Adds ops to a PIR program, whatever the mode outside."""
    with paddle.pir_utils.IrGuard(), paddle.pir.core.program_guard(pir_program, startup):
        yield


def untraced(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs as plain Python inside `to_static`, whose simulator and rewriter both fail on it."""

    @functools.wraps(method)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        tracer = core.set_eval_frame(None)
        try:
            return method(*args, **kwargs)
        finally:
            core.set_eval_frame(tracer)

    return paddle.jit.not_to_static(run)


def is_converting() -> bool:
    """Whether `to_static` is building a legacy program, whose parameters are dynamic mode's."""
    return is_legacy() and paddle.base.dygraph.base.in_to_static_mode()


def lasting() -> Any:
    """Inside `to_static`, state is made at once, so that it outlives each converted program."""
    return framework.dygraph_guard_if_declarative() if is_converting() else contextlib.nullcontext()


def default_clip() -> Any:
    """For a group with no clip: legacy programs can also ask for clipping on each parameter."""
    return paddle.nn.clip.append_gradient_clip_ops if is_legacy() else None


def is_variable(value: Any) -> bool:
    """Whether it is a tensor of a program, which has a value only in a run."""
    # Variable's own check is slow, and takes a dynamic tensor for one.
    if isinstance(value, float | paddle.Tensor):
        return False
    return isinstance(value, paddle.pir.Value | framework.Variable)


def known_now(flag: Any) -> tuple[bool, Tensor | None]:
    """A flag as a bool if it has a value now, or else as what a program will read it from."""
    return (False, flag) if is_variable(flag) else (bool(flag), None)
