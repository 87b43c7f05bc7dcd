"""A job whose sharding group's traffic is compressed, against the dense sharded job."""

import functools
from types import SimpleNamespace
from unittest import mock

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import test_released
import test_scripts
import test_sharding
from jobs import assert_replicas
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils import mix_precision_utils
from sharded_jobs import FLAGS, STEPS, Bowl, Training, assert_moved_alike, flat, saved, trained

from benchmarks.fleet_on_cpu import as_on_a_gpu, configure
from benchmarks.scripts import habits
from benchmarks.scripts.job import COMPRESS, DENSE, RUN, job
from format3 import write as write3
from paddle_ext._paddle import sharding
from paddle_ext.distributed import compress
from paddle_ext.distributed._comm.channel import Channel
from reference import randoms


def assert_trains_alike(pool, way, flags=(), dtype="float32", name="AdamW", **options):
    # Overlap in Paddle needs NCCL.
    plain = {*flags} & {"split_param", "release_gradients"}
    (wanted, *_), *_ = pool.run(trained, DENSE, plain, dtype, name)
    results = pool.run(functools.partial(trained, **options), way, flags, dtype, name)
    assert_moved_alike(results[0][0], wanted)
    for weights, closed, digests, _ in results:
        assert_replicas([[weights], [closed]], [results[0][0]], 0)
        assert digests == results[0][2]
    return results[0][3]


@pytest.mark.parametrize(
    ("way", "flags", "dtype", "name", "when"),
    [
        (COMPRESS, (), "float32", "AdamW", "before"),
        (COMPRESS, ("gather_overlap", "ours"), "float32", "AdamW", "after"),
        (RUN, ("trainer",), "bfloat16", "AdamW", None),
        (COMPRESS, (), "float16", "Adam", "before"),
        (COMPRESS, ("split_param",), "float32", "Momentum", "after"),
        (COMPRESS, ("split_param", "ours"), "float32", "AdamW", "before"),
        (COMPRESS, ("split_param",), "float32", "RMSProp", "before"),
        (RUN, ("split_param", "trainer", "release_gradients"), "bfloat16", "AdamW", None),
        (RUN, ("split_param", "comm_overlap", "gather_overlap"), "float16", "AdamW", None),
        (RUN, FLAGS[:4], "bfloat16", "AdamW", None),
    ],
    ids=str,
)
def test_it_trains_as_the_dense_job_does(two, way, flags, dtype, name, when):
    assert_trains_alike(two, way, flags, dtype, name, when=when)


def in_buckets(flags, bucket_numel, options):
    """Also returns how many all-to-alls and all-gathers have carried packets."""
    sent = []

    def counting(method):
        def call(channel, tensor):
            sent.append(tensor.ndim == 3)
            return method(channel, tensor)

        return call

    with (
        mock.patch.object(Channel, "all_to_all", counting(Channel.all_to_all)),
        mock.patch.object(Channel, "all_gather", counting(Channel.all_gather)),
        Training(COMPRESS, flags, bucket_numel=bucket_numel, **options) as training,
    ):
        training.model.masks[2].flat[::7] = 0
        return flat(training.run(range(5)).model), training.exchange.stats, sum(sent)


def assert_buckets_change_nothing(pool, flags, **options):
    wholes, parts = (pool.run(in_buckets, flags, numel, options) for numel in (2**24, 2000))
    for (wanted, wanted_stats, few), (weights, stats, many) in zip(wholes, parts, strict=True):
        np.testing.assert_array_equal(weights, wanted)
        assert stats == wanted_stats
        assert many >= 2 * few > 0


@pytest.mark.parametrize("flags", [(), ("split_param",)], ids=str)
def test_smaller_buckets_change_neither_the_weights_nor_the_bytes(two, flags):
    assert_buckets_change_nothing(two, flags)


def meets_bad_gradients(flags, is_scaled):
    with Training(COMPRESS, flags) as training:
        model, optimizer = training.model, training.optimizer
        scaler = fleet.distributed_scaler(jobs.scaler()) if is_scaled else jobs.scaler(False)
        for step in range(STEPS):
            for is_bad in [True, False] if step == 5 else [False]:
                scaler.scale(model(step) * (np.inf if is_bad and dist.get_rank() else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.clear_grad()
        return saved(model), training.exchange.stats.skipped_steps


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_bad_step_is_skipped(two, is_scaled):
    (wanted, *_), _ = two.run(trained, DENSE, flags := ("split_param",))
    for weights, skipped in two.run(meets_bad_gradients, flags, is_scaled):
        assert_moved_alike(weights, wanted)
        assert skipped == 1


def drops_a_reduced_gradient(flags):
    with Training(COMPRESS, flags, name="SGD") as training:
        optimizer = training.run(range(5)).optimizer
        (3 * training.model(99)).backward()
        optimizer._inner_opt.reduce_gradients(optimizer._parameter_list, optimizer._hcg)
        optimizer.clear_grad(set_to_zero=not flags)
        return saved(training.run(range(5, STEPS)).model)


@pytest.mark.parametrize("flags", [(), ("split_param", "release_gradients")], ids=str)
def test_a_gradient_that_is_dropped_after_the_reduce_leaves_nothing(two, flags):
    (wanted, *_), _ = two.run(trained, DENSE, flags, "float32", "SGD")
    assert_moved_alike(two.run(drops_a_reduced_gradient, flags)[0], wanted)


def counts_live_zeros(own):
    habits.prunes(own)
    return float((own.models[0].parameters()[2].detach() == 0).astype("float32").mean())


@pytest.mark.parametrize(
    "script",
    [
        *(habits.prunes, counts_live_zeros, habits.fits_least_squares),
        *(
            pytest.param(script, marks=pytest.mark.long)
            for script in (habits.clips_by_value, habits.meets_a_spike, habits.diverges_and_reloads)
        ),
    ],
    ids=lambda script: script.__name__,
)
def test_an_unchanged_script(two, script):
    two.run(functools.partial(configure, "sharding_configs", **dict.fromkeys(FLAGS, False)))
    test_scripts.assert_like_dense(two, script, RUN)


def test_a_weight_that_is_tied_within_one_stage_is_compressed(two):
    for _, _, stats in two.run(trains_tied, True, RUN):
        # Two of its twelve steps are careful.
        assert stats.compression_ratio > 18


def resume_format_3(kind):
    stem = test_released.FOLDER3 / f"sharded/{kind}-{dist.get_world_size()}"
    configure("sharding_configs", **dict.fromkeys(FLAGS, False))
    found = test_released.resume_job(
        write3.stacked if kind == "stacked" else write3.sharded, kind, stem
    )
    before = paddle.load(f"{stem}-rank0.pdstate")["model"].values()
    wanted = np.load(f"{stem}.npz").values()
    return [flat(map(paddle.to_tensor, one)) for one in (found, wanted, before)]


def assert_format_3_resumes(pool, kinds=write3.SHARDED):
    """That release saved the targets, which the parameters trail by about an update of three."""
    for kind in kinds:
        results = pool.run(resume_format_3, kind)
        found, wanted, before = results[0]
        assert_replicas([one[:1] for one in results], [found], 0)
        found, wanted = found - before, wanted - before
        assert found @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.05)
        assert np.linalg.norm(found - wanted) < 0.5 * np.linalg.norm(wanted)


def test_a_checkpoint_of_format_3_resumes(two):
    assert_format_3_resumes(two, [*write3.SHARDED, "stacked"])


class Another(DygraphShardingOptimizer):
    pass


class MixedShardingOptimizer:
    def __init__(self, optimizer):
        self._inner_opt = optimizer


def refusals():
    with Training(COMPRESS, ("split_param",)) as training:
        with pytest.raises(NotImplementedError, match="clear_param_storage"):
            training.optimizer.clear_param_storage(-1)
        # PaddleFormers also names colours that no buffer has.
        training.optimizer.clear_param_storage("rms_linear")
        training.run(range(2))
        with pytest.raises(NotImplementedError, match="enable_zero_cost_checkpoint"):
            _ = training.optimizer._comm_buffer_list[0].param_buffer_ipc_meta
    configure("sharding_configs", split_param=False)
    optimizer = paddle.optimizer.SGD(parameters=(model := Bowl("float32")).parameters())
    with compress(model, optimizer), pytest.raises(NotImplementedError, match="SGD is not sharded"):
        model(0).backward()
        optimizer.step()
    with pytest.raises(NotImplementedError, match="Another is not sharded"):
        compress(model, Another(optimizer, fleet.get_hybrid_communicate_group()))
    with pytest.raises(NotImplementedError, match="MixedShardingOptimizer is not sharded"):
        compress(model, MixedShardingOptimizer(optimizer))
    configs = fleet.fleet._user_defined_strategy.hybrid_configs
    later = SimpleNamespace(tensor_fusion=False, comm_overlap=False, param_allgather_fuse_mb=64)
    with (
        mock.patch(
            "paddle_ext._paddle.fleet.hybrid_configs", lambda: configs | {"sharding_configs": later}
        ),
        pytest.raises(NotImplementedError, match="param_allgather_fuse_mb=64"),
    ):
        sharding.check(is_compressed=True)
    with pytest.raises(ValueError, match=r"pass what fleet\.distributed_optimizer has returned"):
        compress(model, optimizer)


def test_what_cannot_be_replaced_is_refused_by_name(two):
    two.run(refusals)


def test_four_ranks_in_one_level_and_in_two(four):
    for per_node in (1, 2):
        assert_buckets_change_nothing(four, ("split_param",), ranks_per_node=per_node)
    one_level = assert_trains_alike(four, COMPRESS, ("split_param",))
    for flags, dtype in (((), "float32"), (("split_param",), "bfloat16")):
        stats = assert_trains_alike(four, COMPRESS, flags, dtype, ranks_per_node=2)
        assert stats.bytes_sent < 0.6 * one_level.bytes_sent
        assert stats.bytes_sent_in_node > 0 == one_level.bytes_sent_in_node


@pytest.mark.parametrize(("flags", "name"), [((), "SGD"), (("split_param", "trainer"), "AdamW")])
def test_with_data_parallelism(four, flags, name):
    four.run(test_sharding.join, {"dp_degree": 2, "sharding_degree": 2}, 1)
    assert assert_trains_alike(four, COMPRESS, flags, name=name).compression_ratio > 5


def test_with_data_parallelism_a_checkpoint_of_format_3_resumes(four):
    four.run(test_sharding.join, {"dp_degree": 2, "sharding_degree": 2}, 4)
    assert_format_3_resumes(four)


def writes_on_two_ranks():
    with Training(COMPRESS, ("split_param",), "bfloat16") as training:
        model = training.run(range(4)).model
        if dist.get_rank() in (1, 2):
            for param in model:
                param.set_value((param.astype("float32") + dist.get_rank()).astype(param.dtype))
        return training.run(range(4, 8)).model.digests[-3:]


def test_with_data_parallelism_different_writes_leave_one_model(four):
    four.run(test_sharding.join, {"dp_degree": 2, "sharding_degree": 2}, 1)
    results = four.run(writes_on_two_ranks)
    assert all(result == results[0] for result in results)


def test_with_tensor_parallelism_the_replicated_weights_stay_equal(four):
    four.run(test_sharding.join, {"dp_degree": 1, "sharding_degree": 2, "mp_degree": 2}, 2)
    results = four.run(in_tensor_parallelism)
    assert all(result == results[0] for result in results)


def in_tensor_parallelism():
    shard = fleet.get_hybrid_communicate_group().get_sharding_parallel_rank()
    with Training(COMPRESS, ("split_param",)) as training, pytest.MonkeyPatch.context() as patch:
        # The ranks of a tensor-parallel group see the same batch.
        patch.setattr(Bowl, "rank", staticmethod(lambda: shard))
        training.run(range(4))
        if dist.get_rank() == 0:
            saved(training.model)
        return training.run(range(4, 8)).model.digests


@pytest.mark.parametrize(("split", "way"), [(False, COMPRESS), (True, COMPRESS), (True, RUN)])
def test_weights_that_are_tied_across_unequal_stages_stay_equal(four, split, way):
    four.run(test_sharding.join, {"dp_degree": 1, "sharding_degree": 2, "pp_degree": 2}, 4)
    results = four.run(trains_tied, split, way)
    assert_replicas([[tied] for tied, _, _ in results], [results[0][0]], 0)
    assert all(moved > 0.01 for _, moved, _ in results)


def trains_tied(split, way):
    """The second stage is far larger, so the stages cut their copies in different places."""
    configure("sharding_configs", **dict.fromkeys(FLAGS, False) | {"split_param": split})
    topology, linear = fleet.get_hybrid_communicate_group(), paddle.nn.Linear

    def tied(forward=None):
        return SharedLayerDesc("tied", linear, forward, "weight", 300, 256, bias_attr=False)

    with as_on_a_gpu(), job(way) as own:
        layers = [tied(), LayerDesc(linear, 256, 8), LayerDesc(Wide)]
        layers.append(tied(lambda layer, x: x @ layer.weight.t()))
        stages = PipelineLayer(layers, topology=topology.topology(), loss_fn=paddle.nn.MSELoss())
        weight = stages.shared_layers["tied"].weight
        if topology.get_pipe_parallel_world_size() == 1:
            # As Paddle 3.0 does.
            weight.is_firstly_shared = True
        mix_precision_utils.MixPrecisionLayer(stages, "bfloat16")
        model, start = fleet.distributed_model(stages), weight.numpy()
        inner = paddle.optimizer.AdamW(2e-3, parameters=model.parameters())
        optimizer = fleet.distributed_optimizer(mix_precision_utils.MixPrecisionOptimizer(inner))
        if way == COMPRESS:
            own.cleanup.enter_context(compress(model, optimizer))
        for step in range(STEPS):
            (x,) = randoms((step, topology.get_sharding_parallel_rank()), [(8, 300)])
            x = paddle.to_tensor(x, "float32")
            if topology.get_pipe_parallel_world_size() > 1:
                model.train_batch([x, x], optimizer)
            else:
                (model(x) - x).square().mean().backward()
                optimizer.step()
                optimizer.clear_grad()
        return weight.numpy(), np.abs(weight.numpy() - start).max(), own.stats()


class Wide(paddle.nn.Sequential):
    def __init__(self):
        super().__init__(paddle.nn.Linear(8, 150), paddle.nn.Linear(150, 256))
