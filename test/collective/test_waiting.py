"""Ranks that are late, are in other calls, fail alone or are interrupted."""

import contextlib
import functools
import io
import itertools
import signal
import time

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import SHAPES, assert_replicas, follow, references

from flows import Replay, in_mode, snapshot
from paddle_ext.distributed import compress
from paddle_ext.distributed._comm import watchdog
from paddle_ext.nn import contrastive_loss
from reference import randoms


def late(mode, seconds, report_seconds=None):
    with (
        in_mode(mode),
        contextlib.redirect_stderr(io.StringIO()) as said,
        pytest.MonkeyPatch.context() as patch,
    ):
        if report_seconds:
            patch.setattr(watchdog, "_REPORT_SECONDS", report_seconds)
        shapes = SHAPES[:4]
        one = jobs.replay(shapes=shapes)
        jobs.run(one, [0], shapes)
        time.sleep(seconds * (dist.get_rank() == 1))
        return jobs.run(one, [1], shapes), said.getvalue()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        # Longer than Gloo's own time-out, too.
        pytest.param(
            ("dynamic", 40),
            "30 s in a training step (backward() or step()) for rank 1. ",
            marks=pytest.mark.long,
        ),
        (("dynamic", 6, 3), "3 s in a training step (backward() or step()) for rank 1. "),
        (("pir", 6, 3), "3 s in a run of a static program for rank 1. "),
    ],
)
def test_a_late_rank_is_named_and_waited_for(ranks, arguments, said):
    values, reports = zip(*ranks(3).run(late, *arguments), strict=True)
    assert_replicas(values, follow(references(shapes=SHAPES[:4]), range(2), 3, SHAPES[:4]))
    assert [f"rank {rank} has waited {said}" in text for rank, text in enumerate(reports)] == [
        True,
        False,
        True,
    ]


def in_different_calls(other, options):
    with in_mode("dynamic"):
        one, second = jobs.replay(**options), jobs.replay(**options)
        jobs.run(one, range(2)), jobs.run(second, [0])
        calls = {
            "consolidate": one.optimizer.consolidated_state_dict,
            "loss": lambda: contrastive_loss(paddle.ones([2, 3]), paddle.ones([2, 3]), 1.0),
            "setup": jobs.replay,
            "step": lambda: jobs.run(second, [1]),
        }
        with pytest.raises(RuntimeError, match="different calls") as caught:
            jobs.run(one, [9]) if dist.get_rank() else calls[other]()
        return jobs.run(one, range(2, 4)), str(caught.value)


@pytest.mark.parametrize(
    ("size", "other", "said"),
    [
        (2, "consolidate", "rank 0 in consolidated_state_dict(); rank 1 in a training step"),
        (3, "loss", "rank 0 in contrastive_loss(); ranks 1, 2 in a training step"),
        (4, "consolidate", "ranks 1, 2, 3 in a training step"),
        (2, "setup", "rank 0 in the setup"),
        (2, "step", "step()) of optimizer"),
    ],
)
def test_ranks_in_different_calls_all_get_an_error_and_can_go_on(ranks, size, other, said):
    values, errors = zip(*ranks(size).run(in_different_calls, other, {}), strict=True)
    assert all(said in error for error in errors)
    assert_replicas(values, follow(references(), range(4), size))


class Fails:
    is_due = False

    def __call__(self, pairs):
        if self.is_due and dist.get_rank() == 1:
            raise KeyError("no clip today")
        return super().__call__(pairs)


def with_a_failing_clip(kind, clip_class, fails):
    with in_mode("dynamic"), contextlib.ExitStack() as stack:
        clip, shapes = type("Clip", (Fails, clip_class), {})(0.5), SHAPES[:4]
        if kind.startswith("compress"):
            one = Replay(
                lambda p: paddle.optimizer.Adam(0.1, parameters=p, grad_clip=clip),
                randoms(50, shapes),
            )
            model = paddle.nn.ParameterList(one.params)
            sender = stack.enter_context(compress(model, one.optimizer, bits=int(kind[-1])))
            one.step = functools.partial(step_with_plain_gradients, one)
        else:
            one = jobs.replay(kind, shapes, grad_clip=clip)
            sender = one.optimizer
        before = jobs.run(one, range(2), shapes), snapshot(one.optimizer.state_dict())
        clip.is_due = True
        told = (
            pytest.raises(KeyError)
            if dist.get_rank() == 1
            else pytest.warns(RuntimeWarning, match="on rank 1")
        )
        with told if fails else contextlib.nullcontext():
            jobs.run(one, [9] * fails, shapes)
        np.testing.assert_equal((one.values(), snapshot(one.optimizer.state_dict())), before)
        clip.is_due = False
        values = jobs.run(one, range(2, 4), shapes)
        assert (sender.stats.steps, sender.stats.skipped_steps) == (4, fails)
        return values


def step_with_plain_gradients(one, grads):
    for param, grad in zip(one.params, grads, strict=True):
        param._copy_gradient_from(paddle.to_tensor(grad, "float32"))
    one.optimizer.step()


@pytest.mark.parametrize(
    ("kind", "clip"),
    [
        *((kind, paddle.nn.ClipGradByGlobalNorm) for kind in ("binary", "binary_adamw")),
        *itertools.product(
            ["compress 1", "compress 4"],
            [paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByValue],
        ),
    ],
)
def test_a_clip_that_raises_on_one_rank_skips_the_step_on_all(ranks, kind, clip):
    results = ranks(3).run(with_a_failing_clip, kind, clip, True)
    # Under compress the gradients have travelled by then, so the residuals have moved on.
    expected = (
        results if "compress" in kind else ranks(3).run(with_a_failing_clip, kind, clip, False)
    )
    assert_replicas(results, expected[0], 0)


SCRIPT = """
import os, sys, time
import paddle, paddle.distributed as dist
from paddle_ext.distributed._comm import watchdog
from paddle_ext.optimizer import BinaryAdamW

dist.init_parallel_env()
rank, case, due = dist.get_rank(), sys.argv[1], []
watchdog._REPORT_SECONDS = 3.0


def ratio(param):
    if due:
        raise KeyError(due.pop())
    return 1.0


def step():
    model(paddle.ones([1, 4])).sum().backward()
    optimizer.step()


model = paddle.nn.Linear(4, 4)
optimizer = BinaryAdamW(parameters=model.parameters(), lr_ratio=ratio)
step()
if case.startswith("fail"):
    due += ["no ratio"] * (rank == 0 or case == "fail on all")
    try:
        step()
    except KeyError:
        step()
elif rank == 0:
    print("waiting", flush=True)
    step()
elif case == "interrupt":
    time.sleep(100)
"""


@pytest.mark.parametrize(
    ("case", "status", "said"),
    [
        ("interrupt", -signal.SIGINT, "KeyboardInterrupt"),
        ("fewer batches", 1, "had fewer batches"),
        ("fail on one", 1, "An error ended a training step (backward() or step()) on this rank"),
        ("fail on all", 0, ""),
    ],
)
def test_a_job_ends_with_its_cause_and_without_an_abort(case, status, said):
    with jobs.without_the_launcher(2, SCRIPT, case) as (first, _):
        if case == "interrupt":
            assert "waiting\n" in iter(first.stdout.readline, "")
            time.sleep(0.5)
            first.send_signal(signal.SIGINT)
        _, errors = first.communicate(timeout=60)
    assert (first.returncode, said in errors) == (status, True), errors


def program_against_a_checkpoint():
    with in_mode("pir"):
        one = jobs.replay()
        jobs.run(one, [0])
        with pytest.raises(Exception, match="different calls"):
            jobs.run(one, [9]) if dist.get_rank() else one.optimizer.consolidated_state_dict()
        return jobs.run(one, [1])


def test_a_programs_run_that_meets_another_call_is_an_error_and_changes_nothing(ranks):
    assert_replicas(ranks(2).run(program_against_a_checkpoint), follow(references(), range(2), 2))
