"""Writes the files in this folder. Run it under the launcher, with commit e3af9c1 installed:

    PYTHONPATH=.. python -m paddle.distributed.launch --nproc_per_node 3 write.py FOLDER

for 1, 2, 3 and 4 ranks. Each job trains three steps, saves, and trains three more.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from format1.write import SHAPES, grads, write_checkpoints, write_program
from paddle_ext.distributed import compress

CLIP = {"grad_clip": paddle.nn.ClipGradByGlobalNorm(5.0)}
# A class and its options, by the name of its files.
KINDS = {
    "BinarySGD": ("BinarySGD", {}),
    "TernarySGD-clip": ("TernarySGD", CLIP),
    "BinaryAdamW-clip": ("BinaryAdamW", CLIP),
    "TernaryAdamW-sharded": ("TernaryAdamW", {"shard_moments": True}),
}
STOCK = {"Momentum": 2, "AdamW": 1}


def compressed(name):
    layer = paddle.nn.Layer()
    for i, shape in enumerate(SHAPES):
        layer.add_parameter(f"p{i}", layer.create_parameter(shape))
    optimizer = getattr(paddle.optimizer, name)(0.1, parameters=layer.parameters())
    per_node = 2 if dist.get_world_size() == 4 else 1
    return layer, optimizer, compress(layer, optimizer, bits=STOCK[name], ranks_per_node=per_node)


def decoded(layer, optimizer, steps):
    """The last step's mean gradients, which unlike the weights owe nothing to stock's kernels."""
    for step in steps:
        for param, grad in zip(layer.parameters(), grads(step), strict=True):
            param.main_grad = paddle.to_tensor(grad)
        optimizer.step()
    return [param.main_grad.numpy() for param in layer.parameters()]


def write_exchange(name, stem):
    layer, optimizer, exchange = compressed(name)
    with exchange:
        decoded(layer, optimizer, range(3))
        paddle.save(exchange.state_dict(), f"{stem}-rank{dist.get_rank()}.pdopt")
        later = decoded(layer, optimizer, range(3, 6))
    if dist.get_rank() == 0:
        np.savez(f"{stem}.npz", *later)


def main(folder):
    size, rank = dist.get_world_size(), dist.get_rank()
    if size > 1:
        dist.init_parallel_env()
    for kind, (name, options) in KINDS.items():
        write_checkpoints(name, folder / f"checkpoints/{kind}-{size}", **options)
    for name in STOCK if size > 1 else ():
        write_exchange(name, folder / f"exchanges/{name}-{size}")
    paddle.enable_static()
    for kind, (name, options) in KINDS.items() if size == 2 else ():
        write_program(name, f"{folder}/programs/{kind}-2-rank{rank}-pir", **options)
    if size == 3:
        write_program("BinaryAdamW", f"{folder}/programs/BinaryAdamW-3-rank{rank}-pir")
    with paddle.pir_utils.OldIrGuard():
        # Paddle's own clip by the global norm fails in a legacy program.
        for kind in ("BinarySGD", "TernaryAdamW-sharded") if size == 1 else ():
            name, options = KINDS[kind]
            write_program(name, f"{folder}/programs/{kind}-1-rank0-legacy", **options)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
