"""Writes the files in this folder. Run it under the launcher, with commit 1e08488 installed:

    python -m paddle.distributed.launch --nproc_per_node 3 write.py FOLDER

for 1, 2, 3 and 4 ranks. Each job trains three steps, saves, and trains three more.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_ext.optimizer

SHAPES = [(3,), (17, 31), (300,)]
CHECKPOINTS = ["BinarySGD", "BinaryAdamW"]
PROGRAMS = [*CHECKPOINTS, "TernarySGD", "TernaryAdamW"]


def grads(step):
    rng = np.random.default_rng((step, dist.get_rank()))
    arrays = [rng.standard_normal(shape, np.float32) for shape in SHAPES]
    arrays[1][step % 2 :: 3] = 0
    return arrays


def build(name, **options):
    """The first parameter travels uncompressed, and four ranks make two nodes."""
    ones = paddle.nn.initializer.Constant(1.0)
    params = [paddle.create_parameter(s, "float32", default_initializer=ones) for s in SHAPES]
    groups = [{"params": params[:1], "compress": False}, {"params": params[1:]}]
    options["ranks_per_node"] = 2 if dist.get_world_size() == 4 else 1
    return params, getattr(paddle_ext.optimizer, name)(0.1, parameters=groups, **options)


def train(params, optimizer, steps):
    for step in steps:
        optimizer.apply_gradients(
            list(zip(params, map(paddle.to_tensor, grads(step)), strict=True))
        )
    return [param.numpy() for param in params]


def feed(step):
    return {f"g{i}": grad for i, grad in enumerate(grads(step))}


def write_checkpoints(name, stem, **options):
    params, optimizer = build(name, **options)
    saved = train(params, optimizer, range(3))
    paddle.save(optimizer.state_dict(), f"{stem}-rank{dist.get_rank()}.pdopt")
    whole = optimizer.consolidated_state_dict()
    if dist.get_rank() == 0:
        paddle.save(whole, f"{stem}-consolidated.pdopt")
    later = train(params, optimizer, range(3, 6))
    if dist.get_rank() == 0:
        np.savez(f"{stem}.npz", *saved, *later)


def write_program(name, stem, **options):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with (
        paddle.static.program_guard(main, startup),
        paddle.static.scope_guard(paddle.static.Scope()),
    ):
        params, optimizer = build(name, **options)
        fed = [paddle.static.data(f"g{i}", shape) for i, shape in enumerate(SHAPES)]
        optimizer.apply_gradients(list(zip(params, fed, strict=True)))
        executor = paddle.static.Executor()
        executor.run(startup)
        for step in range(6):
            if step == 3:
                paddle.static.save(without_call_stacks(main), stem)
            executor.run(main, feed(step))
        scope = paddle.static.global_scope()
        np.savez(f"{stem}.npz", **{p.name: scope.find_var(p.name).get_tensor() for p in params})


def without_call_stacks(program):
    for op in program.global_block().ops:
        if hasattr(op, "_remove_attr"):
            op._remove_attr("op_callstack")
        else:
            op.callstack = []
    return program


def main(folder):
    size, rank = dist.get_world_size(), dist.get_rank()
    if size > 1:
        dist.init_parallel_env()
    for name in CHECKPOINTS:
        write_checkpoints(name, folder / f"checkpoints/{name}-{size}")
    paddle.enable_static()
    for name in {1: PROGRAMS[2:], 2: PROGRAMS}.get(size, ()):
        write_program(name, f"{folder}/programs/{name}-{size}-rank{rank}-pir")
    with paddle.pir_utils.OldIrGuard():
        for name in CHECKPOINTS if size == 1 else ():
            write_program(name, f"{folder}/programs/{name}-1-rank0-legacy")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
