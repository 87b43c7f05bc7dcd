"""Turns ops.yaml into C++ declarations, PHI registrations, op glue and Python bindings."""
