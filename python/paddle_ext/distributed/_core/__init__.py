"""The exchange itself. It knows no optimizer and no hook, and addresses tensors by position.

A caller that keeps its own state, as the compressed optimizers do, needs only these names.
"""

from paddle_ext.distributed._comm.consistency import checksum
from paddle_ext.distributed._comm.pipeline import Stages
from paddle_ext.distributed._core import migrations, resharding, sketch
from paddle_ext.distributed._core.bucket import Bucket, DecodedNorms, Work
from paddle_ext.distributed._core.clip import ClipGuard
from paddle_ext.distributed._core.codec import (
    BINARY,
    DENSE,
    LARGEST_GRADIENT,
    LARGEST_SQUARED_GRADIENT,
    TERNARY,
    UNCORRECTED_STEPS,
    Codec,
    Encoding,
    Precision,
)
from paddle_ext.distributed._core.entries import Entry, observers_of
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.layout import DOWN, RESIDUALS, UP, Placement
from paddle_ext.distributed._core.vote import Flags, Step
from paddle_ext.distributed._options import Options
from paddle_ext.distributed._stats import COUNTERS, Stats

__all__ = [
    "BINARY",
    "COUNTERS",
    "DENSE",
    "DOWN",
    "LARGEST_GRADIENT",
    "LARGEST_SQUARED_GRADIENT",
    "RESIDUALS",
    "TERNARY",
    "UNCORRECTED_STEPS",
    "UP",
    "Bucket",
    "ClipGuard",
    "Codec",
    "DecodedNorms",
    "Encoding",
    "Entry",
    "Exchange",
    "Flags",
    "Options",
    "Placement",
    "Precision",
    "Stages",
    "Stats",
    "Step",
    "Work",
    "checksum",
    "migrations",
    "observers_of",
    "resharding",
    "sketch",
]
