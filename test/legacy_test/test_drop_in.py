"""What scripts do to stock's optimizers: subclass, copy, convert and interrupt them."""

import copy
import functools
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from flows import (
    OPTIMIZERS,
    Replay,
    Training,
    assign,
    batch,
    in_mode,
    mlp,
    needs_paddle_3,
    snapshot,
    value,
)
from paddle_ext import optimizer as ours
from paddle_ext._paddle import direct, modes
from paddle_ext.monitor import GradientMonitor
from reference import assert_close, randoms, stored


class LayerwiseRate:
    def _append_optimize_op(self, block, param_and_grad):
        param = (param_and_grad["params"] if isinstance(param_and_grad, dict) else param_and_grad)[
            0
        ]
        before = param.optimize_attr
        param.optimize_attr = {"learning_rate": 0.25 * len(param.shape)}
        try:
            return super()._append_optimize_op(block, param_and_grad)
        finally:
            param.optimize_attr = before


class OwnRate:
    def _create_param_lr(self, param_and_grad):
        return super()._create_param_lr(param_and_grad) * (0.3 * len(param_and_grad[0].shape))


class NoDecayOnVectors:
    def _append_optimize_op(self, block, param_and_grad):
        if isinstance(param_and_grad, dict):
            param_and_grad = self._update_param_group(param_and_grad)
        before = self._weight_decay
        self._weight_decay = before * (len(param_and_grad[0].shape) > 1)
        super()._append_optimize_op(block, param_and_grad)
        self._weight_decay = before


class SmoothedGradient:
    def _create_accumulators(self, block, parameters):
        super()._create_accumulators(block, parameters)
        for param in parameters["params"] if isinstance(parameters, dict) else parameters:
            self._add_accumulator("smooth", param, fill_value=0.5)

    def _append_optimize_op(self, block, param_and_grad):
        if isinstance(param_and_grad, dict):
            param_and_grad = self._update_param_group(param_and_grad)
        param, grad = param_and_grad
        smooth = self._get_accumulator("smooth", param)
        paddle.assign((smooth + grad) / 2, smooth)
        super()._append_optimize_op(block, (param, smooth))


class ShrinksAfterwards:
    def _finish_update(self, block, parameters_and_grads):
        is_group = isinstance(parameters_and_grads, dict)
        for param, _ in parameters_and_grads["params"] if is_group else parameters_and_grads:
            param.scale_(0.9)


class SignsOnly:
    def _apply_optimize(self, loss, startup_program, params_grads, param_group_idx=0):
        pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        pairs[:] = [(param, grad.sign() + grad) for param, grad in pairs]
        return super()._apply_optimize(loss, startup_program, params_grads, param_group_idx)


def subclassed(mixin, base, in_groups=False):
    def make(params):
        options = {"batch_num": 3} if base.__name__ == "ASGD" else {"epsilon": 0.01}
        own = {"learning_rate": 0.5, "weight_decay": 0.3, "beta1": 0.5}
        listed = [{"params": params[:2]} | own, {"params": params[2:]}] if in_groups else params
        clip = paddle.nn.ClipGradByGlobalNorm(0.5) if not modes.is_legacy() else None
        kind = type("Subclass", (mixin, base) if mixin else (base,), {})
        return kind(0.05, parameters=listed, weight_decay=0.1, grad_clip=clip, **options)

    return make


def stepped(make, steps=range(4), training=None):
    training = training or Training(make)
    for step in steps:
        x, y = map(paddle.to_tensor, batch(step))
        paddle.nn.functional.cross_entropy(training.model(x), y).backward()
        training.optimizer.step()
        training.optimizer.clear_grad()
    return training


@needs_paddle_3
@pytest.mark.parametrize("in_groups", [False, True])
@pytest.mark.parametrize(
    ("name", "mixin"),
    [
        *itertools.product(
            ["Adam", "AdamW", "ASGD"],
            [LayerwiseRate, OwnRate, SmoothedGradient, ShrinksAfterwards, SignsOnly],
        ),
        ("AdamW", NoDecayOnVectors),
    ],
)
def test_a_subclass_trains_as_the_same_subclass_of_stock(dynamic, name, mixin, in_groups):
    stock, own, plain = (
        stepped(subclassed(one, getattr(module, name), in_groups)).values()
        for one, module in ((mixin, paddle.optimizer), (mixin, ours), (None, ours))
    )
    assert_close(own, stock, 2e-5)
    assert max(np.abs(a - b).max() for a, b in zip(own, plain, strict=True)) > 1e-4


@pytest.mark.parametrize("name", ["AdamW", "ASGD"])
def test_a_subclass_is_called_in_every_mode(mode, name):
    make = subclassed(OwnRate, getattr(ours, name))
    values = Training(make).run(range(3))
    with in_mode(mode):
        plain = Training(subclassed(None, getattr(ours, name))).run(range(3))
    if mode == "pir":
        with paddle.base.dygraph.guard():
            assert_close(values, Training(make).run(range(3)))
    assert np.abs(values[0] - plain[0]).max() > 1e-4


def test_a_subclasses_own_state_is_saved_and_resumed(dynamic):
    make = subclassed(SmoothedGradient, ours.AdamW)
    first, second = stepped(make), Training(make)
    second.load(first.values())
    second.optimizer.set_state_dict(snapshot(first.optimizer.state_dict()))
    assert_close(*(stepped(make, range(4, 7), one).values() for one in (first, second)), 0)


def test_a_compressed_optimizer_refuses_what_it_would_never_call(dynamic):
    with pytest.raises(NotImplementedError, match=r"_append_optimize_op.*compress"):
        subclassed(LayerwiseRate, ours.BinaryAdamW)(mlp().parameters())


def look_up(make, dtype, sparse, ids):
    table = paddle.nn.Embedding(6, 4, sparse=sparse)
    table.to(dtype=dtype)
    assign(table.weight, stored(*randoms(50, [(6, 4)], "bfloat16"), dtype))
    optimizer = make(0.01, parameters=table.parameters(), multi_precision=True)
    for step, rows in enumerate(ids):
        slopes = np.round(4 * randoms(step, [(len(rows), 4)])[0])
        (
            table(paddle.to_tensor(rows)).astype("float32") * paddle.to_tensor(slopes, "float32")
        ).sum().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    return value(optimizer._master_weights.get(table.weight.name, table.weight))


IDS = [[1, 3, 1], [0], [3, 5, 5, 5]]


@needs_paddle_3
def test_a_sparse_bfloat16_embedding_trains_as_a_dense_one(kind, dynamic):
    assert_close(*([look_up(kind[0], "bfloat16", sparse, IDS)] for sparse in (True, False)), 0)


@needs_paddle_3
@pytest.mark.parametrize("static_mode", ["pir", "legacy"])
def test_a_sparse_bfloat16_embedding_in_a_program(static_mode):
    with in_mode(static_mode):
        ones = paddle.nn.initializer.Constant(1)
        table = paddle.create_parameter([3, 2], "bfloat16", default_initializer=ones)
        rows = paddle.nn.functional.embedding(
            paddle.static.data("ids", [4], "int64"), table, sparse=True
        )
        ours.ASGD(2.0).minimize(paddle.mean(paddle.cast(rows, "float32")))
        executor = paddle.static.Executor()
        executor.run(paddle.static.default_startup_program())
        executor.run(feed={"ids": np.array([1, 2, 1, 1])})
        assert value(table)[:, 0].tolist() == [1, 0.25, 0.75]


@needs_paddle_3
@pytest.mark.parametrize("base", [ours.Adam, ours.AdamW])
def test_lazy_mode_in_bfloat16_moves_only_the_rows_that_were_looked_up(dynamic, base):
    (x,), decay = randoms(50, [(6, 4)], "bfloat16"), 0.5 if base is ours.AdamW else None
    m, v = np.zeros((2, 6, 4))
    for t, rows in enumerate(IDS, 1):
        grad = np.zeros((6, 4))
        np.add.at(grad, rows, np.round(4 * randoms(t - 1, [(len(rows), 4)])[0]))
        x = x * (1 - 0.01 * (decay or 0))
        for i in set(rows):
            m[i], v[i] = 0.9 * m[i] + 0.1 * grad[i], 0.999 * v[i] + 0.001 * grad[i] ** 2
            x[i] -= 0.01 * m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-8)
    make = functools.partial(base, lazy_mode=True, weight_decay=decay)
    assert_close([look_up(make, "bfloat16", True, IDS)], [x])


def whole_step(model, optimizer):
    def step(x, y):
        loss = paddle.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return step


def step_inside_to_static():
    for make, _ in OPTIMIZERS.values():
        results = []
        for convert in (lambda f: f, paddle.jit.to_static(full_graph=True)):
            schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
            training = Training(
                lambda params, make=make, rate=schedule: make(rate, parameters=params)
            )
            step = convert(whole_step(training.model, training.optimizer))
            # Each size of batch is a program of its own.
            for seed, size in enumerate([8, 8, 5, 8]):
                step(*(paddle.to_tensor(part[:size]) for part in batch(seed)))
                schedule.step()
            results.append(
                [*training.values(), value(next(iter(training.optimizer.state_dict().values())))]
            )
        assert_close(*results)


@needs_paddle_3
def test_a_step_inside_to_static_on_the_legacy_ir():
    script = (
        "import sys; sys.path += sys.argv[1:]; import test_drop_in as t; t.step_inside_to_static()"
    )
    arguments = [sys.executable, "-c", script, *Path(__file__).parents[:2]]
    subprocess.run(arguments, env=os.environ | {"FLAGS_enable_pir_api": "0"}, check=True)


@pytest.mark.parametrize("base", [ours.AdamW, ours.BinaryAdamW])
def test_a_deep_copy_keeps_the_options_that_go_by_name(dynamic, base, tmp_path):
    def make(params):
        ratios = {param.name: 1 / (i + 1) for i, param in enumerate(params)}
        return base(
            0.05,
            parameters=[
                {"params": params[:2], "beta1": 0.5},
                {"params": params[2:], "learning_rate": 2.0},
            ],
            weight_decay=0.5,
            lr_ratio=lambda param: ratios[param.name],
            apply_decay_param_fun={params[0].name}.__contains__,
        )

    original = stepped(make)
    GradientMonitor(original.model, tmp_path).attach(original.optimizer)
    before, twin = original.values(), copy.deepcopy(copy.deepcopy(original))
    after = stepped(None, range(4, 7), twin).values()
    assert_close(original.values(), before, 0)
    assert not list(tmp_path.rglob("*.csv"))
    assert_close(stepped(None, range(4, 7), original).values(), after, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signals_handler_runs_after_the_whole_step(kind, dynamic, monkeypatch, number):
    def make(params):
        return kind[0](0.1, parameters=[{"params": [param]} for param in params])

    whole, interrupted = (Replay(make, randoms(50)) for _ in range(2))
    whole.step(randoms(0))
    monkeypatch.setattr(direct, "call", functools.partial(signal_once, direct.call, number, []))
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupted.step(randoms(0))
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert_close(interrupted.values(), whole.values(), 0)


def signal_once(call, number, sent, op, *arguments):
    call(op, *arguments)
    if any(slot.name == "param" for slot in op.inputs) and not sent:
        sent.append(number)
        signal.raise_signal(number)


def test_a_second_interrupt_stops_a_step_that_hangs(dynamic):
    def clip(pairs):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        pytest.fail("the step went on")

    replay = Replay(lambda params: ours.AdamW(parameters=params), randoms(50))
    replay.optimizer._grad_clip = clip
    # A shell's background job inherits an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        replay.step(randoms(0))
    signal.signal(signal.SIGINT, before)
