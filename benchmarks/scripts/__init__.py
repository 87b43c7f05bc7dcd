"""Ordinary training scripts, each run densely and compressed. The tests run them too."""
