"""Optimizers that take their stock twin's arguments, and run on paddle-ext's kernels."""

from paddle_ext.optimizer.adam import Adam
from paddle_ext.optimizer.adamw import AdamW
from paddle_ext.optimizer.asgd import ASGD
from paddle_ext.optimizer.binary_adamw import BinaryAdamW
from paddle_ext.optimizer.binary_sgd import BinarySGD
from paddle_ext.optimizer.ternary_adamw import TernaryAdamW
from paddle_ext.optimizer.ternary_sgd import TernarySGD, TrinarySGD

__all__ = [
    "ASGD",
    "Adam",
    "AdamW",
    "BinaryAdamW",
    "BinarySGD",
    "TernaryAdamW",
    "TernarySGD",
    "TrinarySGD",
]
