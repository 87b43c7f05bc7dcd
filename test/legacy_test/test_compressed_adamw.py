"""What the AdamW forms add, on one process."""

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from flows import OPTIMIZERS, Replay, Training, in_mode, mlp
from paddle_ext.optimizer import BinaryAdamW, TernaryAdamW
from reference import assert_close, randoms

make, make_reference = OPTIMIZERS["binary_adamw"]


def uncompressed(rate, parameters, **options):
    return BinaryAdamW(rate, parameters=[{"params": parameters, "compress": False}], **options)


def test_an_uncompressed_group_gets_stocks_results(mode):
    options = {"beta1": 0.8, "beta2": 0.95, "weight_decay": 0.1}
    ours = Training(lambda params: uncompressed(0.01, params, **options)).run(range(10))
    with in_mode("dynamic"), paddle.base.dygraph.guard():
        stock = Training(lambda params: paddle.optimizer.AdamW(0.01, parameters=params, **options))
        assert_close(ours, stock.run(range(10)))


def test_groups_ratios_and_the_decay_function_each_reach_their_parameters(mode):
    own = {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.2, "weight_decay": 0.3}
    training = Training(
        lambda params: make(
            0.1,
            parameters=[{"params": params[:2]}, {"params": params[2:], "learning_rate": 0.5} | own],
            lr_ratio=lambda param: 0.2 if param.name == params[2].name else 1.0,
            apply_decay_param_fun=lambda name: ".b_" not in name,
        )
    )
    no_decay = {"weight_decay": 0.0}
    options, rates = [{}, no_decay, own, own | no_decay], [0.1, 0.1, 0.01, 0.05]
    expected = [make_reference(x, **o) for x, o in zip(training.values(), options, strict=True)]
    for step in range(6):
        for one, grad, rate in zip(expected, training.step(step), rates, strict=True):
            one.step(grad, rate)
    assert_close(training.values(), [one.x for one in expected])


def test_a_groups_decay_and_the_ratio_can_follow_a_schedule(dynamic):
    (start,), ratio = randoms(50, [(300,)]), [1.0]
    replay = Replay(
        lambda p: make(0.1, parameters=[{"params": p}], lr_ratio=lambda _: ratio[0]), [start]
    )
    expected = make_reference(start)
    for step, (decay, ratio[0]) in enumerate([(0.01, 1.0), (0.5, 1.0), (0.5, 0.3), (0.0, 0.3)]):
        replay.optimizer._param_groups[0]["weight_decay"] = expected.weight_decay = decay
        replay.step(randoms(step, [(300,)]))
        expected.step(*randoms(step, [(300,)]), 0.1 * ratio[0])
    assert_close(replay.values(), [expected.x])


@pytest.mark.parametrize("optimizer", [BinaryAdamW, TernaryAdamW])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e18])
def test_steps_are_as_long_as_adamws_after_a_cautious_start(dynamic, optimizer, scale):
    start = [np.zeros(20000)]
    ours = Replay(lambda p: optimizer(1.0, parameters=p, weight_decay=0), start)
    dense = reference.CompressedAdamW(start[0], "dense", weight_decay=0)
    shortest = {1: 0.58, 10: 0.69, 200: 0.94}
    if optimizer is TernaryAdamW:
        shortest = {1: 0.71, 10: 0.84, 200: 0.985}
    for step in range(1, 201):
        (grad,) = randoms(step, [(20000,)])
        ours.step([grad * scale])
        dense.step(grad * scale, 1.0)
        if step in (1, 10, 200):
            along = ours.values()[0] @ dense.x / (dense.x @ dense.x)
            # At first the residuals hold a part of the way, and v has the noise in it.
            assert shortest[step] < along < 1.01
    assert np.corrcoef(ours.values()[0], dense.x)[0, 1] > 0.95


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["binary_adamw", "ternary_adamw", "sharded_adamw"]),
    st.integers(1, 600),
    st.integers(0, 99),
)
def test_rows_with_no_gradient_stay_and_the_others_follow_the_reference(kind, width, seed):
    shape = (3 + 2000 // width, width)
    rng, (start,) = np.random.default_rng(seed), randoms(seed, [shape])
    never = np.arange(shape[0]) % 3 == seed % 3
    with in_mode("dynamic"):
        replay = Replay(lambda p: OPTIMIZERS[kind][0](0.1, parameters=p, weight_decay=0), [start])
        expected = OPTIMIZERS[kind][1](start, weight_decay=0)
        for step in range(4):
            touched = ~never & (rng.random(shape[0]) < 0.7)
            grad = randoms((seed, step), [shape])[0] * touched[:, None]
            replay.step([grad])
            expected.step(grad, 0.1)
    assert_close([replay.values()[0][never]], [start[never]], 0)
    # A sign or a scale can be a toss-up between float32 and float64, which changes its one block.
    assert np.sum(np.abs(replay.values()[0] - expected.x) > 1e-5) <= 256


def test_no_epsilon_and_vanishing_gradients_stay_finite(dynamic):
    replay = Replay(lambda p: BinaryAdamW(0.1, epsilon=0.0, parameters=p), [np.ones(300)])
    for scale in (0, 1e-30, 1, 0):
        replay.step([randoms(0, [(300,)])[0] * scale])
    assert np.abs(replay.values()[0]).max() < 3


@pytest.mark.parametrize("to_stock", [False, True])
def test_a_run_can_switch_from_stock_adamw_and_back(to_stock, tmp_path):
    makers = [lambda p: paddle.optimizer.AdamW(0.01, parameters=p), lambda p: uncompressed(0.01, p)]
    with in_mode("dynamic"):
        first = Training(makers[to_stock])
        values = first.run(range(7))
        state = getattr(first.optimizer, "consolidated_state_dict", first.optimizer.state_dict)()
        paddle.save(state, str(tmp_path / "state.pdopt"))
        expected = first.run(range(7, 12))
    with in_mode("dynamic"):
        second = Training(makers[not to_stock])
        second.load(values)
        second.optimizer.set_state_dict(paddle.load(str(tmp_path / "state.pdopt")))
        assert_close(second.run(range(7, 12)), expected)


@pytest.mark.parametrize(("power", "steps"), [(0.999, 0), (0.999**5001, 5000), (0.0, 87453)])
def test_stocks_beta_power_becomes_a_step_count(dynamic, power, steps):
    optimizer = Replay(lambda p: BinaryAdamW(parameters=p), [np.zeros(1)]).optimizer
    state = {f"w_{name}_0": np.float32([0]) for name in ("moment1", "moment2", "beta1_pow_acc")}
    optimizer.set_state_dict(state | {"w_beta2_pow_acc_0": np.float32([power])})
    assert [x.item() for key, x in optimizer.state_dict().items() if "step" in key] == [steps]
    with pytest.raises(ValueError, match="w_beta2_pow_acc_0' must be from 0 to 1, but is nan"):
        optimizer.set_state_dict(state | {"w_beta2_pow_acc_0": np.float32([np.nan])})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beta1": 1.0}, ValueError, "beta1 must be below 1, but is 1.0"),
        ({"beta2": -0.5}, ValueError, "beta2.*-0.5"),
        ({"epsilon": "tiny"}, TypeError, "epsilon.*'tiny'"),
        ({"lr_ratio": 0.5}, TypeError, "lr_ratio.*0.5"),
        ({"shard_moments": "yes"}, TypeError, "shard_moments.*'yes'"),
        ({"amsgrad": True}, NotImplementedError, "amsgrad=True"),
        ({"lazy_mode": True}, NotImplementedError, "lazy_mode=True"),
        ({"use_lowprecision_moment": True}, NotImplementedError, "use_lowprecision_moment=True"),
    ],
)
def test_what_cant_be_honoured_is_refused(dynamic, options, error, message):
    with pytest.raises(error, match=message):
        BinaryAdamW(parameters=mlp().parameters(), **options)
    if not options.keys() & {"lr_ratio", "shard_moments"}:
        with pytest.raises(error, match=message):
            BinaryAdamW(parameters=[{"params": mlp().parameters()} | options])
