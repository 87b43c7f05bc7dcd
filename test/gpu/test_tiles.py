import numpy as np
import pytest

import reference


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("rows", "columns", "diagonal"), [(1, 1, 0), (3, 700, 255), (300, 37, -250), (9, 512, 600)]
)
def test_folding_and_weighing(device, dtype, rows, columns, diagonal):
    values, *before = reference.randoms(0, [(rows, columns), (rows,), (columns,)])
    values, before[0][0] = reference.rounded(50 * values, dtype), -np.inf
    logits, double = device.put(values, dtype), dtype == "float64"
    tile = [{"logits": logits, "rows": rows, "columns": columns, "diagonal": diagonal}]
    of_rows, of_columns = (device.put(x, "float64") for x in before)
    device.run("fold", tile, double, of_rows=of_rows, of_columns=of_columns)

    values = reference.negatives(values, diagonal)
    totals = [np.logaddexp(x, np.logaddexp.reduce(values, 1 - i)) for i, x in enumerate(before)]
    for found, wanted in zip((of_rows, of_columns), totals, strict=True):
        np.testing.assert_allclose(device.get(found), wanted, 0, 1e-12 if double else 1e-6)

    totals = [reference.rounded(np.maximum(x, 0), dtype) for x in totals]
    of_rows, of_columns = (device.put(x, dtype) for x in totals)
    device.run("weigh", tile, double, of_rows=of_rows, of_columns=of_columns)
    weights = np.exp(values - totals[0][:, None]) + np.exp(values - totals[1])
    np.testing.assert_allclose(device.get(logits), weights, 1e-12 if double else 1e-5, 1e-25)
