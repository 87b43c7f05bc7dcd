"""Dumps gradient statistics in the format of mstt 8.3.3's ``grad_probe``."""

from paddle_ext.monitor._monitor import GradientMonitor

__all__ = ["GradientMonitor"]
