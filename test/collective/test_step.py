"""What one step costs beside its data, and that all its callers follow one rule."""

import os
import pkgutil
from unittest import mock

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import test_compress
from jobs import assert_replicas
from test_scripts import train

from benchmarks.scripts.job import COMPRESS, job
from flows import Replay, in_mode
from paddle_ext._paddle import wrapped
from paddle_ext.distributed._comm.channel import Channel
from paddle_ext.distributed._core.fallback import FIRST_STEPS
from paddle_ext.optimizer import BinaryAdamW, BinarySGD, TernaryAdamW
from reference import randoms


class OwnClip(paddle.nn.ClipGradByGlobalNorm):
    pass


def messages_of_a_step(own_clip_on, overlap):
    calls, begin = [], Channel.begin

    def noting(channel, call, *arguments, **fields):
        calls.append(call.name)
        return begin(channel, call, *arguments, **fields)

    make = OwnClip if dist.get_rank() in own_clip_on else paddle.nn.ClipGradByGlobalNorm
    with (
        mock.patch.dict(os.environ, PADDLE_EXT_OVERLAP=overlap),
        job(COMPRESS, bucket_numel=9000) as own,
    ):
        model, optimizer = own.start("AdamW", 0.002, grad_clip=make(1.0))
        for param in model.parameters():
            # Then no element lacks a gradient, and no mask has to travel.
            param.register_hook(lambda grad: grad + 1e-6)
        train(own, model, optimizer, range(5))
        with mock.patch.object(Channel, "begin", noting):
            train(own, model, optimizer, [5])
    return calls


@pytest.mark.parametrize(
    ("own_clip_on", "overlap", "calls"),
    [
        ([], "0", ["STEP", "CONFIRM"]),
        ([], "1", ["BACKWARD", "STEP", "CONFIRM"]),
        ([1], "0", ["STEP", "CONFIRM", "CLIP"]),
    ],
)
def test_a_step_waits_for_few_messages(ranks, own_clip_on, overlap, calls):
    assert ranks(2).run(messages_of_a_step, own_clip_on, overlap) == [calls] * 2


def wrapped_by_a_plain_job():
    def functions():
        rows = [row for row in wrapped.ROWS if row.when is not wrapped.When.MUON]
        return [pkgutil.resolve_name(row.path) for row in rows]

    paddle.distributed.init_parallel_env()
    before = functions()
    with job(COMPRESS) as own:
        train(own, *own.start("AdamW", 0.002), range(2))
        during = functions()
    assert functions() == before
    return sum(one is not other for one, other in zip(before, during, strict=True))


@pytest.mark.gloo_only
def test_a_plain_job_wraps_twelve_functions_and_gives_them_back(new_ranks):
    # On shared ranks, an earlier test's compressed optimizer may still hold them.
    assert new_ranks(2).run(wrapped_by_a_plain_job) == [12, 12]


def after_first_steps(step, rank, shapes):
    """Only `compress` falls back in its first steps, which leave nothing if they are zeros."""
    return [grad * (step >= FIRST_STEPS) for grad in jobs.grads(step, rank, shapes)]


def in_both_ways(ours, stock, bits, options, clip_norm):
    shapes, steps = test_compress.SHAPES, range(12)

    def with_clip():
        return options | {"grad_clip": clip_norm and paddle.nn.ClipGradByGlobalNorm(clip_norm)}

    with in_mode("dynamic"):
        one = Replay(lambda p: ours(0.1, parameters=p, **with_clip()), randoms(50, shapes))
        for step in steps:
            one.step(after_first_steps(step, dist.get_rank(), shapes))
        fused = one.values()
    with test_compress.job(stock, with_clip(), bits=bits) as two:
        return fused, two.run(steps, after_first_steps)


@pytest.mark.parametrize(
    ("ours", "stock", "bits", "options", "clip_norm", "size"),
    [
        (BinarySGD, paddle.optimizer.Momentum, 1, {"momentum": 0.9, "weight_decay": 0.1}, None, 3),
        (BinarySGD, paddle.optimizer.Momentum, 1, {"momentum": 0.9}, 30.0, 2),
        (BinaryAdamW, paddle.optimizer.AdamW, 1, test_compress.ADAM, 30.0, 2),
        (TernaryAdamW, paddle.optimizer.AdamW, 2, test_compress.ADAM, None, 3),
    ],
)
def test_a_class_and_compress_follow_the_same_rule(
    ranks, ours, stock, bits, options, clip_norm, size
):
    fused, hooked = zip(
        *ranks(size).run(in_both_ways, ours, stock, bits, options, clip_norm), strict=True
    )
    assert_replicas(hooked, fused[0], 1e-5)
    assert np.abs(fused[0][1] - randoms(50, test_compress.SHAPES)[1]).mean() > 0.01
