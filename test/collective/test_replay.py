"""The benchmarks' replay of many ranks in one process, against real ranks."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from benchmarks.convergence.replay import Replay
from flows import in_mode, value
from paddle_ext.distributed import compress
from paddle_ext.optimizer import AdamW
from reference import assert_close

SHAPES, STEPS, CLIP_NORM = [(40, 50), (300,), (70, 90)], 9, 20.0


def new_params():
    ones = paddle.nn.initializer.Constant(1)
    return [paddle.create_parameter(s, "float32", default_initializer=ones) for s in SHAPES]


def loss_of(params, step, rank):
    rng = np.random.default_rng((step, rank))
    return sum((p * paddle.to_tensor(rng.normal(size=p.shape), "float32")).sum() for p in params)


def both_ways():
    with in_mode("dynamic"):
        real, replayed, size = new_params(), new_params(), dist.get_world_size()
        clip = paddle.nn.ClipGradByGlobalNorm(CLIP_NORM)
        optimizer = paddle.optimizer.AdamW(0.01, parameters=real, grad_clip=clip)
        replay = Replay(AdamW(0.01, parameters=replayed), size, CLIP_NORM)
        with compress(paddle.nn.ParameterList(real), optimizer):
            for step in range(STEPS):
                loss_of(real, step, dist.get_rank()).backward()
                optimizer.step()
                optimizer.clear_grad()
                replay.step(loss_of(replayed, step, rank) for rank in range(size))
        return list(map(value, real)), list(map(value, replayed))


@pytest.mark.gloo_only
@pytest.mark.parametrize("size", [2, 4])
def test_the_replay_gives_the_weights_of_real_ranks(ranks, size):
    assert_close(*ranks(size).run(both_ways)[0], 1e-6)
