"""What ranks run for several tests, and the reference for it."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.amp.auto_cast import amp_global_state

import reference
from flows import OPTIMIZERS, Replay, in_mode
from reference import assert_close, randoms

SHAPES = [(3,), (17, 31), (1,), (7, 256), (0,), (2500,), ()]


def join():
    if dist.get_world_size() > 1:
        dist.init_parallel_env()


@contextlib.contextmanager
def without_the_launcher(size, script, *arguments):
    """Which would end the surviving ranks itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoints = [f"127.0.0.1:{port + rank}" for rank in range(size)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PADDLE_TRAINERS_NUM": str(size),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, endpoint in enumerate(endpoints):
            process = subprocess.Popen(
                [sys.executable, "-c", script, *arguments],
                env=environment
                | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                # A shell's background job inherits an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def scaler(is_on=True):
    """Its scale grows in every second step."""
    # GradScaler turns itself off on a CPU, though its kernels are there.
    with pytest.MonkeyPatch.context() as places:
        for place in (paddle.base.libpaddle.CPUPlace, paddle.base.libpaddle.Place):
            places.setattr(place, "is_gpu_place", lambda _: True, raising=False)
        places.setattr(amp_global_state(), "amp_dtype", "float16")
        made = paddle.amp.GradScaler(is_on, 1024.0, 4.0, 0.5, 2, 1)
    assert made.is_enable() == is_on
    if is_on:
        # Its log line fails on a scale of shape [1] under NumPy 2.4.
        made._scale = made._scale.reshape([])
    return made


def grads(step, rank, shapes=SHAPES):
    # With like scales, the mean of three packets can rotate to an exact 0, whose sign is a toss-up.
    return [reference.rounded(g / 7**rank, "float32") for g in randoms((step, rank), shapes)]


def replay(codec="binary", shapes=SHAPES, dtype="float32", **options):
    def make(params):
        return OPTIMIZERS[codec][0](0.1, parameters=params, **options)

    return Replay(make, randoms(50, shapes, dtype), dtype)


def run(one, steps, shapes=SHAPES):
    for step in steps:
        one.step(grads(step, dist.get_rank(), shapes))
    return one.values()


def train(codec, options, shapes=SHAPES, mode="dynamic", steps=6):
    with in_mode(mode):
        one = replay(codec, shapes, **options)
        return run(one, range(steps), shapes), one.optimizer.stats


def references(codec="binary", shapes=SHAPES, **options):
    make = OPTIMIZERS.get(
        codec, (None, functools.partial(reference.CompressedMomentum, codec=codec))
    )
    return placed([make[1](x, **options) for x in randoms(50, shapes)])


def placed(expected):
    """Tells each parameter's reference where its first block lies."""
    blocks = [len(reference.blocks(one.down)) for one in expected]
    for one, first in zip(expected, np.cumsum([0, *blocks]), strict=False):
        one.first_shard = first
    return expected


def follow(expected, steps, size, shapes=SHAPES, grads_of=grads, clip_norm=None):
    for step in steps:
        by_rank = [grads_of(step, rank, shapes) for rank in range(size)]
        reference.step_all(expected, by_rank, 0.1, clip_norm)
    return [one.x for one in expected]


def assert_replicas(results, expected, tolerance=1e-5):
    for values in results:
        assert [np.asarray(x).tobytes() for x in values] == [x.tobytes() for x in results[0]]
    assert_close(results[0], expected, tolerance)


def assert_follows_recording(recordings, steps, rate=0.05):
    """Each replica's recording is its start, its gradients in each step, and its end."""
    starts, recorded, ends = zip(*recordings, strict=True)
    expected = [reference.CompressedMomentum(x, "binary") for x in starts[0]]
    for step in steps:
        for i, one in enumerate(expected):
            one.step_ranks([by_step[step][i] for by_step in recorded], rate)
    assert_replicas(ends, [one.x for one in expected])
