"""Compresses the gradients that data-parallel ranks exchange, for any optimizer."""

from paddle_ext.distributed._api import GradientExchange, compress, open_exchanges

__all__ = ["GradientExchange", "compress", "open_exchanges"]
