"""The exchange on real ranks, against the reference."""

import collections
import subprocess

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import SHAPES, assert_replicas, follow, references

import reference
from benchmarks import hosts
from benchmarks import ranks as rank_pool
from flows import Replay, Training, in_mode, value
from paddle_ext._paddle import direct
from paddle_ext.optimizer import BinarySGD
from reference import assert_close, randoms


@pytest.mark.parametrize("codec", ["binary", "ternary"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_replicas_follow_the_reference(ranks, size, codec):
    options = {"weight_decay": 0.01, "use_nesterov": True, "rescale_grad": 0.5, "seed": 2**40}
    results = [values for values, _ in ranks(size).run(jobs.train, codec, options)]
    assert_replicas(results, follow(references(codec, **options), range(6), size))


@pytest.mark.parametrize("shapes", [[(1,)], [(0,)], [(0,), (300,), (0,)]], ids=str)
def test_fewer_blocks_than_ranks(ranks, shapes):
    results = [values for values, _ in ranks(3).run(jobs.train, "binary", {}, shapes)]
    assert_replicas(results, follow(references(shapes=shapes), range(6), 3, shapes))


@pytest.mark.parametrize("codec", ["binary", "ternary"])
def test_two_levels_compress_only_between_nodes(ranks, codec):
    results = [values for values, _ in ranks(4).run(jobs.train, codec, {"ranks_per_node": 2})]
    assert_replicas(results, follow(references(codec, ranks_per_node=2), range(6), 4))


def test_one_node_compresses_among_all_ranks(ranks):
    results = [values for values, _ in ranks(2).run(jobs.train, "binary", {"ranks_per_node": 2})]
    assert_replicas(results, follow(references(), range(6), 2))


def mixed_groups(options):
    def make(params):
        groups = [{"params": params[:2], "compress": False}, {"params": params[2:]}]
        return BinarySGD(0.1, parameters=groups, **options)

    with in_mode("dynamic"):
        return jobs.run(Replay(make, randoms(50, SHAPES)), range(6))


@pytest.mark.parametrize(("size", "per_node"), [(3, 1), (4, 2)])
def test_the_bucket_size_changes_no_bit_and_groups_can_stay_dense(ranks, size, per_node):
    results = [
        values
        for bucket_numel in (1, 2000, 2**24)
        for values in ranks(size).run(
            mixed_groups, {"bucket_numel": bucket_numel, "ranks_per_node": per_node}
        )
    ]
    expected = references("dense")[:2] + references(ranks_per_node=per_node)[2:]
    assert_replicas(results, follow(expected, range(6), size))


@pytest.mark.parametrize(
    ("size", "options"), [(2, {}), (3, {"bucket_numel": 2000}), (4, {"ranks_per_node": 2})]
)
def test_pir_matches_dynamic_mode(ranks, size, options):
    shapes = [shape for shape in SHAPES if shape != (0,)]
    dynamic = ranks(size).run(jobs.train, "binary", options, shapes)
    pir = ranks(size).run(jobs.train, "binary", options, shapes, "pir")
    assert_replicas([values for values, _ in pir], dynamic[0][0], 0)
    assert pir[0][1].steps == 6


def whole_model(mode):
    with in_mode(mode):
        training = Training(lambda params: BinarySGD(0.05, parameters=params))
        grads = [training.step((step, dist.get_rank())) for step in range(5)]
        return training.start, grads, training.values()


@pytest.mark.parametrize("mode", ["dynamic", "pir"])
def test_minimize_trains_a_whole_model(ranks, mode):
    results = ranks(2).run(whole_model, mode)
    jobs.assert_follows_recording(results, range(5))


def legacy_program():
    with in_mode("legacy"), pytest.raises(NotImplementedError, match="dynamic mode or PIR"):
        jobs.replay()


def test_a_legacy_program_is_refused(ranks):
    ranks(2).run(legacy_program)


def own_initial_weights(mode):
    with in_mode(mode):
        paddle.seed(dist.get_rank())
        model = paddle.nn.Linear(30, 20)
        optimizer = BinarySGD(parameters=model.parameters())
        if mode == "pir":
            optimizer.minimize(model(paddle.static.data("x", [1, 30])).mean())
            paddle.static.Executor().run(paddle.static.default_startup_program())
        return value(model.weight)


def first_ranks_weights():
    with in_mode("dynamic"):
        paddle.seed(0)
        return value(paddle.nn.Linear(30, 20).weight)


@pytest.mark.parametrize("mode", ["dynamic", "pir"])
def test_ranks_start_from_the_first_ranks_parameters(ranks, mode):
    results = [[weight] for weight in ranks(3).run(own_initial_weights, mode)]
    assert_replicas(results, [first_ranks_weights()], 0)


def loaded_on_one_rank():
    with in_mode("dynamic"):
        one = jobs.replay()
        if dist.get_rank():
            one.params[1].set_value(np.ones(SHAPES[1], "float32"))
        return jobs.run(one, range(2))


def test_weights_changed_before_the_first_step_are_made_equal_too(ranks):
    assert_replicas(ranks(2).run(loaded_on_one_rank), follow(references(), range(2), 2))


def half_precision(dtype):
    with in_mode("dynamic"):
        one = jobs.replay(dtype=dtype, multi_precision=True)
        for step in range(5):
            one.step(randoms((step, dist.get_rank()), SHAPES, dtype))
        return [value(x) for x in one.optimizer.state_dict()["master_weights"].values()]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_with_master_weights(ranks, dtype):
    expected = [reference.CompressedMomentum(x, "binary") for x in randoms(50, SHAPES, dtype)]
    wanted = follow(expected, range(5), 2, grads_of=lambda *key: randoms(key[:2], SHAPES, dtype))
    assert_replicas(ranks(2).run(half_precision, dtype), wanted)


def with_an_expert():
    def make(params):
        params[1].no_sync = True
        params[1].set_value(np.full(SHAPES[1], dist.get_rank(), "float32"))
        return BinarySGD(0.1, parameters=params)

    with in_mode("dynamic"):
        return jobs.run(Replay(make, randoms(50, SHAPES)), range(4))


def test_no_sync_parameters_stay_local(ranks):
    results = ranks(2).run(with_an_expert)
    for rank, values in enumerate(results):
        expert = reference.CompressedMomentum(np.full(SHAPES[1], rank), "dense")
        for step in range(4):
            expert.step(jobs.grads(step, rank)[1], 0.1)
        assert_close([values.pop(1)], [expert.x])
    shared = follow(references(), range(4), 2)
    assert_replicas(results, shared[:1] + shared[2:])


class Recorder:
    def __init__(self, process_group, events):
        self.process_group, self.events = process_group, events

    def __getattr__(self, name):
        self.events.append(name)
        return getattr(self.process_group, name)


def calls_in_a_step(tensor_count, bucket_numel):
    shapes, events = [(256,)] * tensor_count, []
    group = dist.get_group(0)
    with in_mode("dynamic"), pytest.MonkeyPatch.context() as patch:
        one = jobs.replay(shapes=shapes, bucket_numel=bucket_numel)
        jobs.run(one, [0], shapes)
        patch.setattr(group, "_pg", Recorder(group.process_group, events))
        call = direct.call
        patch.setattr(direct, "call", lambda op, *a: (events.append(op.name), call(op, *a)))
        jobs.run(one, [1], shapes)
    return [name.removeprefix("paddle_ext_").rstrip("_") for name in events]


@pytest.mark.gloo_only
def test_calls_grow_with_the_buckets_not_the_tensors(ranks):
    few, many = (ranks(2).run(calls_in_a_step, count, 2**24)[0] for count in (2, 100))
    assert few == many
    assert collections.Counter(many)["all_gather_into_tensor"] == 2
    four_buckets = ranks(2).run(calls_in_a_step, 100, 25 * 256)[0]
    assert collections.Counter(four_buckets)["all_gather_into_tensor"] == 1 + 4
    # The second bucket is encoded before the first is waited for.
    ops = [name for name in four_buckets if name.startswith(("encode", "binary"))]
    assert ops[:3] == ["encode", "encode", "binary_sgd_v2"]


@pytest.mark.parametrize(("codec", "packet"), [("binary", 34), ("ternary", 66)])
def test_stats_count_the_packed_bytes(ranks, codec, packet):
    _, stats = ranks(3).run(jobs.train, codec, {}, [(300, 256)])[0]
    assert (stats.steps, stats.skipped_steps) == (6, 0)
    assert stats.bytes_sent == 6 * (2 * 2 * 100 * packet + 2 * 16)
    assert stats.compression_ratio == pytest.approx(1024 / packet, rel=3e-3)


BIG = [(1000, 1000)]
kept = []


def begin_big_job():
    jobs.join()
    kept.append(jobs.replay(shapes=BIG))
    jobs.run(kept[0], [0], BIG)
    return kept[0].optimizer.stats


def continue_big_job():
    return jobs.run(kept[0], range(1, 4), BIG)[0][:2], kept[0].optimizer.stats


@pytest.fixture
def two_hosts():
    try:
        context = hosts.two_hosts()
        pair = context.__enter__()
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces need root and iproute2: {error}")
    yield pair
    context.__exit__(None, None, None)


@pytest.mark.long
def test_two_nodes_of_two_send_one_packed_model_across(two_hosts):
    with rank_pool.start(2, two_hosts) as pool:
        before_stats = pool.run(begin_big_job)
        before = two_hosts[0].bytes_sent()
        results = pool.run(continue_big_job)
        crossed = two_hosts[0].bytes_sent() - before
    (expected,) = follow(references(shapes=BIG, ranks_per_node=2), range(4), 4, BIG)
    assert_replicas([[rows] for rows, _ in results], [expected[:2]])
    counted = sum(results[r][1].bytes_sent - before_stats[r].bytes_sent for r in (0, 1))
    # Compressing among all four ranks would send twice this between the nodes.
    assert counted == pytest.approx(3 * 4e6 * 34 / 1024, rel=0.01)
    assert counted < crossed < 1.2 * counted
