"""What holds for every optimizer, in every mode."""

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_global_state
from paddle.nn import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from paddle.regularizer import L1Decay, L2Decay

import reference
from flows import MODES, Replay, Training, assign, batch, in_mode, mlp, needs_paddle_3, value
from reference import SHAPES, assert_close, randoms


def follow(replay, expected, steps=8, rate=0.1, shapes=SHAPES, dtype="float32"):
    for step in range(steps):
        grads = randoms(step, shapes, dtype)
        replay.step(grads)
        for one, grad in zip(expected, grads, strict=True):
            one.step(grad, rate)
    return [one.x for one in expected]


def test_a_whole_model_follows_the_reference(kind, mode):
    make, make_reference = kind
    training = Training(lambda params: make(0.04, parameters=params, weight_decay=0.01))
    expected = [make_reference(x, weight_decay=0.01) for x in training.values()]
    for step in range(10):
        for one, grad in zip(expected, training.step(step), strict=True):
            one.step(grad, 0.04)
    assert_close(training.values(), [one.x for one in expected])


def test_the_modes_give_the_same_bits(kind):
    results = []
    for mode in MODES:
        with in_mode(mode):
            replay = Replay(lambda params: kind[0](0.1, parameters=params), randoms(50))
            for step in range(8):
                replay.step(randoms(step))
            results.append(replay.values())
    for other in results[1:]:
        assert_close(results[0], other, 0)


def test_a_scheduler_sets_each_steps_rate(kind, mode):
    make, make_reference = kind
    scheduler = paddle.optimizer.lr.StepDecay(0.1, step_size=2, gamma=0.5)
    training = Training(lambda params: make(scheduler, parameters=params))
    expected = [make_reference(x) for x in training.values()]
    for step in range(7):
        for one, grad in zip(expected, training.step(step), strict=True):
            one.step(grad, 0.1 * 0.5 ** (step // 2))
        scheduler.step()
    assert_close(training.values(), [one.x for one in expected])


# Paddle 3.3 itself can't clip by value in PIR, or by the global norm in the legacy IR.
@pytest.mark.parametrize(
    ("mode", "clip"),
    [("dynamic", "value"), ("dynamic", "norm"), ("pir", "norm"), ("legacy", "value")],
)
def test_clipping_comes_before_weight_decay(kind, mode, clip):
    make, make_reference = kind
    with in_mode(mode):
        grad_clip = ClipGradByValue(0.5) if clip == "value" else ClipGradByGlobalNorm(2.0)
        shapes = [(40,), (9, 70)]
        start = randoms(50, shapes)
        replay = Replay(
            lambda p: make(0.1, parameters=p, grad_clip=grad_clip, weight_decay=0.1), start
        )
        expected = [make_reference(x, weight_decay=0.1) for x in start]
        for step in range(5):
            grads = randoms(step, shapes)
            replay.step(grads)
            norm = np.sqrt(sum((g**2).sum() for g in grads))
            for one, g in zip(expected, grads, strict=True):
                one.step(g.clip(-0.5, 0.5) if clip == "value" else g * 2 / norm, 0.1)
        assert_close(replay.values(), [one.x for one in expected])


def test_l1_decay_joins_the_gradient(coupled_kind, mode):
    make, make_reference = coupled_kind
    start = randoms(50, [(300,)])
    replay = Replay(lambda params: make(0.1, parameters=params, weight_decay=L1Decay(0.25)), start)
    expected = make_reference(start[0])
    for step in range(5):
        (grad,) = randoms(step, [(300,)])
        replay.step([grad])
        expected.step(grad + 0.25 * np.sign(expected.x), 0.1)
    assert_close(replay.values(), [expected.x])


def test_groups_have_their_own_rate_decay_and_clip(kind, mode):
    make, make_reference = kind

    def grouped(params):
        own = {"learning_rate": 0.5, "weight_decay": 0.2, "grad_clip": ClipGradByNorm(0.01)}
        return make(
            0.1,
            parameters=[{"params": params[:2]}, {"params": params[2:]} | own],
            weight_decay=0.01,
        )

    training = Training(grouped)
    decays = [0.01, 0.01, 0.2, 0.2]
    expected = [
        make_reference(x, weight_decay=d) for x, d in zip(training.values(), decays, strict=True)
    ]
    for step in range(5):
        for i, grad in enumerate(training.step(step)):
            expected[i].step(
                *((grad, 0.1) if i < 2 else (grad * 0.01 / np.linalg.norm(grad), 0.05))
            )
    assert_close(training.values(), [one.x for one in expected])


def test_a_param_attr_overrides_the_optimizer(coupled_kind, mode):
    make, make_reference = coupled_kind
    attr = paddle.ParamAttr(learning_rate=0.5, regularizer=L2Decay(0.3))
    training = Training(
        lambda params: make(0.1, parameters=params, weight_decay=0.01),
        lambda: paddle.nn.Linear(6, 3, weight_attr=attr),
    )
    weight, bias = training.values()
    expected = [make_reference(weight, weight_decay=0.3), make_reference(bias, weight_decay=0.01)]
    for step in range(5):
        for one, grad, rate in zip(expected, training.step(step), (0.05, 0.1), strict=True):
            one.step(grad, rate)
    assert_close(training.values(), [one.x for one in expected])


def test_options_changed_in_mid_run_take_effect(coupled_kind, dynamic):
    make, make_reference = coupled_kind
    start = randoms(50, [(300,)])
    replay = Replay(lambda params: make(0.1, parameters=params), start)
    expected = [make_reference(start[0])]
    follow(replay, expected, 2, 0.1, [(300,)])
    replay.optimizer.set_lr(0.4)
    replay.params[0].optimize_attr["learning_rate"] = 0.5
    follow(replay, expected, 2, 0.2, [(300,)])
    replay.params[0].regularizer = L2Decay(0.5)
    expected[0].weight_decay = 0.5
    assert_close([*follow(replay, expected, 2, 0.2, [(300,)])], replay.values())


def test_float64(kind, mode):
    make, make_reference = kind
    start = randoms(50, dtype="float64")
    replay = Replay(lambda p: make(0.1, parameters=p, weight_decay=0.1), start, "float64")
    expected = follow(replay, [make_reference(x, weight_decay=0.1) for x in start])
    # Static programs built by apply_gradients keep their rate in the parameters' type.
    # The norms that correct v are float32.
    is_exact = mode == "dynamic" and make_reference.func is not reference.CompressedAdamW
    assert_close(replay.values(), expected, 1e-12 if is_exact else 1e-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("wide_grads", [False, True])
def test_master_weights_train_as_float32_does(kind, mode, dtype, wide_grads):
    make, make_reference = kind
    start, grad_dtype = randoms(50, dtype=dtype), "float32" if wide_grads else dtype
    replay = Replay(
        lambda p: make(0.1, parameters=p, weight_decay=0.1, multi_precision=True),
        start,
        dtype,
        grad_dtype,
    )
    expected = follow(
        replay, [make_reference(x, weight_decay=0.1) for x in start], dtype=grad_dtype
    )
    masters = [value(x) for x in replay.optimizer.state_dict()["master_weights"].values()]
    assert_close(masters, expected)
    assert_close(replay.values(), [reference.rounded(x, dtype) for x in masters], 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_half_types_without_master_weights(kind, mode, dtype, tolerance):
    make, make_reference = kind
    start = randoms(50, dtype=dtype)
    replay = Replay(lambda params: make(0.1, parameters=params), start, dtype)
    expected = [make_reference(x) for x in start]
    for step in range(6):
        grads = randoms(step, dtype=dtype)
        replay.step(grads)
        for one, grad in zip(expected, grads, strict=True):
            one.step(grad, 0.1)
            one.x = reference.rounded(one.x, dtype)
    assert_close(replay.values(), [one.x for one in expected], tolerance)
    # Only a tie in rounding may differ.
    assert np.mean(replay.values()[4] == expected[4].x) > 0.98


def test_a_step_that_the_scaler_skips_changes_nothing(kind, mode):
    make, make_reference = kind

    def feed_found_inf(optimizer):
        optimizer._set_auxiliary_var("found_inf", paddle.static.data("inf", [1], "bool"))

    start = randoms(50)
    replay = Replay(lambda params: make(0.1, parameters=params), start, feeds=feed_found_inf)
    expected = [make_reference(x) for x in start]
    for step, found in enumerate([False, True, False, True, True, False, False]):
        if mode == "dynamic" and step < 6:
            replay.optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([found]))
        replay.step(randoms(step), inf=np.array([found]))
        if mode == "dynamic":
            assert replay.optimizer._get_auxiliary_var("found_inf") is found
        for one, grad in zip(expected, randoms(step), strict=True):
            one.step(None if found else grad, 0.1)
    assert_close(replay.values(), [one.x for one in expected])


def test_a_real_grad_scaler_backs_off_and_resumes(kind, dynamic, monkeypatch):
    make, make_reference = kind
    monkeypatch.setattr(amp_global_state(), "amp_dtype", "float16")
    # GradScaler turns itself off on a CPU, though its kernels are there.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paddle.base.libpaddle.CPUPlace, "is_gpu_place", lambda _: True, raising=False)
        patch.setattr(paddle.base.libpaddle.Place, "is_gpu_place", lambda _: True, raising=False)
        scaler = paddle.amp.GradScaler(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=1)
    # Its log line fails on a scale of shape [1] under NumPy 2.4.
    scaler._scale = scaler._scale.reshape([])
    (start,) = randoms(50, [(40,)])
    replay, expected = (
        Replay(lambda params: make(0.1, parameters=params), [start]),
        make_reference(start),
    )
    for step in range(4):
        (grad,) = randoms(step, [(40,)])
        factor = paddle.to_tensor(grad * (np.inf if step == 1 else 1), "float32")
        scaler.scale((replay.params[0] * factor).sum()).backward()
        scaler.step(replay.optimizer)
        scaler.update()
        replay.optimizer.clear_grad(set_to_zero=False)
        expected.step(None if step == 1 else grad, 0.1)
    assert scaler._scale.item() == 512
    assert_close(replay.values(), [expected.x])


@needs_paddle_3
def test_zero_size_tensors(kind, mode):
    make, make_reference = kind
    shapes = [(0,), (5,), (3, 0), (300,), (0, 2)]
    start = randoms(50, shapes)
    replay = Replay(lambda params: make(0.1, parameters=params), start)
    expected = follow(replay, [make_reference(x) for x in start], shapes=shapes)
    assert_close([value(p) for p in replay.params[1::2]], expected[1::2])
    replay.optimizer.set_state_dict(replay.optimizer.state_dict())


def test_a_sparse_embedding_trains_like_a_dense_one(kind, mode):
    def words(seed):
        ids = np.random.default_rng(seed).integers(0, 12, 8)
        return ids, ids[:, None] % 3

    results = []
    for sparse in (False, True):
        with in_mode(mode) if mode != "dynamic" else paddle.utils.unique_name.guard():
            training = Training(
                lambda params: kind[0](0.1, parameters=params, weight_decay=0.01),
                lambda sparse=sparse: paddle.nn.Sequential(
                    paddle.nn.Embedding(20, 6, sparse=sparse), paddle.nn.Linear(6, 3)
                ),
                words,
            )
            results.append(training.run(range(6)))
    assert_close(*results)


def test_non_contiguous_parameters_and_gradients(kind, dynamic):
    make, make_reference = kind
    (start,) = randoms(50, [(30, 20)])
    base = paddle.to_tensor(start, "float32")
    param = base.t()
    param.stop_gradient = False
    assert not param.is_contiguous()
    optimizer, expected = make(0.1, parameters=[param]), make_reference(start.T)
    for step in range(4):
        (grad,) = randoms(step, [(30, 20)])
        optimizer.apply_gradients([(param, paddle.to_tensor(grad, "float32").t())])
        expected.step(grad.T, 0.1)
    assert_close([value(param), value(base).T], [expected.x, expected.x])


def test_frozen_parameters_and_missing_gradients_stay(kind, dynamic):
    make, make_reference = kind
    start = randoms(50)
    replay = Replay(lambda params: make(0.1, parameters=params, weight_decay=0.1), start)
    expected = [make_reference(x, weight_decay=0.1) for x in start]
    rng = np.random.default_rng(0)
    for step in range(16):
        grads = [g if rng.random() < 0.6 and step != 3 else None for g in randoms(step)]
        frozen = rng.integers(len(start))
        for i, param in enumerate(replay.params):
            param.stop_gradient = bool(i == frozen)
            expected[i].step(None if i == frozen else grads[i], 0.1)
        replay.step(grads)
    assert_close(replay.values(), [one.x for one in expected])


def test_a_frozen_layer_stays(kind, mode):
    def partly_frozen():
        model = mlp()
        model[0].weight.stop_gradient = True
        return model

    training = Training(lambda p: kind[0](0.1, parameters=p, weight_decay=0.1), partly_frozen)
    before, after = training.values(), training.run(range(3))
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [True] + [
        False
    ] * 3


def test_a_weight_listed_twice_takes_one_step(kind, dynamic):
    make, make_reference = kind
    start = randoms(50)
    replay = Replay(lambda params: make(0.1, parameters=params + params[:2]), start)
    assert_close(follow(replay, [make_reference(x) for x in start]), replay.values())


def test_a_tensor_rate_is_read_at_every_step(kind, mode):
    make, make_reference = kind
    rate = (
        paddle.to_tensor([0.1]) if mode == "dynamic" else paddle.static.data("rate", [1], "float64")
    )
    start = randoms(50)
    replay = Replay(lambda params: make(rate, parameters=params), start)
    expected = [make_reference(x) for x in start]
    for step, now in enumerate([0.1, 0.3, 0.0, 0.2]):
        if mode == "dynamic":
            rate.fill_(now)
        replay.step(randoms(step), rate=np.array([now]))
        for one, grad in zip(expected, randoms(step), strict=True):
            one.step(grad, now)
    assert_close(replay.values(), [one.x for one in expected])


def test_a_scheduler_that_goes_wrong_is_refused_before_any_change(kind, dynamic):
    scheduler = paddle.optimizer.lr.LambdaDecay(0.1, lambda epoch: [1, float("nan")][epoch])
    replay = Replay(lambda params: kind[0](scheduler, parameters=params), randoms(50))
    scheduler.step()
    with pytest.raises(ValueError, match=r"learning_rate.*nan"):
        replay.step(randoms(0))
    assert_close(replay.values(), randoms(50), 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"learning_rate": -0.1}, ValueError, "learning_rate.*-0.1"),
        ({"learning_rate": float("nan")}, ValueError, "learning_rate.*nan"),
        ({"learning_rate": "0.1"}, TypeError, "learning_rate.*'0.1'"),
        ({"learning_rate": None}, ValueError, "learning_rate"),
        ({"weight_decay": -1}, ValueError, "weight_decay.*-1"),
        ({"parameters": []}, ValueError, "parameters"),
    ],
)
def test_bad_arguments_are_named(kind, dynamic, options, error, message):
    with pytest.raises(error, match=message):
        kind[0](**{"parameters": mlp().parameters()} | options)


def test_an_int_rate_is_accepted(kind, dynamic):
    make, make_reference = kind
    replay = Replay(lambda params: make(1, parameters=params), randoms(50))
    assert_close(follow(replay, [make_reference(x) for x in randoms(50)], 3, 1.0), replay.values())


def test_to_static_models(kind):
    results = []
    for make_model in (mlp, lambda: paddle.jit.to_static(mlp(), full_graph=True)):
        with in_mode("dynamic"):
            results.append(
                Training(lambda p: kind[0](0.05, parameters=p), make_model).run(range(5))
            )
    assert_close(*results)


@pytest.mark.parametrize("way", ["step", pytest.param("minimize", marks=pytest.mark.long)])
@needs_paddle_3
def test_a_whole_step_inside_to_static(kind, way):
    def train(wrap):
        with in_mode("dynamic"):
            training = Training(lambda params: kind[0](0.05, parameters=params))
            model, optimizer = training.model, training.optimizer

            def step(x, y):
                loss = paddle.nn.functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step() if way == "step" else optimizer.minimize(loss)
                optimizer.clear_grad()

            # Paddle remembers, for each code object, that it once gave up tracing it.
            step.__code__ = step.__code__.replace(co_name=f"step{id(optimizer)}")
            wrapped = wrap(step)
            for seed in range(4):
                wrapped(*map(paddle.to_tensor, batch(seed)))
            return training.values()

    assert_close(train(lambda f: paddle.jit.to_static(f, full_graph=False)), train(lambda f: f))


@needs_paddle_3
def test_static_amp_skips_an_overflowing_step(kind):
    with in_mode("legacy"):
        layer = paddle.nn.Linear(4, 300)
        out = layer(paddle.static.data("x", [2, 4]))
        decorated = paddle.static.amp.decorate(
            kind[0](0.1), init_loss_scaling=4.0, use_dynamic_loss_scaling=True
        )
        decorated.minimize((out * out).mean())
        executor, biases = paddle.static.Executor(), []
        executor.run(paddle.static.default_startup_program())
        for x in (1, np.inf, 1):
            executor.run(feed={"x": np.full((2, 4), x, "float32")})
            biases.append(value(layer.bias))
    assert_close(biases[1:2], biases[:1], 0)
    assert np.abs(biases[2] - biases[1]).max() > 1e-4


@pytest.mark.parametrize("fit_mode", ["dynamic", "pir"])
def test_model_fit(kind, fit_mode, tmp_path):
    with in_mode("dynamic"):
        training = Training(lambda params: kind[0](0.05, parameters=params))
        expected = training.run([0, 1, 2, 3] * 2)
    samples = [pair for seed in range(4) for pair in zip(*batch(seed), strict=True)]

    class Samples(paddle.io.Dataset):
        def __len__(self):
            return len(samples)

        def __getitem__(self, index):
            return samples[index]

    def fit(prepare):
        with in_mode(fit_mode):
            network = mlp()
            inputs = paddle.static.InputSpec([None, 6], "float32", "x")
            model = paddle.Model(network, inputs, paddle.static.InputSpec([None, 1], "int64", "y"))
            model.prepare(
                kind[0](0.05, parameters=network.parameters()), paddle.nn.CrossEntropyLoss()
            )
            prepare(model)
            model.fit(Samples(), batch_size=8, shuffle=False, verbose=0)
            model.save(str(tmp_path / "epoch"))
            return [value(param) for param in network.parameters()]

    def start(model):
        for param, x in zip(model.parameters(), training.start, strict=True):
            assign(param, x.astype("float32"))

    fit(start)
    assert_close(fit(lambda model: model.load(str(tmp_path / "epoch"))), expected)


@pytest.mark.parametrize("static_mode", ["pir", "legacy"])
def test_a_saved_program_runs_on(kind, static_mode, tmp_path):
    path = str(tmp_path / "program")
    with in_mode(static_mode):
        training = Training(lambda params: kind[0](0.05, parameters=params))
        training.run(range(4))
        paddle.static.save(paddle.static.default_main_program(), path)
        expected, names = training.run(range(4, 8)), [param.name for param in training.params]
    with in_mode(static_mode):
        if static_mode == "pir":
            program = paddle.static.Program()
            paddle.base.core.deserialize_pir_program(f"{path}.json", program, 1)
        else:
            program = paddle.load(f"{path}.pdmodel")
        scope = paddle.static.global_scope()
        for suffix in ("pdparams", "pdopt"):
            for name, array in paddle.load(f"{path}.{suffix}", return_numpy=True).items():
                scope.var(name).get_tensor().set(array, paddle.CPUPlace())
        executor = paddle.static.Executor()
        for seed in range(4, 8):
            executor.run(program, feed=dict(zip("xy", batch(seed), strict=True)))
        assert_close([np.array(scope.find_var(n).get_tensor()) for n in names], expected, 0)


def test_pir_has_one_update_op_and_keeps_it_through_pruning(kind):
    with in_mode("pir"):
        training = Training(lambda params: kind[0](0.05, parameters=params))
        updates = ("asgd_", "ext_adam_", "sgd_v2_", "adamw_v2_", "descend_")
        assert sum(op.name().endswith(updates) for op in training.ops) == 1
        before = training.values()
        feed = dict(zip("xy", batch(0), strict=True))
        training.executor.run(feed=feed, fetch_list=[training.loss], use_prune=True)
        assert not any(
            np.array_equal(*pair) for pair in zip(before, training.values(), strict=True)
        )
