"""Makes the runs that are still missing, then prints the tables and draws the learning curves."""

import argparse
import itertools
import json
import os
from pathlib import Path

import numpy as np

from benchmarks import ranks
from benchmarks.convergence import report, studies, training
from benchmarks.convergence.training import Run

# They shorten a step, and change no method more than another.
_FASTER = {
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "OPENBLAS_NUM_THREADS": "1",
    "FLAGS_use_stride_kernel": "0",
}


def _make(pool: ranks.Ranks, run: Run, path: Path) -> None:
    parts = pool.run(training.train, run, timeout=3600)
    result = parts[0] | {key: sum(part[key] for part in parts) for key in ("loss", "accuracy")}
    result["curve"] = np.mean([part["curve"] for part in parts], axis=0).tolist()
    # A run that is cut off leaves no file, and so is made again.
    path.with_suffix(".part").write_text(json.dumps(result))
    path.with_suffix(".part").replace(path)
    print("{}: loss {loss:.4f}, {accuracy:.2f}%, {seconds:.0f} s".format(path.stem, **result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/convergence"))
    parser.add_argument(
        "--only", nargs="+", default=["*"], help="patterns of task-method-ranks-seed: 'tied-*-2-*'"
    )
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    paths = {run: options.results / f"{'-'.join(map(str, run))}.json" for run in studies.runs()}
    wanted = [run for run, path in paths.items() if any(map(path.match, options.only))]
    missing = sorted((run for run in wanted if not paths[run].exists()), key=lambda run: run.ranks)
    os.environ.update(_FASTER | os.environ)
    for size, runs in itertools.groupby(missing, key=lambda run: run.ranks):
        with ranks.start(size) as pool:
            pool.run(training.join)
            for run in runs:
                _make(pool, run, paths[run])
    if all(path.exists() for path in paths.values()):
        report.show({run: json.loads(path.read_text()) for run, path in paths.items()})


if __name__ == "__main__":
    main()
