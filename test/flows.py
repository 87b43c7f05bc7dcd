"""Training flows that run alike in dynamic mode, PIR and the legacy IR."""

import contextlib
import functools

import numpy as np
import paddle
import pytest
from paddle.base import unique_name

import reference
from paddle_ext._paddle.versions import HAS_PIR
from paddle_ext.optimizer import ASGD, Adam, AdamW, BinaryAdamW, BinarySGD, TernaryAdamW, TernarySGD
from reference import randoms, stored

MODES = ["dynamic", "pir", "legacy"] if HAS_PIR else ["dynamic", "legacy"]
needs_paddle_3 = pytest.mark.skipif(not HAS_PIR, reason="Paddle 2.6 itself can't do this")

# Each optimizer, and its reference for one parameter.
OPTIMIZERS = {
    "asgd": (functools.partial(ASGD, batch_num=3), functools.partial(reference.Sag, batch_num=3)),
    "binary": (BinarySGD, functools.partial(reference.CompressedMomentum, codec="binary")),
    "ternary": (TernarySGD, functools.partial(reference.CompressedMomentum, codec="ternary")),
    "adam": (functools.partial(Adam, beta2=0.99), functools.partial(reference.Adam, beta2=0.99)),
}
# Those whose weight decay joins the gradient.
COUPLED = list(OPTIMIZERS)
OPTIMIZERS["adamw"] = (
    functools.partial(AdamW, beta2=0.99),
    functools.partial(reference.AdamW, beta2=0.99),
)
# With a small epsilon the first direction is all ±1, which rotates to exact zeros: toss-ups.
OPTIMIZERS |= {
    f"{codec}_adamw": (
        functools.partial(make, epsilon=0.3),
        functools.partial(reference.CompressedAdamW, codec=codec, epsilon=0.3),
    )
    for codec, make in (("binary", BinaryAdamW), ("ternary", TernaryAdamW))
}
OPTIMIZERS["sharded_adamw"] = tuple(
    functools.partial(make, shard_moments=True) for make in OPTIMIZERS["binary_adamw"]
)


@contextlib.contextmanager
def in_mode(mode):
    """Fresh names, and in the static modes fresh programs and a fresh scope."""
    if mode not in MODES:
        pytest.skip("this Paddle has no PIR")
    with contextlib.ExitStack() as stack:
        if mode != "dynamic":
            paddle.enable_static()
            stack.callback(paddle.disable_static)
            if mode == "legacy" and HAS_PIR:
                stack.enter_context(paddle.pir_utils.OldIrGuard())
            programs = paddle.static.Program(), paddle.static.Program()
            stack.enter_context(paddle.static.program_guard(*programs))
            stack.enter_context(paddle.static.scope_guard(paddle.static.Scope()))
        stack.enter_context(unique_name.guard())
        yield


def value(tensor):
    if not isinstance(tensor, np.ndarray | paddle.Tensor):
        tensor = paddle.static.global_scope().find_var(tensor.name).get_tensor()
    array = np.array(tensor)
    if array.dtype == np.uint16:
        array = np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


def assign(param, array):
    if isinstance(param, paddle.Tensor):
        param.get_tensor().set(array, paddle.CPUPlace())
    else:
        paddle.static.global_scope().find_var(param.name).get_tensor().set(array, paddle.CPUPlace())


def snapshot(state_dict):
    return {
        key: snapshot(item) if isinstance(item, dict) else np.array(item)
        for key, item in state_dict.items()
    }


class Replay:
    """Feeds recorded gradients to an optimizer, in the current mode."""

    def __init__(self, make_optimizer, start, dtype="float32", grad_dtype=None, feeds=None):
        self.grad_dtype = grad_dtype or dtype
        zeros = paddle.nn.initializer.Constant()
        self.params = [
            paddle.create_parameter(list(x.shape), dtype, default_initializer=zeros) for x in start
        ]
        if paddle.in_dynamic_mode():
            self._assign(start, dtype)
        self.optimizer = make_optimizer(self.params)
        if paddle.in_dynamic_mode():
            return
        fed = [paddle.static.data(f"g{i}", x.shape, self.grad_dtype) for i, x in enumerate(start)]
        if feeds:
            feeds(self.optimizer)
        self.optimizer.apply_gradients(list(zip(self.params, fed, strict=True)))
        self.executor = paddle.static.Executor()
        self.executor.run(paddle.static.default_startup_program())
        self._assign(start, dtype)
        for param, x in zip(self.params, start, strict=True):
            if param.name in self.optimizer._master_weights:
                assign(self.optimizer._master_weights[param.name], stored(x, "float32"))

    def _assign(self, start, dtype):
        for param, x in zip(self.params, start, strict=True):
            if x.size:
                assign(param, stored(x, dtype))

    def step(self, grads, **feed):
        grads = [None if g is None else stored(g, self.grad_dtype) for g in grads]
        if not paddle.in_dynamic_mode():
            self.executor.run(feed={f"g{i}": g for i, g in enumerate(grads)} | feed)
            return
        for param, grad in zip(self.params, grads, strict=True):
            param.main_grad = None if grad is None else paddle.to_tensor(grad)
        self.optimizer.step()

    def values(self):
        return [value(param) for param in self.params]


def mlp():
    return paddle.nn.Sequential(paddle.nn.Linear(6, 50), paddle.nn.ReLU(), paddle.nn.Linear(50, 3))


def batch(seed):
    x = np.random.default_rng(seed).normal(size=(8, 6)).astype("float32")
    return x, x[:, :3].argmax(axis=1)[:, None]


class Training:
    """Trains a whole model through `minimize`, in the current mode."""

    def __init__(self, make_optimizer, make_model=mlp, make_batch=batch):
        self.model, self.make_batch = make_model(), make_batch
        self.params = self.model.parameters()
        self.start = [0.3 * x for x in randoms(99, [p.shape for p in self.params])]
        self.optimizer = make_optimizer(self.params)
        if not paddle.in_dynamic_mode():
            fed = [
                paddle.static.data(n, a.shape, a.dtype)
                for n, a in zip("xy", make_batch(0), strict=True)
            ]
            self.loss = paddle.nn.functional.cross_entropy(self.model(fed[0]), fed[1])
            self.ops, self.pairs = self.optimizer.minimize(self.loss)
            self.executor = paddle.static.Executor()
            self.executor.run(paddle.static.default_startup_program())
        self.load(self.start)

    def load(self, values):
        for param, x in zip(self.params, values, strict=True):
            assign(param, x.astype("float32"))

    def step(self, seed, fetch_grads=True):
        """Returns the gradients."""
        x, y = self.make_batch(seed)
        if not paddle.in_dynamic_mode():
            grads = {param.name: grad for param, grad in self.pairs}
            fetch = [grads[param.name] for param in self.params] if fetch_grads else [self.loss]
            return self.executor.run(feed={"x": x, "y": y}, fetch_list=fetch)
        loss = paddle.nn.functional.cross_entropy(
            self.model(paddle.to_tensor(x)), paddle.to_tensor(y)
        )
        loss.backward()
        grads = [param.grad.numpy() for param in self.params if fetch_grads]
        self.optimizer.minimize(loss)
        self.optimizer.clear_grad()
        return grads

    def run(self, seeds):
        for seed in seeds:
            self.step(seed, fetch_grads=False)
        return self.values()

    def values(self):
        return [value(param) for param in self.params]
