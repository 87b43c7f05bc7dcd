"""Fits the exchange to a script: `compress`, `paddle-ext run`, and the classes' claims."""
