"""Trains three kinds of model with each method, to compare their accuracy with dense training."""
