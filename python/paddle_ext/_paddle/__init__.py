"""All that depends on Paddle's mode, its release or its private API."""
