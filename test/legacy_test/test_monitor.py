"""The gradient monitor on one process, in every mode."""

import csv
import errno
import json
import os
import zlib

import numpy as np
import paddle
import pytest

import reference
from flows import Training, batch, in_mode, mlp, needs_paddle_3
from paddle_ext import _ops
from paddle_ext.monitor import GradientMonitor
from paddle_ext.optimizer import AdamW, BinarySGD
from reference import assert_close, stored

NAMES = ["0.weight", "0.bias", "2.weight", "2.bias"]


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def monitored(folder, make=paddle.optimizer.SGD, optimizer_options=(), **options):
    model, made = mlp(), []

    def make_optimizer(params):
        optimizer = make(0.1, parameters=params, **dict(optimizer_options))
        made.append(GradientMonitor(model, folder, **options).attach(optimizer))
        return optimizer

    return Training(make_optimizer, lambda: model), made[0]


def true_gradients(weights, seed):
    """Of the MLP, by hand."""
    (w0, b0, w1, b1), (x, y) = weights, batch(seed)
    hidden = np.maximum(x @ w0 + b0, 0)
    odds = np.exp(hidden @ w1 + b1)
    top = (odds / odds.sum(1, keepdims=True) - np.eye(3)[y[:, 0]]) / len(x)
    below = top @ w1.T * (hidden > 0)
    return [x.T @ below, below.sum(0), hidden.T @ top, top.sum(0)]


CLIPPED = {"grad_clip": paddle.nn.ClipGradByNorm(0.01), "weight_decay": 0.5}


@pytest.mark.parametrize("make", [paddle.optimizer.Momentum, AdamW, BinarySGD])
def test_it_records_the_gradients_before_clipping_and_changes_nothing(mode, make, tmp_path):
    training, _ = monitored(
        tmp_path, make, CLIPPED, grad_level="L2", step=[0, "2-3"], bounds=[-0.1, 0, 0.05]
    )
    for step in range(5):
        grads = true_gradients(training.values(), step)
        training.run([step])
        path = tmp_path / f"rank0/grad_summary_{step}.csv"
        assert path.exists() == (step in (0, 2, 3))
        if not path.exists():
            continue
        header, *rows = table(path)
        intervals = ["(-inf, -0.1]", "(-0.1, 0]", "(0, 0.05]", "(0.05, inf)", "=0"]
        assert header == ["param_name", *intervals, "max", "min", "norm", "shape"]
        for (name, *numbers, shape), wanted, g in zip(rows, NAMES, grads, strict=True):
            shares = [
                *np.diff([0, *(np.mean(g <= b) for b in (-0.1, 0, 0.05)), 1]),
                np.mean(g == 0),
            ]
            assert (name, shape) == (wanted, str(list(g.shape)))
            assert_close(
                [np.array(numbers, float)], [[*shares, g.max(), g.min(), np.linalg.norm(g)]]
            )
            np.testing.assert_array_equal(
                np.load(tmp_path / f"rank0/step{step}/{name}.npy"), g > 0, strict=True
            )
    values = training.values()
    with in_mode(mode):
        assert_close(
            Training(lambda p: make(0.1, parameters=p, **CLIPPED)).run(range(5)), values, 0
        )


def test_level_zero_has_a_checksum_and_no_directions(mode, tmp_path):
    training, _ = monitored(tmp_path, grad_level="l0", param_list=["2.bias"])
    grad = training.step(0)[3]
    assert files(tmp_path) == ["rank0/grad_summary_0.csv"]
    header, row = table(tmp_path / "rank0/grad_summary_0.csv")
    assert header == ["param_name", "MD5", "max", "min", "norm", "shape"]
    assert row[:2] == ["2.bias", f"{zlib.crc32(grad.tobytes()):08x}"]


def test_a_detached_monitor_writes_no_more(mode, tmp_path):
    training, monitor = monitored(tmp_path, BinarySGD, param_list="2.bias")
    training.run([0])
    monitor.detach()
    training.run([1])
    assert files(tmp_path / "rank0") == [
        "compression/summary_0.csv",
        "grad_summary_0.csv",
        "step0/2.bias.npy",
    ]
    assert "step" not in vars(training.optimizer)


def test_compression_is_recorded_in_its_own_file_and_scalars_go_to_the_log(mode, tmp_path):
    logged = {}

    class LogWriter:
        def add_scalar(self, tag, value, step):
            logged[tag, step] = value

    training, _ = monitored(tmp_path, BinarySGD, log_writer=LogWriter())
    residuals = [0] * 4
    for step in range(3):
        grads = [np.array(grad, float) for grad in training.step(step)]
        header, *rows = table(tmp_path / f"rank0/compression/summary_{step}.csv")
        assert header == ["param_name", "residual_norm", "cosine"]
        for i, (name, norm, cosine) in enumerate(sorted(rows, key=lambda row: NAMES.index(row[0]))):
            sent, residuals[i] = reference.send("binary", grads[i] + residuals[i], 0, step, 0)
            wanted = np.vdot(sent, grads[i]) / np.linalg.norm(sent) / np.linalg.norm(grads[i])
            assert_close([float(norm), float(cosine)], [np.linalg.norm(residuals[i]), wanted])
            assert logged[f"rank0/cosine/{name}", step] == float(cosine)
            assert logged[f"rank0/max/{name}", step] == grads[i].max()


@pytest.mark.parametrize("wrapping", ["none", "to_static", "pir", "legacy"])
def test_a_stage_that_declares_another_stages_parameters_writes_only_its_own(wrapping, tmp_path):
    class Stage(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = paddle.nn.LayerList([paddle.nn.Linear(6, 3), paddle.nn.Linear(3, 3)])

        def forward(self, x):
            return self.layers[0](x)

    with in_mode(wrapping if wrapping in ("pir", "legacy") else "dynamic"):
        model, (x, _) = Stage(), batch(0)
        optimizer = paddle.optimizer.SGD(parameters=model.parameters())
        GradientMonitor(model, tmp_path, param_list=["layers.0.weight", "layers.1.weight"]).attach(
            optimizer
        )
        if paddle.in_dynamic_mode():
            forward = (
                paddle.jit.to_static(model, full_graph=True) if wrapping == "to_static" else model
            )
            forward(paddle.to_tensor(x)).mean().backward()
            optimizer.step()
        else:
            pairs = optimizer.backward(model(paddle.static.data("x", x.shape)).mean())
            block, other = (
                paddle.static.default_main_program().global_block(),
                model.layers[1].weight,
            )
            if wrapping == "legacy":
                # As a pipeline's splitter leaves it: declared, with no op to compute or apply it.
                pairs.append(
                    (
                        other,
                        block.create_var(
                            name=f"{other.name}@GRAD", shape=other.shape, dtype="float32"
                        ),
                    )
                )
            optimizer.apply_gradients(pairs)
            for index in [
                i
                for i, op in enumerate(block.ops)
                if wrapping == "legacy" and other.name in op.input_arg_names
            ]:
                block._remove_op(index)
            executor = paddle.static.Executor()
            executor.run(paddle.static.default_startup_program())
            executor.run(feed={"x": x})
    assert files(tmp_path / "rank0") == ["grad_summary_0.csv", "step0/layers.0.weight.npy"]
    assert float(table(tmp_path / "rank0/grad_summary_0.csv")[1][1]) == pytest.approx(
        x.mean(0).max() / 3, 1e-5
    )


@needs_paddle_3
def test_static_amp_is_recorded_unscaled_with_its_overflows(tmp_path):
    with in_mode("legacy"):
        layer = paddle.nn.Linear(1, 1)
        decorated = paddle.static.amp.decorate(
            paddle.optimizer.SGD(), init_loss_scaling=64.0, use_dynamic_loss_scaling=True
        )
        GradientMonitor(layer, tmp_path, param_list=["weight"]).attach(decorated)
        decorated.minimize(layer(paddle.static.data("x", [1, 1])).mean())
        executor = paddle.static.Executor()
        executor.run(paddle.static.default_startup_program())
        for x in (3, np.nan):
            executor.run(feed={"x": np.float32([[x]])})
    assert [table(tmp_path / f"rank0/grad_summary_{i}.csv")[1][1] for i in (0, 1)] == ["3.0", "nan"]


def test_groups_count_as_one_step_through_fleets_wrapper_and_sparse_gradients_work(
    dynamic, tmp_path
):
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

    model = paddle.nn.Sequential(paddle.nn.Embedding(5, 2, sparse=True), paddle.nn.Linear(2, 1))
    params = model.parameters()
    inner = paddle.optimizer.SGD(parameters=[{"params": params[:1]}, {"params": params[1:]}])
    GradientMonitor(model, tmp_path).attach(inner)
    for optimizer in (inner, MixPrecisionOptimizer(inner)):
        model(paddle.to_tensor([1, 1])).sum().backward()
        for param in params:
            param.main_grad = param._grad_ivar()
        optimizer.step()
    assert [name for name in files(tmp_path) if "csv" in name] == [
        f"rank0/grad_summary_{i}.csv" for i in (0, 1)
    ]
    assert not np.load(tmp_path / "rank0/step1/0.weight.npy")[[0, 2, 3, 4]].any()


def test_a_name_stays_inside_the_folder_and_is_no_formula(dynamic, tmp_path):
    names = ["/../../x", "=1+1", "-2", "@a", "层" * 200]
    model = paddle.nn.LayerDict({name: paddle.nn.Linear(1, 1, bias_attr=False) for name in names})
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    GradientMonitor(model, tmp_path / "a/b").attach(optimizer)
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()
    written = [row[0] for row in table(tmp_path / "a/b/rank0/grad_summary_0.csv")[1:]]
    assert all(name[0] == "_" for name in written)
    assert {f"a/b/rank0/step0/{name}.npy" for name in written} == set(files(tmp_path)[1:])


def test_an_earlier_dump_is_never_overwritten(dynamic, tmp_path):
    (first, _), (rival, _) = monitored(tmp_path), monitored(tmp_path)
    first.run([0])
    before = (tmp_path / "rank0/grad_summary_0.csv").read_bytes()
    with pytest.raises(FileExistsError, match="already holds a dump"):
        monitored(tmp_path)
    with pytest.warns(RuntimeWarning, match="Step 0 was not dumped.*exists"):
        rival.run([1])
    assert (tmp_path / "rank0/grad_summary_0.csv").read_bytes() == before


def test_a_full_disk_leaves_no_summary_and_training_goes_on(dynamic, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    training, _ = monitored(tmp_path, grad_level="L0")
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space left"):
        patch.setattr(os, "fsync", full)
        training.run([0])
    training.run([1])
    assert files(tmp_path) == ["rank0/grad_summary_1.csv"]


def test_a_name_that_the_model_lacks_gets_the_nearest(dynamic, tmp_path):
    with pytest.warns(UserWarning, match=r"'2.wieght'.*nearest names are '2.weight'"):
        monitored(tmp_path, param_list=["2.wieght"])


def test_attaching_after_minimize_is_refused(tmp_path):
    with in_mode("legacy"), pytest.raises(RuntimeError, match="before minimize"):
        training = Training(lambda _: paddle.optimizer.SGD())
        GradientMonitor(training.model, tmp_path).attach(training.optimizer)


def from_config(folder, model, **changes):
    config = {
        "task": "grad_probe",
        "dump_path": str(folder / "dump"),
        "rank": [],
        "step": [1],
        "level": "L1",
    }
    config |= {"grad_probe": {"grad_level": "L0", "param_list": [], "bounds": [-1, 0, 1]}}
    (folder / "config.json").write_text(json.dumps(config | changes), "utf-8-sig")
    return GradientMonitor.from_config(model, folder / "config.json")


def test_mstts_config(dynamic, tmp_path):
    training = Training(lambda params: paddle.optimizer.SGD(parameters=params))
    from_config(tmp_path, training.model).attach(training.optimizer)
    from_config(tmp_path, training.model, rank=[1], step=[]).attach(training.optimizer)
    training.run(range(3))
    assert files(tmp_path / "dump") == ["rank0/grad_summary_1.csv"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "tensor"}, "task.*'tensor'"),
        ({"dump_path": None}, "dump_path.*None"),
        ({"step": [-1]}, "step.*-1"),
        ({"step": ["5-2"]}, "step.*'5-2'"),
        ({"rank": [True]}, "rank.*True"),
        ({"Steps": [1]}, "'Steps'; did you mean 'step'"),
        ({"param_list": []}, "'param_list' under grad_probe"),
        ({"grad_probe": {"level": "L1"}}, "'level' under grad_probe"),
        ({"grad_probe": {"grad_level": "L3"}}, "grad_level.*'L3'"),
        ({"grad_probe": {"bounds": [1, 1]}}, r"bounds.*\[1, 1\]"),
        ({"grad_probe": {"param_list": [3]}}, r"param_list.*\[3\]"),
    ],
)
def test_a_wrong_config_names_its_key(dynamic, tmp_path, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_config(tmp_path, mlp(), **changes)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_the_statistics_op(mode, dtype):
    arrays, bounds = [*reference.awkward(0, dtype)[1:], np.arange(140_000) % 7 - 3], [-1, 0, 0.1, 1]
    feed = {f"x{i}": stored(x, dtype) for i, x in enumerate(arrays)} | {"b": np.float32(bounds)}
    *x, edges = (
        paddle.to_tensor(array)
        if mode == "dynamic"
        else paddle.static.data(name, array.shape, array.dtype)
        for name, array in feed.items()
    )
    (result,) = _ops.summarise_(
        x=x, table=paddle.ones([len(x), 10], "float64"), bounds=edges, row=range(len(x))
    )
    found = (
        result.numpy()
        if mode == "dynamic"
        else paddle.static.Executor().run(feed=feed, fetch_list=[result])[0]
    )
    np.testing.assert_allclose(found, [reference.summary(array, bounds) for array in arrays], 1e-12)


def test_a_tilde_is_the_home_folder(dynamic, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.json").write_text('{"dump_path": "~/dump"}')
    model = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    monitor = GradientMonitor.from_config(model, "~/config.json")
    monitor.attach(optimizer)
    model(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    assert (tmp_path / "dump/rank0/grad_summary_0.csv").exists()
