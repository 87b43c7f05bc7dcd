"""The gradient monitor under Fleet's hybrid parallelism, and beside the exchange."""

import contextlib
import warnings

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from test_wrappers import init_fleet, kept, start_weights

from benchmarks import ranks as rank_pool
from flows import Training, assign, batch, in_mode, mlp
from paddle_ext.distributed import compress
from paddle_ext.monitor import GradientMonitor
from paddle_ext.monitor._files import read_summary
from paddle_ext.optimizer import BinarySGD
from reference import assert_close, randoms

SIZES = [(6, 20), (20, 20), (20, 20), (20, 3)]
CHOSEN = ["0.weight", "3.weight"]


def monitored(model, folder, wrap=lambda x: x):
    for name, param in getattr(model, "_layers", model).named_parameters():
        assign(param, stored_start(name, param.shape))
    clip = paddle.nn.ClipGradByValue(0.01)
    optimizer = wrap(paddle.optimizer.SGD(0.5, model.parameters(), grad_clip=clip))
    GradientMonitor(model, folder, param_list=[*CHOSEN, "3.wieght"]).attach(optimizer)
    return optimizer


def stored_start(name, shape):
    return 0.3 * randoms((int(name[0]), len(shape)), [shape])[0].astype("float32")


def hybrid(folder):
    groups = init_fleet(dp_degree=1, mp_degree=2, pp_degree=2)
    layers = [meta_parallel.LayerDesc(paddle.nn.Linear, *size) for size in SIZES]
    model = fleet.distributed_model(
        meta_parallel.PipelineLayer(
            layers, topology=groups.topology(), loss_fn=paddle.nn.CrossEntropyLoss()
        )
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = monitored(model, folder, fleet.distributed_optimizer)
        dist.barrier()
        for step in range(2):
            model.train_batch(list(map(paddle.to_tensor, batch(step))), optimizer)
    return [str(warning.message) for warning in caught if "param_list" in str(warning.message)]


@pytest.mark.long
def test_each_stage_writes_only_its_own_gradients_and_they_match_one_process(tmp_path):
    with rank_pool.start(4) as pool:
        reports = pool.run(hybrid, tmp_path / "hybrid")
    with in_mode("dynamic"), pytest.warns(UserWarning, match="wieght"):
        model = paddle.nn.Sequential(*(paddle.nn.Linear(*size) for size in SIZES))
        optimizer = monitored(model, tmp_path / "alone")
        for step in range(2):
            x, y = map(paddle.to_tensor, batch(step))
            paddle.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.clear_grad()
    for rank, step in np.ndindex(4, 2):
        name, folders = (
            CHOSEN[rank // 2],
            (tmp_path / f"hybrid/rank{rank}", tmp_path / "alone/rank0"),
        )
        ours, alone = (read_summary(folder / f"grad_summary_{step}.csv") for folder in folders)
        assert list(ours) == [path.stem for path in folders[0].glob(f"step{step}/*")] == [name]
        assert_close(
            *([float(rows[name][c]) for c in ("max", "min", "norm")] for rows in (ours, alone))
        )
        np.testing.assert_equal(*(np.load(folder / f"step{step}/{name}.npy") for folder in folders))
    for (report,) in reports:
        assert "'3.wieght', which no rank's model has. The nearest names are '3.weight'" in report


def compressed(folder, mode, ranks_per_node):
    def make(params):
        optimizer = BinarySGD(0.05, parameters=params, ranks_per_node=ranks_per_node)
        GradientMonitor(model, folder, rank=[1]).attach(optimizer)
        return optimizer

    with in_mode(mode):
        model = mlp()
        training = Training(make, lambda: model)
        grads = [training.step((step, dist.get_rank())) for step in range(2)]
        return training.start, grads, training.values()


@pytest.mark.parametrize(("mode", "size", "per_node"), [("pir", 2, 1), ("dynamic", 4, 2)])
def test_one_rank_can_watch_the_exchange_without_disturbing_it(
    ranks, tmp_path, mode, size, per_node
):
    results = ranks(size).run(compressed, tmp_path, mode, per_node)
    assert [path.name for path in tmp_path.iterdir()] == ["rank1"]
    # In two levels, rank 1 encodes no block of the first layer's weight.
    name = "0.weight" if per_node == 1 else "2.weight"
    row = read_summary(tmp_path / "rank1/compression/summary_1.csv")[name]
    assert float(row["residual_norm"]) > 0
    if per_node == 1:
        jobs.assert_follows_recording(results, range(2))
        assert 0.4 < float(row["cosine"]) < 0.9
    else:
        assert row["cosine"] == ""


def watched(folder, way):
    with in_mode("dynamic"), contextlib.ExitStack() as stack:
        network = start_weights(mlp())
        kept.append(model := paddle.DataParallel(network) if way == "DataParallel" else network)
        optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
        monitor = GradientMonitor(model, folder / way, step=[0, 2])
        if way != "monitor last":
            monitor.attach(optimizer)
        stack.enter_context(compress(model, optimizer))
        if way == "monitor last":
            monitor.attach(optimizer)
        scaler = jobs.scaler(way == "DataParallel")
        for step in range(4):
            x, y = map(paddle.to_tensor, batch((step, dist.get_rank())))
            scaler.scale(paddle.nn.functional.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        monitor.detach()


def test_compress_reports_its_residuals_wherever_the_monitor_hooks_in(ranks, tmp_path):
    reports = []
    for way in ("monitor first", "monitor last", "DataParallel"):
        ranks(2).run(watched, tmp_path, way)
        paths = sorted((tmp_path / way / "rank1/compression").iterdir())
        assert [path.name for path in paths] == ["summary_0.csv", "summary_2.csv"]
        rows = [row for path in paths for row in read_summary(path).values()]
        reports.append([[float(row[c]) for c in ("residual_norm", "cosine")] for row in rows])
    assert np.shape(reports) == (3, 8, 2)
    np.testing.assert_allclose(reports[1:], [reports[0]] * 2, 1e-3)
    # A careful step leaves none.
    assert reports[0][:4] == [[0, 1]] * 4
    assert all(norm > 0 and 0.7 < cosine < 1 for norm, cosine in reports[0][4:])
