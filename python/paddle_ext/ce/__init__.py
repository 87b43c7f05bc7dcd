"""What a Paddle CE job needs to report its KPIs. ``paddle-ext kpi`` runs such jobs."""

from paddle_ext.ce._job import profile_ops, record, record_peak_memory

__all__ = ["profile_ops", "record", "record_peak_memory"]
