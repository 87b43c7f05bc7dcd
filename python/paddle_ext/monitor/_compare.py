"""Compare two gradient dumps, and say where the runs first part."""

from __future__ import annotations

import argparse
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ext import _arguments
from paddle_ext.monitor import _similarities
from paddle_ext.monitor._files import read_summary

# mstt's limits for the share of elements whose directions agree.
_LEAST_SIMILARITY, _LARGEST_DROP = 0.97, 0.03
_LISTED = 8


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "a",
        type=_arguments.path,
        metavar="A",
        help="a dump: the folder that holds rank0, rank1, ...",
    )
    add("b", type=_arguments.path, metavar="B", help="the other one")
    add(
        "-o",
        "--output",
        type=_arguments.path,
        default=Path("grad_compare"),
        help="default: grad_compare",
    )
    add("--norm-tolerance", type=float, default=0.03, help="a share of the norm (default: 0.03)")
    parser.set_defaults(run=run)


def _summaries(dump: Path) -> dict[tuple[int, int], Path]:
    """By step and rank."""
    found = {}
    for path in dump.glob("*/*"):
        if parts := re.fullmatch(
            r"rank(\d+)/grad_summary_(\d+)\.csv", f"{path.parent.name}/{path.name}".lower()
        ):
            found[int(parts[2]), int(parts[1])] = path
    if not found:
        raise ValueError(f"{dump} holds no dump: it has no rank*/grad_summary_*.csv.")
    return found


def _number(path: Path, name: str, cells: dict[str, str], column: str) -> float:
    try:
        # Where a spreadsheet writes decimal commas, and where pandas writes a NaN as nothing.
        return float(cells[column].replace(",", ".") or "nan")
    except (KeyError, ValueError):
        raise ValueError(
            f"{path}: the {column} of {name!r} is {cells.get(column)!r}, not a number."
        ) from None


def _directions(summary: Path, step: int, name: str) -> Any:
    path = summary.parent / f"step{step}" / f"{name}.npy"
    if "/" in name or not path.is_file():
        return None
    try:
        return np.load(path)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npy file: {error}") from None


@dataclass
class _Comparison:
    """Is shown the steps in order, and keeps the first of each kind of finding."""

    tolerance: float
    firsts: dict[str, str] = field(default_factory=dict)
    one_sided: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    counts: dict[int, _similarities.Counts] = field(default_factory=lambda: defaultdict(dict))
    last_similarity: dict[tuple[int, str], float] = field(default_factory=dict)
    compared: int = 0
    # Those of them whose directions are unknown, and whose bits are not known to be equal.
    by_norm_only: int = 0

    def add(self, step: int, rank: int, paths: dict[str, Path]) -> None:
        tables = {run: read_summary(path) for run, path in paths.items()}
        for name in {name: None for table in tables.values() for name in table}:
            where = f"step {step}, rank {rank}, {name}"
            cells = {run: table[name] for run, table in tables.items() if name in table}
            norms = {}
            for run, row in cells.items():
                values = {c: _number(paths[run], name, row, c) for c in ("max", "min", "norm")}
                norms[run] = values["norm"]
                for column in (c for c, x in values.items() if not math.isfinite(x)):
                    finding = f"{where}: its {column} is {values[column]}"
                    self.firsts.setdefault(f"{run} first stops being finite", finding)
            if len(cells) == 2:
                self.compared += 1
                directions = [_directions(path, step, name) for path in paths.values()]
                reasons = self._differences(
                    (step, rank, name), list(cells.values()), list(norms.values()), directions
                )
                if reasons:
                    self.firsts.setdefault("The runs first part", f"{where}: {'; '.join(reasons)}")
                same_bits = _same_bits(*cells.values())
                if same_bits is False:
                    self.firsts.setdefault("Their bits first differ", where)
                self.by_norm_only += not same_bits and any(x is None for x in directions)
            elif len(tables) == 2:
                (run,) = cells
                title = f"Parameters of rank {rank} that only {run} has in some step"
                self.one_sided[title][name] = None
        if len(tables) == 1:
            (run,) = tables
            self.one_sided[f"Steps of rank {rank} that only {run} has"][str(step)] = None

    def _differences(
        self,
        key: tuple[int, int, str],
        cells: list[dict[str, str]],
        norms: list[float],
        directions: list[Any],
    ) -> list[str]:
        shapes = [list(map(int, re.findall(r"\d+", row.get("shape", "")))) for row in cells]
        both = all(x is not None for x in directions)
        if shapes[0] != shapes[1] or (both and directions[0].size != directions[1].size):
            return [f"its shape is {shapes[0]} against {shapes[1]}"]
        reasons = self._turning(*key, directions) if both else []
        low, high = np.sort(norms)
        if not np.isclose(low, high, self.tolerance, 0, equal_nan=True):
            reasons.append(f"its norm is {norms[0]:.6g} against {norms[1]:.6g}")
        return reasons

    def _turning(self, step: int, rank: int, name: str, directions: list[Any]) -> list[str]:
        a, b = (x.ravel() for x in directions)
        same = int(np.sum(a == b))
        self.counts[rank].setdefault(name, {})[step] = same, a.size
        now = same / a.size if a.size else 1.0
        drop = self.last_similarity.get((rank, name), now) - now
        self.last_similarity[rank, name] = now
        parted = now < _LEAST_SIMILARITY or drop > _LARGEST_DROP
        return [f"its directions' similarity is {now:.4f}"] if parted else []


def _same_bits(a: dict[str, str], b: dict[str, str]) -> bool | None:
    """None unless both have a checksum."""
    return a["md5"].lower() == b["md5"].lower() if a.get("md5") and b.get("md5") else None


def _some(items: Iterable[str]) -> str:
    shown = list(items)
    return ", ".join(shown[:_LISTED]) + (
        f" and {len(shown) - _LISTED} more" * (len(shown) > _LISTED)
    )


def run(args: argparse.Namespace) -> None:
    if not args.norm_tolerance >= 0:
        raise ValueError(f"--norm-tolerance must not be negative, but is {args.norm_tolerance}.")
    dumps = {"A": _summaries(args.a), "B": _summaries(args.b)}
    comparison = _Comparison(args.norm_tolerance)
    for key in sorted(dumps["A"] | dumps["B"]):
        comparison.add(*key, {name: dump[key] for name, dump in dumps.items() if key in dump})
    print(f"A is {args.a}, and B is {args.b}. They have {comparison.compared} gradients in common.")
    for title, items in comparison.one_sided.items():
        print(f"{title}: {_some(items)}.")
    for title, finding in comparison.firsts.items():
        print(f"{title} at {finding}.")
    if comparison.by_norm_only:
        print(
            f"The directions of {comparison.by_norm_only} gradients could not be compared, only "
            "their norms and shapes, so the runs may part unseen. L0 dumps hold no directions: "
            "dump both runs at L1 or L2, and keep their step folders."
        )
    elif comparison.compared and "The runs first part" not in comparison.firsts:
        print("The runs do not part.")
    for rank, counts in comparison.counts.items():
        _similarities.write(args.output / f"rank{rank}", counts)
    if comparison.counts:
        print(f"Similarities and their plots are in {args.output}.")
