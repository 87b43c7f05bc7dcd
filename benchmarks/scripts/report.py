"""The cells of a table's row."""

from collections.abc import Sequence

import numpy as np
from scipy import stats


def paired(dense: Sequence[float], compressed: Sequence[float]) -> str:
    """Both means, and their gap in percent with its 95% t interval over the seeds."""
    gaps = 100 * np.subtract(compressed, dense) / np.mean(dense)
    margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
    return f"{np.mean(dense):.3g} | {np.mean(compressed):.3g} | {gaps.mean():+.1f} ± {margin:.1f}"
