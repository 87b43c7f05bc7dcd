"""Measurements behind docs/benchmarks.md. The Makefile has a target for each."""
