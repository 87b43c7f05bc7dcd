"""Marks, and fingerprints."""

import numpy as np
import pytest

import reference
from reference import randoms


def marks_of(is_marked):
    bits = reference.blocks(is_marked).reshape(-1, 8, 32).astype(bool)
    return np.packbits(bits, axis=1, bitorder="little").view(np.int32).ravel()


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("numel", [1, 255, 2300])
def test_elements_get_marks_and_only_those_are_kept(device, numel, dtype):
    x, draw, earlier = randoms(0, [(numel,)] * 3, dtype)
    grad, before = x * (draw > 0), earlier > 0.5
    after = before | (grad != 0)
    own = {"numel": numel, "marks": device.put(marks_of(before), "int32", 0)}
    counts = device.zeros(2, "int64")
    device.run("mark", [own | {"x": device.put(grad, dtype), "counts": counts}])
    np.testing.assert_array_equal(device.get(own["marks"]), marks_of(after))
    assert device.get(counts).tolist() == [after.sum() - before.sum(), numel - after.sum()]
    device.run("keep", [own | {"x": (kept := device.put(x, dtype))}])
    np.testing.assert_array_equal(device.get(kept), x * after)


def test_without_marks_a_sample_is_counted(device):
    x, counts = np.arange(16 * 256) % 4 * (np.arange(16 * 256) < 8 * 256), device.zeros(2, "int64")
    device.run("mark", [{"x": device.put(x), "numel": x.size, "counts": counts}])
    assert device.get(counts).tolist() == [3 * 256, 5 * 256]


def test_a_fingerprint_is_the_sketch_in_float32(device):
    (x,), sums = randoms(0, [(9000,)]), device.zeros(64)
    span = {"numel": x.size, "step": device.zeros(1, "int64")}
    tensor = {"span": span, "grad": device.put(x), "workspace": device.zeros(128)}
    device.run("measure", [tensor | {"sketch": sums, "is_fingerprint": True}], world_size=1)
    np.testing.assert_allclose(device.get(sums), reference.sketch(x, 0, 0), 2**-8)
    assert (device.get(sums) != reference.sketch(x, 0, 0)).all()
