"""Writes the files in this folder. Run it under the launcher, with commit ea8a68f installed:

    PYTHONPATH=..:../.. python -m paddle.distributed.launch --nproc_per_node 3 write.py FOLDER

for 1, 2, 3 and 4 ranks, and then for 2 and 4 ranks with `sharded` after the folder.
"""

import contextlib
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_ext.optimizer
from benchmarks import fleet_on_cpu
from format1.write import SHAPES, feed, grads, without_call_stacks, write_checkpoints, write_program
from paddle_ext.distributed import compress

CLIP = {"grad_clip": paddle.nn.ClipGradByGlobalNorm(5.0)}
# A class and its options, by the name of its files.
KINDS = {
    "BinarySGD-clip": ("BinarySGD", CLIP),
    "TernarySGD": ("TernarySGD", {}),
    "BinaryAdamW-sharded": ("BinaryAdamW", {"shard_moments": True}),
    "TernaryAdamW-clip": ("TernaryAdamW", CLIP),
}
# The classes that don't compress, each with its parameters' type.
PLAIN = {
    "ASGD": ("ASGD", "float32", {"batch_num": 2}),
    "ASGD-int8": ("ASGD", "float32", {"batch_num": 2, "history_dtype": "int8"}),
    "Adam": ("Adam", "float32", {"amsgrad": True}),
    "AdamW": ("AdamW", "float32", {}),
    "AdamW-bfloat16": ("AdamW", "bfloat16", {"multi_precision": True}),
}
STOCK = ["Momentum", "AdamW"]
# Whether it has `split_param`, and the weights' type.
SHARDED = {"whole": (False, "float32"), "split": (True, "bfloat16")}
DEGREES = {2: {"dp_degree": 1, "sharding_degree": 2}, 4: {"dp_degree": 2, "sharding_degree": 2}}
SAVED_AT, END = 7, 10


def parameters(dtype):
    ones = paddle.nn.initializer.Constant(1.0)
    return [paddle.create_parameter(shape, dtype, default_initializer=ones) for shape in SHAPES]


def plain(kind):
    name, dtype, options = PLAIN[kind]
    params = parameters(dtype)
    return params, getattr(paddle_ext.optimizer, name)(0.1, parameters=params, **options)


def train_plain(params, optimizer, steps):
    for step in steps:
        given = [paddle.to_tensor(grad).astype(params[0].dtype) for grad in grads(step)]
        optimizer.apply_gradients(list(zip(params, given, strict=True)))
    return [param.numpy() for param in params]


def write_plain(kind, stem):
    params, optimizer = plain(kind)
    saved = train_plain(params, optimizer, range(3))
    paddle.save(optimizer.state_dict(), f"{stem}.pdopt")
    np.savez(f"{stem}.npz", *saved, *train_plain(params, optimizer, range(3, 6)))


def write_plain_program(kind, stem):
    main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
    with paddle.static.program_guard(main, startup), paddle.static.scope_guard(scope):
        params, optimizer = plain(kind)
        fed = [paddle.static.data(f"g{i}", shape) for i, shape in enumerate(SHAPES)]
        optimizer.apply_gradients(list(zip(params, fed, strict=True)))
        executor = paddle.static.Executor()
        executor.run(startup)
        for step in range(6):
            if step == 3:
                paddle.static.save(without_call_stacks(main), stem)
            executor.run(main, feed(step))
        np.savez(f"{stem}.npz", **{p.name: scope.find_var(p.name).get_tensor() for p in params})


class Slopes(paddle.nn.ParameterList):
    """Its gradients are its inputs. Every seventh element of the last one gets none."""

    def __init__(self, dtype="float32"):
        super().__init__(parameters(dtype))

    def forward(self, step):
        slopes = grads(step)
        slopes[2][::7] = 0
        pairs = zip(self, map(paddle.to_tensor, slopes), strict=True)
        return sum((param.astype("float32") * slope).sum() for param, slope in pairs)


@contextlib.contextmanager
def replicated(name):
    with paddle.utils.unique_name.guard():
        model = paddle.DataParallel(Slopes())
        optimizer = getattr(paddle.optimizer, name)(0.1, parameters=model.parameters(), **CLIP)
        per_node = 2 if dist.get_world_size() == 4 else 1
        with compress(model, optimizer, ranks_per_node=per_node) as exchange:
            yield model, optimizer, exchange


@contextlib.contextmanager
def sharded(kind):
    is_split, dtype = SHARDED[kind]
    fleet_on_cpu.configure("sharding_configs", split_param=is_split)
    with paddle.utils.unique_name.guard(), fleet_on_cpu.as_on_a_gpu():
        model = Slopes(dtype)
        make = (paddle_ext if is_split else paddle).optimizer.AdamW
        optimizer = make(0.1, parameters=model.parameters(), multi_precision=is_split, **CLIP)
        if is_split:
            mix_precision_utils.MixPrecisionLayer(model, dtype)
            optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
        optimizer = fleet.distributed_optimizer(optimizer)
        with compress(model, optimizer) as exchange:
            yield model, optimizer, exchange


class Stacks(paddle.nn.ParameterList):
    """It has two stacks of matrices. The second is an expert, whose buffer stayed with Paddle."""

    def __init__(self):
        ones = paddle.nn.initializer.Constant(1.0)
        super().__init__(
            [
                paddle.create_parameter([5, 32, 32], "float32", default_initializer=ones)
                for _ in "ab"
            ]
        )
        group = fleet.get_hybrid_communicate_group().get_sharding_parallel_group()
        self[1].no_sync, self[1].color = True, {"color": "moe_expert", "group": group}

    def forward(self, step):
        slopes = np.random.default_rng((step, dist.get_rank())).normal(1, 1, (5, 32, 32))
        return sum((param * paddle.to_tensor(slopes, "float32")).sum() for param in self)


@contextlib.contextmanager
def stacked(_):
    fleet_on_cpu.configure("sharding_configs", split_param=True)
    with paddle.utils.unique_name.guard(), fleet_on_cpu.as_on_a_gpu():
        mix_precision_utils.MixPrecisionLayer(model := Stacks(), "bfloat16")
        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
        optimizer = fleet.distributed_optimizer(
            mix_precision_utils.MixPrecisionOptimizer(optimizer)
        )
        with compress(model, optimizer) as exchange:
            yield model, optimizer, exchange


def train(model, optimizer, steps):
    """Under DataParallel it edits the first gradient, which the exchange then remembers."""
    for step in steps:
        model(step).backward()
        if isinstance(model, paddle.DataParallel):
            model.parameters()[0].grad.detach().clip_(-0.2, 0.2)
        optimizer.step()
        optimizer.clear_grad()
    return [param.numpy() for param in model.parameters()]


def write_job(job, stem, consolidates):
    """Each rank's file holds its model, its optimizer and its exchange."""
    with job as (model, optimizer, exchange):
        train(model, optimizer, range(SAVED_AT))
        owners = {"model": model, "optimizer": optimizer, "exchange": exchange}
        states = {name: owner.state_dict() for name, owner in owners.items()}
        if consolidates:
            states["consolidated"] = exchange.consolidated_state_dict()
        paddle.save(states, f"{stem}-rank{dist.get_rank()}.pdstate")
        later = train(model, optimizer, range(SAVED_AT, END))
    if dist.get_rank() == 0:
        np.savez(f"{stem}.npz", *later)


def write_sharded(folder):
    fleet_on_cpu.join(**DEGREES[size := dist.get_world_size()])
    for kind in SHARDED:
        write_job(sharded(kind), folder / f"sharded/{kind}-{size}", consolidates=False)
    if size == 2:
        write_job(stacked(None), folder / "sharded/stacked-2", consolidates=False)


def main(folder):
    size, rank = dist.get_world_size(), dist.get_rank()
    if size > 1:
        dist.init_parallel_env()
    for kind, (name, options) in KINDS.items():
        write_checkpoints(name, folder / f"checkpoints/{kind}-{size}", **options)
    for kind in PLAIN if size == 1 else ():
        write_plain(kind, folder / f"checkpoints/{kind}")
    for name in STOCK if size > 1 else ():
        write_job(replicated(name), folder / f"exchanges/{name}-{size}", consolidates=True)
    paddle.enable_static()
    for kind, (name, options) in KINDS.items() if size == 2 else ():
        write_program(name, f"{folder}/programs/{kind}-2-rank{rank}-pir", **options)
    if size == 3:
        write_program("BinaryAdamW", f"{folder}/programs/BinaryAdamW-3-rank{rank}-pir")
    for kind in ("ASGD", "Adam", "AdamW") if size == 1 else ():
        write_plain_program(kind, f"{folder}/programs/{kind}-1-rank0-pir")
        with paddle.pir_utils.OldIrGuard():
            write_plain_program(kind, f"{folder}/programs/{kind}-1-rank0-legacy")
    with paddle.pir_utils.OldIrGuard():
        # Paddle's own clip by the global norm fails in a legacy program.
        for kind in ("TernarySGD", "BinaryAdamW-sharded") if size == 1 else ():
            name, options = KINDS[kind]
            write_program(name, f"{folder}/programs/{kind}-1-rank0-legacy", **options)


if __name__ == "__main__":
    (write_sharded if sys.argv[2:] == ["sharded"] else main)(Path(sys.argv[1]))
