"""Jobs with experts, Muon, stages 2 and 3, and an overlapping pipeline, for several tests."""

import contextlib
import os
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.sharding import group_sharded_parallel
from sharded_jobs import FLAGS, flat

import paddle_ext
from benchmarks import fleet_on_cpu, muon_stand_in
from benchmarks.fleet_on_cpu import as_on_a_gpu, configure
from benchmarks.scripts.job import COMPRESS, job
from paddle_ext.distributed import compress, open_exchanges
from reference import randoms

STEPS = 12
SHARED, OF_EXPERTS = [(3,), (40, 50), (96, 128), (300,)], [(3, 64, 96), (48, 40), (70,)]


def join(node_size, **degrees):
    os.environ["PADDLE_LOCAL_RANK"] = str(dist.get_rank() % node_size)
    if "ep_degree" in degrees:
        fleet_on_cpu.shard_with_experts(degrees["ep_degree"])
    else:
        fleet_on_cpu.join(**degrees)


class Pull(paddle.nn.Layer):
    """Each rank pulls the weight towards its own, noisy copy of a target."""

    def __init__(self, shape, key, dtype):
        super().__init__()
        start, self._target = (x.astype("float32") for x in randoms(key, [shape, shape]))
        zeros = paddle.nn.initializer.Constant()
        self.weight = self.create_parameter(shape, dtype=dtype, default_initializer=zeros)
        self.weight.set_value(paddle.to_tensor(start / 8).astype(dtype))
        self._key, self.mask = key, np.ones(shape, "float32")

    def forward(self, loss, step):
        (noise,) = randoms((*self._key, step, dist.get_rank()), [self._target.shape])
        target = paddle.to_tensor(self._target + noise / 2, "float32")
        distance = (self.weight.astype("float32") - target) * paddle.to_tensor(self.mask)
        return loss + distance.square().sum() / 2


class Pulls(paddle.nn.Layer):
    """Under `ep_degree`, each rank of a group of experts has other ones."""

    def __init__(self, dtype="float32", scale=1):
        super().__init__()
        own = fleet_on_cpu.expert_group().rank if fleet_on_cpu.expert_group() else 0

        def pulls(shapes, *key):
            shapes = [(*shape[:-2], *(scale * size for size in shape[-2:])) for shape in shapes]
            return paddle.nn.LayerList(Pull(x, (*key, i), dtype) for i, x in enumerate(shapes))

        self.shared, self.experts = pulls(SHARED, 0), pulls(OF_EXPERTS, 1 + own)
        for param in self.experts.parameters():
            fleet_on_cpu.as_expert(param)

    def forward(self, step):
        loss = paddle.zeros([], "float32")
        loss.stop_gradient = False
        for layer in (*self.shared, *self.experts):
            loss = layer(loss, step)
        return loss


def make_optimizer(name, params, is_half=False):
    if name == "SGD":
        return paddle.optimizer.SGD(0.05, parameters=params)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    if name == "Muon":
        return muon_stand_in.Muon(0.01, params, clip)
    # Stock's has no half types on a CPU.
    make = (
        paddle_ext.optimizer.AdamW if is_half or name == "ours" else getattr(paddle.optimizer, name)
    )
    return make(0.01, parameters=params, grad_clip=clip, multi_precision=is_half)


class Trained(NamedTuple):
    # How far the shared weights and the experts have moved.
    shared: np.ndarray
    experts: np.ndarray
    stats: object


class Recipe(contextlib.ExitStack):
    def __init__(self, way, **options):
        super().__init__()
        self.way, self.options = way, options
        configure("sharding_configs", **dict.fromkeys(FLAGS, False), comm_buffer_size_MB=256)
        configure("pp_configs", sharding_comm_overlap=False)
        self.enter_context(as_on_a_gpu())
        self.enter_context(paddle.utils.unique_name.guard())

    def begin(self):
        self.enter_context(job(self.way, **self.options))

    def compress(self):
        if self.way == COMPRESS:
            self.enter_context(compress(self.model, self.optimizer, **self.options))

    @property
    def exchange(self):
        return open_exchanges()[-1]

    def step(self, step):
        self.model(step).backward()
        self.optimizer.step()
        self.optimizer.clear_grad()

    def run(self, steps):
        for step in steps:
            self.step(step)
        return self

    def weights(self):
        return [flat(layers.parameters()) for layers in (self.pulls.shared, self.pulls.experts)]

    def result(self):
        moves = (now - before for now, before in zip(self.weights(), self.start, strict=True))
        return Trained(*moves, self.exchange.stats if open_exchanges() else None)


class Stage1(Recipe):
    def __init__(self, way, name="AdamW", dtype="float32", scale=1, configs=(), **options):
        super().__init__(way, **options)
        configure("sharding_configs", **{"split_param": True, **dict(configs)})
        if name == "Muon":
            self.enter_context(muon_stand_in.installed())
        self.begin()
        self.model = self.pulls = Pulls(dtype, scale)
        self.start = self.weights()
        mix_precision_utils.MixPrecisionLayer(self.model, "bfloat16")
        inner = make_optimizer(name, self.model.parameters(), dtype != "float32")
        self.optimizer = fleet.distributed_optimizer(
            mix_precision_utils.MixPrecisionOptimizer(inner)
        )
        self.compress()


class Stage2Or3(Recipe):
    """Its steps have two micro-batches."""

    def __init__(
        self,
        way,
        level,
        name="AdamW",
        scale=1,
        has_main_grad=False,
        has_groups=False,
        weights=None,
        **options,
    ):
        super().__init__(way, **options)
        self.enter_context(fleet_on_cpu.stages_2_and_3_as_on_a_gpu())
        self.begin()
        self.pulls, topology = Pulls(scale=scale), fleet.get_hybrid_communicate_group()
        if weights:
            self.pulls.set_state_dict(weights)
        self.start = Recipe.weights(self)
        params = self.pulls.parameters()
        if has_groups:
            params = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.5}]
        optimizer = make_optimizer(name, params)
        if has_main_grad:
            mix_precision_utils.MixPrecisionLayer(self.pulls, "bfloat16")
            optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
        self.model, self.optimizer, _ = group_sharded_parallel(
            self.pulls,
            optimizer,
            level,
            group=topology.get_sharding_parallel_group(),
            dp_group=topology.get_data_parallel_group(),
            segment_size=1000,
            sync_comm=True,
        )
        self.compress()

    def step(self, step):
        self.model(1000 + step).backward()
        super().step(step)

    def weights(self):
        if hasattr(type(self.model), "get_all_parameters"):
            self.model.get_all_parameters()
        return super().weights()


class Pipeline(Recipe):
    """Its two stages share their outer weight, which stands where the other jobs have experts."""

    def __init__(self, way, split=True, overlap=False, scale=1, **options):
        super().__init__(way, **options)
        configure("sharding_configs", split_param=split)
        configure("pp_configs", sharding_comm_overlap=overlap)
        self.callback(configure, "pp_configs", sharding_comm_overlap=False)
        self.begin()
        self._topology, linear = fleet.get_hybrid_communicate_group(), paddle.nn.Linear
        self._width, inner = 64 * scale, 128 * scale

        def tied(forward=None):
            return SharedLayerDesc(
                "tied", linear, forward, "weight", self._width, inner, bias_attr=False
            )

        middle = [LayerDesc(linear, inner, inner) for _ in range(2)]
        layers = [tied(), *middle, tied(lambda layer, x: x @ layer.weight.t())]
        self._stages = PipelineLayer(
            layers, topology=self._topology.topology(), loss_fn=paddle.nn.MSELoss()
        )
        mix_precision_utils.MixPrecisionLayer(self._stages, "bfloat16")
        self.model = fleet.distributed_model(self._stages)
        self.start = self.weights()
        inner = paddle.optimizer.AdamW(1e-3, parameters=self.model.parameters())
        self.optimizer = fleet.distributed_optimizer(
            mix_precision_utils.MixPrecisionOptimizer(inner)
        )
        self.compress()

    def step(self, step):
        shard = self._topology.get_sharding_parallel_rank(), self._topology.get_data_parallel_rank()
        x = paddle.to_tensor(randoms((step, *shard), [(8, self._width)])[0], "float32")
        self.model.train_batch([x, x], self.optimizer)

    def weights(self):
        tied = self._stages.shared_layers["tied"].weight
        return [flat(p for p in self._stages.parameters() if p is not tied), flat([tied])]


def trained(recipe, way, options=()):
    with recipe(way, **dict(options)) as training:
        return training.run(range(STEPS)).result()


def assert_moved_alike(found, wanted):
    """Adam's first steps are short, as they have no correction."""
    for own, dense in zip(found[:2], wanted[:2], strict=True):
        assert 0.8 < own @ dense / (dense @ dense) < 1.1
        assert np.linalg.norm(own - dense) < 0.3 * np.linalg.norm(dense)
