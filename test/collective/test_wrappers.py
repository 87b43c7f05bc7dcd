"""DataParallel, Model.fit and Fleet around the compressed optimizers."""

import gc

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.utils import hybrid_parallel_util, mix_precision_utils
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.nn.functional import cross_entropy

from benchmarks.fleet_on_cpu import join as init_fleet
from flows import Training, assign, batch, in_mode, mlp, value
from paddle_ext.distributed import compress
from paddle_ext.distributed._comm.mesh import batch_group
from paddle_ext.optimizer import Adam, BinarySGD
from reference import clip_loss, pairs, randoms
from towers import loss_and_gradients

# Dropping a DataParallel while its layers live on crashes Paddle.
kept = []


def start_weights(model):
    for param, x in zip(
        model.parameters(), randoms(99, [p.shape for p in model.parameters()]), strict=True
    ):
        assign(param, (0.3 * x).astype("float32"))
    return model


def backward(model, seed):
    x, y = map(paddle.to_tensor, batch(seed))
    cross_entropy(model(x), y).backward()


def unwrapped():
    """What every wrapper must give: each rank's own gradient goes into the exchange."""
    with in_mode("dynamic"):
        training = Training(lambda params: BinarySGD(0.05, parameters=params))
        return training.run((step, dist.get_rank()) for step in range(4))


def data_parallel(order):
    with in_mode("dynamic"):
        model = network = start_weights(mlp())
        optimizer = order == "optimizer first" and BinarySGD(0.05, parameters=model.parameters())
        kept.append(model := paddle.DataParallel(network))
        optimizer = optimizer or BinarySGD(0.05, parameters=model.parameters())
        if order == "take_over":
            assert optimizer.take_over(model) is model
        for step in range(4):
            backward(model, (step, dist.get_rank()))
            optimizer.step()
            optimizer.clear_grad()
            optimizer.set_state_dict(optimizer.state_dict())
    return [value(param) for param in model.parameters()]


@pytest.mark.parametrize("order", ["optimizer first", "wrapper first", "take_over"])
def test_data_parallels_all_reduce_stops(ranks, order):
    assert_replicas(ranks(2).run(data_parallel, order), ranks(2).run(unwrapped)[0], 0)


def head_alone(wrapped):
    """A stock optimizer has the first layer, whose mean a bare model must take by hand."""
    with in_mode("dynamic"):
        params = (network := start_weights(mlp())).parameters()
        kept.append(model := paddle.DataParallel(network) if wrapped else network)
        stock = paddle.optimizer.SGD(0.05, parameters=params[:2])
        ours = BinarySGD(0.05, parameters=params[2:])
        for step in range(4):
            backward(model, (step, dist.get_rank()))
            fused_allreduce_gradients([] if wrapped else params[:2], None)
            for optimizer in (stock, ours):
                optimizer.step()
                optimizer.clear_grad()
        return [value(param) for param in params]


def test_the_rest_of_the_model_is_still_averaged(ranks):
    assert_replicas(ranks(2).run(head_alone, True), ranks(2).run(head_alone, False)[0], 1e-6)


def functions():
    owners = paddle.DataParallel, paddle.Tensor, paddle.optimizer.AdamW, hybrid_parallel_util
    return [dict(vars(owner)) for owner in (*owners, paddle.optimizer.Optimizer)]


def users_come_and_go():
    jobs.join()
    own = functions()
    model, other = paddle.DataParallel(mlp()), mlp()
    optimizer = BinarySGD(parameters=model.parameters())
    assert functions() != own
    del optimizer
    gc.collect()
    assert functions() == own

    for ending in ("another optimizer", "the model goes"):
        optimizer = BinarySGD(parameters=model.parameters())
        with compress(other, paddle.optimizer.SGD(parameters=other.parameters())):
            backward(model, dist.get_rank())
            optimizer.step()
        assert functions() != own
        del optimizer
        if ending == "another optimizer":
            paddle.optimizer.SGD(parameters=model.parameters())
            # On NCCL the reads stay wrapped until the closed exchange is collected.
            reads = {name: own[1][name] for name in ("numpy", "_getitem_from_offset")}
            assert [now | reads if i == 1 else now for i, now in enumerate(functions())] == own
        else:
            del model
            gc.collect()
            assert functions() == own


def test_paddles_functions_are_its_own_again_when_the_last_user_is_gone(new_ranks):
    new_ranks(2).run(users_come_and_go)


def collected_on_one_rank():
    with in_mode("dynamic"):
        kept.append(model := paddle.DataParallel(start_weights(mlp())))
        stock = paddle.optimizer.SGD(0.05, parameters=model.parameters())
        optimizers = [BinarySGD(0.05, parameters=model.parameters(), bucket_numel=100)]
        for step in range(6):
            if step == 4 and dist.get_rank():
                optimizers.clear()
                gc.collect()
            backward(model, (step, dist.get_rank()))
            (stock if step >= 4 else optimizers[0]).step()
            stock.clear_grad()
        return [value(param) for param in model.parameters()]


def test_the_ranks_stay_in_step_if_only_one_has_collected_its_optimizer(ranks):
    results = ranks(2).run(collected_on_one_rank)
    assert_replicas(results, results[0], 0)


def then_a_stock_optimizer(make, made_early):
    def train(optimizer, steps):
        for step in steps:
            backward(model, (step, dist.get_rank()))
            (optimizer.step if step % 2 else lambda: optimizer.minimize(paddle.ones([])))()
            optimizer.clear_grad()
        return [value(param) for param in model.parameters()]

    with in_mode("dynamic"):
        kept.append(model := paddle.DataParallel(start_weights(mlp())))
        later = made_early and make(0.05, parameters=model.parameters())
        ours = BinarySGD(0.05, parameters=model.parameters())
        start = train(ours, range(2))
        end = train(later or make(0.05, parameters=model.parameters()), range(2, 5))
        train(ours, [5])
        backward(model, (6, dist.get_rank()))
        own = model.parameters()[0].grad.numpy()
        ours.clear_grad()

        kept.append(model := paddle.DataParallel(mlp()))
        for param, x in zip(model.parameters(), start, strict=True):
            assign(param, x.astype("float32"))
        return end, train(make(0.05, parameters=model.parameters()), range(2, 5)), own


@pytest.mark.parametrize("made_early", [False, True])
@pytest.mark.parametrize("make", [paddle.optimizer.Momentum, paddle.optimizer.AdamW, Adam])
def test_another_optimizer_gets_the_all_reduce_back(ranks, make, made_early):
    ends, dense, own = zip(*ranks(2).run(then_a_stock_optimizer, make, made_early), strict=True)
    assert_replicas(ends, dense[0])
    # The compressed optimizer has taken over again.
    assert not np.allclose(*own)


def accumulate():
    with in_mode("dynamic"):
        kept.append(model := paddle.DataParallel(start_weights(mlp())))
        optimizer = BinarySGD(0.05, parameters=model.parameters())
        start, grads = [value(param) for param in model.parameters()], []
        for step in range(3):
            with model.no_sync():
                backward(model, (step, dist.get_rank(), 1))
            backward(model, (step, dist.get_rank(), 2))
            grads.append([param.grad.numpy() for param in model.parameters()])
            optimizer.step()
            optimizer.clear_grad()
        return start, grads, [value(param) for param in model.parameters()]


def test_gradient_accumulation(ranks):
    results = ranks(2).run(accumulate)
    assert not np.allclose(results[0][1][0][0], results[1][1][0][0])
    jobs.assert_follows_recording(results, range(3))


def main_grads_by_group():
    with in_mode("dynamic"):
        model = start_weights(mlp())
        params = model.parameters()
        inner = BinarySGD(0.05, parameters=[{"params": params[:2]}, {"params": params[2:]}])
        optimizer = mix_precision_utils.MixPrecisionOptimizer(inner)
        for step in (0, 1, "bad", 2, 3):
            backward(model, (0 if step == "bad" else step, dist.get_rank()))
            for param in params:
                param.main_grad = param.grad.clone()
            if step == "bad":
                params[-1].main_grad.fill_(np.inf)
            optimizer.step()
            inner.clear_grad()
        assert (inner.stats.steps, inner.stats.skipped_steps) == (4, 1)
        return [value(param) for param in params]


def test_fleets_mixed_precision_wrapper_steps_all_groups_as_one(ranks):
    assert_replicas(ranks(2).run(main_grads_by_group), ranks(2).run(unwrapped)[0], 0)


def fit(folder):
    def batches(steps):
        pairs = [batch((step, dist.get_rank())) for step in steps]
        return [[paddle.to_tensor(x), paddle.to_tensor(y)] for x, y in pairs]

    with in_mode("dynamic"):
        model = paddle.Model(start_weights(mlp()))
        optimizer = BinarySGD(0.05, parameters=model.parameters())
        model.prepare(optimizer, paddle.nn.CrossEntropyLoss())
        kept.append(optimizer.take_over(model))
        model.fit(batches(range(4)), verbose=0)
        values = [value(param) for param in model.parameters()]
        model.save(f"{folder}/model")
        dist.barrier()
        model.load(f"{folder}/model")
        model.fit(batches([4]), verbose=0)
        assert optimizer.stats.steps == 5
        return values


def test_model_fit(new_ranks, ranks, tmp_path):
    pool = new_ranks(2)
    assert_replicas(pool.run(fit, tmp_path), ranks(2).run(unwrapped)[0], 0)


def sharded():
    with in_mode("dynamic"):
        model = mlp()
        optimizer = BinarySGD(parameters=model.parameters())
        with pytest.raises(NotImplementedError, match="group_sharded_parallel"):
            GroupShardedStage2(model, optimizer)


def fleet_data_parallel():
    init_fleet(dp_degree=2)
    model = fleet.distributed_model(start_weights(mlp()))
    optimizer = fleet.distributed_optimizer(BinarySGD(0.05, parameters=model.parameters()))
    for step in range(4):
        backward(model, (step, dist.get_rank()))
        optimizer.step()
        optimizer.clear_grad()
    return [value(param) for param in model.parameters()]


def test_fleet_data_parallel(new_ranks, ranks):
    pool = new_ranks(2)
    assert_replicas(pool.run(fleet_data_parallel), ranks(2).run(unwrapped)[0], 0)


def fleet_with(degrees):
    init_fleet(**degrees)
    with pytest.raises(NotImplementedError) as caught:
        BinarySGD(parameters=mlp().parameters())
    # Sharded ranks split the batch, and sep's split the model.
    assert (batch_group(None) is None) == ("sep_degree" in degrees)
    return str(caught.value)


@pytest.mark.parametrize(
    "option", ["sharding_degree", pytest.param("sep_degree", marks=pytest.mark.long)]
)
def test_fleets_own_reductions_are_refused(new_ranks, option):
    pool = new_ranks(2)
    assert all(
        f"{option}=2" in message for message in pool.run(fleet_with, {"dp_degree": 1, option: 2})
    )


def tied_stages(topology, third_layer):
    """Two stages, whose first and last layers share a weight."""

    def tied(forward=None):
        return meta_parallel.SharedLayerDesc(
            "tied", paddle.nn.Linear, forward, "weight", 6, 50, bias_attr=False
        )

    second_layer = meta_parallel.LayerDesc(paddle.nn.Linear, 50, 20)
    layers = [tied(), second_layer, third_layer, tied(lambda layer, x: x @ layer.weight.t())]
    loss = paddle.nn.CrossEntropyLoss()
    return meta_parallel.PipelineLayer(layers, topology=topology.topology(), loss_fn=loss)


def pipeline():
    topology = init_fleet(dp_degree=2, pp_degree=2)
    stage, replica = topology.get_stage_id(), topology.get_data_parallel_rank()
    paddle.seed(dist.get_rank())

    stages = tied_stages(topology, meta_parallel.LayerDesc(paddle.nn.Linear, 20, 50))
    model = fleet.distributed_model(stages)
    inner = BinarySGD(0.05, parameters=model.parameters())
    optimizer = fleet.distributed_optimizer(inner)
    params, grads, inner_step = model.parameters(), [], inner.step
    start = [value(param) for param in params]

    def recording_step():
        if len(grads) == 2 and (stage, replica) == (1, 1):
            params[-1].grad.fill_(np.inf)
        grads.append([param.grad.numpy() for param in params])
        inner_step()

    inner.step = recording_step
    for step in range(5):
        model.train_batch([paddle.to_tensor(part) for part in batch((step, replica))], optimizer)
    assert (inner.stats.steps, inner.stats.skipped_steps) == (4, 1)

    fleet.fleet._user_defined_strategy.hybrid_configs["pp_configs"].dp_comm_overlap = True
    with pytest.raises(NotImplementedError, match="dp_comm_overlap"):
        BinarySGD(parameters=params)
    # The loss's negatives are those of the same stage.
    features = pairs(stage, 6, 4)
    loss, *_ = loss_and_gradients(*(x[3 * replica : 3 * replica + 3] for x in features), 5.0)
    assert loss == pytest.approx(clip_loss(*features, 5.0)[0], 1e-5)
    tied_weight = value(stages.shared_layers["tied"].weight)
    return stage, start, grads, [value(param) for param in params], tied_weight


def test_a_pipeline_exchanges_within_each_stage_and_keeps_tied_weights_equal(new_ranks):
    pool = new_ranks(4)
    results = pool.run(pipeline)
    assert_replicas([[tied] for *_, tied in results], [results[0][-1]], 0)
    for stage in (0, 1):
        replicas = [result for result in results if result[0] == stage]
        assert not np.allclose(replicas[0][2][0][0], replicas[1][2][0][0])
        jobs.assert_follows_recording([replica[1:4] for replica in replicas], (0, 1, 3, 4))


def test_stage_2_refuses_a_compressed_optimizer(ranks):
    ranks(2).run(sharded)
