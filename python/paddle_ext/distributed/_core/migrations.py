"""What earlier formats stored in other ways. Their saved programs call phi_kernels/format*/.

Formats 1 and 2 both wrote the number 1. Format 1's AdamW always sharded its moments, and its two
nodes kept a down residual. Those load as any state of another kind does, and need nothing here.
"""

from __future__ import annotations

from collections.abc import Set

from paddle_ext._paddle.modes import Array
from paddle_ext.distributed._core.codec import Encoding

FORMAT = 4
_FORMATS_1_AND_2 = 1
# What stands for the entries that an exchange's memory did not yet have in format 3's release.
EMPTY_MEMORY = {
    "leak": {"factor": None, "norm": 0.0, "mean_square": 0.0},
    "varying_until": 0,
    "read": [],
    "noticed_reads": [],
    "read_until": 0,
}


def check_readable(numbers: list[int], key: str) -> None:
    if numbers[:1] not in ([FORMAT], [3], [_FORMATS_1_AND_2]) or len(numbers) != 5:
        raise ValueError(
            f"The checkpoint's {key!r} is {numbers}, but this paddle-ext reads only up to format "
            f"version {FORMAT}: upgrade it."
        )


def has_memory(format_version: int) -> bool:
    """Says whether an exchange saved what it had learnt of its job."""
    return format_version != _FORMATS_1_AND_2


def was_sent_exactly(is_sharded: bool, names: Set[str]) -> bool:
    """Says whether a sharded job's entry, which has these names, had no residual. Under Paddle
    3.0, format 3 sent a weight exactly even if it was tied only within one pipeline stage."""
    return is_sharded and names == {"step"}


def shrank_gradients(format_version: int) -> bool:
    """Says whether an optimizer with a clip shrank its gradients, and so its residuals."""
    return format_version != _FORMATS_1_AND_2


def spreads_residuals(format_version: int, encoding: Encoding) -> bool:
    """Says whether an optimizer with no sharded state saved both residuals in the parameter's
    shape. The SGD classes, which have no scales, saved them as each rank held them."""
    return format_version != _FORMATS_1_AND_2 or encoding.has_scales


def has_experts(format_version: int) -> bool:
    """Up to format 3, an expert's group stayed with Paddle, and had no entries."""
    return format_version > 3


def restacked(stored: Array, shape: tuple[int, ...]) -> Array:
    """Up to format 3, a part of a stack had one row for each of its matrices."""
    was_flat = len(shape) == 3 and stored.shape == (shape[0], shape[1] * shape[2])
    return stored.reshape(shape) if was_flat else stored
