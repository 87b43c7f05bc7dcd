"""What a rank has done under `paddle-ext run`, and the last line that says so."""

from __future__ import annotations

import json
import sys
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

_REASONS = {
    "start": "at the start",
    "spike": "for an unusual norm",
    "unstable": "for a rate at which SGD would magnify the noise",
    "varying factor": "for a varying factor on the gradients",
    "not finite": "for values that were not finite",
}


@dataclass
class Report:
    rank: int
    # If it has sent nothing.
    why_not: str
    # The sums of its exchanges' stats, and how many steps fell back to 4 bits for each reason.
    totals: dict[str, float] = field(default_factory=dict)
    fallbacks: dict[str, int] = field(default_factory=dict)
    # Those of its exchanges' last steps.
    bits: list[int] = field(default_factory=list)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))


def read_all(folder: Path) -> list[Report]:
    return [Report(**json.loads(path.read_text())) for path in sorted(folder.iterdir())]


def say(line: str) -> None:
    print(f"paddle-ext: {line}", file=sys.stderr, flush=True)


def progress_line(report: Report) -> str:
    totals, bits = report.totals, " and ".join(map(str, report.bits))
    saving = totals["dense_bytes"] / (totals["bytes_sent"] or 1)
    return (
        f"after exchange {totals['steps']:,}: {saving:.1f} times fewer bytes than dense, "
        f"{totals['wait_seconds']:.1f} s waiting for the link, {totals['codec_seconds']:.1f} s in "
        f"the codec, now at {bits} bit{'s' * (bits != '1')}."
    )


def last_line(reports: list[Report]) -> str:
    """Of this machine's first rank, over all the jobs that it took part in."""
    if not reports:
        return (
            "nothing was compressed, since the command started no job of several ranks in a Python "
            "that has paddle-ext."
        )
    rank = min(report.rank for report in reports)
    own = [report for report in reports if report.rank == rank]
    why_not = "; ".join(dict.fromkeys(r.why_not for r in own if not r.totals.get("bytes_sent")))
    totals, fallbacks = Counter[str](), Counter[str]()
    for report in own:
        totals.update(report.totals)
        fallbacks.update(report.fallbacks)
    if not totals["bytes_sent"]:
        return (
            f"nothing was compressed: {why_not}." if any(r.totals for r in own) else f"{why_not}."
        )
    steps, edited, skipped = (totals[key] for key in ("steps", "edited_tensors", "skipped_steps"))
    reasons = ", ".join(f"{count:,} {_REASONS[reason]}" for reason, count in fallbacks.items())
    return (
        f"rank {rank} sent {totals['bytes_sent']:,} bytes in {steps:,} exchange{'s' * (steps != 1)}"
        f", {totals['dense_bytes'] / totals['bytes_sent']:.1f} times fewer than dense. It waited "
        f"{totals['wait_seconds']:.1f} s, and spent {totals['codec_seconds']:.1f} s in the codec."
        + f" Exchanges at 4 bits or more: {reasons}." * bool(fallbacks)
        + f" Tensors at 4 bits, whose gradients the script works with: {edited}." * bool(edited)
        + f" Steps skipped for bad gradients: {skipped}." * bool(skipped)
        + f" In another job, {why_not}." * bool(why_not)
    )
