"""The contrastive loss beside the usual ways: memory, time, traffic and precision."""
