"""The pass's entry: picks the rewrite for the program's IR, and reports what was left."""

from __future__ import annotations

import warnings
from typing import Any

import paddle

from paddle_ext._paddle import modes
from paddle_ext.passes import _legacy, _pir


def fuse_optimizer_ops(program: Any) -> Any:
    """Fuses the updates of a program that was built with stock ``Adam`` or ``AdamW``.

    In PIR, the per-parameter updates become one op for each set of like options. In a legacy
    program, ``scale`` ops that advance the beta powers are folded into their updates. The state
    variables, results and checkpoints stay the same. What can't be fused safely is left alone,
    and named in a warning.

    Args:
        program: The main program, after ``minimize``. It is changed in place, so the list of ops
            that ``minimize`` returned must not be used again.

    Returns:
        The same program.

    Examples:
        >>> import paddle
        >>> from paddle_ext.passes import fuse_optimizer_ops
        >>> paddle.enable_static()
        >>> main = paddle.static.Program()
        >>> with paddle.static.program_guard(main, paddle.static.Program()):
        ...     loss = paddle.nn.Linear(4, 1)(paddle.static.data("x", [8, 4])).mean()
        ...     _ = paddle.optimizer.Adam().minimize(loss)
        >>> ops = fuse_optimizer_ops(main).global_block().ops
        >>> sum("adam" in op.name() for op in ops)
        1
        >>> paddle.disable_static()
    """
    if isinstance(program, paddle.pir.Program):
        left = _pir.fuse(program)
    elif isinstance(program, modes.LegacyProgram):
        left = _legacy.fold(program)
    else:
        raise TypeError(f"program must be a paddle.static.Program, but is {type(program)}.")
    by_reason: dict[str, list[str]] = {}
    for name, reason in left:
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(
            f"fuse_optimizer_ops did not fuse {names[0]}{others}: {reason}.", stacklevel=2
        )
    return program
