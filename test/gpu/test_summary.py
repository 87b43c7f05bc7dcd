import numpy as np
import pytest

import reference


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("bounds", [[], [-1, 0, 0.1, 1]])
def test_statistics(device, dtype, bounds):
    arrays, device.skew = reference.awkward(0, dtype), len(bounds) // 4
    tensors = [
        {
            "x": device.put(x, dtype),
            "numel": x.size,
            "row": device.put(np.full(6 + len(bounds), 7), "float64"),
        }
        for x in arrays
    ]
    device.run("summary", tensors, bounds=device.put(bounds), bound_count=len(bounds))
    for tensor, x in zip(tensors, arrays, strict=True):
        np.testing.assert_allclose(device.get(tensor["row"]), reference.summary(x, bounds), 1e-12)
