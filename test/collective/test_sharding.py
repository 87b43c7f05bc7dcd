"""Sharding stage 1 inside each node, and `dp_comm_overlap`."""

import contextlib
import math
import os

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import assert_replicas
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from test_compress_wrappers import adamw, no_dense_all_reduce, values
from test_wrappers import init_fleet, start_weights, tied_stages

import paddle_ext
import reference
from benchmarks import ranks as rank_pool
from benchmarks.fleet_on_cpu import as_on_a_gpu, configure
from flows import assign, batch, in_mode, snapshot, value
from paddle_ext._paddle.parts import cut
from paddle_ext.distributed import compress
from paddle_ext.distributed._hooks.run import Automatic
from reference import assert_close, randoms

# Fleet pads each to 128 elements, so the two shards meet at element 1728 of the third.
SHAPES = [(3,), (17, 31), (40, 50), (7, 256), (300,)]
STEPS = 4


@given(st.integers(0, 60), st.integers(1, 60), st.integers(0, 9))
def test_a_range_is_cut_into_whole_rows_and_less_than_a_row_on_each_side(begin, size, columns):
    parts = list(cut(begin, begin + size, columns))
    covered = [i for start, shape in parts for i in range(start, start + math.prod(shape))]
    assert covered == list(range(begin, begin + size))
    for start, shape in parts if columns else ():
        assert (
            shape[0] < columns if len(shape) == 1 else (start % columns, shape[1]) == (0, columns)
        )


def join(degrees, node_size=None):
    """By default, each sharding group is a node of its own."""
    size = node_size or degrees.get("sharding_degree", 1)
    os.environ["PADDLE_LOCAL_RANK"] = str(dist.get_rank() % size)
    init_fleet(**degrees)


class Linear(paddle.nn.ParameterList):
    """Its gradients are its inputs."""

    def __init__(self):
        super().__init__([paddle.create_parameter(shape, "float32") for shape in SHAPES])
        for param, x in zip(self, randoms(50, SHAPES), strict=True):
            assign(param, x.astype("float32"))

    def forward(self, step):
        grads = jobs.grads(step, dist.get_rank(), SHAPES)
        return sum(
            (p * paddle.to_tensor(g, "float32")).sum() for p, g in zip(self, grads, strict=True)
        )


def step_as_the_trainers_do(optimizer):
    params = optimizer._inner_opt._parameter_list
    optimizer._inner_opt.reduce_gradients(params, optimizer._hcg)
    if optimizer._dp_enable:
        fused_allreduce_gradients(params, optimizer._hcg)
    optimizer._step(params)


def sharded(split, when, through_step=False, make=adamw, resume_at=None, bad_step=None):
    """`when` says whether compress comes before Fleet's wrapper, after it, or not at all."""
    configure("sharding_configs", split_param=split)

    def build(stack, weights=None):
        # As in a new process, since stock finds its state by name.
        stack.enter_context(paddle.utils.unique_name.guard())
        model = Linear()
        for param, x in zip(model, weights, strict=True) if weights else ():
            assign(param, x.astype("float32"))
        mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
        inner = make(model.parameters())
        if when == "before":
            stack.enter_context(compress(model, inner))
        optimizer = fleet.distributed_optimizer(mix_precision_utils.MixPrecisionOptimizer(inner))
        if when in ("after", "bare"):
            stack.enter_context(compress(model, optimizer if when == "after" else inner))
        if when:
            stack.enter_context(no_dense_all_reduce())
        return model, optimizer

    with in_mode("dynamic"), as_on_a_gpu(), contextlib.ExitStack() as stack:
        model, optimizer = build(stack)
        for step in range(STEPS):
            if step == resume_at:
                state = snapshot(optimizer.state_dict())
                stack.close()
                model, optimizer = build(stack, values(model))
                optimizer.set_state_dict(dict(state))
                assert optimizer.state_dict().keys() == state.keys()
            for is_bad in [True, False] if step == bad_step else [False]:
                model(step).backward()
                if is_bad and dist.get_rank() == 3:
                    model[0].main_grad.fill_(np.inf)
                optimizer.step() if through_step else step_as_the_trainers_do(optimizer)
                optimizer.clear_grad()
        return values(model)


def expected_of_sharded(split):
    """AdamW on flat slices, each of which travels in parts of these shapes."""
    slices = [[shape] for shape in SHAPES]
    if split:
        slices[2:3] = [[(34, 50), (28,)], [(22,), (5, 50)]]
    shapes = [shape for one in slices for shape in one]
    parts = [reference.Exchange(shape, "binary", units=True).under_compress() for shape in shapes]
    sizes = [math.prod(shape) for one in slices for shape in one]
    slice_of_part = np.repeat(range(len(slices)), list(map(len, slices)))

    def flat(tensors):
        return np.concatenate([tensor.reshape(-1) for tensor in tensors])

    x, m, v = flat(randoms(50, SHAPES)), 0, 0
    for t in range(1, STEPS + 1):
        own = [flat(jobs.grads(t - 1, rank, SHAPES)) for rank in range(4)]
        means = [np.split((own[i] + own[i + 1]) / 2, np.cumsum(sizes)[:-1]) for i in (0, 2)]
        grads = [[mean[i].reshape(shape) for mean in means] for i, shape in enumerate(shapes)]
        for part in parts:
            part.careful = t <= 2
        true = np.square([part.shown_norm(g) for part, g in zip(parts, grads, strict=True)])
        decoded = [part.average(g) for part, g in zip(parts, grads, strict=True)]
        squares = [np.square(u).sum() for u in decoded]
        rho = np.bincount(slice_of_part, true) / np.bincount(slice_of_part, squares)
        rho = rho if t > 5 else np.ones_like(rho)
        u = flat(decoded) * min(1, 0.5 / true.sum() ** 0.5)
        m = 0.9 * m + 0.1 * u
        v = 0.999 * v + 0.001 * np.repeat(rho.clip(1 / 20, 1)[slice_of_part], sizes) * u**2
        x = x - 0.05 * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3) + 0.01 * x)
    tensors = np.split(x, np.cumsum(list(map(math.prod, SHAPES)))[:-1])
    return [tensor.reshape(shape) for tensor, shape in zip(tensors, SHAPES, strict=True)]


@pytest.fixture(scope="module")
def kept_two_by_two():
    with rank_pool.start(4) as pool:
        pool.run(join, {"dp_degree": 2, "sharding_degree": 2})
        yield pool


@pytest.fixture
def two_by_two(kept_two_by_two, on_backend):
    return on_backend(kept_two_by_two)


@pytest.mark.parametrize("split", [False, True])
def test_stage_1_compresses_between_the_replicas(two_by_two, split):
    results = two_by_two.run(sharded, split, "before")
    assert_replicas(results, expected_of_sharded(split))
    assert_replicas(two_by_two.run(sharded, split, "after", True), results[0], 0)
    assert_replicas(two_by_two.run(sharded, split, "after", False, adamw, None, 2), results[0], 0)
    if not split:
        assert_replicas(two_by_two.run(sharded, split, "bare"), results[0], 0)


class Make:
    def __init__(self, module, name):
        self.module, self.name = module, name

    def __call__(self, params):
        package = paddle_ext if self.module == "ours" else paddle
        return getattr(package.optimizer, self.name)(0.05, parameters=params)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "ASGD"])
def test_the_fused_optimizers_step_and_resume_under_split_param(two_by_two, name):
    expected = two_by_two.run(sharded, True, None, False, Make("stock", name))[0]
    assert_replicas(two_by_two.run(sharded, True, None, False, Make("ours", name), 2), expected)


def test_our_adamw_is_compressed_like_stocks_under_split_param(two_by_two):
    stock, ours = (
        two_by_two.run(sharded, True, "after", False, Make(module, "AdamW"), 2)
        for module in ("stock", "ours")
    )
    assert_replicas(ours, stock[0])


def refusals():
    with in_mode("dynamic"), as_on_a_gpu():
        model = Linear()
        configure("sharding_configs", split_param=True)
        fleet.distributed_optimizer(inner := adamw(model.parameters()))
        with pytest.raises(
            ValueError, match=r"pass what fleet\.distributed_optimizer has returned"
        ):
            compress(model, inner)
        configure("sharding_configs", split_param=False, tensor_fusion=True)
        with pytest.raises(NotImplementedError, match="tensor_fusion=False, or split_param=True"):
            compress(model, adamw(model.parameters()))
        configure("sharding_configs", tensor_fusion=False)


def test_sharding_that_cannot_be_compressed_names_the_option(two_by_two):
    two_by_two.run(refusals)


def pipeline(overlap=False, split=False, leave_out=0, explicit=True):
    topology = fleet.get_hybrid_communicate_group()
    configure("pp_configs", dp_comm_overlap=overlap)
    configure("sharding_configs", split_param=split)
    with in_mode("dynamic"), as_on_a_gpu():
        stages = tied_stages(topology, meta_parallel.LayerDesc(paddle.nn.Linear, 20, 50))
        start_weights(stages)
        assign(stages.shared_layers["tied"].weight, np.float32(0.3 * randoms(1, [(6, 50)])[0]))
        mix_precision_utils.MixPrecisionLayer(stages, "bfloat16")
        model = fleet.distributed_model(stages)
        assert bool(model._chunk_2_comm_buffers) == overlap
        params = model.parameters()
        inner = adamw(params[: len(params) - leave_out])
        optimizer = fleet.distributed_optimizer(mix_precision_utils.MixPrecisionOptimizer(inner))
        shard = topology.get_data_parallel_rank(), topology.get_sharding_parallel_rank()
        with (
            compress(model, optimizer) if explicit else contextlib.nullcontext() as exchange,
            contextlib.nullcontext() if leave_out else no_dense_all_reduce(),
        ):
            for step in range(STEPS):
                model.train_batch([paddle.to_tensor(x) for x in batch((step, *shard))], optimizer)
        assert not explicit or exchange.stats.steps == STEPS
        tied = value(stages.shared_layers["tied"].weight)
        return topology.get_stage_id(), values(model), tied, value(params[-1].main_grad)


def test_dp_comm_overlap_gives_the_same_bits_as_without(two_by_two):
    two_by_two.run(join, {"dp_degree": 2, "pp_degree": 2})
    plain, overlapped = two_by_two.run(pipeline), two_by_two.run(pipeline, True)
    for rank, (_, weights, tied, _) in enumerate(overlapped):
        assert_close([*weights, tied], [*plain[rank % 2][1], plain[0][2]], 0)
    with_others = two_by_two.run(pipeline, True, False, 1)
    assert np.any(with_others[0][-1])
    assert_close(with_others[0][-1], with_others[2][-1], 0)


def start_as_run_does():
    Automatic(None, print)


def test_run_finds_all_of_these_by_itself(two_by_two):
    """It lasts as long as the ranks do, so this test is the last."""
    two_by_two.run(join, {"dp_degree": 2, "pp_degree": 2})
    expected = two_by_two.run(pipeline)
    two_by_two.run(start_as_run_does)
    for overlap in (False, True):
        results = two_by_two.run(pipeline, overlap, False, 0, False)
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result[1], wanted[1], 0)
    two_by_two.run(join, {"dp_degree": 2, "sharding_degree": 2})
    for split in (False, True):
        assert_replicas(two_by_two.run(sharded, split, None), expected_of_sharded(split))
