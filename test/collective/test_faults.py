"""Bad gradients, ranks that disagree, and ranks that are late or gone."""

import os
import signal
import warnings

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import SHAPES, assert_replicas, follow, references

from benchmarks import fleet_on_cpu
from flows import Replay, in_mode, snapshot
from paddle_ext._commands.self_test import kernels, report
from paddle_ext.distributed._comm.channel import Channel, Pending
from paddle_ext.optimizer import BinarySGD, TernarySGD
from reference import randoms


def one_bad_gradient(mode, bad, options):
    shapes = SHAPES[:4]
    with in_mode(mode):
        one = jobs.replay(shapes=shapes, **options)
        before = jobs.run(one, range(2), shapes), snapshot(one.optimizer.state_dict())
        grads = jobs.grads(99, dist.get_rank(), shapes)
        if dist.get_rank() == 1 and bad == "scaler":
            one.optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([True]))
        elif dist.get_rank() == 1:
            grads[1][16, 30] = bad
        one.step(grads)
        np.testing.assert_equal((one.values(), snapshot(one.optimizer.state_dict())), before)
        assert mode != "dynamic" or one.optimizer._get_auxiliary_var("found_inf") is True
        values = jobs.run(one, range(2, 4), shapes)
        assert not one.optimizer._get_auxiliary_var("found_inf")
        assert (one.optimizer.stats.steps, one.optimizer.stats.skipped_steps) == (4, 1)
        return values


@pytest.mark.parametrize(
    ("mode", "bad"),
    [("dynamic", bad) for bad in (np.nan, -np.inf, 3e38, "scaler")] + [("pir", np.nan)],
)
def test_one_ranks_bad_gradient_skips_the_step_on_all(ranks, mode, bad):
    expected = follow(references(shapes=SHAPES[:4]), range(4), 3, SHAPES[:4])
    assert_replicas(ranks(3).run(one_bad_gradient, mode, bad, {}), expected)


@pytest.mark.parametrize("bad", [np.nan, 2e19])
def test_the_pass_that_measures_finds_a_bad_gradient(ranks, bad):
    expected = follow(references("binary_adamw", SHAPES[:4]), range(4), 2, SHAPES[:4])
    results = ranks(2).run(one_bad_gradient, "dynamic", bad, {"codec": "binary_adamw"})
    assert_replicas(results, expected)


def test_clipping_does_not_hide_an_infinity(ranks):
    options = {"grad_clip": paddle.nn.ClipGradByNorm(1e9)}
    expected = follow(references(shapes=SHAPES[:4]), range(4), 2, SHAPES[:4])
    assert_replicas(ranks(2).run(one_bad_gradient, "dynamic", np.inf, options), expected)


def many_skips():
    with in_mode("dynamic"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        one = jobs.replay(shapes=[(3,)])
        for step in range(40):
            one.step([np.full(3, np.nan if dist.get_rank() and step != 15 else 1.0)])
    return [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


def test_a_long_run_of_skips_warns_on_every_rank(ranks):
    for (message,) in ranks(2).run(many_skips):
        assert "last 20 steps were all skipped" in message


def patchy_grads(step, rank, shapes):
    rng = np.random.default_rng((step, rank, 1))
    nothing = step == 2 or (step, rank) == (0, 1)
    return [None if nothing or rng.random() < 0.6 else g for g in jobs.grads(step, rank, shapes)]


def patchy(options):
    with in_mode("dynamic"):
        one = jobs.replay(weight_decay=0.1, **options)
        for step in range(12):
            one.step(patchy_grads(step, dist.get_rank(), SHAPES))
        return one.values()


@pytest.mark.parametrize(("size", "per_node"), [(2, 1), (4, 2)])
def test_a_missing_gradient_is_zero_unless_it_is_missing_everywhere(ranks, size, per_node):
    expected = references(weight_decay=0.1, ranks_per_node=per_node)
    results = ranks(size).run(patchy, {"ranks_per_node": per_node, "bucket_numel": 3000})
    assert_replicas(results, follow(expected, range(12), size, grads_of=patchy_grads))


def scaled(codec, factor):
    with in_mode("dynamic"):
        make = {"binary": BinarySGD, "ternary": TernarySGD}[codec]
        one = Replay(lambda p: make(0.1, parameters=p), [np.zeros(shape) for shape in SHAPES])
        for step in range(5):
            one.step([g * factor for g in jobs.grads(step, dist.get_rank())])
        return [x / (factor or 1) for x in one.values()]


@pytest.mark.parametrize("codec", ["binary", "ternary"])
@pytest.mark.parametrize("factor", [0.0, 2.0**-100, 2.0**100])
def test_any_magnitude_trains_alike(ranks, codec, factor):
    expected = references(codec)
    for one in expected:
        one.x = np.zeros_like(one.x)
    wanted = [x * bool(factor) for x in follow(expected, range(5), 2)]
    assert_replicas(ranks(2).run(scaled, codec, factor), wanted)


def last_rank_differs(options):
    with in_mode("dynamic"), pytest.raises(ValueError, match="disagree") as caught:
        jobs.replay(**options if dist.get_rank() == 2 else {})
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "ternary"}, "the codec: rank 0 has binary, but rank 2 has ternary"),
        ({"seed": 7}, "seed: rank 0 has 0, but rank 2 has 7"),
        ({"shapes": SHAPES[:2]}, "number of parameters: rank 0 has 7, but rank 2 has 2"),
        (
            {"shapes": [(4,), *SHAPES[1:]]},
            "shape of parameter 0: rank 0 has [3], but rank 2 has [4]",
        ),
        ({"dtype": "float64"}, "dtype of parameter 0"),
        ({"momentum": 0.5}, "momentum of parameter 0"),
        ({"bucket_numel": 5}, "bucket_numel"),
        ({"ranks_per_node": 3}, "ranks_per_node"),
    ],
)
def test_a_disagreement_is_named_on_every_rank(ranks, options, message):
    assert all(message in text for text in ranks(3).run(last_rank_differs, options))


def own_learning_rate():
    with in_mode("dynamic"):
        one = jobs.replay()
        before = jobs.run(one, range(2))
        if dist.get_rank():
            one.optimizer.set_lr(0.25)
        with pytest.raises(
            ValueError, match=r"learning rate: rank 0 has 0\.1, but rank 1 has 0\.25"
        ):
            jobs.run(one, [2])
        np.testing.assert_equal(one.values(), before)


def test_rates_that_part_in_mid_run_are_refused(ranks):
    ranks(2).run(own_learning_rate)


def resumed_on_one_rank():
    with in_mode("dynamic"):
        one = jobs.replay()
        early = snapshot(one.optimizer.state_dict())
        jobs.run(one, range(2))
        if dist.get_rank():
            one.optimizer.set_state_dict(early)
        with pytest.raises(
            ValueError, match="disagree on the checksum of the velocity of parameter 0"
        ):
            jobs.run(one, [2])


def test_a_checkpoint_loaded_on_only_some_ranks_is_refused(ranks):
    ranks(2).run(resumed_on_one_rank)


def stock_state_on_one_rank():
    with in_mode("dynamic"):
        one = jobs.replay()
        if dist.get_rank() == 0:
            one.optimizer.set_state_dict(
                {f"{one.params[0].name}_velocity_0": np.ones(3, "float32")}
            )
        with pytest.raises(ValueError, match="checksum of the velocity of parameter 0"):
            jobs.run(one, [0])


def test_stocks_checkpoint_loaded_on_only_some_ranks_is_refused(ranks):
    ranks(2).run(stock_state_on_one_rank)


def own_groups():
    pair, alone = dist.new_group([0, 1]), dist.new_group([2])
    with pytest.raises(ValueError, match="but this is rank"):
        jobs.replay(group=pair if dist.get_rank() == 2 else alone)
    return jobs.train("binary", {"group": alone if dist.get_rank() == 2 else pair})[0]


@pytest.mark.long
def test_a_group_exchanges_only_among_its_ranks(new_ranks):
    pool = new_ranks(3)
    pool.run(fleet_on_cpu.use_a_store_for_each_group)
    pool.run(jobs.join)
    *pair, alone = pool.run(own_groups)
    assert_replicas(pair, follow(references(), range(6), 2))
    third = follow(references(), range(6), 1, grads_of=lambda step, _, s: jobs.grads(step, 2, s))
    assert_replicas([alone], third)


def uneven_nodes():
    with in_mode("dynamic"), pytest.raises(ValueError, match=r"ranks_per_node is 2.*3 ranks"):
        jobs.replay(ranks_per_node=2)


def test_ranks_per_node_must_divide_the_group(ranks):
    ranks(3).run(uneven_nodes)


def train_until_a_rank_dies():
    jobs.join()
    one = Replay(lambda params: BinarySGD(parameters=params), randoms(50))
    for step in range(5):
        if (step, dist.get_rank()) == (3, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            one.step(randoms(step))
        except RuntimeError:
            print(f"error in step {step}", flush=True)
            raise


def test_a_killed_rank_gives_the_others_an_error():
    script = "import test_faults; test_faults.train_until_a_rank_dies()"
    with jobs.without_the_launcher(3, script) as processes:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert [process.returncode for process in processes] == [1, 1, -signal.SIGKILL]
    assert all("error in step 3" in output for output in outputs[:2])


def run_self_test(broken):
    with in_mode("dynamic"), pytest.MonkeyPatch.context() as patch:
        if broken:
            patch.setattr(Channel, "all_to_all", lambda _, tensor: Pending(lambda: tensor))
        found = report.run(lambda *_: None)
        return found.passed, found.failed, found.not_checked


def test_the_doctor_checks_the_exchange(ranks):
    for result in ranks(4).run(run_self_test, False):
        assert result == (13, [], ["the GPU kernels: Paddle is on no GPU"])


def test_the_doctor_finds_a_broken_exchange(ranks):
    for _, failed, not_checked in ranks(3).run(run_self_test, True):
        for name in ("contrastive", "BinarySGD, one level, PIR", "training against dense"):
            assert any(line.startswith(name) and "wrong values" in line for line in failed), name
        assert not_checked[-1].startswith("two levels")


def check_a_kernel():
    """No collective may run, since on a GPU job the CPU's half would hand its tensors to NCCL."""
    with in_mode("dynamic"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Channel, "__init__", None)
        checks = dict(kernels.checks("cpu"))
        return [checks[name]() for name in checks if "ary" in name and "float32" in name]


def test_the_doctors_kernel_checks_send_nothing(ranks):
    assert ranks(2).run(check_a_kernel) == [[True] * 5] * 2
