"""Compresses the gradients that data-parallel ranks exchange, for any optimizer."""

from paddle_ext.distributed._attach.arguments import compress
from paddle_ext.distributed._attach.handle import GradientExchange

__all__ = ["GradientExchange", "compress"]
