"""Under `paddle-ext run`, scripts that never call `compress` get what it would give."""

import functools
import gc
import re
import sys
import weakref
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import test_compress_wrappers as explicit
import test_sharding
from jobs import assert_replicas
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from test_compress_wrappers import STEPS, adamw, loss_of, no_dense_all_reduce, values
from test_wrappers import start_weights

from _paddle_ext_command import report
from benchmarks import ranks as rank_pool
from flows import in_mode, mlp
from paddle_ext import _launch as launch
from paddle_ext.distributed._hooks.run import Automatic

said, started = [], []


def start():
    """As the import hook does. It lasts as long as the process."""
    started.append(Automatic(None, said.append))
    dist.init_parallel_env()


@pytest.fixture(scope="module")
def kept_two():
    with rank_pool.start(2) as pool:
        pool.run(start)
        yield pool


@pytest.fixture
def two(kept_two, on_backend):
    return on_backend(kept_two)


def train(model, optimizers, steps=range(STEPS), average=lambda: None):
    for step in steps:
        loss_of(model, step).backward()
        average()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()


def never_averaged():
    with in_mode("dynamic"):
        model = paddle.DataParallel(start_weights(mlp()))
        with model.no_sync():
            train(model, [adamw(model.parameters())])
        return values(model), said, report.last_line([started[0].report()])


def test_a_script_that_averages_nothing_is_left_alone_and_told_why(two):
    (first, (line,), summary), (second, *_) = two.run(never_averaged)
    assert not np.allclose(first[0], second[0])
    why = "AdamW took a step, but neither DataParallel nor Fleet averaged its gradients."
    assert (line, summary) == (
        f"nothing is compressed so far: {why}",
        f"nothing was compressed: {why}",
    )


def script(way):
    said.clear()
    with in_mode("dynamic"), no_dense_all_reduce():
        model = network = start_weights(mlp())
        optimizer = adamw(network.parameters())
        if way == "fused":
            train(
                model,
                [optimizer],
                average=lambda: fused_allreduce_gradients(model.parameters(), None),
            )
            return values(model), said
        model = paddle.DataParallel(network)
        if dist.get_rank() == 0:
            # As an evaluation on one rank does, which must not start a collective.
            loss_of(model, 0)
        # It is the newest, and is taken for the model's until the other one steps.
        unused = paddle.optimizer.Adam(parameters=network.parameters()) if way == "spare" else None
        train(model, [optimizer])
        assert unused is None or not unused.state_dict()
        return values(model), said


@pytest.mark.parametrize("way", ["reducer", "fused", "spare"])
def test_it_gives_the_same_bits_as_compress(two, ranks, way):
    results, (lines, _) = zip(*two.run(script, way), strict=True)
    assert lines == [
        "compressing the gradients of 503 parameters (AdamW) to 1 bit, among 2 ranks, in 1 level."
    ]
    expected = ranks(2).run(explicit.bare)[0]
    # The first residuals are lost with the spare optimizer's exchange.
    assert_replicas(results, expected if way != "spare" else results[0], 0)


def two_optimizers():
    with in_mode("dynamic"):
        network = start_weights(mlp())
        momentum = paddle.optimizer.Momentum(0.05, parameters=network[2].parameters())
        train(model := paddle.DataParallel(network), [adamw(network[0].parameters()), momentum])
        return values(model)


def test_several_optimizers(two, ranks):
    expected, _ = ranks(2).run(explicit.two_optimizers, "apart")[0]
    assert_replicas(two.run(two_optimizers), expected, 1e-6)


def partly_wrapped():
    with in_mode("dynamic"):
        network = start_weights(mlp())
        model = paddle.nn.Sequential(paddle.DataParallel(network[0]), network[1], network[2])
        train(model, [adamw(network.parameters(), None)])
        return values(network[0]), values(network[2])


def test_parameters_that_the_script_keeps_apart_stay_apart(two):
    (shared, own), (other_shared, other_own) = two.run(partly_wrapped)
    assert_replicas([other_shared], shared, 0)
    assert not np.allclose(own[0], other_own[0])


def in_phases():
    with in_mode("dynamic"):
        model = paddle.DataParallel(start_weights(mlp()))
        train(model, [first := adamw(model.parameters())])
        said.clear()
        train(model, [paddle.optimizer.Lamb(parameters=model.parameters())])
        assert "(Lamb) to 4 bits" in said[0]
        with pytest.raises(NotImplementedError, match="more than one of the optimizers"):
            train(model, [first])
        return values(model)


def test_a_later_optimizer_takes_the_place_of_an_earlier_one(two):
    first, second = two.run(in_phases)
    assert_replicas([second], first, 0)


def one_model_after_another(is_wrapped):
    with in_mode("dynamic"):
        optimizers = []
        for _ in range(3):
            model = paddle.DataParallel(mlp()) if is_wrapped else mlp()
            average = functools.partial(fused_allreduce_gradients, model.parameters(), None)
            train(model, [optimizer := adamw(model.parameters())], [0], average)
            optimizers.append((weakref.ref(optimizer), weakref.ref(model.parameters()[0])))
        gc.collect()
        return [[alive() is not None for alive in both] for both in optimizers]


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_finished_models_are_freed(two, is_wrapped):
    for alive in two.run(one_model_after_another, is_wrapped):
        assert alive == [[False, False], [False, False], [True, True]]


def what_cannot_be_replaced():
    with in_mode("dynamic"):
        optimizer = adamw((model := mlp()).parameters())
        with pytest.raises(NotImplementedError, match="Call fused_allreduce_gradients"):
            train(model, [optimizer], average=lambda: dist.all_reduce(model[0].weight.grad))
        with pytest.raises(NotImplementedError, match="--enable_auto_parallel false"):
            dist.shard_optimizer(optimizer)
    with in_mode("pir"), pytest.raises(NotImplementedError, match="enable_static or to_static"):
        paddle.optimizer.SGD().minimize(mlp()(paddle.static.data("x", [2, 6])).sum())
    test_sharding.join({"dp_degree": 1, "sharding_degree": 2})
    with in_mode("dynamic"), pytest.raises(NotImplementedError, match="not sharded in a way that"):
        train(model := mlp(), [adamw(model.parameters())])


def test_what_cannot_be_replaced_is_an_error_that_names_the_option(two):
    two.run(what_cannot_be_replaced)


SCRIPT = """
import ctypes, os, time
# Rank 1 disconnects while rank 0 exits, which aborts rank 0 if its store is still alive.
if os.environ["PADDLE_TRAINER_ID"] == "0":
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(3), None)
import paddle
paddle.distributed.init_parallel_env()
model = paddle.DataParallel(paddle.nn.Linear(512, 512, bias_attr=False))
optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
for _ in range(3):
    model(paddle.randn([2, 512])).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
print("weight", model.parameters()[0].numpy().sum())
time.sleep(1.5 * paddle.distributed.get_rank())
"""


def launched(folder, *arguments):
    command = [*launch.command(2, folder), str(Path(sys.executable).with_name("paddle-ext"))]
    with launch.started([*command, *map(str, arguments)], folder / "launcher.log") as launcher:
        assert launcher.wait(200) == 0, launch.log_tails(folder)
    return [(folder / f"workerlog.{rank}").read_text() for rank in range(2)]


def test_under_the_launcher(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    logs = launched(tmp_path, "run", "--bits", "2", tmp_path / "train.py")
    assert len({re.search(r"weight \S+", log)[0] for log in logs}) == 1
    assert "paddle-ext: " not in logs[1]
    first, last = re.findall(r"paddle-ext: (.*)", logs[0])
    assert "262,144 parameters (Momentum) to 2 bits, among 2 ranks, in 1 level" in first
    assert re.match(r"rank 0 sent 333,\d+ bytes in 3 exchanges, 9\.4 times fewer .* waited", last)
    assert last.endswith("Exchanges at 4 bits or more: 2 at the start.")


def test_a_job_that_never_closes_its_exchange_exits_cleanly(tmp_path):
    line = "import paddle_ext; paddle_ext.distributed.compress(model, optimizer)\n"
    (tmp_path / "train.py").write_text(SCRIPT.replace("for _ in", f"{line}for _ in"))
    command = [*launch.command(2, tmp_path), str(tmp_path / "train.py")]
    with launch.started(command, tmp_path / "launcher.log") as launcher:
        assert launcher.wait(200) == 0, launch.log_tails(tmp_path)
