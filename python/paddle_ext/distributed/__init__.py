"""Compresses the gradients that data-parallel ranks exchange, for any optimizer."""

from paddle_ext.distributed._compress import compress
from paddle_ext.distributed.gradient_exchange import GradientExchange

__all__ = ["GradientExchange", "compress"]
