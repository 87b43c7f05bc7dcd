"""Our optimizers in static programs that use Paddle's Fleet, or its pruning."""

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.incubate import asp

from flows import OPTIMIZERS, Training, batch, in_mode, value
from paddle_ext.optimizer import BinaryAdamW, BinarySGD


def trains_after_fleet_init():
    results = {}
    with in_mode("pir"):
        fleet.init(is_collective=True)
    for name, (make, _) in OPTIMIZERS.items():
        with in_mode("pir"):
            training = Training(lambda params, make=make: make(0.01, parameters=params))
            results[name] = training.run((step, dist.get_rank()) for step in range(3))
    fleet.fleet._user_defined_strategy.sharding = True
    with in_mode("pir"), pytest.raises(NotImplementedError, match="sharding=True in a static"):
        Training(lambda params: BinarySGD(parameters=params))
    return results


def test_every_optimizer_trains_after_fleet_has_started_in_static_mode(new_ranks):
    (pool := new_ranks(2)).run(jobs.join)
    first, second = pool.run(trains_after_fleet_init)
    for name in OPTIMIZERS:
        is_averaged = "ary" in name or "sharded" in name
        assert np.array_equal(first[name][0], second[name][0]) == is_averaged


@pytest.mark.parametrize("make", [BinarySGD, BinaryAdamW])
def test_paddles_pruning_masks_a_programs_weights_again_after_each_update(make):
    """It works only in the legacy IR."""
    with in_mode("legacy"):
        model = paddle.nn.Sequential(paddle.nn.Linear(6, 32), paddle.nn.Linear(32, 32))
        x = paddle.static.data("x", [8, 6])
        asp.decorate(make(0.05)).minimize((model(x) * model(x)).mean())
        (executor := paddle.static.Executor()).run(paddle.static.default_startup_program())
        asp.prune_model(paddle.static.default_main_program())
        before = value(model[1].weight)
        for step in range(5):
            executor.run(feed={"x": batch(step)[0]})
        after = value(model[1].weight)
    assert np.mean(before == 0) == 0.5
    np.testing.assert_array_equal(after == 0, before == 0)
    assert not np.allclose(after, before)
