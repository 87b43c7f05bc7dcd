"""The one module that knows how Paddle's releases differ."""

from typing import Any

import paddle
from paddle.base import core

# The headers of these agree on all that the library inlines, so one build serves them all.
_ALIKE = {"3.0", "3.1", "3.2", "3.3"}
# These have passed the tests. We rely on its private parts, so later ones are checked at load.
# Before adding one, compare glue/gloo.cc and glue/tensor.cc with its gloo_comm_context.h,
# process_group.h and paddle/utils/pybind.h.
_TESTED = {"2.6", *_ALIKE}

# Paddle 2.6 has the beginnings of PIR, but no custom ops in it.
HAS_PIR = not paddle.__version__.startswith("2.")
# Before Paddle's PR 70922, every stream took its memory from the default stream's pool.
ALLOCATES_BY_STREAM = not paddle.__version__.startswith("2.")


def kernel_dtype(name: str) -> Any:
    """The type as `_C_ops` takes it."""
    if HAS_PIR:
        return getattr(core.DataType, name.upper())
    return getattr(core.VarDesc.VarType, name.upper().replace("FLOAT", "FP"))


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def is_tested() -> bool:
    return _series(paddle.__version__) in _TESTED


def check_supported() -> None:
    if not (is_tested() or paddle.__version__.startswith("3.")):
        raise ImportError(
            f"paddle-ext supports Paddle 2.6 and 3.x, but this is Paddle {paddle.__version__}. "
            "Install one of those, or a later paddle-ext."
        )


def can_load(built_against: str) -> bool:
    series = {_series(built_against), _series(paddle.__version__)}
    return len(series) == 1 or series <= _ALIKE
