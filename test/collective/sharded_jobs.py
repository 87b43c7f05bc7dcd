"""A job whose sharding group's traffic is compressed, for several tests."""

import contextlib
import io
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import test_sharding
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_ext
from benchmarks.fleet_on_cpu import as_on_a_gpu, configure
from benchmarks.scripts.job import COMPRESS, job
from paddle_ext.distributed import compress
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
        # Where these are 0, the weights get no gradient.
        self.masks = [np.ones(shape, "float32") for shape in SHAPES]

    def forward(self, step):
        self.digests.append(zlib.crc32(flat(p.detach() for p in self).tobytes()))
        noises = randoms((step, self.rank()), SHAPES)
        loss = 0
        for p, x, noise, mask in zip(self, randoms(51, SHAPES), noises, self.masks, strict=True):
            distance = p.astype("float32") - paddle.to_tensor(x + noise / 2, "float32")
            loss += (distance * paddle.to_tensor(mask)).square().sum() / 2
        return loss


def write(model, change):
    """`change` is given each parameter's number and its values in float32."""
    for i, param in enumerate(model.parameters()):
        values = change(i, param.astype("float32").numpy())
        param.set_value(paddle.to_tensor(values, "float32").astype(param.dtype))


def in_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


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
        is_half = "16" in dtype
        own = {"multi_precision": True} if is_half else {}
        if name != "SGD":
            own["grad_clip"] = paddle.nn.ClipGradByGlobalNorm(1.0)
        # Stock's has no half types on a CPU.
        package = paddle_ext if "ours" in flags or is_half else paddle
        self.inner = optimizer = getattr(package.optimizer, name)(
            0.01, parameters=model.parameters(), **own
        )
        # Without main_grad, split_param loses the gradients from the second step on.
        if is_half or "split_param" in flags:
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
