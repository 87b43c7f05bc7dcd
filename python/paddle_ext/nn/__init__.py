"""CLIP's contrastive loss, in memory and traffic that grow only in step with the batch."""

from paddle_ext.nn.contrastive import ContrastiveLoss, contrastive_loss

__all__ = ["ContrastiveLoss", "contrastive_loss"]
