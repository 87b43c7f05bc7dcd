"""A job that is stopped, or loses a rank, still saves and ends as the dense one does."""

import os
import signal
import sys

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from sharded_jobs import Training, flat, saved

from benchmarks import fleet_on_cpu
from benchmarks.scripts.job import CLASS, COMPRESS, RUN, job

LONG = pytest.mark.long


def run_on_two_ranks(function, *arguments):
    """Returns their exit statuses."""
    script = f"import sys, test_endings; test_endings.{function.__name__}(*sys.argv[1:])"
    with jobs.without_the_launcher(2, script, *map(str, arguments)) as processes:
        for process in processes:
            print(*process.communicate(timeout=100))
    return [process.returncode for process in processes]


def loses_a_rank(how, path):
    fleet_on_cpu.shard_over_all()
    training = Training(COMPRESS, ("split_param",))
    state = training.model.state_dict()
    np.save(f"{path}{dist.get_rank()}.npy", flat(training.run(range(4)).model))
    try:
        if how == "is interrupted":
            signal.raise_signal(signal.SIGINT)
        elif how == "is killed" and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "raises" and dist.get_rank() == 1:
            raise ValueError("a bad batch")
        elif how == "exits" and dist.get_rank() == 1:
            sys.exit(1)
        elif how == "exits":
            dist.all_reduce(paddle.ones([1]))
        training.run([4])
    finally:
        if dist.get_rank() == 0:
            paddle.save(state, path)


@pytest.mark.parametrize(
    ("how", "statuses"),
    [
        ("is killed", [1, -signal.SIGKILL]),
        ("exits", [1, 1]),
        pytest.param("raises", [1, 1], marks=LONG),
        pytest.param("is interrupted", [-signal.SIGINT] * 2, marks=LONG),
    ],
    ids=str,
)
def test_the_first_rank_saves_when_the_second(tmp_path, how, statuses):
    path = tmp_path / "model"
    assert run_on_two_ranks(loses_a_rank, how, path) == statuses
    np.testing.assert_array_equal(flat(paddle.load(str(path)).values()), np.load(f"{path}1.npy"))


def stop_during_backward(model, loss, times):
    """Returns what the handler has saved, which then calls `sys.exit(0)`."""
    files = []

    def handler(*_):
        files.append(saved(model))
        sys.exit(0)

    def send(_):
        for _ in range(times):
            signal.raise_signal(signal.SIGTERM)

    loss.register_hook(send)
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit) as caught:
            loss.backward()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert caught.value.code == 0
    np.testing.assert_array_equal(files, [flat(model.parameters())])
    return files[0]


def is_stopped_when_sharded():
    with Training(COMPRESS, ("split_param",)) as training:
        model = training.run(range(3)).model
        return stop_during_backward(model, model(3), times=2)


def test_a_handler_exits_from_a_sharded_backward_pass(two):
    np.testing.assert_array_equal(*two.run(is_stopped_when_sharded))


def is_stopped(way):
    with job(way, **{} if way == RUN else {"bucket_numel": 9000}) as own:
        model, optimizer = own.start()
        for step in range(4):
            own.loss(model, step).backward()
            optimizer.step()
            optimizer.clear_grad()
        return stop_during_backward(model, own.loss(model, 4), times=1)


@pytest.mark.parametrize("way", [COMPRESS, RUN, CLASS])
def test_a_handler_exits_from_a_backward_pass_under_data_parallel(ranks, way):
    np.testing.assert_array_equal(*ranks(2).run(is_stopped, way))


def is_preempted(path):
    """The second rank ends between two steps, while the first is in its next backward pass."""
    fleet_on_cpu.shard_over_all()
    model = (training := Training(COMPRESS, ("split_param",))).run(range(3)).model

    def handler(*_):
        paddle.save(model.state_dict(), f"{path}{dist.get_rank()}")
        sys.exit(0)

    signal.signal(signal.SIGTERM, handler)
    if dist.get_rank() == 1:
        signal.raise_signal(signal.SIGTERM)
    model[0].register_hook(lambda _: signal.raise_signal(signal.SIGTERM))
    training.run([3])


@LONG
def test_a_preempted_job_ends_with_status_0(tmp_path):
    path = tmp_path / "model"
    assert run_on_two_ranks(is_preempted, path) == [0, 0]
    np.testing.assert_array_equal(*(flat(paddle.load(f"{path}{i}").values()) for i in range(2)))
