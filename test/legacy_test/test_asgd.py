"""ASGD beside stock's: the same where stock is right, and right where stock is not."""

import functools
import inspect
import subprocess
import sys

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import paddle_ext
import reference
from flows import Replay, Training, in_mode, mlp, needs_paddle_3, value
from paddle_ext.optimizer import ASGD
from reference import assert_close, randoms


def replay_of(start, rate=0.1, batch_num=3, dtype="float32", feeds=None, **options):
    return Replay(
        lambda params: ASGD(rate, batch_num, params, **options), start, dtype, feeds=feeds
    )


def feed_index(optimizer):
    optimizer.set_batch_index(paddle.static.data("index", [1], "int32"))


def step_batch(replay, grads, index):
    if paddle.in_dynamic_mode():
        replay.optimizer.set_batch_index(index)
    replay.step(grads, index=np.array([index], "int32"))


def state(replay, name):
    return [
        value(v) for key, v in replay.optimizer.state_dict().items() if key.endswith(f"_{name}_0")
    ]


@pytest.mark.parametrize("stride_kernels", [True, False])
def test_gradients_one_to_twelve(mode, stride_kernels):
    flags = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags({"FLAGS_use_stride_kernel": stride_kernels})
    try:
        replay = replay_of([np.zeros(1)])
        for grad in range(1, 13):
            replay.step([np.full(1, grad)])
    finally:
        paddle.set_flags(flags)
    assert_close(replay.values(), [-6.75], 1e-6)


@pytest.mark.parametrize(
    "twin", [("ASGD", "ASGD"), ("BinarySGD", "Momentum"), ("TernarySGD", "Momentum")]
)
@needs_paddle_3
def test_the_signature_is_stocks_and_then_keywords(twin):
    ours = inspect.signature(getattr(paddle_ext.optimizer, twin[0])).parameters.values()
    stock = inspect.signature(getattr(paddle.optimizer, twin[1])).parameters.values()
    positional = [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY]
    assert positional == [(p.name, p.default) for p in stock]


@pytest.mark.parametrize("grouped", [False, True])
@needs_paddle_3
def test_it_matches_stock_in_dynamic_mode(grouped):
    results = []
    for make in (paddle.optimizer.ASGD, ASGD):
        with in_mode("dynamic"):
            scheduler = paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)

            def configured(params, make=make, scheduler=scheduler):
                own = {"params": params[2:], "learning_rate": 0.3, "weight_decay": 0.2}
                groups = [{"params": params[:2]}, own] if grouped else params
                return make(
                    scheduler, 4, groups, 0.01, paddle.nn.ClipGradByGlobalNorm(2.0), name="foo"
                )

            replay = Replay(configured, randoms(50))
            for step in range(10):
                for param, grad in zip(replay.params, randoms(step), strict=True):
                    (param * paddle.to_tensor(grad, "float32")).sum().backward()
                replay.optimizer.step()
                replay.optimizer.clear_grad()
                scheduler.step()
            results.append((replay.values(), replay.optimizer.state_dict()))
    (stock_values, stock_state), (values, our_state) = results
    assert_close(values, stock_values)
    assert list(our_state) == list(stock_state)
    assert our_state.pop("LR_Scheduler") == stock_state.pop("LR_Scheduler")
    assert_close(map(value, our_state.values()), map(value, stock_state.values()))


def test_install_is_opt_in_and_can_be_repeated():
    script = """
import sys, paddle, paddle_ext
stock, adam = getattr(paddle.optimizer, "ASGD", None), paddle.optimizer.Adam
assert paddle_ext.optimizer.ASGD is not stock
assert not hasattr(paddle.optimizer, "BinarySGD")
paddle_ext.install()
paddle_ext.install()
from paddle.optimizer import ASGD, BinarySGD, TernarySGD, TrinarySGD
from_its_module = sys.modules.get("paddle.optimizer.asgd", paddle.optimizer).ASGD
assert ASGD is from_its_module is paddle_ext.optimizer.ASGD and TrinarySGD is TernarySGD
assert paddle.optimizer.Adam is adam and paddle.optimizer.__all__.count("BinarySGD") == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("history_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("bad", [1e8, np.nan, np.inf])
def test_a_spike_washes_out_of_d(mode, history_dtype, bad):
    shapes, batch_num = [(7,), (9000,)], 5
    replay = replay_of(randoms(50, shapes), batch_num=batch_num, history_dtype=history_dtype)
    replay.step([np.full(shape, bad) for shape in shapes])
    # The slot is rewritten in step batch_num.
    for step in range(1, 2 * batch_num + 1):
        replay.step(randoms(step, shapes))
    store = {None: np.asarray, "bfloat16": reference.to_bfloat16, "int8": reference.to_int8}[
        history_dtype
    ]
    last = [randoms(step, shapes) for step in range(batch_num + 1, 2 * batch_num + 1)]
    for d, *grads in zip(state(replay, "d"), *last, strict=True):
        assert np.mean(np.abs(d - sum(map(store, grads))) < 1e-5) > 0.999
        assert np.isfinite(d).all()


def test_d_does_not_drift_over_1e5_steps(dynamic):
    replay = replay_of([np.zeros(64)], rate=0.0, batch_num=7)
    grads = [
        paddle.to_tensor(g, "float32") for g in np.random.default_rng(0).normal(size=(1009, 64))
    ]
    for step in range(100_000):
        replay.params[0].main_grad = grads[step % len(grads)]
        replay.optimizer.step()
    np.testing.assert_allclose(state(replay, "d")[0], state(replay, "y")[0].sum(axis=0), atol=4e-6)


@pytest.mark.parametrize(
    ("history_dtype", "store", "share"),
    [("bfloat16", reference.to_bfloat16, 0.5), ("int8", reference.to_int8, 0.26)],
)
def test_a_narrow_history_is_small_and_d_sums_what_it_stores(mode, history_dtype, store, share):
    shapes = [(5,), (3, 1000)]
    start = randoms(50, shapes)
    replay = replay_of(start, history_dtype=history_dtype)
    expected = [reference.Sag(x, 3, store=store) for x in start]
    for step in range(8):
        grads = [g * 10.0 ** -np.sign(step % 3) * (step != 4) for g in randoms(step, shapes)]
        grads = [reference.rounded(g, "float32") for g in grads]
        replay.step(grads)
        for one, grad in zip(expected, grads, strict=True):
            one.step(grad, 0.1)
    assert_close(replay.values(), [one.x for one in expected])
    history = [np.array(v) for key, v in replay.optimizer.state_dict().items() if "_y_" in key]
    assert sum(y.nbytes for y in history) <= share * 3 * 3005 * 4


def test_master_weights_get_a_float32_history(mode):
    replay = replay_of([np.ones(4)], dtype="float16", multi_precision=True)
    for _ in range(3):
        replay.step([np.full(4, 60000.0)])
    assert_close(state(replay, "d"), [np.full(4, 180000.0)])
    assert {
        np.array(v).dtype.name for k, v in replay.optimizer.state_dict().items() if "_y_" in k
    } == {"float32"}


def test_a_group_has_its_own_batch_num(mode):
    start = randoms(50)
    replay = Replay(
        lambda p: ASGD(0.1, 2, [{"params": p[:2], "batch_num": 5}, {"params": p[2:]}]), start
    )
    expected = [reference.Sag(x, 5 if i < 2 else 2) for i, x in enumerate(start)]
    for step in range(9):
        replay.step(randoms(step))
        for one, grad in zip(expected, randoms(step), strict=True):
            one.step(grad, 0.1)
    assert_close(replay.values(), [one.x for one in expected])


def test_the_slot_follows_the_batch_index(mode):
    start = randoms(50)
    replay = replay_of(start, batch_num=5, feeds=feed_index)
    expected = [reference.Sag(x, 5) for x in start]
    for step, index in enumerate([3, 3, 0, 4, 3, 1, 0, 0, 2, 4, 1]):
        step_batch(replay, randoms(step), index)
        for one, grad in zip(expected, randoms(step), strict=True):
            one.step(grad, 0.1, index)
    assert_close(replay.values(), [one.x for one in expected])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 6),
    st.integers(1, 5000),
    st.integers(0, 8),
    st.lists(st.integers(0, 5), max_size=12),
)
def test_any_order_of_batches_even_after_steps_without_an_index(batch_num, numel, plain, order):
    with in_mode("dynamic"):
        replay, expected = (
            replay_of([np.zeros(numel)], batch_num=batch_num),
            reference.Sag(np.zeros(numel), batch_num),
        )
        for step, index in enumerate([None] * plain + [i % batch_num for i in order]):
            if index is not None:
                replay.optimizer.set_batch_index(index)
            replay.step(randoms(step, [(numel,)]))
            expected.step(*randoms(step, [(numel,)]), 0.1, index)
        assert_close(replay.values(), [expected.x])


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_changes_nothing(mode, index):
    replay = replay_of(randoms(50), feeds=feed_index)
    with pytest.raises(ValueError, match=f"batch index.*{index}"):
        step_batch(replay, randoms(0), index)
    assert_close(replay.values(), randoms(50), 0)
    assert not any(m.any() for m in state(replay, "m"))


def test_shuffled_batches_reach_scikit_learns_optimum_where_sgd_stalls(dynamic):
    x, y = (part[:560] for part in load_breast_cancer(return_X_y=True))
    x, decay, batch_num = (x - x.mean(0)) / x.std(0), 0.05, 20
    solver = LogisticRegression(
        C=1 / (decay * len(y)), fit_intercept=False, solver="newton-cg", tol=1e-14
    )
    optimum = solver.fit(x, y).coef_[0]
    batches = [paddle.to_tensor(part).chunk(batch_num) for part in (x, y.astype("float64"))]

    def distance(make, indexed):
        weight = Replay(lambda _: None, [np.zeros(30)], "float64").params[0]
        optimizer, rng = (
            make(0.1, parameters=[weight], weight_decay=decay),
            np.random.default_rng(0),
        )
        for i in np.concatenate([rng.permutation(batch_num) for _ in range(150)]):
            loss = paddle.nn.functional.binary_cross_entropy_with_logits
            loss(batches[0][i] @ weight, batches[1][i]).backward()
            if indexed:
                optimizer.set_batch_index(i)
            optimizer.step()
            optimizer.clear_grad()
        return np.abs(weight.numpy() - optimum).max()

    sag = functools.partial(ASGD, batch_num=batch_num)
    assert distance(sag, indexed=True) < 1e-6
    assert distance(sag, indexed=False) > 1e-4
    assert distance(paddle.optimizer.SGD, indexed=False) > 1e-3


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize("batch_num", [2.5, True, 1e12, 10**12, 0, None, "3"])
def test_a_bad_batch_num_is_refused_at_once(dynamic, batch_num, in_group):
    params = mlp().parameters()
    arguments = (
        (1, [{"params": params, "batch_num": batch_num}]) if in_group else (batch_num, params)
    )
    with pytest.raises((TypeError, ValueError), match=f"batch_num.*{batch_num!r}"):
        ASGD(0.1, *arguments)


def test_a_bad_history_dtype_is_refused(dynamic):
    with pytest.raises(ValueError, match=r"history_dtype.*'int4'"):
        ASGD(parameters=mlp().parameters(), history_dtype="int4")


def test_a_history_that_cannot_fit_is_refused_with_the_ways_out(mode):
    with pytest.raises(
        MemoryError, match=r"3,747\.6 GiB with batch_num=2000000000.*bfloat16.*int8"
    ):
        Training(lambda params: ASGD(0.1, 2 * 10**9, params if mode == "dynamic" else None))
