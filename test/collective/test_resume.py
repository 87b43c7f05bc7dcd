"""Checkpoints of jobs with several ranks."""

import warnings

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas, follow, references

from flows import Replay, assign, in_mode, snapshot
from reference import assert_close, randoms

SHAPES = [shape for shape in jobs.SHAPES if shape != (0,)]


def save(folder, options, mode="dynamic", consolidated=False):
    with in_mode(mode):
        one = jobs.replay(shapes=SHAPES, **options)
        values = jobs.run(one, range(3), SHAPES)
        state = (
            one.optimizer.consolidated_state_dict() if consolidated else one.optimizer.state_dict()
        )
        paddle.save(state, f"{folder}/{dist.get_rank()}.pdopt")
        return values, jobs.run(one, range(3, 6), SHAPES)


def resume(path, values, options, mode="dynamic"):
    with in_mode(mode), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paddle.create_parameter([1], "float32")  # so that the parameters get other names
        one = jobs.replay(shapes=SHAPES, **options)
        for param, x in zip(one.params, values, strict=True):
            assign(param, x.astype("float32"))
        before = snapshot(one.optimizer.state_dict())
        try:
            one.optimizer.set_state_dict(
                paddle.load(path.format(dist.get_rank()), return_numpy=True)
            )
        except ValueError as error:
            np.testing.assert_equal(snapshot(one.optimizer.state_dict()), before)
            return str(error)
        return jobs.run(one, range(3, 6), SHAPES), " ".join(str(w.message) for w in caught)


@pytest.mark.parametrize(
    ("size", "per_node", "mode"), [(3, 1, "dynamic"), (4, 2, "dynamic"), (2, 1, "pir")]
)
def test_each_ranks_state_resumes_exactly_at_any_bucket_size(ranks, tmp_path, size, per_node, mode):
    options = {"ranks_per_node": per_node}
    values, expected = ranks(size).run(save, tmp_path, options, mode)[0]
    options["bucket_numel"] = 1000
    results = ranks(size).run(resume, f"{tmp_path}/{{}}.pdopt", values, options, mode)
    assert_replicas([values for values, _ in results], expected, 0)


@pytest.mark.parametrize(
    ("before", "after"), [((3, 1), (2, 1)), ((2, 1), (1, 1)), ((1, 1), (4, 2)), ((4, 2), (3, 1))]
)
def test_a_consolidated_state_loads_at_any_size_and_loses_no_residual(
    ranks, tmp_path, before, after
):
    (size, per_node), (new_size, new_per_node) = before, after
    options = {"ranks_per_node": per_node}
    values, _ = ranks(size).run(save, tmp_path, options, "dynamic", True)[0]
    results = ranks(new_size).run(
        resume, f"{tmp_path}/0.pdopt", values, {"ranks_per_node": new_per_node}
    )
    expected = references(shapes=SHAPES, **options)
    follow(expected, range(3), size, SHAPES)
    for one in expected:
        owed = np.mean(list(one.up.values()), axis=0) + one.down
        one.up, one.down, one.ranks_per_node = dict.fromkeys(range(4), owed), 0 * owed, new_per_node
    assert_replicas(
        [values for values, _ in results], follow(expected, range(3, 6), new_size, SHAPES)
    )


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("codec", ["binary", "binary_adamw"])
def test_one_ranks_state_loses_only_its_residuals_at_another_size(ranks, tmp_path, codec, size):
    values, _ = ranks(2).run(save, tmp_path, {"codec": codec})[0]
    results = ranks(size).run(resume, f"{tmp_path}/0.pdopt", values, {"codec": codec})
    assert all("residuals start from zero" in said for _, said in results)
    follow(expected := references(codec, SHAPES), range(3), 2, SHAPES)
    for one in expected:
        one.up = {}
    assert_replicas([values for values, _ in results], follow(expected, range(3, 6), size, SHAPES))


def test_rank_zeros_file_alone_resumes_with_a_warning(ranks, tmp_path):
    values, _ = ranks(2).run(save, tmp_path, {})[0]
    (first, said_first), (second, said) = ranks(2).run(resume, f"{tmp_path}/0.pdopt", values, {})
    assert "residuals start from zero" in said
    assert "residuals" not in said_first
    assert_close(first, second, 0)


def test_a_job_can_switch_from_stock_momentum(ranks, tmp_path):
    with in_mode("dynamic"):
        stock = Replay(lambda p: paddle.optimizer.Momentum(0.1, parameters=p), randoms(50, SHAPES))
        for step in range(3):
            grads = [paddle.to_tensor(g, "float32") for g in jobs.grads(step, 0, SHAPES)]
            stock.optimizer._apply_optimize(None, None, list(zip(stock.params, grads, strict=True)))
        values = stock.values()
        paddle.save(stock.optimizer.state_dict(), f"{tmp_path}/stock.pdopt")
    expected = references("dense", SHAPES)
    follow(expected, range(3), 1, SHAPES)
    for one in expected:
        one.codec, one.steps = "binary", 0
    results = ranks(2).run(resume, f"{tmp_path}/stock.pdopt", values, {})
    assert_replicas([values for values, _ in results], follow(expected, range(3, 6), 2, SHAPES))


def through_paddles_sharded_checkpoint(kind, folder, save, per_node=1):
    with in_mode("dynamic"), pytest.MonkeyPatch.context() as patch:
        # Paddle's loader sends tensors between the ranks by way of a GPU.
        patch.setattr(paddle.Tensor, "cuda", lambda tensor: tensor)
        one = jobs.replay(kind, SHAPES, ranks_per_node=per_node)
        if save:
            jobs.run(one, range(3), SHAPES)
        weights = {f"weight{i}": param for i, param in enumerate(one.params)}
        state = weights | one.optimizer.state_dict()
        (dist.save_state_dict if save else dist.load_state_dict)(state, str(folder))
        if not save:
            one.optimizer.set_state_dict({k: v for k, v in state.items() if k not in weights})
        shared = {
            key: np.array(x)
            for key, x in (weights | one.optimizer.state_dict()).items()
            if "residual" not in key and "layout" not in key
        }
        return shared, jobs.run(one, range(3, 6), SHAPES)


@pytest.mark.parametrize("kind", ["binary", "ternary", "binary_adamw", "ternary_adamw"])
def test_paddles_save_state_dict_resumes_at_any_size(ranks, tmp_path, kind):
    saved, _ = ranks(3).run(through_paddles_sharded_checkpoint, kind, tmp_path, True)[0]
    for size, per_node in [(1, 1), (2, 1), (3, 1), (4, 2)]:
        results = ranks(size).run(
            through_paddles_sharded_checkpoint, kind, tmp_path, False, per_node
        )
        np.testing.assert_equal([loaded for loaded, _ in results], [saved] * size)
        assert_replicas([values for _, values in results], results[0][1], 0)
