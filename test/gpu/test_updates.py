"""ASGD, Adam and Momentum, against references in NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest

import reference
from reference import assert_close, randoms

SHAPES = [(3,), (17, 31), (0,), (1,), (2, 256), (3400,), (0,)]
# The parameter's type, the gradient's, whether there is a master weight, and the misalignment.
TYPES = [
    ("float32", "float32", False, 0),
    ("float32", "float32", False, 1),
    ("float64", "float64", False, 0),
    ("float64", "float64", False, 1),
    ("float16", "float16", True, 2),
    ("bfloat16", "float32", True, 0),
    ("float16", "float16", False, 0),
    ("bfloat16", "bfloat16", False, 3),
]
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 3e-3, "bfloat16": 3e-2}


class Model:
    def __init__(self, device, types=TYPES[0], shapes=SHAPES):
        self.dtype, self.grad_dtype, self.master, device.skew = types
        self.device, self.shapes = device, shapes
        self.math = "float64" if self.dtype == "float64" else "float32"
        self.start = randoms(50, shapes, self.dtype)
        self.tensors = [
            {"weights": device.weights(x, self.dtype, self.master), "numel": x.size}
            for x in self.start
        ]

    def step(self, op, seed, **options):
        grads = randoms(seed, self.shapes, self.grad_dtype)
        tensors = [
            t | {"grad": self.device.put(g, self.grad_dtype)}
            for t, g in zip(self.tensors, grads, strict=True)
        ]
        rate = self.device.put([0.2], self.math)
        self.device.run(
            op, tensors, self.math == "float64", learning_rate=rate, lr_scale=0.5, **options
        )
        return grads

    def check(self, expected, tolerance=0):
        exact, params = (
            [self.device.get(t["weights"][name]) for t in self.tensors]
            for name in ("exact", "param")
        )
        tolerance = tolerance or TOLERANCE["float32" if self.master else self.dtype]
        assert_close(exact, [one.x for one in expected], tolerance)
        assert_close(params, [reference.rounded(x, self.dtype) for x in exact], 0)

    def with_asgd(self, history=None, filled=False):
        zeros = self.device.zeros
        for t in self.tensors:
            n = t["numel"]
            t |= {"d": zeros(n, self.math), "y": zeros(3 * n, history or self.math), "batch_num": 3}
            t |= {"m": zeros(1, "int64"), "filled": zeros(4, "int32") if filled else None}
            t["y_scale"] = zeros(3 * -(-n // 256)) if history == "int8" else None
        return self

    def with_adam(self, amsgrad=False):
        for t in self.tensors:
            t |= {
                name: self.device.zeros(t["numel"], self.math)
                for name in ("moment1", "moment2", "moment2_max")[: 2 + amsgrad]
            }
            t |= {f"beta{i}_pow": self.device.put([b], self.math) for i, b in ((1, 0.9), (2, 0.5))}
        return self


def follow(expected, grads, **options):
    for one, grad in zip(expected, grads, strict=True):
        one.step(grad, 0.1, **options)


BETAS = {"beta1": 0.9, "beta2": 0.5, "epsilon": 1e-8}


@pytest.mark.parametrize("types", TYPES, ids=str)
def test_asgd(device, types):
    model = Model(device, types).with_asgd()
    expected = [reference.Sag(x, 3, 0.1) for x in model.start]
    for step in range(7):
        follow(expected, model.step("asgd", step, weight_decay=0.1))
    model.check(expected)
    assert {device.get(t["m"]).item() for t in model.tensors} == {7}


@pytest.mark.parametrize(
    ("history", "store"), [("bfloat16", reference.to_bfloat16), ("int8", reference.to_int8)]
)
def test_asgd_with_a_narrow_history_and_batch_indices(device, history, store):
    model = Model(device).with_asgd(history, filled=True)
    expected = [reference.Sag(x, 3, store=store) for x in model.start]
    for step, index in enumerate([2, 2, 0, 3, 2, -1, 1, 0]):
        grads = model.step("asgd", step, batch_index=device.put([index], "int64"))
        if 0 <= index < 3:
            follow(expected, grads, slot=index)
    model.check(expected, 1e-3)
    assert np.mean(np.abs(device.get(model.tensors[5]["weights"]["param"]) - expected[5].x)) < 1e-6


def test_a_nan_in_asgds_sum_washes_out_within_a_round(device):
    model = Model(device).with_asgd()
    model.tensors[5]["d"] = device.put(np.full(3400, np.nan))
    history = [model.step("asgd", step)[5] for step in range(3)]
    assert_close([device.get(model.tensors[5]["d"])], [sum(history)])


@pytest.mark.parametrize("types", TYPES, ids=str)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam(device, types, amsgrad):
    model = Model(device, types).with_adam(amsgrad)
    rule, decay = (
        (reference.Adam, "gradient_decay") if amsgrad else (reference.AdamW, "weight_decay")
    )
    # The epsilon keeps a gradient that its decay nearly cancels from magnifying half rounding.
    betas = BETAS | {"epsilon": 0.1}
    expected = [rule(x, weight_decay=0.1, amsgrad=amsgrad, **betas) for x in model.start]
    for step in range(5):
        follow(expected, model.step("adam", step, **betas, **{decay: 0.1}))
    model.check(expected)


@pytest.mark.parametrize("types", TYPES, ids=str)
def test_momentum(device, types):
    model = Model(device, types)
    for t in model.tensors:
        t["velocity"] = device.zeros(t["numel"], model.math)
    rule = {"mu": 0.9, "weight_decay": 0.1, "rescale_grad": 1, "use_nesterov": True}
    expected = [SimpleNamespace(x=x, velocity=0) for x in model.start]
    for step in range(3):
        for one, grad in zip(expected, model.step("plain_momentum", step, rule=rule), strict=True):
            decayed = grad + 0.1 * one.x
            one.velocity = 0.9 * one.velocity + decayed
            one.x = one.x - 0.1 * (decayed + 0.9 * one.velocity)
    model.check(expected)


@pytest.mark.parametrize("types", [one for one in TYPES if one[2]], ids=str)
def test_a_master_that_no_longer_rounds_to_its_weight_starts_from_the_weight(device, types):
    model = Model(device, types).with_adam()
    expected = []
    for tensor, x in zip(model.tensors, model.start, strict=True):
        is_stale, close = np.arange(x.size).reshape(x.shape) % 3 == 0, x * (1 + 2**-14)
        tensor["weights"]["exact"] = device.put(np.where(is_stale, x + 1, close))
        expected.append(reference.Adam(np.where(is_stale, x, close), **BETAS))
    follow(expected, model.step("adam", 0, **BETAS))
    model.check(expected, 1e-6)


def test_thousands_of_tensors(device):
    model = Model(device, shapes=[(i % 7 * 50,) for i in range(2101)]).with_adam()
    expected = [reference.Adam(x, **BETAS) for x in model.start]
    for step in range(2):
        follow(expected, model.step("adam", step, **BETAS))
    model.check(expected)
    assert {device.get(t["beta2_pow"]).item() for t in model.tensors} == {0.125}


@pytest.mark.parametrize("op", ["asgd", "adam"])
def test_a_skipped_step_changes_nothing(device, op):
    model = getattr(Model(device), f"with_{op}")()
    expected = [
        reference.Adam(x, **BETAS) if op == "adam" else reference.Sag(x, 3) for x in model.start
    ]
    for step, skip in enumerate([False, True, False]):
        grads = model.step(
            op, step, skip_update=device.put([skip], "bool"), **(BETAS if op == "adam" else {})
        )
        follow(expected, [None] * len(grads) if skip else grads)
    model.check(expected)
