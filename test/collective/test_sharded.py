"""A job whose sharding group's traffic is compressed, against the dense sharded job."""

import contextlib
import copy
import functools
import io
import socket
import zlib
from types import SimpleNamespace
from unittest import mock

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import test_scripts
import test_sharding
from jobs import assert_replicas
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_ext
from benchmarks import ranks as rank_pool
from benchmarks.fleet_on_cpu import as_on_a_gpu, configure
from benchmarks.scripts import habits
from benchmarks.scripts.job import COMPRESS, DENSE, RUN, job
from paddle_ext._paddle import sharding
from paddle_ext.distributed import compress
from paddle_ext.distributed._exchange.checkpoints import LAYOUT
from paddle_ext.distributed._ranks import serving
from paddle_ext.distributed._ranks.groups import open_channel
from paddle_ext.monitor import GradientMonitor
from reference import randoms

SHAPES = [(3,), (17, 31), (40, 50), (7, 256), (300,), (64, 48)]
STEPS = 12
FLAGS = "split_param", "comm_overlap", "release_gradients", "free_grads_in_comm", "tensor_fusion"


class Bowl(paddle.nn.ParameterList):
    """Each rank pulls the weights towards its own, noisy copy of one target."""

    rank = staticmethod(dist.get_rank)

    def __init__(self, dtype):
        zeros = paddle.nn.initializer.Constant()
        super().__init__(
            [paddle.create_parameter(s, dtype, default_initializer=zeros) for s in SHAPES]
        )
        for param, x in zip(self, randoms(50, SHAPES), strict=True):
            param.set_value(paddle.to_tensor(x / 8).astype(dtype))
        # What this rank has computed with in each step.
        self.digests = []

    def forward(self, step):
        self.digests.append(zlib.crc32(flat(p.detach() for p in self).tobytes()))
        noises = randoms((step, self.rank()), SHAPES)
        pulls = zip(self, randoms(51, SHAPES), noises, strict=True)
        return sum(
            (p.astype("float32") - paddle.to_tensor(x + noise / 2, "float32")).square().sum() / 2
            for p, x, noise in pulls
        )


def flat(tensors):
    return np.concatenate([tensor.detach().astype("float32").numpy() for tensor in tensors], None)


def through_a_file(owner):
    paddle.save(owner.state_dict(), file := io.BytesIO())
    file.seek(0)
    return paddle.load(file)


def saved(model):
    return flat(through_a_file(model).values())


class Training(contextlib.ExitStack):
    def __init__(self, way, flags=(), dtype="float32", name="AdamW", when="before", **options):
        super().__init__()
        configure("sharding_configs", accumulate_steps=1, **{one: one in flags for one in FLAGS})
        self.enter_context(as_on_a_gpu())
        # As in a new process, since stock finds its state by name.
        self.enter_context(paddle.utils.unique_name.guard())
        self.enter_context(job(way))
        self.model = model = Bowl(dtype)
        own = {} if dtype == "float32" else {"multi_precision": True}
        if name != "SGD":
            own["grad_clip"] = paddle.nn.ClipGradByGlobalNorm(1.0)
        # Stock's has no half types on a CPU.
        package = paddle_ext if "ours" in flags or dtype != "float32" else paddle
        self.inner = optimizer = getattr(package.optimizer, name)(
            0.01, parameters=model.parameters(), **own
        )
        # Without main_grad, split_param loses the gradients from the second step on.
        if dtype != "float32" or "split_param" in flags:
            mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
            optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
        if (way, when) == (COMPRESS, "before"):
            self.exchange = self.enter_context(compress(model, optimizer, **options))
        self.optimizer = fleet.distributed_optimizer(optimizer)
        if way == COMPRESS and when != "before":
            self.exchange = self.enter_context(compress(model, self.optimizer, **options))
        if "gather_overlap" in flags:
            split = "split_param" in flags
            name = "_set_all_gather_overlap_forward" if split else "_set_broadcast_overlap"
            getattr(self.optimizer, name)(True, model)
        self.flags = flags

    def run(self, steps):
        for step in steps:
            self.model(step).backward()
            if "trainer" in self.flags:
                test_sharding.step_as_the_trainers_do(self.optimizer)
            else:
                self.optimizer.step()
            self.optimizer.clear_grad(set_to_zero="release_gradients" not in self.flags)
        return self


def trained(way, *arguments, **options):
    with Training(way, *arguments, **options) as training:
        weights = saved(training.run(range(STEPS)).model)
        stats = training.exchange.stats if way == COMPRESS else None
    return weights, flat(training.model), training.model.digests, stats


def assert_moved_alike(found, wanted):
    """Adam's first steps are short, as they have no correction."""
    start = np.concatenate(randoms(50, SHAPES), None) / 8
    found, wanted = found - start, wanted - start
    assert found @ wanted / (wanted @ wanted) == pytest.approx(0.95, abs=0.15)
    assert np.linalg.norm(found - wanted) < 0.3 * np.linalg.norm(wanted)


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


@pytest.fixture(scope="module")
def kept_pools():
    """By their size. One that has failed is replaced."""
    with contextlib.ExitStack() as stack:
        yield {}, stack


def sharded_pool(kept_pools, size):
    pools, stack = kept_pools
    if size not in pools or pools[size].broken:
        # Idle ranks keep a core busy.
        stack.close()
        pools.clear()
        pools[size] = stack.enter_context(rank_pool.start(size))
        pools[size].run(test_sharding.join, {"dp_degree": 1, "sharding_degree": size})
    return pools[size]


@pytest.fixture
def two(kept_pools, on_backend):
    return on_backend(sharded_pool(kept_pools, 2))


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


def saves_on_one_rank(flags, saves):
    """The other rank has gone on to its next step, or to its end, by then."""
    with Training(COMPRESS, flags, "bfloat16") as training:
        files, masters = [], []
        for steps in (range(6), range(6, 9)):
            training.run(steps)
            held = training.inner._master_weights.items()
            masters.append({name: x.astype("bfloat16").numpy() for name, x in held})
            if saves and dist.get_rank() == 0:
                files.append({p.name: np.array(p) for p in training.model.state_dict().values()})
        return files, masters, training.model.digests


@pytest.mark.parametrize("flags", [(), ("split_param",)], ids=str)
def test_one_rank_saves_the_masters_and_that_changes_nothing(two, flags):
    (files, *first), (_, *second) = two.run(saves_on_one_rank, flags, True)
    for file, *masters in zip(files, first[0], second[0], strict=True):
        for name, weights in file.items():
            joined = np.concatenate([own[name] for own in masters if name in own], None)
            np.testing.assert_array_equal(weights.ravel(), joined[: weights.size])
    assert first[1] == second[1] == two.run(saves_on_one_rank, flags, False)[0][2]


def stops_early():
    with contextlib.suppress(InterruptedError), Training(COMPRESS) as training:
        wanted = saved(training.run(range(4)).model)
        raise InterruptedError
    return wanted, flat(training.model)


def test_an_error_on_all_ranks_leaves_the_exact_weights(two):
    for wanted, left in two.run(stops_early):
        np.testing.assert_array_equal(left, wanted)


def changes(flags, how):
    """With a rate of 0, so that the saved weights show what the masters have become."""
    with Training(COMPRESS, flags, name="SGD") as training:
        model = training.run(range(3)).model
        earlier = copy.deepcopy(model.state_dict())
        before = saved(training.run(range(3, 6)).model)
        training.inner.set_lr(0.0)
        training.run([6])
        wanted = flat(earlier.values())
        if how == "load":
            model.set_state_dict(earlier)
        elif how == "assign":
            for param, value in zip(model, earlier.values(), strict=True):
                param.set_value(value.numpy())
        elif how == "prune" or dist.get_rank() == 1:
            masks = [paddle.to_tensor(x > 0, "float32") for x in randoms(7, SHAPES)]
            for param, mask in zip(model, masks, strict=True):
                param.set_value(param.detach() * mask)
            wanted = before * flat(masks)
        at_once = saved(model)
        training.run([7, 8])
        return before, wanted, at_once, saved(model), model.digests[-1]


@pytest.mark.parametrize("how", ["load", "assign", "prune"])
@pytest.mark.parametrize("flags", [(), ("split_param",)], ids=str)
def test_changed_weights_are_followed_and_the_rest_stay_exact(two, flags, how):
    for _, wanted, at_once, later, _ in two.run(changes, flags, how):
        assert_replicas([[at_once + 0], [later + 0]], [wanted], 0)


def test_where_only_one_rank_changes_them_each_owner_decides(two):
    (before, _, _, first, digest), (_, pruned, _, second, other) = two.run(changes, (), "on one")
    assert digest == other
    assert_replicas([[first], [second]], [np.where(first == 0, pruned, before)], 0)
    assert 0.15 < np.mean(first == 0) < 0.35


def resumed(first, second, flags):
    with Training(first, flags, "bfloat16") as training:
        training.run(range(6))
        states = [through_a_file(one) for one in (training.model, training.optimizer)]
        own = through_a_file(training.exchange) if first == second else None
    with Training(second, flags, "bfloat16") as training:
        training.model.set_state_dict(states[0])
        training.optimizer.set_state_dict(states[1])
        if own:
            with pytest.warns(UserWarning, match="residuals start from zero"):
                training.exchange.set_state_dict(own | {LAYOUT: np.int32([3, 4, 1, 0, 0])})
            training.exchange.set_state_dict(own)
            np.testing.assert_equal(
                *(
                    {k: np.array(x) for k, x in one.items()}
                    for one in (own, training.exchange.state_dict())
                )
            )
            with pytest.raises(NotImplementedError, match="own state_dict"):
                training.exchange.consolidated_state_dict()
        return saved(training.run(range(6, STEPS)).model)


@pytest.mark.parametrize("ways", [(COMPRESS, DENSE), (DENSE, COMPRESS), (COMPRESS, COMPRESS)])
def test_a_checkpoint_resumes_either_way(two, ways):
    flags = ("split_param",) * (ways[0] == COMPRESS)
    (wanted, *_), _ = two.run(trained, DENSE, flags, "bfloat16")
    assert_moved_alike(two.run(resumed, *ways, flags)[0], wanted)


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


def exports(folder):
    configure("sharding_configs", **dict.fromkeys(FLAGS, False))
    with job(COMPRESS) as own:
        model = own.wrap(network := own.mlp())
        test_scripts.train(own, model, own.optimizer(model), range(4))
        x, exported = paddle.ones([1, 64]), None
        if dist.get_rank() == 0:
            paddle.jit.save(copy.deepcopy(network), str(folder / "copy"), [x])
            paddle.jit.save(network, str(folder / "itself"), [x])
            exported = [paddle.jit.load(str(folder / one))(x).numpy() for one in ("copy", "itself")]
    return exported, network(x).numpy()


def test_an_exported_model_has_the_exact_weights(two, tmp_path):
    (exported, _), (_, wanted) = two.run(exports, tmp_path)
    assert_replicas([[one] for one in exported], [wanted], 1e-6)


def freezes(folder):
    with Training(COMPRESS, ("split_param",)) as training:
        monitor = GradientMonitor(training.model, folder).attach(training.optimizer)
        frozen = training.run(range(4)).model[2]
        monitor.detach()
        frozen.stop_gradient, before = True, frozen.numpy()
        training.run(range(4, 6))
        return before, frozen.detach().numpy()


def test_a_frozen_weight_becomes_exact_and_stays(two, tmp_path):
    for before, computed_with in two.run(freezes, tmp_path):
        np.testing.assert_array_equal(computed_with, before)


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


class Another(DygraphShardingOptimizer):
    pass


class MuonShardingOptimizer:
    def __init__(self, optimizer):
        self._inner_opt = optimizer


def refusals():
    with Training(COMPRESS, ("split_param",)) as training:
        with pytest.raises(NotImplementedError, match="clear_param_storage"):
            training.optimizer.clear_param_storage(-1)
        with pytest.raises(NotImplementedError, match="enable_zero_cost_checkpoint"):
            _ = training.optimizer._comm_buffer_list[0].param_buffer_ipc_meta
    configure("sharding_configs", split_param=False)
    optimizer = paddle.optimizer.SGD(parameters=(model := Bowl("float32")).parameters())
    with compress(model, optimizer), pytest.raises(NotImplementedError, match="SGD is not sharded"):
        model(0).backward()
        optimizer.step()
    with pytest.raises(NotImplementedError, match="Another is not sharded"):
        compress(model, Another(optimizer, fleet.get_hybrid_communicate_group()))
    with pytest.raises(NotImplementedError, match="MuonShardingOptimizer is not sharded"):
        compress(model, MuonShardingOptimizer(optimizer))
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
    configure("pp_configs", sharding_comm_overlap=True)
    with pytest.raises(NotImplementedError, match="Set sharding_comm_overlap=False"):
        compress(model, optimizer)
    configure("pp_configs", sharding_comm_overlap=False)


def test_what_cannot_be_replaced_is_refused_by_name(two):
    two.run(refusals)


def asks_without_the_secret():
    channel = open_channel(dist.get_group())
    server = serving.Server(channel, lambda number: bytes([number]))
    with socket.create_connection(server._server.server_address) as connection:
        connection.sendall(bytes(16))
        assert not connection.recv(1)
    assert server.fetch(dist.get_rank(), 7, 1) == b"\7"
    server.close()
    with pytest.raises(RuntimeError, match="holds part of the exact weights, but does not answer"):
        server.fetch(dist.get_rank(), 7, 1)


def test_weights_are_served_only_to_the_jobs_ranks(two):
    two.run(asks_without_the_secret)


@pytest.fixture
def four(kept_pools, on_backend):
    return on_backend(sharded_pool(kept_pools, 4))


def test_four_ranks_in_one_level_and_in_two(four):
    one_level = assert_trains_alike(four, COMPRESS, ("split_param",))
    for flags, dtype in (((), "float32"), (("split_param",), "bfloat16")):
        stats = assert_trains_alike(four, COMPRESS, flags, dtype, ranks_per_node=2)
        assert stats.bytes_sent < 0.6 * one_level.bytes_sent
        assert stats.bytes_sent_in_node > 0 == one_level.bytes_sent_in_node


@pytest.mark.parametrize(("flags", "name"), [((), "SGD"), (("split_param", "trainer"), "AdamW")])
def test_with_data_parallelism(four, flags, name):
    four.run(test_sharding.join, {"dp_degree": 2, "sharding_degree": 2}, 1)
    assert assert_trains_alike(four, COMPRESS, flags, name=name).compression_ratio > 5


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


def test_with_a_pipeline_tied_weights_stay_equal(four):
    four.run(test_sharding.join, {"dp_degree": 1, "sharding_degree": 2, "pp_degree": 2}, 4)
    for split in (False, True):
        results = four.run(test_sharding.pipeline, False, split)
        assert_replicas([[tied] for _, _, tied, _ in results], [results[0][2]], 0)
        assert not np.allclose(results[0][2], 0.3 * randoms(1, [(6, 50)])[0])


SCRIPT = """
import time
import numpy as np, paddle, paddle_ext
from benchmarks import fleet_on_cpu
fleet_on_cpu.shard_over_all()
model = paddle.nn.Linear(64, 64)
optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
paddle_ext.distributed.compress(model, optimizer)
optimizer = paddle.distributed.fleet.distributed_optimizer(optimizer)
model(paddle.randn([4, 64])).square().sum().backward()
optimizer.step()
if paddle.distributed.get_rank() == 0:
    time.sleep(2)
    # Adam's first step is as long as the rate, and the bias is the other rank's.
    print("exact:", np.allclose(abs(model.bias.numpy()), 0.001, 1e-3, 0))
"""


def test_a_rank_whose_script_has_ended_stays_for_one_that_still_saves():
    with jobs.without_the_launcher(2, SCRIPT) as processes:
        assert [process.wait(100) for process in processes] == [0, 0]
        assert "exact: True" in processes[0].stdout.read()
