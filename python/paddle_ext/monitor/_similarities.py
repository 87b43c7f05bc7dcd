"""Writes one rank's similarities.csv and its plots, as mstt's comparator does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from paddle_ext.monitor._files import safe_name, write_table

# For each parameter and step: the elements whose directions agree, and all elements.
Counts = dict[str, dict[int, tuple[int, int]]]


def write(folder: Path, counts: Counts) -> None:
    # Importing it takes longer than most commands do.
    from matplotlib.figure import Figure

    steps = sorted({step for by_step in counts.values() for step in by_step})
    totals = {
        step: tuple(map(sum, zip(*(c[step] for c in counts.values() if step in c), strict=True)))
        for step in steps
    }
    lines: list[tuple[str, dict[int, Any]]] = [*counts.items(), ("summary", totals)]
    series = [
        (
            safe_name(name),
            {step: same / total if total else 0 for step, (same, total) in by_step.items()},
        )
        for name, by_step in lines
    ]
    rows = ([name, *(values.get(step, "") for step in steps)] for name, values in series)
    write_table(folder / "similarities.csv", [["step", *steps], *rows])
    (pictures := folder / "similarities_picture").mkdir(exist_ok=True)
    figure = Figure(figsize=(6.4, 3.6))
    figure.subplots_adjust(bottom=0.15)
    axes = figure.subplots()
    axes.xaxis.get_major_locator().set_params(integer=True)
    for name, values in series:
        (line,) = axes.plot(list(values), list(values.values()), "C0.-")
        axes.set(
            title=name,
            xlabel="step",
            ylabel="similarity",
            ylim=(min(0.94, *values.values()) - 0.01, 1.005),
        )
        figure.savefig(pictures / f"{name}_similarities.png")
        line.remove()
