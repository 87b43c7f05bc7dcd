"""Under `compress`, our kernels update a plain stock optimizer. Its own update is the reference."""

import functools
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.optimizer import Adam, AdamW, Momentum
from paddle.regularizer import L1Decay, L2Decay

from flows import in_mode, snapshot
from paddle_ext import _ops
from paddle_ext._paddle import stock_update
from paddle_ext.distributed import compress
from reference import assert_close, randoms

pytestmark = pytest.mark.gloo_only
SHAPES, STEPS = [(40, 50), (300,), (17, 31), (5,)], 9


def in_groups(params):
    own = {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.1, "weight_decay": 0.3, "learning_rate": 2.0}
    own["momentum"] = 0.5
    return [{"params": params[:2], **own}, {"params": params[2:]}]


def with_regularizers(params):
    params[0].regularizer, params[1].regularizer = L1Decay(0.1), L2Decay(0.2)
    params[2].optimize_attr["learning_rate"] = 0.5
    return params


# Each with the number of tensors that our kernel takes.
CASES = {
    "Adam": (lambda p: Adam(0.01, parameters=p, weight_decay=L2Decay(0.1), name="own"), 4),
    "AdamW": (lambda p: AdamW(0.01, parameters=p, apply_decay_param_fun=p[0].name.__eq__), 4),
    "AMSGrad": (lambda p: AdamW(0.01, beta2=0.5, parameters=p, amsgrad=True), 4),
    "Adam's groups": (lambda p: Adam(0.01, parameters=in_groups(p), weight_decay=0.1), 4),
    "AdamW's groups": (lambda p: AdamW(0.01, parameters=in_groups(p), weight_decay=0.1), 4),
    "Adam's regularizers": (lambda p: Adam(0.01, parameters=with_regularizers(p)), 3),
    "AdamW's regularizers": (lambda p: AdamW(0.01, parameters=with_regularizers(p)), 2),
    "a schedule and a clip": (
        lambda p: AdamW(
            paddle.optimizer.lr.ExponentialDecay(0.02, 0.7),
            parameters=p,
            grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1),
        ),
        4,
    ),
    "Momentum": (lambda p: Momentum(0.01, parameters=p, use_nesterov=True, weight_decay=0.1), 4),
    "Momentum's groups": (lambda p: Momentum(0.01, parameters=in_groups(p), weight_decay=0.1), 4),
    "Momentum's regularizers": (
        lambda p: Momentum(0.01, parameters=with_regularizers(p), weight_decay=0.1),
        3,
    ),
    "Momentum with L1 decay": (lambda p: Momentum(0.01, parameters=p, weight_decay=L1Decay(1)), 0),
    "Momentum that rescales": (lambda p: Momentum(0.01, parameters=p, rescale_grad=0.5), 0),
    "multi-tensor Momentum": (lambda p: Momentum(0.01, parameters=p, use_multi_tensor=True), 4),
    "multi-tensor Momentum's regularizers": (
        lambda p: Momentum(0.01, parameters=with_regularizers(p), use_multi_tensor=True),
        0,
    ),
    "a subclass": (lambda p: type("Own", (AdamW,), {})(0.01, parameters=p), 0),
}


def train(case, bits=None, prepare=None):
    """The weights and the state, and how many tensors our kernel has taken in a step."""
    op = "momentum_" if "Momentum" in case else "adam_"
    with in_mode("dynamic"), mock.patch.object(_ops, op, wraps=getattr(_ops, op)) as kernel:
        paddle.seed(0)
        params = [paddle.create_parameter(shape, "float32") for shape in SHAPES]
        optimizer = CASES[case][0](params)
        if prepare:
            prepare(optimizer)
        with compress(paddle.nn.ParameterList(params), optimizer, bits=bits):
            for step in range(STEPS):
                grads = map(paddle.to_tensor, randoms((step, dist.get_rank()), SHAPES, "float32"))
                sum(
                    (p * g.astype(p.dtype)).sum() for p, g in zip(params, grads, strict=True)
                ).backward()
                optimizer.step()
                optimizer.clear_grad()
                getattr(optimizer._learning_rate, "step", lambda: None)()
        state = snapshot(optimizer.state_dict())
        arrays = [x for _, x in sorted(state.items()) if isinstance(x, np.ndarray)]
        taken = sum(len(call.kwargs["param"]) for call in kernel.call_args_list)
        return [*(param.numpy() for param in params), *arrays], taken / STEPS


def train_as_stock(*arguments):
    with mock.patch.object(stock_update, "is_plain", lambda _: False):
        return train(*arguments)


@pytest.mark.parametrize(("case", "bits"), [*((case, 1) for case in CASES), ("Adam", 4)])
def test_the_weights_and_the_state_are_stocks(ranks, case, bits):
    found, taken = ranks(2).run(train, case, bits)[0]
    wanted, _ = ranks(2).run(train_as_stock, case, bits)[0]
    assert taken == CASES[case][1]
    assert len(found) >= (2 if "Momentum" in case else 5) * len(SHAPES)
    assert_close(found, wanted)


def patch_the_object(optimizer):
    stock = optimizer._append_optimize_op
    optimizer._append_optimize_op = functools.wraps(stock)(lambda *arguments: stock(*arguments))


def step_on_zeros(optimizer):
    sum(0 * param.sum() for param in optimizer._parameter_list).backward()
    optimizer.step()


def train_with_a_patched_op():
    stock = paddle._C_ops.adamw_
    with mock.patch.object(paddle._C_ops, "adamw_", lambda *arguments: stock(*arguments)):
        return train("AdamW")


def test_a_patched_optimizer_and_a_dense_exchange_keep_stocks_update(ranks):
    for arguments in [
        (train, "AdamW", 1, patch_the_object),
        (train_with_a_patched_op,),
        (train, "AdamW", 32),
        # Stock has listed the parameters by then.
        (train, "multi-tensor Momentum", 1, step_on_zeros),
    ]:
        assert ranks(2).run(*arguments)[0][1] == 0
