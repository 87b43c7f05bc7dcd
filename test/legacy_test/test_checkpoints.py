"""Checkpoints of one process: exact resumes, stock's files, and refusals."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from flows import (
    MODES,
    OPTIMIZERS,
    Replay,
    Training,
    assign,
    in_mode,
    mlp,
    needs_paddle_3,
    snapshot,
    value,
)
from paddle_ext.optimizer import ASGD, BinarySGD, _matching
from reference import SHAPES, assert_close, randoms, stored


def run(replay, steps, dtype="float32", absent=()):
    for step in steps:
        replay.step([None if i in absent else g for i, g in enumerate(randoms(step, dtype=dtype))])
    return replay.values()


def through_a_file(state, folder):
    paddle.save(state, str(folder / "state.pdopt"))
    return paddle.load(str(folder / "state.pdopt"), return_numpy=not paddle.in_dynamic_mode())


@pytest.mark.parametrize("second_mode", MODES)
@pytest.mark.parametrize("first_mode", MODES)
def test_a_model_with_other_names_resumes_exactly_in_any_mode(
    kind, first_mode, second_mode, tmp_path
):
    def training():
        scheduler = paddle.optimizer.lr.ExponentialDecay(0.1, 0.8)
        return Replay(lambda params: kind[0](scheduler, parameters=params), randoms(50)), scheduler

    with in_mode(first_mode):
        first, scheduler = training()
        values = run(first, range(4))
        scheduler.step()
        state = through_a_file(first.optimizer.state_dict(), tmp_path)
        expected = run(first, range(4, 9))
    with in_mode(second_mode):
        paddle.create_parameter([1], "float32")
        second, _ = training()
        for param, x in zip(second.params, values, strict=True):
            assign(param, x.astype("float32"))
        second.optimizer.set_state_dict(state)
        assert_close(run(second, range(4, 9)), expected, 0)


@pytest.mark.parametrize("static_mode", ["pir", "legacy"])
@pytest.mark.parametrize("renamed", [False, True])
def test_a_static_pdopt_file_resumes_exactly(kind, static_mode, renamed, tmp_path):
    path = str(tmp_path / "model")
    with in_mode(static_mode):
        first = Training(lambda _: kind[0](0.05))
        values = first.run(range(4))
        paddle.static.save(paddle.static.default_main_program(), path)
        expected = first.run(range(4, 8))
    with in_mode(static_mode):
        if renamed:
            paddle.nn.Linear(1, 1)
        second = Training(lambda _: kind[0](0.05))
        if renamed:
            second.load(values)
            second.optimizer.set_state_dict(paddle.load(f"{path}.pdopt", return_numpy=True))
        else:
            paddle.static.load(paddle.static.default_main_program(), path)
        assert_close(second.run(range(4, 8)), expected, 0)


def resume_all(folder):
    for name, (make, _) in OPTIMIZERS.items():
        training = Training(lambda params, make=make: make(0.05, parameters=params))
        training.model.set_state_dict(paddle.load(f"{folder}/{name}.pdparams"))
        training.optimizer.set_state_dict(paddle.load(f"{folder}/{name}.pdopt"))
        np.savez(f"{folder}/{name}.npz", *training.run(range(4, 8)))


def test_a_new_process_resumes_exactly(dynamic, tmp_path):
    expected = {}
    for name, (make, _) in reversed(OPTIMIZERS.items()):
        training = Training(lambda params, make=make: make(0.05, parameters=params))
        training.run(range(4))
        paddle.save(training.model.state_dict(), f"{tmp_path}/{name}.pdparams")
        paddle.save(training.optimizer.state_dict(), f"{tmp_path}/{name}.pdopt")
        expected[name] = training.run(range(4, 8))
    script = "import sys; sys.path += sys.argv[2:]; from test_checkpoints import resume_all"
    script += "; resume_all(sys.argv[1])"
    subprocess.run(
        [sys.executable, "-c", script, tmp_path, *Path(__file__).parents[:2]], check=True
    )
    for name, values in expected.items():
        assert_close(np.load(tmp_path / f"{name}.npz").values(), values, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("multi_precision", [False, True])
def test_half_types_resume_exactly(kind, mode, dtype, multi_precision, tmp_path):
    def make(params):
        return kind[0](0.1, parameters=params, multi_precision=multi_precision)

    first = Replay(make, randoms(50, dtype=dtype), dtype)
    values = run(first, range(4), dtype)
    state = through_a_file(first.optimizer.state_dict(), tmp_path)
    expected = run(first, range(4, 8), dtype)
    with in_mode(mode):
        second = Replay(make, values, dtype)
        second.optimizer.set_state_dict(state)
        assert_close(run(second, range(4, 8), dtype), expected, 0)


@pytest.mark.parametrize("history_dtype", [None, "bfloat16", "int8"])
def test_filled_slots_and_narrow_histories_resume_exactly(dynamic, history_dtype, tmp_path):
    def shuffled(replay, order):
        for step, index in order:
            replay.optimizer.set_batch_index(index)
            run(replay, [step])
        return replay.values()

    def make(params):
        return ASGD(0.1, 5, params, history_dtype=history_dtype)

    order = list(enumerate([4, 4, 2, 2, 0, 4, 1]))
    first = Replay(make, randoms(50))
    second = Replay(make, shuffled(first, order[:3]))
    second.optimizer.set_state_dict(through_a_file(first.optimizer.state_dict(), tmp_path))
    assert_close(shuffled(second, order[3:]), shuffled(first, order[3:]), 0)


@pytest.mark.parametrize("name", [None, "foo"])
@pytest.mark.parametrize("direction", [1, -1])
@needs_paddle_3
def test_checkpoints_go_both_ways_with_stock(direction, name, tmp_path):
    classes = (paddle.optimizer.ASGD, ASGD)[::direction]
    with in_mode("dynamic"):
        first = Training(lambda params: classes[0](0.05, 3, params, name=name))
        values = first.run(range(4))
        state = through_a_file(first.optimizer.state_dict(), tmp_path)
        expected = first.run(range(4, 9))
    with in_mode("dynamic"):
        second = Training(lambda params: classes[1](0.05, 3, params, name=name))
        second.load(values)
        second.optimizer.set_state_dict(state)
        assert_close(second.run(range(4, 9)), expected)


@needs_paddle_3
def test_a_half_checkpoint_has_stocks_types(dynamic):
    replay = Replay(lambda params: ASGD(0.1, 3, params), randoms(50), "float16")
    stock = paddle.optimizer.ASGD(0.1, 3, replay.params)
    run(replay, range(2))
    state = replay.optimizer.state_dict()
    stock.set_state_dict(state)
    # Stock has no half kernel on the CPU, but it checks each value as it makes its state.
    with pytest.warns(UserWarning, match="FP16"):
        stock._create_accumulators(
            paddle.base.framework.default_main_program().global_block(), replay.params
        )
    assert_close(
        map(value, stock.state_dict().values()), [value(state[k]) for k in stock.state_dict()], 0
    )


def test_stocks_half_history_loads_under_master_weights(dynamic):
    replay = Replay(
        lambda params: ASGD(0.5, 2, params, multi_precision=True), [np.array([10, 20])], "float16"
    )
    owner = "old_fp32_master_0"
    replay.optimizer.set_state_dict(
        {
            f"{owner}_d_0": np.float16([3, 3]),
            f"{owner}_y_0": np.float16([[1, 1], [2, 2]]),
            f"{owner}_m_0": np.int64([2]),
            "master_weights": {"old": np.float32([10, 20])},
        }
    )
    replay.step([np.array([6, 10])])
    assert_close(replay.values(), [[8, 17]], 0)


@needs_paddle_3
def test_stock_state_in_order_of_first_gradient_finds_its_parameters(dynamic):
    def train(make, model, layers):
        optimizer = make(0.1, 3, model.parameters())
        for layer in layers:
            model[layer](paddle.full([1, 2], layer + 1.0)).sum().backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
        return optimizer

    def build():
        return paddle.nn.LayerList([paddle.nn.Linear(2, size) for size in (2, 2, 3, 2)])

    state = train(paddle.optimizer.ASGD, build(), [2, 1, 1, 0, 0, 0]).state_dict()
    ours = train(ASGD, build(), [3])
    with pytest.warns(UserWarning, match="no state for 2 of the 8"):
        ours.set_state_dict(state)
    counts = [m.item() for key, m in ours.state_dict().items() if key.endswith("w_0_m_0")]
    assert counts == [3, 2, 1, 0]


def test_loaded_state_of_a_parameter_with_no_gradient_yet_is_kept(kind, dynamic):
    first = Replay(lambda params: kind[0](0.1, parameters=params), randoms(50))
    second = Replay(lambda params: kind[0](0.1, parameters=params), run(first, range(3)))
    second.optimizer.set_state_dict(first.optimizer.state_dict())
    third = Replay(lambda params: kind[0](0.1, parameters=params), run(second, [3], absent=[1]))
    third.optimizer.set_state_dict(second.optimizer.state_dict())
    run(first, [3], absent=[1])
    assert_close(run(third, range(4, 7)), run(first, range(4, 7)), 0)


def test_hand_named_and_frozen_parameters_match_by_position(kind, dynamic):
    def named(prefix, start):
        def make(params):
            for i, param in enumerate(params):
                param.name = f"{prefix}{'zyxwvu'[i]}"
            return kind[0](0.1, parameters=params)

        return Replay(make, start)

    first = named("old", randoms(50))
    first.params[1].stop_gradient = True
    second = named("new", run(first, range(3)))
    second.optimizer.set_state_dict(first.optimizer.state_dict())
    first.params[1].stop_gradient = False
    assert_close(run(second, range(3, 6)), run(first, range(3, 6)), 0)


def test_weights_loaded_after_an_early_state_dict_reach_the_master_weights(kind, dynamic):
    replay = Replay(
        lambda p: kind[0](0.0, parameters=p, multi_precision=True), [np.zeros(3)], "float16"
    )
    replay.optimizer.state_dict()
    assign(replay.params[0], stored(np.ones(3), "float16"))
    replay.step([np.ones(3)])
    assert_close(replay.values(), [np.ones(3)], 0)


def trained(make):
    replay = Replay(lambda params: make(0.1, parameters=params), randoms(50))
    run(replay, range(2))
    state = snapshot(replay.optimizer.state_dict())
    run(replay, range(2, 4))
    return replay.optimizer, state


def assert_refused(optimizer, state, *words):
    before = snapshot(optimizer.state_dict())
    with pytest.raises(ValueError, match="checkpoint") as caught:
        optimizer.set_state_dict(state)
    assert all(word in str(caught.value) for word in words), caught.value
    np.testing.assert_equal(snapshot(optimizer.state_dict()), before)


def test_every_missing_or_misshapen_key_is_named_and_nothing_loads(kind, mode):
    optimizer, state = trained(kind[0])
    assert len(state) >= 3 * len(SHAPES)
    for key in state:
        assert_refused(optimizer, {k: v for k, v in state.items() if k != key}, key)
        assert_refused(optimizer, state | {key: np.zeros([2, 9], state[key].dtype)}, key)
        assert_refused(optimizer, state | {key: "text"}, key)


def test_another_batch_num_is_refused(mode):
    with in_mode(mode):
        _, state = trained(lambda rate, parameters: ASGD(rate, 4, parameters))
    assert_refused(trained(OPTIMIZERS["asgd"][0])[0], state, "w_0_y_0", "[4, 3]", "batch_num=3")


def test_another_optimizers_checkpoint_is_refused(kind, dynamic):
    other = Training(lambda params: paddle.optimizer.RMSProp(0.1, parameters=params))
    other.run([0])
    assert_refused(trained(kind[0])[0], other.optimizer.state_dict(), "momentum")


def test_another_models_checkpoint_is_refused(kind, dynamic):
    other = kind[0](parameters=mlp().parameters())
    assert_refused(trained(kind[0])[0], other.state_dict(), "linear_0.w_0")


def test_a_missing_scheduler_is_refused(kind, dynamic):
    optimizer, state = trained(kind[0])
    optimizer.set_lr_scheduler(paddle.optimizer.lr.ExponentialDecay(0.1, 0.5))
    assert_refused(optimizer, state, "LR_Scheduler")


def test_a_later_format_is_refused(dynamic):
    optimizer, state = trained(BinarySGD)
    state["paddle_ext_layout_0"][0] += 1
    assert_refused(optimizer, state, "format version 4")


def test_an_empty_checkpoint_loads_only_where_it_erases_nothing(kind, mode):
    assert_refused(trained(kind[0])[0], {}, "no state")
    with in_mode(mode):
        fresh = Replay(lambda params: kind[0](0.1, parameters=params), randoms(50)).optimizer
        before = snapshot(fresh.state_dict())
        fresh.set_state_dict({})
        np.testing.assert_equal(snapshot(fresh.state_dict()), before)


@pytest.mark.parametrize("saved", [{"last_epoch": 7, "last_lr": 0.5}, None, "text"])
def test_another_schedulers_state_is_refused_before_anything_loads(kind, dynamic, saved):
    optimizer, state = trained(kind[0])
    inner = paddle.optimizer.lr.StepDecay(0.1, 2)
    optimizer.set_lr_scheduler(paddle.optimizer.lr.LinearWarmup(inner, 3, 0.0, 0.1))
    assert_refused(optimizer, state | {"LR_Scheduler": saved}, "LinearWarmup")


def two_alike(make, order, bias=None):
    layers = {i: paddle.nn.Linear(4, 4, bias_attr=bias) for i in order}
    model = paddle.nn.Sequential(layers[0], layers[1])
    optimizer = make(0.1, parameters=model.parameters())
    model(paddle.randn([2, 4])).square().sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("bias", [None, False])
@pytest.mark.parametrize("same_names", [False, True])
def test_layers_created_in_another_order_are_not_swapped(kind, dynamic, same_names, bias):
    state = two_alike(kind[0], (0, 1), bias).state_dict()
    with in_mode("dynamic") if same_names else contextlib.nullcontext():
        assert_refused(two_alike(kind[0], (1, 0), bias), state, "another order")


@pytest.mark.parametrize("sort_keys", [False, True])
def test_another_listing_loads_by_name_where_shapes_or_sorted_keys_leave_no_doubt(
    dynamic, sort_keys
):
    shapes = [(2,)] * 12 if sort_keys else SHAPES
    first = Replay(lambda params: ASGD(0.1, 2, params), randoms(50, shapes))
    first.step(randoms(0, shapes))
    state, second = snapshot(first.optimizer.state_dict()), ASGD(0.1, 2, first.params[::-1])
    second.set_state_dict(dict(sorted(state.items())) if sort_keys else state)
    np.testing.assert_equal(snapshot(second.state_dict()), state)


def test_sorted_keys_are_not_matched_by_position(dynamic):
    def named(names):
        params = [paddle.create_parameter([2], "float32", name) for name in names]
        return ASGD(0.1, 2, params)

    state = dict(sorted(named(["query", "key"]).state_dict().items()))
    assert_refused(named(["q", "k"]), state, "can't be told apart")


@pytest.mark.parametrize("extra", [0, 1000])
def test_matching_other_names_takes_linear_time(extra):
    class Counted(dict):
        looks = 0

        def get(self, name):
            Counted.looks += 1
            return super().get(name)

    saved = {f"linear_{i}.w_0": (1 + (i == 1500),) for i in range(2000)}
    ours = {f"linear_{i}.w_0": (1 + (i == 6500),) for i in range(5000 - extra, 7000 + extra)}
    matched = _matching._by_number(saved, Counted(ours))
    assert matched["linear_5007.w_0"] == "linear_7.w_0"
    assert Counted.looks < 10 * len(ours)


def test_a_checkpoint_before_the_first_step_holds_the_loaded_weights(kind, dynamic):
    replay = Replay(
        lambda p: kind[0](0.0, parameters=p, multi_precision=True), [np.zeros(3)], "bfloat16"
    )
    replay.optimizer.state_dict()
    assign(replay.params[0], stored(np.ones(3), "bfloat16"))
    assert_close(
        map(value, replay.optimizer.state_dict()["master_weights"].values()), [np.ones(3)], 0
    )


def test_saving_while_other_weights_are_in_the_model_changes_no_master(kind, dynamic):
    def make(params):
        return kind[0](0.01, parameters=params, multi_precision=True)

    plain, saving = (Replay(make, randoms(50, dtype="bfloat16"), "bfloat16") for _ in range(2))
    values = run(saving, range(2), "bfloat16")
    for weights in (randoms(7), values):
        saving._assign(weights, "bfloat16")
        saving.optimizer.state_dict()
    assert_close(run(saving, range(2, 5), "bfloat16"), run(plain, range(5), "bfloat16"), 0)


def test_weights_loaded_in_mid_run_are_where_the_next_step_starts(kind, mode):
    replay = Replay(
        lambda p: kind[0](0.01, parameters=p, multi_precision=True), [np.zeros(300)], "bfloat16"
    )
    replay.step(randoms(0, [(300,)]))
    assign(replay.params[0], stored(np.full(300, 5.0), "bfloat16"))
    replay.step(randoms(1, [(300,)]))
    assert np.abs(replay.values()[0] - 5).max() < 0.2
