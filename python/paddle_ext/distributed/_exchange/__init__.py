"""The step of the exchange, which knows no optimizer."""
