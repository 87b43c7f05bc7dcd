"""The contrastive loss in one process. test/collective/ has it on several ranks."""

import ctypes

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from flows import in_mode, needs_paddle_3
from paddle_ext import _ops
from paddle_ext.nn import ContrastiveLoss, _strip, contrastive_loss
from reference import assert_near, clip_loss, pairs
from towers import Towers, loss_and_gradients, tower_inputs, tower_reference


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    count=st.integers(1, 150),
    width=st.integers(2, 40),
    side=st.sampled_from([16, 37, 2048]),
    scale=st.sampled_from([0.0, 1.0, 14.3]),
    dtype=st.sampled_from(["float32", "float64"]),
)
def test_any_batch_in_any_tiles_equals_the_whole_matrix(count, width, side, scale, dtype):
    features = pairs(count, count, width, dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_strip, "_CPU_TILE", side)
        found = loss_and_gradients(*features, scale, dtype)
    assert_near(found, clip_loss(*features, scale), 1e-5 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("noise", [0.5, 3.0, 100.0])
def test_a_scale_of_100_is_stable_in_every_type(dtype, noise):
    features = pairs(0, 300, 64, dtype, noise)
    found, wanted = loss_and_gradients(*features, 100.0, dtype), clip_loss(*features, 100.0)
    assert_near(found[::3], wanted[::3])
    # The gradients are rounded to the features' type, whose smallest step is 6e-8 in float16.
    tolerance = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}[dtype]
    assert_near(found[1:3], [reference.rounded(x, dtype) for x in wanted[1:3]], tolerance)


def test_a_tiny_loss_keeps_its_relative_precision():
    features = paddle.eye(4)
    assert contrastive_loss(features, features, 40.0).item() == pytest.approx(
        3 * np.exp(-40), rel=1e-5, abs=0
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("tower", [0, 1])
def test_a_feature_that_is_not_finite_shows_in_the_loss_and_gradients(bad, tower):
    features = pairs(0, 40, 8)
    features[tower][33, 2] = bad
    assert not any(np.isfinite(x).all() for x in loss_and_gradients(*features, 10.0))


@pytest.mark.parametrize("wanted", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 1)])
def test_frozen_inputs_leave_the_other_gradients_alone(wanted):
    arrays = *pairs(0, 20, 8), 5.0
    inputs = [
        paddle.to_tensor(x, "float32", stop_gradient=not w)
        for x, w in zip(arrays, wanted, strict=True)
    ]
    (8 * contrastive_loss(*inputs)).backward()
    for x, array, slope in zip(inputs, arrays, clip_loss(*arrays)[1:], strict=True):
        np.testing.assert_array_equal(x.numpy(), array)
        assert x.grad is None if x.stop_gradient else np.allclose(x.grad, 8 * slope, 0, 1e-5)


def test_views_and_one_tensor_as_both_towers():
    x, _ = pairs(0, 20, 8)
    stored = paddle.to_tensor(x.T.copy(), "float32", stop_gradient=False)
    contrastive_loss(stored.T, stored.T, 3).backward()
    assert_near([stored.grad.numpy().T], [sum(clip_loss(x, x, 3)[1:3])])


def test_no_product_is_larger_than_a_tile_and_evaluating_makes_each_once(monkeypatch):
    shapes, matmul = [], paddle.matmul
    monkeypatch.setattr(_strip, "_CPU_TILE", 32)
    monkeypatch.setattr(
        paddle, "matmul", lambda *a, **k: shapes.append((x := matmul(*a, **k)).shape) or x
    )
    loss_and_gradients(*pairs(0, 96, 8), 10.0)
    assert np.max(shapes) == 32
    assert len(shapes) == 4 * 9 - 1
    with paddle.no_grad():
        contrastive_loss(*[paddle.to_tensor(np.ones([96, 8]), stop_gradient=False)] * 2, 1.0)
    assert len(shapes) == 5 * 9 - 1


def input_specs():
    return [paddle.static.InputSpec([None, 6]) for _ in range(2)]


@pytest.mark.parametrize("full_graph", [True, pytest.param(False, marks=needs_paddle_3)])
def test_it_trains_inside_a_to_static_model(full_graph):
    spec = input_specs() if full_graph else None
    model = paddle.jit.to_static(Towers(), spec, full_graph=full_graph)
    optimizer = paddle.optimizer.SGD(0.5, model.parameters())
    for step, count in enumerate((9, 9, 14)):
        inputs = tower_inputs(step, count)
        wanted = tower_reference([p.numpy() for p in model.parameters()], *inputs)
        (loss := model(*map(paddle.to_tensor, inputs))).backward()
        assert_near([loss.item(), *(p.grad.numpy() for p in model.parameters())], wanted)
        optimizer.step()
        optimizer.clear_grad()


def test_two_losses_of_a_to_static_function_stay_apart():
    def both(image, text):
        return contrastive_loss(image, text, 2.0) - 3 * contrastive_loss(text, text, 7.0)

    x, y = pairs(0, 11, 8)
    image, text = (paddle.to_tensor(a, "float32", stop_gradient=False) for a in (x, y))
    (loss := paddle.jit.to_static(both, full_graph=True)(image, text)).backward()
    first, second = clip_loss(x, y, 2), clip_loss(y, y, 7)
    wanted = first[0] - 3 * second[0], first[1], first[2] - 3 * (second[1] + second[2])
    assert_near([loss.item(), image.grad.numpy(), text.grad.numpy()], wanted)


@needs_paddle_3
def test_a_saved_model_computes_the_loss(tmp_path):
    model, inputs = Towers(wire_dtype="float16"), tower_inputs(0, 9)
    paddle.jit.save(model, str(tmp_path / "m"), input_specs())
    loss = paddle.jit.load(str(tmp_path / "m"))(*map(paddle.to_tensor, inputs))
    wanted = tower_reference([p.numpy() for p in model.parameters()], *inputs)
    assert_near([loss.item()], wanted[:1])


def test_two_losses_in_a_program_and_an_error_while_it_runs():
    with in_mode("pir"):
        image, text = (paddle.static.data(name, [None, 8]) for name in ("image", "text"))
        image.stop_gradient = False
        loss = contrastive_loss(image, text, 2.0) + contrastive_loss(image, text, 7.0)
        fetched, executor = [loss, *paddle.static.gradients(loss, image)], paddle.static.Executor()
        x, y = (a.astype("float32") for a in pairs(0, 11, 8))
        wanted = [a + b for a, b in zip(clip_loss(x, y, 2), clip_loss(x, y, 7), strict=True)]
        assert_near(executor.run(feed={"image": x, "text": y}, fetch_list=fetched), wanted[:2])
        with pytest.raises(ValueError, match=r"have \[11, 8\] and \[4, 8\]"):
            executor.run(feed={"image": x, "text": y[:4]}, fetch_list=fetched)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"image_features": np.ones([3, 4])}, TypeError, "image_features must be a tensor"),
        ({"text_features": paddle.ones([3, 5])}, ValueError, r"\[3, 4\] and \[3, 5\]"),
        ({"text_features": paddle.ones([3, 4], "int64")}, ValueError, "text_features .* int64"),
        (dict.fromkeys(["image_features", "text_features"], paddle.ones([0, 4])), ValueError, "no"),
        ({"logit_scale": paddle.ones([2])}, ValueError, r"logit_scale .* \[2\]"),
        ({"logit_scale": np.nan}, ValueError, "logit_scale .* nan"),
        ({"logit_scale": "100"}, TypeError, "logit_scale .* '100'"),
        ({"wire_dtype": "int8"}, ValueError, "wire_dtype .* 'int8'"),
        ({"wire_dtype": "fp16"}, ValueError, "wire_dtype .* 'fp16'"),
        ({"gather": "no"}, TypeError, "gather .* 'no'"),
        ({"group": [0]}, TypeError, r"group .* \[0\]"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = {"image_features": paddle.ones([3, 4]), "text_features": paddle.ones([3, 4])}
    with pytest.raises(error, match=message):
        contrastive_loss(**good | {"logit_scale": 1.0} | change)


def test_the_layer_checks_its_options_at_once():
    ContrastiveLoss(wire_dtype=paddle.bfloat16)
    with pytest.raises(ValueError, match="wire_dtype"):
        ContrastiveLoss(wire_dtype=paddle.int32)


def test_a_wide_tile_folds_to_its_log_sum_exps():
    (values,) = reference.randoms(0, [(70, 1301)])
    values = reference.rounded(30 * values, "float32")
    totals = {
        name: paddle.full([size], -np.inf, "float64")
        for name, size in (("row_totals", 70), ("column_totals", 1301))
    }
    _ops.fold_tile_(logits=paddle.to_tensor(values, "float32"), diagonal=1250, **totals)
    for axis, found in zip((1, 0), totals.values(), strict=True):
        wanted = np.logaddexp.reduce(reference.negatives(values, 1250), axis)
        np.testing.assert_allclose(found.numpy(), wanted, 0, 1e-6)
    with pytest.raises(ValueError, match="column_totals must hold 5 elements"):
        _ops.fold_tile_(logits=paddle.ones([70, 5]), diagonal=0, **totals)


def test_repeated_calls_leak_no_memory(dynamic):
    class Heap(ctypes.Structure):
        _fields_ = [
            ("before", ctypes.c_size_t * 7),
            ("in_use", ctypes.c_size_t),
            ("after", ctypes.c_size_t * 2),
        ]

    heap = ctypes.CDLL(None).mallinfo2
    heap.restype, sizes = Heap, []
    image = paddle.randn([4, 8])
    image.stop_gradient = False
    for _ in range(3):
        for _ in range(400):
            contrastive_loss(image, image, 2.0).backward()
        sizes.append(heap().in_use)
    assert min(np.diff(sizes)) < 400 * 32
