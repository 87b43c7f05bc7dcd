"""Rewrites of static programs."""

from paddle_ext.passes._fuse import fuse_optimizer_ops

__all__ = ["fuse_optimizer_ops"]
