"""Draws the plots of docs/benchmarks.md."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FOLDER = Path(__file__).parents[1] / "docs" / "figures"


@contextlib.contextmanager
def panels(name: str, count: int = 1) -> Iterator[list[Any]]:
    figure = Figure(figsize=(5.5 * count, 3.4), layout="constrained")
    yield list(figure.subplots(1, count, squeeze=False)[0])
    FOLDER.mkdir(exist_ok=True)
    figure.savefig(FOLDER / f"{name}.png", dpi=110)
