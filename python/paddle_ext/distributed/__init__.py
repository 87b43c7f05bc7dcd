"""Buckets and the exchange of packets, on Paddle's collectives."""

__all__: list[str] = []
