"""Draws the plots of docs/benchmarks.md."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FOLDER = Path(__file__).parents[1] / "docs" / "figures"


@contextlib.contextmanager
def panels(name: str, count: int = 1, columns: int | None = None) -> Iterator[list[Any]]:
    columns = columns or count
    figure = Figure(figsize=(5.5 * columns, 3.4 * count / columns), layout="constrained")
    yield list(figure.subplots(count // columns, columns, squeeze=False).flat)
    FOLDER.mkdir(exist_ok=True)
    figure.savefig(FOLDER / f"{name}.png", dpi=110)
