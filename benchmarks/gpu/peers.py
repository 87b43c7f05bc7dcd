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


def _replayed(step: Callable[[], Any]) -> Callable[[], Any]:
    """As a CUDA graph, so that Python's time is left out, as it is from ours."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(keep_alive: Any = step) -> None:
        graph.replay()

    return replay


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

    fused, captured = (torch.optim.AdamW(params, fused=True, capturable=c) for c in (False, True))
    return {
        "PyTorch AdamW, fused": (fused.step, 28),
        "the same as a CUDA graph": (_replayed(captured.step), 28),
        "1-bit encoding, PyTorch and CuPy": (packed(_signs), 12.125),
        "the same under torch.compile": (packed(torch.compile(_signs)), 12.125),
    }
