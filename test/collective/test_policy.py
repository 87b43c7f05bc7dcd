"""What gets more than 1 bit, what the user is told of it, and what the classes refuse."""

import contextlib
import functools
import io
import time

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas
from test_scripts import train

import paddle_ext
from benchmarks.scripts import demands, habits
from benchmarks.scripts.job import COMPRESS, DENSE, RUN, job, run
from flows import in_mode, snapshot
from paddle_ext.distributed._api import handle_of
from paddle_ext.distributed._hooks.hook import open_hooks
from paddle_ext.distributed._hooks.run import Automatic
from paddle_ext.optimizer import BinaryAdamW, BinarySGD


def told(function, *arguments):
    """Its result, and our lines."""
    with contextlib.redirect_stderr(printed := io.StringIO()):
        result = function(*arguments)
    return result, [line for line in printed.getvalue().splitlines() if "paddle-ext:" in line]


@pytest.mark.parametrize(
    ("script", "tolerance", "reason"),
    [
        (demands.has_small_features, 0.03, None),
        (demands.divides_a_sum, 0.05, "varies much between steps"),
        (demands.clips_a_sum, 0.05, "varies much between steps"),
        (demands.attacks_a_weight, 0.1, "reads them between two backward passes"),
        (demands.subclasses_adamw, 0.01, "its own _append_optimize_op"),
        (demands.searches_with_lbfgs, 1e-5, "travel exactly"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_demanding_script_trains_as_densely_and_says_why_once(ranks, script, tolerance, reason):
    dense, found = [], []
    for seed in range(3 if "sum" in script.__name__ else 1):
        dense.append(ranks(2).run(run, script, DENSE, seed)[0].figure)
        (first, lines), (second, others) = ranks(2).run(told, run, script, RUN, seed)
        assert_replicas([second.weights], first.weights, 0)
        assert [reason in line and "--bits 1" in line for line in lines] == [True] * bool(reason)
        assert not others
        found.append(first.figure)
    assert np.mean(found) == pytest.approx(np.mean(dense), rel=tolerance)


@pytest.mark.parametrize(
    "script", [demands.divides_a_sum, demands.attacks_a_weight], ids=lambda x: x.__name__
)
def test_bits_that_are_asked_for_override_a_rule_but_not_in_silence(ranks, script):
    result, (line,) = ranks(2).run(told, run, script, COMPRESS, 0, {"bits": 1})[0]
    assert "keep the bits that were asked for" in line
    assert (result.stats.edited_tensors, "varying factor" in result.stats.careful_steps) == (0, 0)


def lbfgs_under_run():
    automatic = Automatic(None, (said := []).append)
    with contextlib.closing(automatic):
        run(demands.searches_with_lbfgs, DENSE)
    return said


def test_run_does_not_say_that_a_closure_has_averaged_nothing(ranks):
    (line,), _ = ranks(2).run(lbfgs_under_run)
    assert "(LBFGS) exactly" in line


def test_a_job_that_sends_exactly_counts_no_fallback(ranks):
    result = ranks(2).run(run, habits.ALL[0], COMPRESS, 0, {"bits": 32})[0]
    assert result.stats.steps > 0
    assert result.stats.careful_steps == {}


def divides_by_a_fixed_count(own):
    model, optimizer = own.start()

    def divide(*_):
        for param in model.parameters():
            param.grad.detach().scale_(1 / 32)

    train(own, model, optimizer, range(60), 1, divide)


def uses_a_scaler(own):
    (model, optimizer), scaler = own.start(), jobs.scaler()
    for step in range(30):
        scaler.scale(own.loss(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()


@pytest.mark.parametrize(
    "script",
    [habits.clips_by_hand, habits.logs_the_norm, divides_by_a_fixed_count, uses_a_scaler],
    ids=lambda script: script.__name__,
)
def test_a_plain_script_stays_at_1_bit_and_is_told_nothing(ranks, script):
    result, lines = ranks(2).run(told, run, script, COMPRESS)[0]
    assert (result.stats.careful_steps, result.stats.edited_tensors, lines) == ({"start": 2}, 0, [])


class Logged(paddle.optimizer.Momentum):
    def state_dict(self):
        return super().state_dict()


class Signs(paddle.optimizer.Momentum):
    def step(self):
        for param in self._parameter_list:
            param.detach().subtract_(self.get_lr() * param.grad.sign())


class OursWithItsOwnUpdate(paddle_ext.optimizer.AdamW):
    def _append_optimize_op(self, block, pair):
        return super()._append_optimize_op(block, pair)


def patched(rate, parameters):
    optimizer = paddle.optimizer.AdamW(rate, parameters=parameters)
    optimizer._append_optimize_op = lambda block, pair: None
    return optimizer


def bits_of(make, way, bits=None):
    with job(way, bits=bits) as own:
        train(own, *own.start(make, 1e-3), range(3))
        return open_hooks[-1].reducers[0].policy.encoding.codec.bits


@pytest.mark.parametrize("way", [COMPRESS, RUN])
def test_only_an_update_that_is_known_gets_1_bit(ranks, way):
    makers = Logged, paddle_ext.optimizer.AdamW, Signs, OursWithItsOwnUpdate, patched
    results = [ranks(2).run(told, bits_of, make, way)[0] for make in makers]
    assert [(bits, len(lines)) for bits, lines in results] == [(1, 0)] * 2 + [(4, 1)] * 3
    assert ranks(2).run(told, bits_of, Signs, way, 1)[0] == (1, [])


def reads_once_between_passes():
    with job(COMPRESS) as own:
        (model, optimizer), counts = own.start(), []
        exchange = handle_of(open_hooks[-1])

        def look(step, part):
            if (step, part, dist.get_rank()) == (3, 0, 1):
                assert model.parameters()[0].grad.any()

        for step in range(106):
            train(own, model, optimizer, [step], 1 + (step == 3), look)
            counts.append(own.stats().edited_tensors)
            if step == 50:
                exchange.set_state_dict(snapshot(exchange.state_dict()))
        return counts


def test_one_read_between_passes_counts_for_100_steps_on_all_ranks(ranks):
    assert ranks(2).run(reads_once_between_passes) == [[0] * 3 + [1] * 100 + [0] * 3] * 2


def shards_automatically(compresses_first):
    with job(DENSE) as own, contextlib.ExitStack() as stack:
        optimizer = own.optimizer(model := own.mlp(), "AdamW")
        with pytest.raises(NotImplementedError, match="Auto-parallel"):
            if compresses_first:
                stack.enter_context(paddle_ext.distributed.compress(model, optimizer))
            paddle_ext.distributed.compress(model, dist.shard_optimizer(optimizer))


@pytest.mark.parametrize("compresses_first", [False, True])
def test_auto_parallel_is_refused(ranks, compresses_first):
    ranks(2).run(shards_automatically, compresses_first)


def times_a_slow_clip():
    def clip(pairs):
        time.sleep(0.1 * dist.get_rank())
        return pairs

    with job(COMPRESS) as own:
        model, optimizer = own.start()
        optimizer._grad_clip = clip
        train(own, model, optimizer, range(4))
        return own.stats()


def test_a_wait_after_the_clip_is_not_taken_off_the_codecs_time(ranks):
    stats, _ = ranks(2).run(times_a_slow_clip)
    assert min(stats.codec_seconds, stats.wait_seconds) > 0


# The compressed classes.


def clips_by_value(make):
    with in_mode("dynamic"):
        params, clip = paddle.nn.Linear(2, 2).parameters(), paddle.nn.ClipGradByValue(1.0)
        refusal = functools.partial(
            pytest.raises, NotImplementedError, match="ClipGradByValue.*distributed.compress"
        )
        with refusal():
            make(parameters=params, grad_clip=clip)
        optimizer = make(parameters=params)
        optimizer._grad_clip = clip
        with refusal():
            optimizer.apply_gradients([(param, paddle.ones_like(param)) for param in params])
        assert optimizer.stats.steps == 0


@pytest.mark.parametrize("make", [BinarySGD, BinaryAdamW])
def test_a_class_refuses_a_clip_by_value_on_several_ranks(ranks, make):
    ranks(2).run(clips_by_value, make)


def fits_least_squares(mode, rate, momentum, noise=0.1):
    """Returns the last loss, or the error."""
    truth = np.random.default_rng(0).standard_normal((64, 16))
    with in_mode(mode):
        model = paddle.nn.Linear(64, 16)
        optimizer = BinarySGD(rate, momentum, model.parameters())

        def minimized(x, y):
            loss = 8 * paddle.nn.functional.mse_loss(model(x), y)
            if mode == "dynamic":
                loss.backward()
            optimizer.minimize(loss)
            return loss

        if mode != "dynamic":
            loss = minimized(paddle.static.data("x", [128, 64]), paddle.static.data("y", [128, 16]))
            (executor := paddle.static.Executor()).run(paddle.static.default_startup_program())
        try:
            for step in range(200):
                random = np.random.default_rng((step, dist.get_rank()))
                x = random.standard_normal((128, 64), np.float32)
                y = np.float32(x @ truth + noise * random.standard_normal((128, 16)))
                if mode == "dynamic":
                    found = minimized(paddle.to_tensor(x), paddle.to_tensor(y)).item()
                    optimizer.clear_grad()
                else:
                    (found,) = executor.run(feed={"x": x, "y": y}, fetch_list=[loss])
        except Exception as error:
            return str(error)
        return float(found)


@pytest.mark.parametrize(
    ("size", "mode", "rate", "momentum"),
    [
        (2, "dynamic", 0.7, 0),
        (3, "dynamic", 0.7, 0),
        (2, "dynamic", 0.35, 0.9),
        (2, "dynamic", 0.5, 0.5),
        (1, "legacy", 0.7, 0),
        (1, "pir", 0.7, 0),
    ],
)
def test_binary_sgd_stops_at_a_rate_at_which_it_diverges(ranks, size, mode, rate, momentum):
    for error in ranks(size).run(fits_least_squares, mode, rate, momentum):
        assert f"diverges at learning_rate={rate}" in str(error)


@pytest.mark.parametrize(
    ("rate", "momentum", "noise"), [(0.3, 0, 0.1), (0.3, 0, 0), (0.03, 0.9, 0.1)]
)
def test_binary_sgd_goes_on_at_a_rate_at_which_it_converges(ranks, rate, momentum, noise):
    assert all(
        loss < 0.2 for loss in ranks(2).run(fits_least_squares, "dynamic", rate, momentum, noise)
    )
