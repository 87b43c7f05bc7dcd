"""Training steps for `benchmarks.network`, in Paddle and in PyTorch, on one rank each."""

import functools
import os
from collections.abc import Callable
from typing import Any

import paddle
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import paddle_ext.optimizer
from benchmarks import rank_steps
from paddle_ext.distributed._hooks.hook import open_hooks

RESNET, TRANSFORMER, SMALL_TENSORS = "ResNet-18", "Transformer", "600-tensors"
# Small, so that the noise of computing stays below the cost of communicating.
INPUTS = {RESNET: (2, 3, 32, 32), TRANSFORMER: (1, 64, 512), SMALL_TENSORS: (8, 32)}
# Width, heads, hidden width and dropout, which in 16 layers make 50.4M parameters.
_LAYER, _LAYERS = (512, 8, 2048, 0.0), 16
PADDLE_ALONE, TORCH_ALONE = "Paddle, one rank", "PyTorch, one rank"


def is_ours(name: str) -> bool:
    return not name.startswith(("Paddle", "PyTorch"))


def _paddle_step(network: str, name: str) -> Callable[[], None]:
    if network == RESNET:
        model = paddle.vision.models.resnet18()
        make = functools.partial(paddle.optimizer.Momentum, use_multi_tensor=True)
    elif network == SMALL_TENSORS:
        orthogonal = paddle.nn.initializer.Orthogonal()
        model = paddle.nn.Sequential(
            *(paddle.nn.Linear(32, 32, orthogonal, False) for _ in range(600))
        )
        decay = paddle.regularizer.L2Decay(1e-4)
        make = functools.partial(paddle.optimizer.Adam, 1e-5, weight_decay=decay)
    else:
        model = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(*_LAYER), _LAYERS)
        make = functools.partial(paddle.optimizer.AdamW, 1e-5)
    inputs = paddle.randn(INPUTS[network])
    targets = paddle.randn([1000 if network == RESNET else inputs.shape[-1]])
    if name != PADDLE_ALONE:
        model = paddle.DataParallel(model)
    if name.startswith(("Paddle", "compress")):
        optimizer = make(parameters=model.parameters())
    else:
        optimizer = getattr(paddle_ext.optimizer, name)(1e-5, parameters=model.parameters())
    if name.startswith("compress"):
        bits = name.partition(", ")[2] or "1"
        paddle_ext.distributed.compress(
            model, optimizer, bits=int(bits) if bits.isdigit() else bits
        )

    def step() -> None:
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def _torch_resnet18() -> Any:
    nn = torch.nn

    def convolution(inputs: int, outputs: int, size: int, stride: int) -> Any:
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs))

    class Block(torch.nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            first, second = (
                convolution(inputs, outputs, 3, stride),
                convolution(outputs, outputs, 3, 1),
            )
            self.branch = nn.Sequential(first, nn.ReLU(), second)
            self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return (self.branch(x) + self.shortcut(x)).relu()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def _torch_step(network: str, name: str) -> Callable[[], None]:
    if network == RESNET:
        model = _torch_resnet18()
        make: Any = functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    else:
        layer = torch.nn.TransformerEncoderLayer(*_LAYER, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, _LAYERS)
        make = functools.partial(torch.optim.AdamW, lr=1e-5)
    inputs, targets = (
        torch.randn(INPUTS[network]),
        torch.randn(512 if network == TRANSFORMER else 1000),
    )
    if name != TORCH_ALONE:
        # PowerSGD's chained calls would cross between buckets on Gloo, so it gets only one.
        cap = 1000 if "PowerSGD" in name else None
        model = torch.nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, bucket_cap_mb=cap
        )
    if "fp16" in name:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if "PowerSGD" in name:
        state = powerSGD_hook.PowerSGDState(None, int(name[-1]), start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = make(model.parameters(), fused=True)

    def step() -> None:
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def prepare(network: str, names: list[str], first_address: str) -> None:
    paddle.distributed.init_parallel_env()
    torch.set_num_threads(1)
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    torch.distributed.init_process_group(
        "gloo", f"tcp://{first_address}:29500", rank=rank, world_size=2
    )
    for name in names:
        rank_steps.by_name[name] = (_torch_step if name.startswith("PyTorch") else _paddle_step)(
            network, name
        )
        for _ in range(0 if is_ours(name) else 4):
            rank_steps.by_name[name]()


def chosen_bits() -> int:
    """Of the exchange that was made last."""
    return open_hooks[-1].reducers[0].policy.encoding.codec.bits
