"""The loss and its gradients, found together and at once."""

from __future__ import annotations

from contextlib import nullcontext

import paddle

from paddle_ext._paddle import devices, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._comm import watchdog
from paddle_ext.nn._peers import Alone, Request, meet
from paddle_ext.nn._strip import Strip, fit_for


def math_dtype(image: Tensor, text: Tensor) -> str:
    return "float64" if "float64" in map(storage.dtype_of, (image, text)) else "float32"


def solve(image: Tensor, text: Tensor, scale: Tensor, request: Request) -> list[Tensor]:
    """Collective. The loss, then its slopes by the three inputs, with None for some unwanted."""
    with paddle.no_grad(), devices.on_device_of(image, text):
        image, text = (devices.moved(x, devices.current()) for x in (image, text))
        peers = meet(image, text, scale, request)
        with watchdog.together(request.group.ranks) if request.group else nullcontext():
            loss, *slopes = _solve(image, text, scale.item(), peers)
        inputs = zip(slopes, (image, text, scale), strict=True)
        return [loss, *(slope if slope is None else fit_for(slope, x) for slope, x in inputs)]


def _solve(image: Tensor, text: Tensor, scale: float, peers: Alone) -> list[Tensor]:
    dtype = math_dtype(image, text)
    image = image.astype(dtype).contiguous()
    text = peers.on_wire(text, dtype).contiguous()
    texts, text = peers.gather(text), text.astype(dtype)
    strip = Strip(image, scale, texts, peers.first_pair)

    # Kept apart from the negatives, a match loses no precision when it outweighs them all.
    match = _row_products(image, text) * scale
    of_rows, of_columns = strip.totals()
    row_loss = _softplus(of_rows - match)
    column_loss = _softplus(_log_sum_exp(peers.deal(of_columns)) - match)

    for_images, for_texts, for_scale = peers.wanted
    by_image = by_text = None
    loss_sum = (row_loss + column_loss).sum()
    scale_sum = paddle.zeros_like(loss_sum)
    if any(peers.wanted):
        by_image = strip.weighted_sums(
            match + row_loss,
            peers.gather(match + column_loss),
            for_images=for_images or for_scale,
            text_boost=peers.boost if for_texts else None,
        )
        # A match's two probabilities, less 2.
        shortfall = ((-row_loss).expm1() + (-column_loss).expm1()).astype(dtype)
        shortfall = shortfall.unsqueeze(1).expand_as(image).contiguous()
        by_image.add_(shortfall * text)
        scale_sum = _row_products(by_image, image).sum()
        if for_texts:
            by_text = shortfall * image
            for part in peers.deal(texts):
                by_text.add_(part.astype(dtype).scale_(1 / peers.boost))

    means = peers.total(paddle.stack([loss_sum, scale_sum])) / (2 * peers.pairs)
    loss, by_scale = means.astype(dtype).unbind()
    # Data parallelism will divide by the number of ranks. The scale's slope is the same on each.
    factor = scale * (peers.size / (2 * peers.pairs))
    return [loss, *(x if x is None else x.scale_(factor) for x in (by_image, by_text)), by_scale]


def _row_products(x: Tensor, y: Tensor) -> Tensor:
    """In float64. On a CPU, a matrix product sums several times faster than `sum`."""
    return paddle.mv(x * y, paddle.ones([x.shape[1]], x.dtype)).astype("float64")


def _softplus(x: Tensor) -> Tensor:
    """Paddle's own is inexact at both ends."""
    return x.clip(min=0) + (-x.abs()).exp().log1p()


def _log_sum_exp(x: Tensor) -> Tensor:
    """Over the first axis. Paddle's own gives NaN where all are -inf."""
    peak = x.max(axis=0).clip(min=-1e30)
    return peak + (x - peak).exp().sum(axis=0).log()
