"""The AdamW forms on real ranks: units, clipping, whole or sharded moments, and checkpoints."""

from unittest import mock

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas, follow, references
from paddle.regularizer import L1Decay
from test_faults import one_bad_gradient, patchy, patchy_grads
from test_resume import SHAPES, resume, save

from flows import OPTIMIZERS, Replay, in_mode, snapshot
from reference import randoms

KIND, SHARDED = "binary_adamw", "sharded_adamw"
either_kind = pytest.mark.parametrize("kind", [KIND, SHARDED])
LAYOUTS = [(2, 1), (3, 1), (4, 2)]


@pytest.mark.parametrize("kind", [KIND, SHARDED, "ternary_adamw"])
@pytest.mark.parametrize(("size", "per_node"), [*LAYOUTS, (4, 1)])
def test_replicas_follow_the_reference(ranks, kind, size, per_node):
    options = {"beta1": 0.8, "beta2": 0.9, "seed": 5, "ranks_per_node": per_node}
    results = [values for values, _ in ranks(size).run(jobs.train, kind, options)]
    assert_replicas(results, follow(references(kind, **options), range(6), size))


EMBEDDINGS = [(90, 24), (5,), (400, 5), (6, 300), (4, 256)]


def sparse_grads(step, rank, shapes):
    """Every third row never has a gradient, and the ranks touch different ones of the others."""
    rng = np.random.default_rng((step, rank, 2))
    # A block that one rank alone fills would rotate to exact zeros on its way down: toss-ups.
    shares = [0.6 if shape[-1] < 256 else 1 for shape in shapes]
    touched = [
        (np.arange(shape[0]) % 3 > 0) & (rng.random(shape[0]) < share)
        for shape, share in zip(shapes, shares, strict=True)
    ]
    return [(g.T * rows).T for g, rows in zip(jobs.grads(step, rank, shapes), touched, strict=True)]


def embeddings(kind, mode, options):
    def make(params):
        groups = [{"params": params[::2]}, {"params": params[1::2], "beta1": 0.5}]
        return OPTIMIZERS[kind][0](0.1, parameters=groups, weight_decay=0, **options)

    with in_mode(mode):
        one = Replay(make, randoms(50, EMBEDDINGS))
        for step in range(6):
            one.step(sparse_grads(step, dist.get_rank(), EMBEDDINGS))
        return one.values()


@either_kind
@pytest.mark.parametrize(("size", "per_node"), LAYOUTS)
def test_untouched_rows_stay_in_both_modes_at_any_bucket_size(ranks, kind, size, per_node):
    results = [
        values
        for mode, bucket in (("dynamic", 2**24), ("dynamic", 2200), ("pir", 4000))
        for values in ranks(size).run(
            embeddings, kind, mode, {"ranks_per_node": per_node, "bucket_numel": bucket}
        )
    ]
    expected = references(kind, EMBEDDINGS, weight_decay=0, ranks_per_node=per_node)
    jobs.placed(expected[::2] + expected[1::2])
    for one in expected[1::2]:
        one.beta1 = 0.5
    assert_replicas(results, follow(expected, range(6), size, EMBEDDINGS, sparse_grads))
    for x, start in zip(results[0], randoms(50, EMBEDDINGS), strict=True):
        assert x.ndim == 1 or np.array_equal(x[::3], start[::3])


@pytest.mark.parametrize(("mode", "bad"), [("dynamic", np.nan), ("dynamic", 2e19), ("pir", 2e19)])
def test_one_ranks_bad_gradient_skips_the_step_on_all(ranks, mode, bad):
    expected = follow(references(KIND, SHAPES[:4]), range(4), 3, SHAPES[:4])
    assert_replicas(ranks(3).run(one_bad_gradient, mode, bad, {"codec": KIND}), expected)


def test_each_parameter_counts_its_own_steps(ranks):
    expected = follow(references(KIND, weight_decay=0.1), range(12), 2, grads_of=patchy_grads)
    assert_replicas(ranks(2).run(patchy, {"codec": KIND}), expected)


def held_and_sent(kind):
    with in_mode("dynamic"):
        one = jobs.replay(kind, [(4800, 64)])
        jobs.run(one, [0], [(4800, 64)])
        state = one.optimizer.state_dict()
        return sum(int(x.size) for key, x in state.items() if "moment" in key), one.optimizer.stats


@pytest.mark.parametrize(("kind", "share"), [(KIND, 1), (SHARDED, 1 / 4)])
def test_a_rank_holds_its_share_of_the_moments_and_the_units_are_counted(ranks, kind, share):
    for held, stats in ranks(4).run(held_and_sent, kind):
        assert held == 2 * 4800 * 64 * share
        sent = 1200 * 34 + 4800 + 64 + 128
        assert stats.compression_ratio == pytest.approx(1200 * 1024 / sent, rel=2e-3)


@pytest.mark.parametrize("kind", ["binary", KIND, SHARDED])
@pytest.mark.parametrize(("size", "per_node", "mode"), [(2, 1, "pir"), (4, 2, "dynamic")])
def test_the_mean_is_clipped_by_the_sketchs_norm(ranks, kind, size, per_node, mode):
    options = {"ranks_per_node": per_node, "grad_clip": paddle.nn.ClipGradByGlobalNorm(5.0)}
    results = ranks(size).run(jobs.train, kind, options, SHAPES, mode)
    expected = references(kind, SHAPES, ranks_per_node=per_node)
    wanted = follow(expected, range(6), size, SHAPES, clip_norm=5.0)
    assert_replicas([values for values, _ in results], wanted)
    true = np.mean([np.concatenate(jobs.grads(5, r, SHAPES), None) for r in range(size)], axis=0)
    assert mode == "pir" or 0.8 < results[0][1].gradient_norm / np.linalg.norm(true) < 1.2


def test_an_l1_term_joins_the_mean_after_clipping(ranks):
    options = {"grad_clip": paddle.nn.ClipGradByGlobalNorm(5.0), "weight_decay": L1Decay(0.25)}
    results = ranks(2).run(jobs.train, "binary", options, SHAPES, "dynamic", 3)
    expected = references("binary", SHAPES)
    for step in range(3):
        grads = list(zip(*(jobs.grads(step, rank, SHAPES) for rank in range(2)), strict=True))
        pairs = list(zip(expected, grads, strict=True))
        factor = 5 / np.linalg.norm([one.true_norm(both) for one, both in pairs])
        for one, both in pairs:
            one.step_ranks([factor * g + 0.25 * np.sign(one.x) for g in both], 0.1)
    assert_replicas([values for values, _ in results], [one.x for one in expected])


@either_kind
@pytest.mark.parametrize(("size", "per_node", "mode"), [(4, 2, "dynamic"), (3, 1, "pir")])
def test_each_ranks_state_resumes_exactly(ranks, tmp_path, kind, size, per_node, mode):
    options = {"codec": kind, "ranks_per_node": per_node}
    values, expected = ranks(size).run(save, tmp_path, options, mode)[0]
    results = ranks(size).run(resume, f"{tmp_path}/{{}}.pdopt", values, options, mode)
    assert_replicas([values for values, _ in results], expected, 0)


@pytest.mark.parametrize(
    ("before", "after", "consolidated"),
    [
        ((3, 1), (4, 2), True),
        ((4, 2), (1, 1), True),
        ((1, 1), (2, 1), True),
        ((1, 1), (3, 1), False),
    ],
)
@either_kind
def test_a_whole_state_is_resharded(ranks, tmp_path, kind, before, after, consolidated):
    (size, per_node), (new_size, new_per_node) = before, after
    options = {"codec": kind, "ranks_per_node": per_node}
    values, _ = ranks(size).run(save, tmp_path, options, "dynamic", consolidated)[0]
    options["ranks_per_node"] = new_per_node
    results = ranks(new_size).run(resume, f"{tmp_path}/0.pdopt", values, options)
    expected = references(kind, SHAPES, ranks_per_node=per_node)
    follow(expected, range(3), size, SHAPES)
    for one in expected:
        owed = np.mean(list(one.up.values()), axis=0)
        if kind == KIND:
            owed, one.down = owed + one.down, 0 * owed
        one.up = dict.fromkeys(range(4), owed)
        one.ranks_per_node = new_per_node
    wanted = follow(expected, range(3, 6), new_size, SHAPES)
    assert_replicas([values for values, _ in results], wanted)


@either_kind
def test_a_job_can_switch_from_stock_adamw(ranks, tmp_path, kind):
    with in_mode("dynamic"):
        stock = Replay(
            lambda p: paddle.optimizer.AdamW(0.1, epsilon=0.3, parameters=p), randoms(50, SHAPES)
        )
        for step in range(3):
            grads = [paddle.to_tensor(g, "float32") for g in jobs.grads(step, 0, SHAPES)]
            stock.optimizer._apply_optimize(None, None, list(zip(stock.params, grads, strict=True)))
        paddle.save(stock.optimizer.state_dict(), f"{tmp_path}/stock.pdopt")
        results = ranks(3).run(resume, f"{tmp_path}/stock.pdopt", stock.values(), {"codec": kind})
    expected = references(kind, SHAPES)
    for codec, steps, size in (("dense", range(3), 1), ("binary", range(3, 6), 3)):
        for one in expected:
            one.codec = codec
        wanted = follow(expected, steps, size, SHAPES)
    assert_replicas([values for values, _ in results], wanted)


def load_the_first_ranks_file(path):
    with in_mode("dynamic"):
        one = jobs.replay(SHARDED, SHAPES)
        before = snapshot(one.optimizer.state_dict())
        with pytest.raises(ValueError, match=r"1/2 of the moments.*consolidated_state_dict\(\)"):
            one.optimizer.set_state_dict(paddle.load(path))
        np.testing.assert_equal(snapshot(one.optimizer.state_dict()), before)
        jobs.run(one, [0], SHAPES)


def test_one_ranks_shard_is_refused_on_every_rank(ranks, tmp_path):
    ranks(2).run(save, tmp_path, {"codec": SHARDED})
    for size in (2, 1):
        ranks(size).run(load_the_first_ranks_file, f"{tmp_path}/0.pdopt")


# Paddle's loader sends tensors between the ranks by way of a GPU.
@mock.patch.object(paddle.Tensor, "cuda", lambda tensor: tensor)
def shards_through_paddles_save_state_dict(folder):
    with in_mode("dynamic"):
        first = jobs.replay(SHARDED, SHAPES[:2])
        jobs.run(first, range(2), SHAPES[:2])
        dist.save_state_dict(first.optimizer.state_dict(), str(folder))
        dist.barrier()
    with in_mode("dynamic"):
        second = jobs.replay(SHARDED, SHAPES[:2])
        dist.load_state_dict(state := second.optimizer.state_dict(), str(folder))
        # It has loaded in place, and many scripts never call set_state_dict.
        for go_on in (
            lambda: jobs.run(second, [2], SHAPES[:2]),
            lambda: second.optimizer.set_state_dict(state),
        ) * 2:
            with pytest.raises(ValueError, match="Save consolidated_state_dict"):
                go_on()
        second.optimizer.set_state_dict(first.optimizer.consolidated_state_dict())
        jobs.run(second, [2], SHAPES[:2])


def test_shards_that_paddles_save_state_dict_has_mixed_are_refused_on_every_rank(ranks, tmp_path):
    ranks(2).run(shards_through_paddles_save_state_dict, tmp_path)


def with_an_expert(kind):
    def make(params):
        params[1].no_sync = True
        return OPTIMIZERS[kind][0](0.1, parameters=params)

    with in_mode("dynamic"):
        first = Replay(make, randoms(50, SHAPES))
        second = Replay(make, jobs.run(first, range(3), SHAPES))
        second.optimizer.set_state_dict(first.optimizer.consolidated_state_dict())
        return jobs.run(second, range(3, 6), SHAPES)[1]


@either_kind
def test_an_expert_gets_plain_adamw_and_keeps_its_own_moments(ranks, kind):
    for rank, x in enumerate(ranks(2).run(with_an_expert, kind)):
        expected = OPTIMIZERS[KIND][1](randoms(50, SHAPES)[1], codec="dense")
        for step in range(6):
            expected.step(jobs.grads(step, rank, SHAPES)[1], 0.1)
        assert_replicas([[x]], [expected.x])


@pytest.mark.parametrize(("size", "per_node"), [(1, 1), (3, 1), (4, 2)])
def test_each_ranks_whole_moments_load_as_shards(ranks, tmp_path, size, per_node):
    options = {"codec": KIND, "ranks_per_node": per_node}
    values, _ = ranks(size).run(save, tmp_path, options)[0]
    options["codec"] = SHARDED
    results = ranks(size).run(resume, f"{tmp_path}/{{}}.pdopt", values, options)
    follow(expected := references(KIND, SHAPES, ranks_per_node=per_node), range(3), size, SHAPES)
    for one in expected:
        # The down residual's owner takes it into its own up residual.
        shard = (one.first_shard + np.arange(one.x.size).reshape(one.x.shape) // 256) % size
        one.up = {node: up + size * one.down * (shard == node) for node, up in one.up.items()}
        one.down, one.sends_direction = 0 * one.down, True
    assert_replicas([values for values, _ in results], follow(expected, range(3, 6), size, SHAPES))


def clipped_with_an_expert():
    def make(params):
        params[1].no_sync = True
        return OPTIMIZERS[KIND][0](
            0.1, parameters=params, grad_clip=paddle.nn.ClipGradByGlobalNorm(5.0)
        )

    with in_mode("dynamic"):
        return jobs.run(Replay(make, randoms(50, SHAPES)), range(3), SHAPES)


def test_an_experts_norm_does_not_reach_the_shared_parameters(ranks):
    results = ranks(2).run(clipped_with_an_expert)
    for rank, values in enumerate(results):
        expert = OPTIMIZERS[KIND][1](randoms(50, SHAPES)[1], codec="dense")
        for step in range(3):
            grad = jobs.grads(step, rank, SHAPES)[1]
            expert.step(grad * min(1, 5 / np.linalg.norm(grad)), 0.1)
        assert_replicas([[values.pop(1)]], [expert.x])
    shared = references(KIND, SHAPES)
    del shared[1]

    def without_the_expert(step, rank, _):
        return [g for i, g in enumerate(jobs.grads(step, rank, SHAPES)) if i != 1]

    assert_replicas(results, follow(shared, range(3), 2, SHAPES, without_the_expert, 5.0))
