"""`compress` in jobs that need eight ranks: three kinds of parallelism, or four nodes of two."""

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import test_compress
import test_sharding
from jobs import assert_replicas
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from test_compress_wrappers import adamw, no_dense_all_reduce, values
from test_wrappers import init_fleet, tied_stages

import reference
from benchmarks import ranks as rank_pool
from flows import batch, value
from paddle_ext.distributed import compress
from reference import assert_close, randoms


class Split(paddle.nn.Layer):
    """Its weight stands for a part of a larger one. Paddle's own parallel layers need a GPU."""

    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(20, 50, bias_attr=False)
        self.linear.weight.is_distributed = True

    def forward(self, x):
        return self.linear(x)


def hybrid(degrees):
    topology = init_fleet(**degrees)
    stage, replica = topology.get_stage_id(), topology.get_data_parallel_rank()
    part = topology.get_model_parallel_rank()
    paddle.seed(dist.get_rank())
    stages = tied_stages(topology, meta_parallel.LayerDesc(Split))
    model = fleet.distributed_model(stages)
    optimizer = fleet.distributed_optimizer(adamw(model.parameters(), 0.1))
    exchange = compress(model, optimizer)
    params, grads, step_optimizer = model.parameters(), [], optimizer.step
    start, norms = values(model), []
    clip = optimizer._grad_clip
    sum_over_ranks = clip._global_norm

    # As PaddleFormers logs the norm.
    def recording_norm(*squares):
        sum_over_ranks(*squares)
        norms.append(sum(squares).sqrt().item())

    clip._global_norm = recording_norm

    @paddle.no_grad()
    def recording_step():
        for param in params:
            if param.is_distributed:
                param.grad.scale_(1.0 + part)
            else:
                # Ranks that share a layer get the same gradient for it from real parallel layers.
                group = topology.get_model_parallel_group()
                if group.nranks > 1:
                    dist.broadcast(param.grad, group.ranks[0], group)
        if len(grads) == 2 and dist.get_rank() == 3:
            params[-1].grad.fill_(np.inf)
        grads.append([param.grad.numpy() for param in params])
        step_optimizer()

    optimizer.step = recording_step
    with no_dense_all_reduce():
        for step in range(5):
            model.train_batch([paddle.to_tensor(x) for x in batch((step, replica))], optimizer)
    assert (exchange.stats.steps, exchange.stats.skipped_steps) == (4, 1)
    tied_weight = stages.shared_layers["tied"].weight
    # As Fleet's clip counts them in a dense job.
    counted = [
        (param.is_distributed or part == 0) and getattr(param, "is_firstly_shared", True)
        for param in params
    ]
    return (stage, part), start, grads, values(model), counted, norms, value(tied_weight)


@pytest.fixture(scope="module")
def kept_eight_ranks():
    with rank_pool.start(8) as pool:
        yield pool


@pytest.fixture
def eight_ranks(kept_eight_ranks, on_backend):
    return on_backend(kept_eight_ranks)


@pytest.mark.long
def test_four_nodes_of_two_have_both_levels_and_a_down_leg(eight_ranks):
    options = test_compress.ADAM
    arguments = paddle.optimizer.AdamW, options, 3, jobs.grads, {"ranks_per_node": 2}
    expected = test_compress.references(reference.CompressedAdamW, ranks_per_node=2, **options)
    wanted = jobs.follow(expected, range(3), 8, test_compress.SHAPES)
    assert_replicas(eight_ranks.run(test_compress.train, *arguments), wanted)


def test_fleets_hybrid_job_clips_by_one_norm_and_keeps_tied_weights_equal(eight_ranks):
    results = eight_ranks.run(hybrid, {"dp_degree": 2, "mp_degree": 2, "pp_degree": 2})
    assert_replicas([[tied] for *_, tied in results], [results[0][-1]], 0)
    by_place = {}
    for place, *recording, _ in results:
        by_place.setdefault(place, []).append(recording)
    expected = {
        place: jobs.placed(
            [
                reference.CompressedAdamW(x, "binary", epsilon=1e-3).under_compress()
                for x in first[0]
            ]
        )
        for place, (first, _) in by_place.items()
    }
    for taken, step in enumerate((0, 1, 3, 4)):
        every = [
            (one, [first[1][step][i], second[1][step][i]], first[3][i])
            for place, (first, second) in by_place.items()
            for i, one in enumerate(expected[place])
        ]
        for one, *_ in every:
            one.careful = taken < 2
            # The infinity has travelled too.
            one.steps, one.skipped = step, step - taken
        norm = np.linalg.norm([one.shown_norm(grads) for one, grads, counted in every if counted])
        assert norm > 0.1
        assert_close([norms[taken] for *_, norms, _ in results], [norm] * 8)
        for one, grads, _ in every:
            one.step_ranks(grads, 0.05, 0.1 / (norm + 1e-6))
    for place, replicas in by_place.items():
        assert_replicas([replica[2] for replica in replicas], [one.x for one in expected[place]])


@pytest.mark.parametrize("node_size", [2, 1], ids=["inside the nodes", "across them"])
def test_weights_tied_across_stages_stay_equal_under_split_param(eight_ranks, node_size):
    degrees = {"dp_degree": 2, "sharding_degree": 2, "pp_degree": 2}
    eight_ranks.run(test_sharding.join, degrees, node_size)
    results = eight_ranks.run(test_sharding.pipeline, False, True)
    assert_replicas([[tied] for _, _, tied, _ in results], [results[0][2]], 0)
    assert not np.allclose(results[0][2], 0.3 * randoms(1, [(6, 50)])[0])
    for stage in (0, 1):
        replicas = [weights for own, weights, *_ in results if own == stage]
        assert_replicas(replicas, replicas[0], 0)
