"""A sharded job that sends during the backward pass gets the bits of one that sends after it."""

import os
from unittest import mock

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import test_sharding
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils
from sharded_jobs import FLAGS, flat

from benchmarks.fleet_on_cpu import as_on_a_gpu, configure
from benchmarks.scripts.job import COMPRESS, job
from flows import assign
from paddle_ext.distributed import compress
from paddle_ext.distributed._core.sharded import ReduceScatter
from reference import randoms

# Fleet's smallest buffer, of 1 MB, holds four of these layers.
WIDTH, LAYERS, STEPS = 256, 12, 9
SPLIT = ("split_param", "comm_overlap")


def loss_of(model, case, step, micro_step):
    (x,) = randoms((step, micro_step, dist.get_rank()), [(2, WIDTH)])
    x, is_odd = paddle.to_tensor(x, "float32"), (step, dist.get_rank()) == (4, 1)
    for i, layer in enumerate(model):
        x = x if (case, i) == ("skipped layer", 9) and is_odd else layer(x).tanh()
        # Only the first layers' gradients are bad, long after the first buckets have left.
        if (case, i) == ("late nan", 1) and is_odd:
            x.register_hook(lambda grad: grad * np.nan)
    return x.square().sum() * (1000 if case == "spike" and is_odd else 1)


def train(setting, flags, case, options):
    """Also returns how many buckets each step has taken from its backward pass."""
    passes, early, run = 2 if case == "accumulate" else 1, [], ReduceScatter.run

    def counting(scatter, work, consume):
        early[-1] += scatter in work.arrived
        run(scatter, work, consume)

    flags = {one: one in flags for one in FLAGS}
    configure("sharding_configs", accumulate_steps=passes, comm_buffer_size_MB=1, **flags)
    with (
        as_on_a_gpu(),
        job(COMPRESS) as own,
        paddle.utils.unique_name.guard(),
        mock.patch.dict(os.environ, {"PADDLE_EXT_OVERLAP": setting} if setting else {}),
        mock.patch.object(ReduceScatter, "run", counting),
    ):
        own.cleanup.callback(configure, "sharding_configs", comm_buffer_size_MB=256)
        model = paddle.nn.LayerList([paddle.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)])
        params = model.parameters()
        for param, x in zip(params, randoms(0, [p.shape for p in params]), strict=True):
            assign(param, (x / 16).astype("float32"))
        optimizer = paddle.optimizer.AdamW(
            1e-3, parameters=params, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)
        )
        if flags["split_param"]:
            mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
            optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
        exchange = own.cleanup.enter_context(
            compress(model, optimizer, bucket_numel=2**17, **options)
        )
        optimizer, scaler = fleet.distributed_optimizer(optimizer), jobs.scaler(case == "scaler")
        scaler = fleet.distributed_scaler(scaler) if case == "scaler" else scaler
        for step in range(STEPS):
            early.append(0)
            for micro_step in range(2 if (case, step) == ("one more pass", 4) else passes):
                scaler.scale(loss_of(model, case, step, micro_step)).backward()
            if (case, step, dist.get_rank()) == ("edit", 4, 1):
                params[-2].grad.detach()[0, 0] += 1
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad(set_to_zero=not flags["release_gradients"])
        state = [np.array(x) for x in exchange.state_dict().values()]
        return flat(params), state, exchange.stats, early


def assert_alike(pool, flags, case, **options):
    with_overlap, without = (pool.run(train, one, flags, case, options) for one in "10")
    for found, wanted in zip(with_overlap, without, strict=True):
        np.testing.assert_equal(found[:2], wanted[:2])
        assert found[2].skipped_steps == wanted[2].skipped_steps == (case == "late nan")
        assert found[3][-1] > 1
        assert not any(wanted[3])
        # Only a surprise makes a bucket travel twice.
        if case in ("plain", "accumulate", "scaler"):
            assert found[2].bytes_sent < 1.05 * wanted[2].bytes_sent


@pytest.mark.parametrize(
    ("flags", "case"),
    [
        *(((), case) for case in ("scaler", "edit", "one more pass", "skipped layer")),
        *((SPLIT, case) for case in ("accumulate", "late nan", "spike")),
        ((*SPLIT, "release_gradients"), "plain"),
    ],
    ids=str,
)
def test_overlap_changes_no_bit(two, flags, case):
    assert_alike(two, flags, case)


@pytest.mark.parametrize("flags", [SPLIT, SPLIT[:1]], ids=str)
def test_by_default_it_overlaps_where_the_dense_job_would(two, flags):
    for *_, early in two.run(train, None, flags, "plain", {}):
        assert any(early) == ("comm_overlap" in flags)


def test_a_nodes_mean_waits_for_the_vote_too(four):
    assert_alike(four, SPLIT, "spike", ranks_per_node=2)


@pytest.mark.long
def test_with_data_parallelism(four):
    four.run(test_sharding.join, {"dp_degree": 2, "sharding_degree": 2}, 1)
    assert_alike(four, SPLIT, "late nan")
