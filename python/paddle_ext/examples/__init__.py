"""The demo behind `paddle-ext train`."""

__all__: list[str] = []
