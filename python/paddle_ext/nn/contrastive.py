"""The public loss: its options, and its place in autograd."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_ext import _arguments
from paddle_ext._paddle import modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._comm import mesh
from paddle_ext.nn import _program
from paddle_ext.nn._peers import WIRE_DTYPES, Request
from paddle_ext.nn._solution import math_dtype, solve


@paddle.jit.not_to_static
@modes.untraced
def contrastive_loss(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: Tensor | float,
    *,
    group: Any = None,
    gather: bool = True,
    wire_dtype: Any = None,
) -> Tensor:
    r"""CLIP's loss (Radford et al., 2021) over the pairs of all ranks.

    With :math:`B` pairs in all, and :math:`z_{ij} = s\,\langle x_i, y_j\rangle`:

    .. math::

        L = \frac{1}{2B} \sum_i
            \Big(\log\sum_j e^{z_{ij}} + \log\sum_j e^{z_{ji}} - 2 z_{ii}\Big)

    Every rank of the group must call it, and gets the same loss. Averaging the ranks' parameter
    gradients, as data parallelism does, gives the gradient of that loss. The logits exist only a
    tile at a time. There is no second derivative.

    Args:
        image_features: This rank's ``[pairs, width]`` features. Normalise them first. Ranks may
            have unequal numbers of pairs.
        text_features: The matching features, row for row.
        logit_scale: The multiplier :math:`s` itself, not its logarithm: a number, or a tensor with
            one element.
        group: The ranks whose pairs are each other's negatives. None means all ranks, or in a
            Fleet job those that hold the same part of the model.
        gather: False keeps to this rank's pairs, and sends nothing.
        wire_dtype: The type in which the text features and their gradients travel: ``"float16"``,
            ``"bfloat16"`` or ``"float32"``. None means their own.

    Returns:
        The loss, with the shape ``[]``: float64 for float64 features, and otherwise float32.

    Examples:
        >>> import paddle
        >>> from paddle_ext.nn import contrastive_loss
        >>> features = paddle.eye(4)
        >>> print(f"{contrastive_loss(features, features, 2.0).item():.4f}")
        0.3408
    """
    wire = _checked_options(group, gather, wire_dtype)
    for name, features in (("image_features", image_features), ("text_features", text_features)):
        if not isinstance(features, modes.TENSOR_TYPES):
            raise TypeError(f"{name} must be a tensor, but is a {type(features).__name__}.")
    dtype = math_dtype(image_features, text_features)
    if not isinstance(logit_scale, modes.TENSOR_TYPES):
        logit_scale = paddle.full([], _arguments.non_negative("logit_scale", logit_scale), dtype)
    inputs = image_features, text_features, logit_scale
    # A program may be traced once, and then run with gradients and without.
    recording = paddle.is_grad_enabled() or not modes.is_dynamic()
    wanted = [recording and not x.stop_gradient for x in inputs]
    request = Request(mesh.batch_group(group) if gather else None, wire, wanted)
    with modes.without_autocast():
        image, text, scale = (x.detach() for x in inputs)
        find = solve if modes.is_dynamic() else _program.append
        loss, *slopes = find(image, text, scale, request)
        # Each term is zero, and has the loss's gradient. So backward needs no other rank.
        for x, slope, is_wanted in zip(inputs, slopes, wanted, strict=True):
            if is_wanted:
                widened = x if storage.dtype_of(x) == dtype else paddle.cast(x, dtype)
                tangent = paddle.dot(widened.flatten(), slope.flatten())
                loss = loss + (tangent - tangent.detach())
    return loss


class ContrastiveLoss(paddle.nn.Layer):
    """:func:`contrastive_loss` as a layer, with the same options. It has no parameters.

    Examples:
        >>> import paddle
        >>> from paddle_ext.nn import ContrastiveLoss
        >>> criterion = ContrastiveLoss(wire_dtype="float16")
        >>> log_scale = paddle.to_tensor(1.0, stop_gradient=False)
        >>> criterion(paddle.eye(4), paddle.eye(4), log_scale.exp()).backward()
        >>> print(f"{log_scale.grad.item():.4f}")
        -0.4492
    """

    def __init__(self, *, group: Any = None, gather: bool = True, wire_dtype: Any = None) -> None:
        super().__init__()
        _checked_options(group, gather, wire_dtype)
        self._group, self._gather, self._wire_dtype = group, gather, wire_dtype

    def forward(
        self, image_features: Tensor, text_features: Tensor, logit_scale: Tensor | float
    ) -> Tensor:
        """The loss of these features, as :func:`contrastive_loss` gives it."""
        return contrastive_loss(
            image_features,
            text_features,
            logit_scale,
            group=self._group,
            gather=self._gather,
            wire_dtype=self._wire_dtype,
        )


def _checked_options(group: Any, gather: Any, wire_dtype: Any) -> str | None:
    """Returns the name of the wire's type."""
    mesh.check_group(group)
    if not _arguments.boolean("gather", gather) and group is not None:
        raise ValueError(f"group has the ranks {group.ranks}, but gather=False uses only this one.")
    if wire_dtype is None:
        return None
    try:
        name = storage.dtype_name(wire_dtype)
    except (TypeError, ValueError, AttributeError):
        name = None
    if name not in WIRE_DTYPES:
        raise ValueError(f"wire_dtype must be None or one of {WIRE_DTYPES}, but is {wire_dtype!r}.")
    return name
