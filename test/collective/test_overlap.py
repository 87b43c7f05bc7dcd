"""Buckets that travel during the backward pass give the bits of those that travel after it."""

import contextlib
import functools
import os
from unittest import mock

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas
from paddle.distributed.fleet.utils import recompute

from flows import assign, in_mode, snapshot, value
from paddle_ext._paddle import direct
from paddle_ext.distributed import compress
from paddle_ext.optimizer import BinaryAdamW, BinarySGD
from reference import randoms

WIDTH, LAYERS, STEPS = 24, 6, 9
# Dropping a DataParallel while its layers live on crashes Paddle.
kept = []


class SummedOverRanks(paddle.autograd.PyLayer):
    """A collective of the model's own, in the middle of the backward pass."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(total := grad.clone())
        return total


class Fails(SummedOverRanks):
    @staticmethod
    def backward(ctx, grad):
        raise KeyError("no gradient today")


class Network(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = paddle.nn.Embedding(5, WIDTH)
        self.layers = paddle.nn.LayerList([paddle.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)])

    def table_again(self, x):
        return x + self.table.weight[0]

    def forward(self, x, case, step):
        order, rank = list(range(LAYERS)), dist.get_rank()
        if case == "orders":
            order = np.random.default_rng((step, rank)).permutation(LAYERS).tolist()
        if case == "unused" and (step in (3, 4) or (step, rank) == (6, 1)):
            order.remove(3)
        if (case, step, rank) == ("collective and a skipped layer", 3, 1):
            order.remove(LAYERS - 1)
        # One layer gets a gradient in two inner passes: always, or on one rank by surprise.
        twice = case == "recompute" or (case == "surprise" and (step, rank) == (4, 1))
        x = x + self.table(paddle.to_tensor([step % 5, rank]))
        # Nothing comes between this weight's two gradients.
        for _ in range(2 * (case == "twice in a row")):
            x = recompute(self.table_again, x, preserve_rng_state=False)
        for i in [1 if case == "recompute" else LAYERS - 1] * twice + order:
            x = (
                recompute(self.layers[i], x, preserve_rng_state=False)
                if twice
                else self.layers[i](x)
            ).tanh()
            if i == 1 and case.startswith("collective"):
                x = SummedOverRanks.apply(x)
            if i == 1 and (case, step) == ("failure", 4):
                x = Fails.apply(x)
            # Only the early layers' gradients are bad, long after the first buckets have left.
            if i == 1 and (case, step, rank) == ("late nan", 4, 1):
                x.register_hook(lambda grad: grad * np.nan)
        return x.square().sum() * (np.inf if (case, step, rank) == ("early inf", 4, 0) else 1)


def train(overlap, case, adam, options):
    events, call = [], direct.call
    with (
        in_mode("dynamic"),
        mock.patch.dict(os.environ, PADDLE_EXT_OVERLAP=overlap),
        mock.patch.object(direct, "call", lambda op, *a: (events.append(op.name), call(op, *a))),
    ):
        network = Network()
        params = network.parameters()
        for param, x in zip(params, randoms(0, [p.shape for p in params]), strict=True):
            assign(param, (0.3 * x).astype("float32"))
        kept.append(model := paddle.DataParallel(network))
        make = paddle.optimizer.AdamW if adam else paddle.optimizer.Momentum
        clip = paddle.nn.ClipGradByGlobalNorm(1.0) if adam else None
        options = {"bucket_numel": 700} | options
        if fused := options.pop("fused", False):
            make = functools.partial(BinaryAdamW if adam else BinarySGD, **options)
        optimizer = make(0.01, parameters=params, grad_clip=clip)
        scaler = jobs.scaler(case == "scaler")
        network.table.weight.register_hook(lambda _: events.append("last gradient"))
        sender = (
            contextlib.nullcontext(optimizer) if fused else compress(model, optimizer, **options)
        )
        with sender as exchange:
            before = None
            for step in range(STEPS):
                passes = 2 if "accumulate" in case else 1
                for i, x in enumerate(randoms((step, dist.get_rank()), [(2, WIDTH)] * passes)):
                    is_held = case == "accumulate under no_sync" and i == 0
                    events.clear()
                    with model.no_sync() if is_held else contextlib.nullcontext():
                        loss = model(paddle.to_tensor(x, "float32"), case, step)
                        with (
                            pytest.raises(OSError, match="KeyError")
                            if (case, step) == ("failure", 4)
                            else contextlib.nullcontext()
                        ):
                            scaler.scale(loss).backward()
                if (case, step, dist.get_rank()) in [("edit", 4, 1), ("edit", 7, 0)]:
                    params[-2].grad.detach()[0, 0] *= 1.001
                if (case, step) == ("resume in a step", 4):
                    exchange.set_state_dict(before)
                before = snapshot(exchange.state_dict()) if case == "resume in a step" else None
                scaler.step(optimizer)
                scaler.update()
                optimizer.clear_grad(set_to_zero=False)
                if (case, step) == ("resume", 4):
                    exchange.set_state_dict(exchange.state_dict())
            own = [np.array(x) for x in exchange.state_dict().values()]
            early = events[: events.index("last gradient")].count("paddle_ext_encode")
            return list(map(value, params)), own, exchange.stats, early


def assert_alike(pool, case, adam, options):
    with_overlap, without = (pool.run(train, on, case, adam, options) for on in "10")
    assert_replicas([values for values, *_ in with_overlap], without[0][0], 0)
    for (_, own, stats, _), (_, wanted, plain, early) in zip(with_overlap, without, strict=True):
        np.testing.assert_equal(own, wanted)
        assert all(np.isfinite(x).all() for x in own)
        assert (stats.steps, stats.skipped_steps, early) == (plain.steps, plain.skipped_steps, 0)
        assert stats.gradient_norm == pytest.approx(plain.gradient_norm)
        assert stats.dense_bytes == pytest.approx(plain.dense_bytes, 0.01)
        # Only a surprise makes a bucket travel twice.
        if pool.size == 2 and case in ("plain", "recompute", "twice in a row", "orders", "scaler"):
            assert stats.bytes_sent < 1.12 * plain.bytes_sent
    return with_overlap[0][2:]


@pytest.mark.parametrize(
    ("case", "adam"),
    [
        *((case, False) for case in ("plain", "orders", "recompute", "surprise", "late nan")),
        *((case, False) for case in ("twice in a row", "accumulate", "failure", "unused")),
        *((case, True) for case in ("plain", "orders", "unused", "surprise", "collective")),
        *(("collective and a skipped layer", adam) for adam in (False, True)),
        *((case, True) for case in ("resume", "accumulate under no_sync", "early inf", "failure")),
    ],
)
def test_overlap_changes_no_bit(ranks, case, adam):
    stats, early = assert_alike(ranks(2), case, adam, {})
    assert stats.skipped_steps == (case in ("late nan", "early inf"))
    # With AdamW a bucket is encoded once its units are back, which depends on timing.
    assert adam or case == "orders" or early >= 1


@pytest.mark.slow_on_nccl
@pytest.mark.parametrize(
    ("case", "size", "options"),
    [
        *((case, 3, {}) for case in ("surprise", "late nan", "orders")),
        ("surprise", 4, {"ranks_per_node": 2}),
        pytest.param("late nan", 4, {"ranks_per_node": 2}, marks=pytest.mark.long),
        pytest.param("orders", 4, {"bits": 4}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_an_owners_residuals_wait_for_the_vote_too(ranks, case, size, options):
    assert_alike(ranks(size), case, True, options)


@pytest.mark.parametrize(
    ("case", "adam"),
    [
        *((case, False) for case in ("plain", "accumulate", "failure", "edit")),
        *((case, True) for case in ("plain", "unused", "surprise", "collective", "late nan")),
        *((case, True) for case in ("scaler", "edit", "resume in a step")),
        ("collective and a skipped layer", True),
    ],
)
@pytest.mark.slow_on_nccl
def test_a_compressed_optimizer_overlaps_too(ranks, case, adam):
    stats, early = assert_alike(ranks(2), case, adam, {"fused": True})
    assert stats.skipped_steps == (case == "late nan")
    assert adam or case == "edit" or early >= 1


@pytest.mark.parametrize(
    ("size", "options"),
    [(3, {}), (2, {"shard_moments": True}), (4, {"shard_moments": True, "ranks_per_node": 2})],
    ids=str,
)
@pytest.mark.slow_on_nccl
def test_its_owners_wait_for_the_vote(ranks, size, options):
    assert_alike(ranks(size), "late nan", True, {"fused": True} | options)


def switched(values):
    with pytest.raises(ValueError, match="PADDLE_EXT_OVERLAP"):
        train(values[dist.get_rank()], "plain", False, {})


@pytest.mark.parametrize("values", ["01", ["off"] * 2])
def test_the_switch_must_be_valid_and_the_same_everywhere(ranks, values):
    ranks(2).run(switched, values)
