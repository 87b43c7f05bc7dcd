"""Makes the runs that are still missing, then prints the tables and draws the plots."""

import argparse
import itertools
import json
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import ranks
from benchmarks.convergence import pretrained, report, studies, training, wall_clock
from benchmarks.convergence.tasks import FINE_TUNING
from benchmarks.convergence.training import Run

# Each table is printed once all of its runs are there.
_REPORTS = {
    report.show_fine_tuned: studies.FINE_TUNED_RUNS,
    report.show_lora: studies.LORA_RUNS,
    report.show_resuming: studies.RESUMING_RUNS,
    report.show_resnet: studies.RESNET_RUNS,
    report.show_rates: studies.RATE_RUNS,
    report.show_by_ranks: studies.BY_RANKS_RUNS,
    report.show_other_methods: studies.OTHER_METHODS_RUNS,
    report.show_long: studies.LONG_RUNS,
}


def _save(result: dict[str, Any], path: Path) -> None:
    # A run that is cut off leaves no file, and so is made again.
    path.with_suffix(".part").write_text(json.dumps(result))
    path.with_suffix(".part").replace(path)


def _make(pool: ranks.Ranks, run: Run, path: Path) -> None:
    result = training.joined(pool.run(training.train, run, timeout=3600))
    _save(result, path)
    print("{}: loss {loss:.4f}, {accuracy:.2f}%, {seconds:.0f} s".format(path.stem, **result))


def _load(paths: dict[Run, Path]) -> report.Results | None:
    if not all(path.exists() for path in paths.values()):
        return None
    return {run: json.loads(path.read_text()) for run, path in paths.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/convergence"))
    parser.add_argument(
        "--only", nargs="+", default=["*"], help="patterns of task-method-ranks-seed: 'tied-*-2-*'"
    )
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)

    processes = operator.attrgetter("processes")

    def paths_of(runs: Iterable[Run]) -> dict[Run, Path]:
        return {run: options.results / f"{'-'.join(map(str, run))}.json" for run in runs}

    def missing(paths: dict[Run, Path]) -> list[Run]:
        wanted = (run for run, path in paths.items() if any(map(path.match, options.only)))
        return sorted((run for run in wanted if not paths[run].exists()), key=processes)

    paths = paths_of(itertools.chain(*_REPORTS.values(), [wall_clock.DENSE]))
    timed = paths_of(wall_clock.RUNS)
    os.environ.update(training.FASTER | os.environ)
    if any(run.task in FINE_TUNING for run in missing(paths)):
        pretrained.check_logits()
    for size, runs in itertools.groupby(missing(paths), key=processes):
        with ranks.start(size) as pool:
            pool.run(training.join)
            for run in runs:
                _make(pool, run, paths[run])
    for run in missing(timed):
        _save(wall_clock.measure(run), timed[run])
    for show, needed in _REPORTS.items():
        if results := _load(paths_of(needed)):
            show(results)
    if results := _load(timed | paths_of([wall_clock.DENSE])):
        wall_clock.show(results)


if __name__ == "__main__":
    main()
