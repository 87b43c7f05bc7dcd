"""`compress` under DataParallel, GradScaler, Model.fit and Fleet, and what `close` gives back."""

import contextlib
import gc
import time

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import psutil
import pytest
from jobs import assert_replicas
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.utils import hybrid_parallel_util, mix_precision_utils, recompute
from paddle.distributed.fleet.utils.hybrid_parallel_util import (
    fused_allreduce_gradients,
    fused_allreduce_gradients_with_group,
)
from paddle.nn.functional import cross_entropy
from test_wrappers import init_fleet, kept, start_weights

import paddle_ext
from flows import batch, in_mode, mlp, value
from paddle_ext.distributed import compress
from paddle_ext.optimizer import BinaryAdamW
from reference import assert_close

STEPS = 4


def adamw(params, clip_norm=0.5):
    clip = clip_norm and paddle.nn.ClipGradByGlobalNorm(clip_norm)
    return paddle.optimizer.AdamW(0.05, epsilon=1e-3, parameters=params, grad_clip=clip)


def loss_of(model, step, part=0):
    x, y = map(paddle.to_tensor, batch((step, dist.get_rank(), part)))
    return cross_entropy(model(x), y)


def values(model):
    return [value(param) for param in model.parameters()]


def assert_equal_grads(model):
    for param in model.parameters():
        dist.all_gather(grads := [], param.grad)
        assert_close(grads[1:], grads[:1], 0)


@contextlib.contextmanager
def no_dense_all_reduce():
    """Fleet's is seen here. DataParallel's own would show in the results."""
    with pytest.MonkeyPatch.context() as patch:

        def refuse(*_):
            raise AssertionError("Dense gradients were all-reduced.")

        patch.setattr(hybrid_parallel_util, "build_groups", refuse)
        yield


def bare(passes=1):
    """What every wrapper must give: each rank's own gradient goes into one exchange a step."""
    with in_mode("dynamic"):
        model = start_weights(mlp())
        with compress(model, optimizer := adamw(model.parameters())):
            for step in range(STEPS):
                for part in range(passes):
                    loss_of(model, step, part).backward()
                optimizer.step()
                optimizer.clear_grad()
        return values(model)


def data_parallel(wrap_first, way):
    with in_mode("dynamic"), no_dense_all_reduce():
        model = network = start_weights(mlp())
        if wrap_first:
            model = paddle.DataParallel(network)
        with compress(model, optimizer := adamw(network.parameters())) as exchange:
            kept.append(model := model if wrap_first else paddle.DataParallel(network))
            for step in range(STEPS):
                with model.no_sync():
                    loss_of(model, step, 0).backward()
                with contextlib.nullcontext() if way == "reducer" else model.no_sync():
                    loss_of(model, step, 1).backward()
                # After the reducer it has nothing left to do.
                fused_allreduce_gradients(network.parameters(), None)
                assert_equal_grads(model)
                optimizer.step()
                optimizer.clear_grad()
        assert exchange.stats.steps == STEPS
        return values(model)


@pytest.mark.parametrize(
    ("wrap_first", "way"), [(True, "reducer"), (False, "reducer"), (True, "fused")]
)
def test_data_parallel_with_accumulation(ranks, wrap_first, way):
    assert_replicas(ranks(2).run(data_parallel, wrap_first, way), ranks(2).run(bare, 2)[0], 0)


def accumulate_without_no_sync():
    with in_mode("dynamic"):
        kept.append(model := paddle.DataParallel(mlp()))
        exchanges = []
        with compress(model, optimizer := adamw(model.parameters())) as exchange:
            for step, passes in enumerate([3, 3, 3, 3, 2, 1]):
                for part in range(passes):
                    loss_of(model, step, part).backward()
                if passes == 3:
                    assert_equal_grads(model)
                optimizer.step()
                optimizer.clear_grad()
                exchanges.append(exchange.stats.steps - sum(exchanges))
        assert exchanges == [3, 3, 3, 3, 2, 1]
        return values(model)


def test_accumulating_without_no_sync_has_an_exchange_for_each_pass(ranks):
    first, second = ranks(2).run(accumulate_without_no_sync)
    assert_replicas([second], first, 0)


class Recomputed(paddle.nn.Sequential):
    def forward(self, x):
        return recompute(self[2], self[1](self[0](x)), preserve_rng_state=False)


def recomputed_or_traced(traced):
    with in_mode("dynamic"):
        network = paddle.jit.to_static(mlp(), full_graph=True) if traced else Recomputed(*mlp())
        kept.append(model := paddle.DataParallel(start_weights(network)))
        with compress(model, optimizer := adamw(model.parameters())):
            for step in range(STEPS):
                loss_of(model, step).backward()
                optimizer.step()
                optimizer.clear_grad()
        return values(model)


@pytest.mark.parametrize("traced", [False, True])
def test_recompute_and_to_static_run_inner_backward_passes(ranks, traced):
    assert_replicas(ranks(2).run(recomputed_or_traced, traced), ranks(2).run(bare)[0], 0)


class Branches(paddle.nn.LayerList):
    def forward(self, x):
        return self[dist.get_rank()](x)


def unused_parameters(wrap):
    with in_mode("dynamic"):
        model = network = start_weights(Branches([mlp(), mlp(), mlp()]))
        if wrap:
            kept.append(model := paddle.DataParallel(network, find_unused_parameters=True))
        before = values(network[2])
        with compress(model, optimizer := adamw(model.parameters())):
            for step in range(STEPS):
                (loss := loss_of(model, step)).backward()
                optimizer.step() if wrap else optimizer.minimize(loss)
                optimizer.clear_grad(set_to_zero=False)
        assert_close(values(network[2]), before, 0)
        return values(model)


def test_unused_parameters(ranks):
    results = [x for wrap in (False, True) for x in ranks(2).run(unused_parameters, wrap)]
    assert_replicas(results, results[0], 0)


def two_optimizers(way):
    with in_mode("dynamic"), contextlib.ExitStack() as stack:
        model = network = start_weights(mlp())
        if way != "bare":
            kept.append(model := paddle.DataParallel(network))
        momentum = paddle.optimizer.Momentum(0.05, parameters=network[2].parameters())
        optimizers = [adamw(network[0].parameters()), momentum]
        for given in {"apart": optimizers, "one": optimizers[:1]}.get(way, [optimizers]):
            stack.enter_context(compress(model, given))
        grads = []
        for step in range(STEPS):
            with model.no_sync() if way == "one" else contextlib.nullcontext():
                loss = loss_of(model, step)
            if way == "one":
                grads.append(paddle.grad(loss, network[2].bias)[0].numpy())
                loss = loss_of(model, step)
            loss.backward()
            grads += [network[2].bias.grad.numpy()] * (way == "one")
            for optimizer in optimizers:
                optimizer.step()
                optimizer.clear_grad()
        return values(model), grads


def test_several_optimizers_on_one_model(ranks):
    expected, _ = ranks(2).run(two_optimizers, "bare")[0]
    for way in ("together", "apart"):
        # Showing a gradient and turning it back rounds it.
        assert_replicas([values for values, _ in ranks(2).run(two_optimizers, way)], expected)


def test_data_parallels_other_parameters_are_still_averaged_exactly(ranks):
    (first, grads), (second, other_grads) = ranks(2).run(two_optimizers, "one")
    assert_replicas([second], first, 0)
    assert_close(grads[1::2], np.mean([grads[::2], other_grads[::2]], axis=0), 1e-6)


def forgotten_parameters():
    with in_mode("dynamic"):
        model = mlp()
        with compress(model, optimizer := adamw(model[0].parameters())):
            loss_of(model, 0).backward()
            with pytest.warns(UserWarning, match=r"2 of the model's parameters \(linear_1"):
                optimizer.step()


def test_a_bare_models_other_parameters_are_reported(ranks):
    ranks(2).run(forgotten_parameters)


def scaled(wrap, through_minimize):
    with in_mode("dynamic"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(amp_global_state(), "amp_dtype", "float16")
        scaler = jobs.scaler()
        model = start_weights(mlp())
        if wrap:
            kept.append(model := paddle.DataParallel(model))
        with compress(model, optimizer := adamw(model.parameters())) as exchange:
            for step in (0, "bad", 1, 2, 3):
                loss = loss_of(model, 0 if step == "bad" else step)
                loss = scaler.scale(loss * (np.inf if (step, dist.get_rank()) == ("bad", 1) else 1))
                loss.backward()
                if through_minimize:
                    scaler.minimize(optimizer, loss)
                else:
                    scaler.step(optimizer)
                    scaler.update()
                optimizer.clear_grad(set_to_zero=False)
            assert (scaler._scale.item(), exchange.stats.skipped_steps) == (2048, 1)
            return values(model) + [x.numpy() for x in exchange.state_dict().values()][2:3]


@pytest.mark.parametrize("through_minimize", [False, True])
def test_the_residuals_follow_a_grad_scaler(ranks, through_minimize):
    wrapped, unwrapped = (ranks(2).run(scaled, wrap, through_minimize) for wrap in (True, False))
    np.testing.assert_equal(wrapped, unwrapped)
    assert_replicas([result[:-1] for result in wrapped], ranks(2).run(bare)[0], 0)


def late_objections():
    with in_mode("dynamic"):
        kept.append(model := paddle.DataParallel(start_weights(mlp())))
        other = paddle.nn.Linear(6, 3)
        with compress(model, optimizer := adamw(model.parameters())) as exchange:
            for step in range(STEPS):
                loss_of(model, step).backward()
                if dist.get_rank() == 0:
                    loss_of(other, step).backward()
                optimizer.step()
                optimizer.clear_grad()
            trained = values(model)
            loss_of(model, 0).backward()
            optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([dist.get_rank() == 1]))
            optimizer.step()
            assert optimizer._get_auxiliary_var("found_inf") is True
            assert (exchange.stats.steps, exchange.stats.skipped_steps) == (STEPS, 1)
            loss_of(model, 0).backward()
            optimizer.set_lr(0.1 + dist.get_rank())
            with pytest.raises(ValueError, match="disagree on the learning rate"):
                optimizer.step()
        assert_close(values(model), trained, 0)
        return trained


def test_what_one_rank_does_between_backward_and_step_parts_no_replicas(ranks):
    assert_replicas(ranks(2).run(late_objections), ranks(2).run(bare)[0], 0)


def given_gradients():
    with in_mode("dynamic"):
        model = start_weights(mlp())
        with compress(model, optimizer := adamw(params := model.parameters())):
            for step in range(STEPS):
                grads = paddle.grad(loss_of(model, step), params)
                optimizer.apply_gradients(list(zip(params, grads, strict=True)))
            trained = values(model)
            optimizer.clear_grad()
            (loss := loss_of(model, 0)).backward()
            optimizer.minimize(loss, parameters=params[:2])
        moved = [(a != b).any() for a, b in zip(values(model), trained, strict=True)]
        assert moved == [True, True, False, False]
        return trained


def test_apply_gradients_and_a_partial_minimize(ranks):
    assert_replicas(ranks(2).run(given_gradients), ranks(2).run(bare)[0], 1e-6)


def half_weights_with_unused_main_grads():
    with in_mode("dynamic"):
        zeros = paddle.nn.initializer.Constant()
        params = [
            paddle.create_parameter([300], "bfloat16", default_initializer=zeros) for _ in "ab"
        ]
        model = paddle.nn.ParameterList(params)
        inner = paddle_ext.optimizer.AdamW(0.1, parameters=params, multi_precision=True)
        mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
        with compress(model, inner):
            (model[dist.get_rank()].astype("float32") * paddle.randn([300])).sum().backward()
            mix_precision_utils.MixPrecisionOptimizer(inner).step()
        return [param.main_grad.numpy() for param in params]


def test_a_rank_with_no_gradient_rounds_the_mean_like_the_others(ranks):
    first, second = ranks(2).run(half_weights_with_unused_main_grads)
    assert_replicas([second], first, 0)


def main_grads(grouped):
    with in_mode("dynamic"):
        network = start_weights(mlp())
        params = network.parameters()
        inner = adamw([{"params": params[:2]}, {"params": params[2:]}] if grouped else params, None)
        with compress(network, inner) as exchange:
            model, optimizer = network, inner
            if grouped is not None:
                model = mix_precision_utils.MixPrecisionLayer(network, "bfloat16")
                optimizer = mix_precision_utils.MixPrecisionOptimizer(inner)
            for step in range(STEPS):
                loss_of(model, step).backward()
                optimizer.step()
                optimizer.clear_grad()
        assert exchange.stats.steps == STEPS
        return values(network)


def test_fleets_main_grad_with_and_without_groups(ranks):
    results = [x for grouped in (None, False, True) for x in ranks(2).run(main_grads, grouped)]
    assert_replicas(results, results[0], 0)


def patched():
    functions = paddle.DataParallel.forward, paddle.Tensor.backward, paddle.autograd.backward
    return *functions, paddle.amp.AmpScaler.scale, GroupShardedStage2.__init__


def close_gives_back_everything():
    def held():
        process = psutil.Process()
        # The system's count: Python's may include a thread that is long gone.
        return process.num_fds(), process.num_threads()

    with in_mode("dynamic"):
        kept.append(model := paddle.DataParallel(start_weights(mlp())))
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
        for is_second in (False, True):
            gc.collect()
            # The first round lets Paddle start threads of its own.
            before, functions, attributes = held(), patched(), set(vars(optimizer))
            with compress(model, optimizer, ranks_per_node=2) as exchange:
                loss_of(model, 0).backward()
                optimizer.step()
                optimizer.clear_grad()
                assert not is_second or np.greater(held(), before).all()
            exchange.close()
            dist.barrier()
            # A thread that has ended is listed for a moment longer.
            time.sleep(0.1)
        deadline = time.monotonic() + 10
        while held() != before and time.monotonic() < deadline:
            time.sleep(0.1)
        assert held() == before, (held(), before)
        assert (patched(), set(vars(optimizer))) == (functions, attributes)
        own = paddle.grad(loss_of(model._layers, 1), model.parameters()[0])[0].numpy()
        loss_of(model, 1).backward()
        return own, model.parameters()[0].grad.numpy()


def test_close_gives_back_the_all_reduce_and_all_threads_sockets_and_hooks(ranks):
    own, averaged = zip(*ranks(4).run(close_gives_back_everything), strict=True)
    assert_close(averaged, [np.mean(own, axis=0)] * 4, 1e-6)


def sharded_later():
    with in_mode("dynamic"):
        model = mlp()
        with (
            compress(model, optimizer := adamw(model.parameters())),
            pytest.raises(NotImplementedError, match="group_sharded_parallel"),
        ):
            GroupShardedStage2(model, optimizer)


def test_stage_2_refuses_a_model_that_is_compressed_already(ranks):
    ranks(2).run(sharded_later)


def fit(folder, make):
    def batches(steps):
        return [list(map(paddle.to_tensor, batch((step, dist.get_rank(), 0)))) for step in steps]

    with in_mode("dynamic"), contextlib.ExitStack() as stack:
        kept.append(model := paddle.Model(start_weights(mlp())))
        if make:
            clip = paddle.nn.ClipGradByGlobalNorm(0.5)
            optimizer = make(0.05, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip)
        else:
            stack.enter_context(compress(model, optimizer := adamw(model.parameters())))
        model.prepare(optimizer, paddle.nn.CrossEntropyLoss())
        model.fit(batches(range(STEPS)), verbose=0)
        trained = values(model)
        model.save(f"{folder}/model")
        dist.barrier()
        model.load(f"{folder}/model")
        model.fit(batches([STEPS]), verbose=0)
        return trained, values(model)


def bare_class():
    with in_mode("dynamic"):
        model, clip = start_weights(mlp()), paddle.nn.ClipGradByGlobalNorm(0.5)
        optimizer = BinaryAdamW(0.05, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip)
        for step in range(STEPS):
            loss_of(model, step).backward()
            optimizer.step()
            optimizer.clear_grad()
        return values(model)


def fleet_data_parallel():
    network = start_weights(mlp())
    # In PaddleSeg's order.
    optimizer = fleet.distributed_optimizer(adamw(network.parameters()))
    with compress(network, optimizer):
        model = fleet.distributed_model(network)
        for step in range(STEPS):
            loss_of(model, step).backward()
            optimizer.step()
            optimizer.clear_grad()
    return values(model)


def join_fleet(degrees):
    init_fleet(**degrees)


def test_model_fit_and_fleets_data_parallelism(new_ranks, ranks, tmp_path):
    expected = ranks(2).run(bare)[0]
    pool = new_ranks(2)
    pool.run(join_fleet, {"dp_degree": 2})
    for make, wanted in ((None, expected), (BinaryAdamW, ranks(2).run(bare_class)[0])):
        trained, resumed = zip(*pool.run(fit, tmp_path, make), strict=True)
        assert_replicas(trained, wanted, 0)
        assert_replicas(resumed, resumed[0], 0)
    assert_replicas(pool.run(fleet_data_parallel), expected, 0)


def summed():
    with in_mode("dynamic"), no_dense_all_reduce():
        model = start_weights(mlp())
        with compress(model, optimizer := adamw(model.parameters())):
            for step in range(STEPS):
                (loss_of(model, step) / 2).backward()
                fused_allreduce_gradients_with_group(model.parameters(), None, scale=1.0)
                optimizer.step()
                optimizer.clear_grad()
        return values(model)


def test_a_fused_sum_is_replaced_too(ranks):
    assert_replicas(ranks(2).run(summed), ranks(2).run(bare)[0])


def with_an_embedding(sparse, kind):
    def train(steps):
        for step in steps:
            for part in range(2):
                ids = np.random.default_rng((step, dist.get_rank(), part)).integers(20, size=5)
                model(paddle.to_tensor(ids)).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=bool(step % 2) and step < 3)

    with in_mode("dynamic"):
        network = paddle.nn.Sequential(paddle.nn.Embedding(20, 6, sparse=sparse), mlp())
        kept.append(model := paddle.DataParallel(start_weights(network)))
        optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
        if kind == "compress":
            with compress(model, optimizer, bucket_numel=200):
                train(range(5))
        else:
            optimizer = BinaryAdamW(parameters=model.parameters(), bucket_numel=200)
            train(range(5))
            optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
        # The reducer has it back.
        train([5])
        return values(model)


@pytest.mark.parametrize("kind", ["compress", "class"])
def test_a_sparse_embedding_under_data_parallel_trains_like_a_dense_one(ranks, kind):
    sparse, dense = (
        ranks(2).run(with_an_embedding, is_sparse, kind) for is_sparse in (True, False)
    )
    assert_replicas(sparse, dense[0], 1e-5)


def all_reduced_by_hand():
    with in_mode("dynamic"):
        model = mlp()
        with compress(model, adamw(model.parameters())):
            (loss := loss_of(model, 0)).backward()
            dist.all_reduce(loss.detach())
            dist.all_reduce(model[0].weight.grad.clone())
            with pytest.raises(NotImplementedError, match=r"gradient of linear_0\.w_0 itself"):
                dist.all_reduce(model[0].weight.grad)


def test_a_scripts_own_all_reduce_of_a_gradient_is_refused(ranks):
    ranks(2).run(all_reduced_by_hand)


def bytes_with_others(way):
    with in_mode("dynamic"):
        network = mlp()
        kept.append(model := paddle.DataParallel(network) if way == "reducer" else network)
        with compress(model, optimizer := adamw(network[0].parameters())) as exchange:
            for step in range(2):
                before = exchange.stats
                loss_of(model, step).backward()
                if way != "reducer":
                    params = (network if way == "fused" else network[0]).parameters()
                    fused_allreduce_gradients(params, None)
                optimizer.step()
        others = 4 * sum(int(param.size) for param in network[2].parameters())
        return exchange.stats.bytes_sent - before.bytes_sent, others


def test_stats_count_the_gradients_that_travel_densely(ranks):
    (alone, others), (fused, _), (reducer, _) = (
        ranks(2).run(bytes_with_others, way)[0] for way in ("none", "fused", "reducer")
    )
    assert fused == alone + others
    # The exchange pads each tensor to whole blocks.
    assert alone + others <= reducer <= alone + others + 2 * 1024 + 16


def taken_over_under_a_trainer():
    with in_mode("dynamic"), no_dense_all_reduce():
        model = mlp()
        optimizer = BinaryAdamW(parameters=model.parameters())
        loss_of(model, 0).backward()
        fused_allreduce_gradients(model.parameters(), None)
        optimizer.step()
        return values(model)


def test_a_compressed_optimizer_stops_fused_allreduce_gradients(ranks):
    first, second = ranks(2).run(taken_over_under_a_trainer)
    assert_replicas([second], first, 0)
