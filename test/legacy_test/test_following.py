"""The parts that follow a script: zeros, fingerprints, the level, the echo, the leak, the trial."""

from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_ext import _ops
from paddle_ext.distributed._core import masks, sketch, trial
from paddle_ext.distributed._core.fallback import Echo, Leak, Level
from paddle_ext.distributed._core.masks import words_of
from reference import randoms, stored

DTYPES = ["float32", "float64", "float16", "bfloat16"]


def tensor(array, dtype):
    return paddle.to_tensor(stored(array, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("numel", [1, 255, 70_001])
def test_only_marked_elements_are_kept(dynamic, numel, dtype):
    x, *draws = randoms(0, [(numel,)] * 3, dtype)
    kept, seen = tensor(x, dtype), np.zeros(numel, bool)
    marks = [paddle.zeros([words_of(numel)], "int32")]
    for draw in draws:
        counts, grad = paddle.zeros([1, 2], "int64"), x * (draw > 0.5)
        _ops.mark_nonzero_(x=[tensor(grad, dtype)], marks=marks, counts=counts)
        added, seen = np.sum(~seen & (grad != 0)), seen | (grad != 0)
        assert counts.tolist() == [[added, np.sum(~seen)]]
    _ops.keep_marked_(x=[kept], marks=marks)
    np.testing.assert_array_equal(kept.astype("float64"), x * seen)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sketching_can_mark_in_the_same_pass(dynamic, dtype):
    grads = [tensor(x * (x > 0), dtype) for x in randoms(0, [(70_001,), (300,), (5,)], dtype)]
    apart = list(map(masks.of_nonzero, grads))
    marks = [paddle.zeros_like(apart[0]), paddle.zeros([0], "int32"), paddle.zeros_like(apart[2])]
    table = sketch.table(grads, marks=marks, counts=(counts := paddle.zeros([3, 2], "int64")))
    np.testing.assert_array_equal(table, sketch.table(grads))
    for i in (0, 2):
        np.testing.assert_array_equal(marks[i], apart[i])
    found = masks.add_nonzero(grads, list(map(paddle.zeros_like, apart))).array
    np.testing.assert_array_equal(counts, found * [[1], [0], [1]])


@pytest.mark.parametrize("dtype", DTYPES)
def test_decoding_can_mask_and_sketch_in_the_same_pass(dynamic, dtype):
    values, numels = randoms(0, [(70_001,), (300,)], dtype), [70_001, 300]
    marks = [masks.of_nonzero(tensor(values[0] > 0, "float32")), paddle.zeros([0], "int32")]
    packets = paddle.zeros([1, 276, 34], "int32").astype("uint8")

    def common():
        steps = [paddle.zeros([1], "int64") for _ in values]
        return {"packets": packets, "step": steps, "first_slot": [0, 274], "bits": 1}

    def decoded(**given):
        grads = [tensor(0 * x, dtype) for x in values]
        _ops.decode_(grad=grads, numel=numels, first_shard=0, world_size=1, **common(), **given)
        return grads

    _ops.encode_(grad=[tensor(x, dtype) for x in values], **common())
    _ops.keep_marked_(x=(wanted := decoded())[:1], marks=marks[:1])
    sums, norms, room = paddle.zeros([2, 64]), paddle.zeros([2]), paddle.zeros([400], "float64")
    found = decoded(marks=marks, sums=sums, decoded_norm=norms, workspace=room, index=[1, 0])
    for one, other, norm in zip(found, wanted, norms.tolist()[::-1], strict=True):
        np.testing.assert_array_equal(one, other)
        assert norm == pytest.approx(np.linalg.norm(other.astype("float64")), 1e-3)
    np.testing.assert_array_equal(sums, sketch.table(wanted[::-1]))


def test_marks_of_another_size_are_refused(dynamic):
    with pytest.raises(ValueError, match=r"marks\[0\] must hold 16 elements"):
        _ops.keep_marked_(x=[paddle.ones([300])], marks=[paddle.zeros([8], "int32")])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fingerprint_tells_a_multiple_from_an_edit(dynamic, dtype):
    x, other = randoms(0, [(100, 200)] * 2, dtype)
    changed = [x, x / 3, -x, 0 * x, x + 0.03 * other, x.clip(-2, 2), x * (np.arange(200) != 7)]
    before = sketch.table([original := tensor(x, dtype)] * len(changed))
    found = sketch.multiples(
        before, [tensor(one, dtype) for one in changed], [original.dtype] * len(changed)
    )
    np.testing.assert_allclose(found.numpy(), [1, 1 / 3, -1, 0, np.nan, np.nan, np.nan], 2e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_level_lets_a_heavy_tail_pass_but_no_spike_or_fall(seed):
    norms = np.exp(0.6 * np.random.default_rng(seed).standard_normal(1000) - np.arange(1000) / 300)
    norms[[300, 301, 700]] *= 100, 1e6, 1e-3
    level = Level()
    unusual = [step for step, norm in enumerate(norms) if level.is_unusual(norm)]
    assert [step for step in unusual if step > 10] == [300, 301, 700]


@pytest.mark.parametrize(("echo", "momentum", "is_found"), [(0, 0, 0), (0, 0.9, 0), (0.2, 0.9, 1)])
def test_an_echo_is_found_and_chance_is_not(echo, momentum, is_found):
    detector, highest = Echo(), 0
    for true, noise in np.random.default_rng(0).standard_normal((2000, 2, 32)):
        detector.add(true, true + noise + echo * true, momentum)
        highest = max(highest, detector.excess)
    assert (highest > 1) == is_found


@pytest.mark.parametrize(("spread", "is_large"), [(0, False), (0.2, False), (1, True)])
def test_a_leak_is_large_only_if_the_factor_varies_much(spread, is_large):
    """The factor makes up for the norm, as a clip's does."""
    leak, verdicts = Leak(), []
    for step, norm in enumerate(np.exp(spread * np.random.default_rng(0).standard_normal(500)), 1):
        leak.add(1 / norm, norm, step)
        verdicts.append(leak.is_large)
    assert np.mean(verdicts) == pytest.approx(float(is_large), abs=0.1 * is_large)


def test_a_varying_norm_under_a_steady_factor_leaks_nothing():
    leak = Leak()
    for step, norm in enumerate([1, 100, 0.01] * 5, 1):
        leak.add(0.25, norm, step)
    assert leak.mean_square == 0


@pytest.mark.parametrize("overlap_seconds", [0.5, 2.0])
def test_a_trial_keeps_the_faster_way_until_the_next(overlap_seconds):
    one, now, choices = trial.Trial(), [0.0], []
    with mock.patch.object(trial.time, "perf_counter", lambda: now[0]):
        for _ in range(1010):
            if overlaps := one.begin():
                one.settle(overlaps := not one.objects)
            choices.append(overlaps)
            now[0] += overlap_seconds if overlaps else 1.0
            one.end()
    assert set(choices[11:1000]) == {overlap_seconds < 1}
    assert choices[1000:] == choices[:10]
