"""What a PyTorch user would run in place of our CUDA ops."""

from collections.abc import Callable
from typing import Any

import torch


def _signs(grad: Any, residual: Any) -> tuple[Any, Any]:
    """Scaled signs with error feedback, as in 1-bit Adam: no rotation, and one scale."""
    residual += grad
    scale, negative = residual.norm() / residual.numel() ** 0.5, residual < 0
    residual -= torch.where(negative, -scale, scale)
    return negative, scale


def steps(sizes: list[int]) -> dict[str, tuple[Callable[[], Any], float]]:
    """Each with the bytes that it must move for an element."""
    import cupy

    params = [torch.nn.Parameter(torch.zeros(size, device="cuda")) for size in sizes]
    for param in params:
        param.grad = torch.randn_like(param)
    # One flat buffer, which favours them: they pay for neither the tensors' number nor flattening.
    grad, residual = torch.randn(sum(sizes), device="cuda"), torch.zeros(sum(sizes), device="cuda")

    def packed(signs: Any) -> Callable[[], Any]:
        return lambda: cupy.packbits(cupy.from_dlpack(signs(grad, residual)[0].view(torch.uint8)))

    return {
        "PyTorch AdamW, fused": (torch.optim.AdamW(params, fused=True).step, 28),
        "1-bit encoding, PyTorch and CuPy": (packed(_signs), 12.125),
        "the same under torch.compile": (packed(torch.compile(_signs)), 12.125),
    }
