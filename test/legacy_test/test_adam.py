"""Fused Adam and AdamW against stock's, and against the reference."""

import inspect

import numpy as np
import paddle
import pytest

import paddle_ext
import reference
from flows import Replay, Training, in_mode, needs_paddle_3, snapshot, value
from paddle_ext._paddle import any_optimizer
from paddle_ext.optimizer import Adam, AdamW
from reference import assert_close, randoms


@pytest.fixture(params=["Adam", "AdamW"])
def twins(request):
    """Ours, stock's, and the reference."""
    return [
        getattr(home, request.param) for home in (paddle_ext.optimizer, paddle.optimizer, reference)
    ]


def test_it_is_a_subclass_with_stocks_arguments(twins):
    ours, stock = (
        [(p.name, p.default) for p in inspect.signature(c).parameters.values()] for c in twins[:2]
    )
    assert issubclass(twins[0], twins[1])
    # Paddle 3.0 has no use_lowprecision_moment.
    assert [pair for pair in ours if pair in stock] == stock


OPTIONS = [
    {},
    pytest.param({"amsgrad": True, "beta2": 0.5}, marks=needs_paddle_3),
    {"beta1": 0.0, "epsilon": 0.1, "weight_decay": 0.2},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_results_and_state_are_stocks(twins, mode, options):
    results = []
    for make in twins[:2]:
        with in_mode(mode):
            training = Training(lambda params, make=make: make(0.01, parameters=params, **options))
            values = training.run(range(8))
            state = {
                x.name: value(x)
                for by_param in training.optimizer._accumulators.values()
                for x in by_param.values()
            }
            results.append((values, state))
    (ours, our_state), (stock, stock_state) = results
    assert_close(ours, stock)
    assert our_state.keys() == stock_state.keys()
    assert_close(map(our_state.get, stock_state), stock_state.values())


def test_groups_and_tensor_betas_give_stocks_results(twins):
    def make_with(make, params):
        own = {"learning_rate": 0.5, "beta1": 0.6, "beta2": 0.7, "weight_decay": 0.3}
        groups = [{"params": params[:2]} | own, {"params": params[2:]}]
        return make(0.01, beta1=paddle.to_tensor([0.8]), parameters=groups)

    results = []
    for make in twins[:2]:
        with in_mode("dynamic"):
            training = Training(lambda params, make=make: make_with(make, params))
            training.optimizer.minimize = lambda _, step=training.optimizer.step: step()
            results.append(training.run(range(6)))
    assert_close(*results)


def test_parameters_updated_at_different_rates_keep_their_own_clocks(twins, dynamic):
    start = randoms(50)
    replay = Replay(lambda params: twins[0](0.1, parameters=params, amsgrad=True), start)
    expected = [twins[2](x, amsgrad=True) for x in start]
    for step in range(1, 31):
        grads = [None if step % (i + 1) else g for i, g in enumerate(randoms(step))]
        replay.step(grads)
        for one, grad in zip(expected, grads, strict=True):
            one.step(grad, 0.1)
    assert_close(replay.values(), [one.x for one in expected], 3e-5)
    powers = [x.item() for key, x in replay.optimizer.state_dict().items() if "beta1_pow" in key]
    assert powers == pytest.approx([0.9 ** (30 // every + 1) for every in range(1, 7)], rel=1e-5)


@pytest.mark.parametrize("to_stock", [False, True])
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"amsgrad": True, "name": "foo"}, marks=needs_paddle_3)], ids=str
)
def test_checkpoints_go_both_ways_with_stock(twins, to_stock, options, tmp_path):
    with in_mode("dynamic"):
        first = Training(lambda params: twins[not to_stock](0.01, parameters=params, **options))
        values = first.run(range(4))
        paddle.save(first.optimizer.state_dict(), str(tmp_path / "state.pdopt"))
        expected = first.run(range(4, 9))
    with in_mode("dynamic"):
        second = Training(lambda params: twins[to_stock](0.01, parameters=params, **options))
        second.load(values)
        second.optimizer.set_state_dict(paddle.load(str(tmp_path / "state.pdopt")))
        assert_close(second.run(range(4, 9)), expected)
        assert list(second.optimizer.state_dict()) == list(first.optimizer.state_dict())


@pytest.mark.parametrize("static_mode", ["pir", "legacy"])
@pytest.mark.parametrize("to_stock", [False, True])
def test_static_checkpoints_go_both_ways_with_stock(twins, static_mode, to_stock, tmp_path):
    with in_mode(static_mode):
        first = Training(lambda _: twins[not to_stock](0.01))
        first.run(range(4))
        paddle.static.save(paddle.static.default_main_program(), str(tmp_path / "model"))
        expected = first.run(range(4, 8))
    with in_mode(static_mode):
        second = Training(lambda _: twins[to_stock](0.01))
        paddle.static.load(paddle.static.default_main_program(), str(tmp_path / "model"))
        assert_close(second.run(range(4, 8)), expected)


@pytest.mark.parametrize("multi_precision", [False, True])
@needs_paddle_3
def test_a_half_checkpoint_has_stocks_keys_and_types(twins, dynamic, multi_precision):
    replay = Replay(
        lambda p: twins[0](parameters=p, multi_precision=multi_precision), randoms(50), "float16"
    )
    stock = twins[1](parameters=replay.params, multi_precision=multi_precision)
    # Stock has no half kernel on the CPU, but it can make its state.
    stock._create_accumulators(
        paddle.base.framework.default_main_program().global_block(), replay.params
    )
    np.testing.assert_equal(snapshot(replay.optimizer.state_dict()), snapshot(stock.state_dict()))
    assert {x.dtype for x in replay.optimizer.state_dict().values() if not isinstance(x, dict)} == {
        paddle.float32
    }


# In PIR, an embedding's gradient is never sparse.
@pytest.mark.parametrize("sparse_mode", ["dynamic", "legacy"])
def test_lazy_mode_moves_only_the_rows_that_were_looked_up(twins, sparse_mode):
    def words(seed):
        ids = np.random.default_rng(seed).integers(0, 20, 8)
        return ids, ids[:, None] % 3

    def train(make, **options):
        def model():
            return paddle.nn.Sequential(
                paddle.nn.Embedding(21, 6, sparse=True), paddle.nn.Linear(6, 3)
            )

        with in_mode(sparse_mode):
            training = Training(
                lambda params: make(0.1, parameters=params, **options), model, words
            )
            return training.start, training.run(range(6))

    no_decay = {"weight_decay": 0.0} if twins[0] is AdamW else {}
    _, lazy = train(twins[0], lazy_mode=True, **no_decay)
    assert_close(lazy, train(paddle.optimizer.Adam, lazy_mode=True)[1])
    assert not np.allclose(lazy[0], train(twins[0], **no_decay)[1][0], atol=1e-2)
    start, decayed = train(AdamW, lazy_mode=True, weight_decay=0.5)
    assert_close([decayed[0][20]], [start[0][20] * 0.95**6])


@pytest.mark.parametrize("static_mode", ["pir", "legacy"])
@pytest.mark.parametrize("replaces_stock", [False, True])
def test_a_program_can_feed_the_betas(twins, static_mode, replaces_stock, monkeypatch):
    for own in (Adam, AdamW) if replaces_stock else ():
        monkeypatch.setattr(paddle.optimizer, own.__name__, own)
    any_optimizer._stock_rate_type.cache_clear()
    with in_mode(static_mode):
        (start,), beta2 = randoms(50, [(40,)]), paddle.static.data("beta2", [1])
        replay = Replay(lambda _: twins[0](0.1, beta2=beta2, weight_decay=0.1), [start])
        expected = twins[2](start, weight_decay=0.1)
        for step in range(4):
            replay.step(randoms(step, [(40,)]), beta2=np.float32([0.999]))
            expected.step(*randoms(step, [(40,)]), 0.1)
        assert_close(replay.values(), [expected.x])


@pytest.mark.parametrize("kind", [paddle.regularizer.L1Decay, paddle.regularizer.L2Decay])
def test_a_regularization_that_is_set_in_mid_run_acts_as_in_stock(twins, kind):
    results = []
    for make in twins[:2]:
        with in_mode("dynamic"):
            training = Training(lambda params, make=make: make(0.01, parameters=params))
            training.run(range(3))
            training.optimizer.regularization = kind(0.5)
            training.run(range(3, 6))
            training.optimizer.regularization = None
            results.append(training.run(range(6, 8)))
    assert_close(*results)


def test_ratio_decay_function_and_a_param_attrs_regularizer(mode):
    attr = paddle.ParamAttr(learning_rate=0.5, regularizer=paddle.regularizer.L2Decay(0.3))
    training = Training(
        lambda params: AdamW(
            0.1,
            parameters=params,
            weight_decay=0.2,
            lr_ratio=lambda param: 0.1 if ".b_" in param.name else 1.0,
            apply_decay_param_fun=lambda name: ".b_" not in name,
        ),
        lambda: paddle.nn.Linear(6, 3, weight_attr=attr),
    )
    weight, bias = map(reference.AdamW, training.values(), [0.2, 0.0])
    for step in range(5):
        grads = training.step(step)
        # The legacy IR adds the regularizer to the gradient in place.
        weight.step(grads[0] + (mode != "legacy") * 0.3 * weight.x, 0.05)
        bias.step(grads[1], 0.01)
    assert_close(training.values(), [weight.x, bias.x])


def test_low_precision_moments_are_stored_in_the_parameters_type(mode):
    start = randoms(50, dtype="bfloat16")
    replay = Replay(
        lambda p: AdamW(0.1, parameters=p, use_lowprecision_moment=True), start, "bfloat16"
    )
    expected = [reference.AdamW(x) for x in start]
    for step in range(5):
        replay.step(grads := randoms(step, dtype="bfloat16"))
        for one, grad in zip(expected, grads, strict=True):
            one.step(grad, 0.1)
    assert_close(replay.values(), [one.x for one in expected], 2e-2)
    state = snapshot(replay.optimizer.state_dict())
    assert {x.dtype for key, x in state.items() if "float32" not in key} == {np.dtype("uint16")}
    replay.optimizer.set_state_dict(state)
    np.testing.assert_equal(snapshot(replay.optimizer.state_dict()), state)


def test_a_stale_first_moment_ends_at_zero_and_not_in_denormals(dynamic):
    replay = Replay(lambda params: Adam(beta1=0.6, parameters=params), [np.zeros(3)])
    for step in range(230):
        replay.step([np.full(3, float(step == 0))])
    assert not next(iter(replay.optimizer.state_dict().values())).numpy().any()


def test_a_sharded_optimizer_holds_moments_only_for_its_own_parameters(twins, dynamic):
    replay = Replay(lambda params: twins[0](parameters=params), randoms(50))
    # As Fleet's DygraphShardingOptimizer does.
    replay.optimizer._parameter_list = replay.optimizer._param_groups = replay.params[:2]
    replay.step(randoms(0))
    assert sum("moment1" in key for key in replay.optimizer.state_dict()) == 2


def test_install_leaves_stocks_adam(monkeypatch):
    monkeypatch.setattr(paddle, "optimizer", type(paddle)("optimizer"))
    vars(paddle.optimizer).update(__all__=[], asgd=type(paddle)("asgd"))
    paddle_ext.install()
    assert {"Adam", "AdamW", "BinaryAdamW"} & {*vars(paddle.optimizer)} == {"BinaryAdamW"}
