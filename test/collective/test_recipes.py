"""Experts, Muon, stages 2 and 3 and a pipeline's overlap, each against its dense job."""

import contextlib
import io

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import recipe_jobs
from paddle.distributed import fleet
from recipe_jobs import STEPS, Pipeline, Pulls, Stage1, Stage2Or3, assert_moved_alike, trained
from sharded_jobs import through_a_file

from benchmarks import fleet_on_cpu
from benchmarks import ranks as rank_pool
from benchmarks.scripts.job import COMPRESS, DENSE, RUN
from paddle_ext.distributed import compress

EXPERTS = {"node_size": 1, "ep_degree": 2}
NO_REPLICAS = {"node_size": 1, "ep_degree": 4}
SHARDED = {"node_size": 2, "dp_degree": 1, "sharding_degree": 4}
IN_NODES = {"node_size": 2, "dp_degree": 2, "sharding_degree": 2}
PIPELINE = {"node_size": 1, "dp_degree": 1, "sharding_degree": 2, "pp_degree": 2}


def join(topology):
    recipe_jobs.join(**topology)


@pytest.fixture(scope="module")
def kept_pool():
    with contextlib.ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def four_in(kept_pool, on_backend):
    """Every Gloo group has a thread that polls, so each topology gets new ranks."""
    kept, stack = kept_pool

    def of(topology):
        if kept.get("topology") != topology or kept["pool"].broken:
            stack.close()
            kept.update(topology=topology, pool=stack.enter_context(rank_pool.start(4)))
            kept["pool"].run(join, topology)
        return on_backend(kept["pool"])

    return of


def assert_trains_alike(pool, recipe, way, own_options=(), same_experts=4, **options):
    """So many ranks apart, the ranks have the same experts."""
    wanted = pool.run(trained, recipe, DENSE, options)
    found = pool.run(trained, recipe, way, options | dict(own_options))
    for rank, (own, dense) in enumerate(zip(found, wanted, strict=True)):
        assert_moved_alike(own, dense)
        np.testing.assert_array_equal(own.shared, found[0].shared)
        np.testing.assert_array_equal(own.experts, found[rank % same_experts].experts)
    return found


@pytest.mark.parametrize(
    ("way", "options", "own"),
    [
        (COMPRESS, {}, {}),
        (RUN, {"dtype": "bfloat16", "configs": {"comm_overlap": True}}, {}),
        (COMPRESS, {"name": "SGD"}, {"ranks_per_node": 2}),
        (RUN, {"name": "Muon"}, {}),
    ],
    ids=str,
)
def test_experts_train_as_in_the_dense_job(four_in, way, options, own):
    found = assert_trains_alike(four_in(EXPERTS), Stage1, way, own, 2, **options)
    assert not np.allclose(found[0].experts, found[1].experts, atol=0.01)
    assert found[0].stats.careful_steps == {"start": 2}
    assert found[0].stats.compression_ratio > 5


def starves_experts(way):
    """In one group, the first expert never gets a token, and the second only in some steps."""
    with Stage1(way) as training:
        stack = training.pulls.experts[0]
        for step in range(2 * STEPS):
            if dist.get_rank() % 2:
                stack.mask[0], stack.mask[1] = 0, step % 3 == 2
            training.step(step)
        return training.result()


def test_an_expert_without_tokens_only_decays(four_in):
    pool, size = four_in(EXPERTS), 64 * 96
    wanted, found = pool.run(starves_experts, DENSE), pool.run(starves_experts, COMPRESS)
    for own, dense in zip(found, wanted, strict=True):
        assert_moved_alike(own, dense)
    assert_moved_alike(*([one[1].experts[size : 2 * size]] * 2 for one in (found, wanted)))
    starved, decayed = found[1].experts[:size], wanted[1].experts[:size]
    assert np.linalg.norm(starved - decayed) < 0.1 * np.linalg.norm(decayed)


def norms_at_the_clip(way):
    with Stage1(way) as training:
        clip, norms = training.optimizer._grad_clip, []
        stock = clip._dygraph_clip

        def noting(pairs):
            square = sum(grad.square().sum() for _, grad in pairs)
            dist.all_reduce(square)
            norms.append(float(square) ** 0.5)
            return stock(pairs)

        clip._dygraph_clip = noting
        training.run(range(6))
        return norms


def test_the_clip_sees_the_true_norm_of_all_experts(four_in):
    wanted, found = (four_in(EXPERTS).run(norms_at_the_clip, way)[0] for way in (DENSE, COMPRESS))
    assert len(wanted) == 6
    np.testing.assert_allclose(found, wanted, rtol=0.1)


def resumed(recipe, options):
    with recipe(COMPRESS, **options) as training:
        training.run(range(5))
        owners = training.model, training.optimizer, training.exchange
        saved = list(map(through_a_file, owners))
        wanted = training.run(range(5, 9)).weights()
    with recipe(COMPRESS, **options) as training:
        owners = training.model, training.optimizer, training.exchange
        for owner, state in zip(owners, saved, strict=True):
            owner.set_state_dict(state)
        np.testing.assert_equal(training.run(range(5, 9)).weights(), wanted)


def test_experts_resume_bit_for_bit(four_in):
    four_in(EXPERTS).run(resumed, Stage1, {"dtype": "bfloat16"})


def clears_the_experts(dense):
    with Stage1(RUN, dtype="bfloat16", dense=dense) as training:
        said = io.StringIO()
        with contextlib.redirect_stderr(said):
            training.run(range(2))
        loss = training.model(2)
        loss.backward()
        training.optimizer.clear_param_storage("moe_expert")
        training.optimizer.step()
        return said.getvalue(), training.result()


def refuses_to_clear():
    with pytest.raises(NotImplementedError, match=r"'moe_expert'.* for fp8,.* in --dense"):
        clears_the_experts(())


def test_only_experts_that_are_compressed_keep_their_memory(four_in):
    four_in(EXPERTS).run(refuses_to_clear)
    (said, first), _, (silence, third), _ = four_in(EXPERTS).run(clears_the_experts, ["experts"])
    assert "58% of the dense job's bytes still travel densely" in said
    assert "for the parameters that dense=" in said
    assert silence == ""
    assert first.stats.compression_ratio < 2
    np.testing.assert_array_equal(first.experts, third.experts)
    assert 0.02 < np.abs(first.experts).mean() < 0.03


def test_experts_without_replicas_send_nothing(four_in):
    found = assert_trains_alike(four_in(NO_REPLICAS), Stage1, RUN)
    shared = sum(np.prod(shape) for shape in recipe_jobs.SHARED)
    assert found[0].stats.dense_bytes == STEPS * 2 * 3 * 4 * shared // 4
    assert found[0].stats.compression_ratio > 10


@pytest.mark.parametrize(("way", "buffer_mb"), [(COMPRESS, 256), (RUN, 0)])
def test_muon_trains_as_in_the_dense_job(four_in, way, buffer_mb):
    options = {"name": "Muon", "configs": {"comm_buffer_size_MB": buffer_mb}}
    found = assert_trains_alike(four_in(SHARDED), Stage1, way, (), 1, **options)
    assert found[0].stats.bits == 4
    # One rank owns all the matrices, and rows that were padded alike would double the bytes.
    assert sum(x.stats.dense_bytes for x in found) > 9 * sum(x.stats.bytes_sent for x in found)


def refuses_a_group_that_spans_nodes():
    with pytest.raises(NotImplementedError, match=r"spans several nodes.*sharding_parallel_size"):
        trained(Stage2Or3, RUN, {"level": "os_g"})


def test_stage_2_across_nodes_is_refused_with_the_setting_that_works(four_in):
    four_in(SHARDED).run(refuses_a_group_that_spans_nodes)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        (COMPRESS, {"level": "os_g"}),
        (RUN, {"level": "os_g", "name": "SGD"}),
        (COMPRESS, {"level": "p_g_os"}),
        (RUN, {"level": "p_g_os", "name": "ours"}),
        (RUN, {"level": "p_g_os", "has_main_grad": True}),
    ],
    ids=str,
)
def test_stages_2_and_3_compress_between_the_replicas(four_in, way, options):
    pool = four_in(IN_NODES)
    found = assert_trains_alike(pool, Stage2Or3, way, (), 1, **options)
    assert all(one.stats.steps == STEPS and one.stats.compression_ratio > 12 for one in found)


@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_at_32_bits_stages_2_and_3_give_the_dense_weights(four_in, level):
    pool, options = four_in(IN_NODES), {"level": level, "name": "SGD"}
    wanted = pool.run(trained, Stage2Or3, DENSE, options)[0]
    found = pool.run(trained, Stage2Or3, COMPRESS, options | {"bits": 32})[0]
    np.testing.assert_allclose(found.shared, wanted.shared, atol=1e-5)


@pytest.mark.parametrize("has_groups", [False, True])
def test_our_adamw_keeps_its_state_for_the_slices_of_stage_3(four_in, has_groups):
    options = {"level": "p_g_os", "has_groups": has_groups}
    wanted, found = (
        four_in(IN_NODES).run(trained, Stage2Or3, DENSE, options | {"name": name})[0]
        for name in ("AdamW", "ours")
    )
    np.testing.assert_allclose(found.experts, wanted.experts, atol=1e-5)


def resumed_in_stage_2_or_3(options):
    with Stage2Or3(COMPRESS, **options) as training:
        training.run(range(5)).weights()
        saved = list(map(through_a_file, (training.pulls, training.optimizer, training.exchange)))
        wanted = training.run(range(5, 9)).weights()
    with Stage2Or3(COMPRESS, weights=saved[0], **options) as training:
        training.optimizer.set_state_dict(saved[1])
        training.exchange.set_state_dict(saved[2])
        np.testing.assert_equal(training.run(range(5, 9)).weights(), wanted)


@pytest.mark.parametrize(("level", "name"), [("os_g", "AdamW"), ("p_g_os", "ours")])
def test_stages_2_and_3_resume_bit_for_bit(four_in, level, name):
    four_in(IN_NODES).run(resumed_in_stage_2_or_3, {"level": level, "name": name})


def meets_a_bad_shard(level):
    with Stage2Or3(COMPRESS, level) as training:
        training.run(range(3))
        # Only one rank of the sharding group holds the gradient of this element.
        training.pulls.shared[2].mask[0, 0] = np.nan if dist.get_rank() == 3 else 1
        training.step(3)
        training.pulls.shared[2].mask[0, 0] = 1
        return training.run(range(4, 6)).result()


@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_all_shards_skip_a_step_that_is_bad_in_one(four_in, level):
    found = four_in(IN_NODES).run(meets_a_bad_shard, level)
    assert [one.stats.skipped_steps for one in found] == [1] * 4
    assert all(np.isfinite(one.shared).all() for one in found)


def misuses_stage_2():
    topology, model = fleet.get_hybrid_communicate_group(), Pulls()
    optimizer = recipe_jobs.make_optimizer("SGD", model.parameters())
    group = topology.get_sharding_parallel_group()
    shard = paddle.distributed.sharding.group_sharded_parallel
    with fleet_on_cpu.stages_2_and_3_as_on_a_gpu():
        with compress(model, optimizer), pytest.raises(NotImplementedError, match="compress after"):
            shard(model, optimizer, "os_g", group=group)
        wrapper, sharded, _ = shard(model, optimizer, "os_g", group=group)
        with pytest.raises(NotImplementedError, match=r"has no replicas \(dp_group\)"):
            compress(wrapper, sharded)
        with pytest.raises(ValueError, match="as group_sharded_parallel has returned them"):
            compress(model, sharded)


def test_stage_2_is_refused_where_it_would_not_be_compressed(four_in):
    four_in(IN_NODES).run(misuses_stage_2)


def compresses_a_shard():
    model = Pulls()
    model.parameters()[0].name = "slice@weight"
    with pytest.raises(NotImplementedError, match="collectives of fully_shard"):
        compress(model, recipe_jobs.make_optimizer("SGD", model.parameters()))


def test_the_shards_of_an_unknown_sharder_are_refused(four_in):
    four_in(IN_NODES).run(compresses_a_shard)


def test_muon_inside_the_nodes_compresses_between_the_replicas(four_in):
    found = assert_trains_alike(four_in(IN_NODES), Stage1, RUN, (), 1, name="Muon")
    assert found[0].stats.compression_ratio > 6


@pytest.mark.parametrize(("way", "split"), [(COMPRESS, True), (RUN, True), (COMPRESS, False)])
def test_a_pipelines_sharding_comm_overlap_trains_as_without(four_in, way, split):
    pool = four_in(PIPELINE)
    wanted = pool.run(trained, Pipeline, way, {"split": split})
    found = pool.run(trained, Pipeline, way, {"split": split, "overlap": True})
    for own, plain in zip(found, wanted, strict=True):
        assert_moved_alike(own, plain)
        assert own.stats.bytes_sent == pytest.approx(plain.stats.bytes_sent, rel=0.05)
        np.testing.assert_array_equal(own.experts, found[0].experts)


def test_a_checkpoint_waits_for_the_pipelines_buffers(four_in):
    four_in(PIPELINE).run(resumed, Pipeline, {"overlap": True})
