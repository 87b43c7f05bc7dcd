"""Makes the runs that are still missing, then prints the tables and draws the learning curves."""

import argparse
import json
import os
from pathlib import Path

import numpy as np

from benchmarks import ranks
from benchmarks.convergence import report, training
from benchmarks.convergence.training import Run

RANKS, SEEDS = 4, 3
# They shorten a step, and change no method more than another.
_FASTER = {
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "OPENBLAS_NUM_THREADS": "1",
    "FLAGS_use_stride_kernel": "0",
}


def _make(runs: dict[Run, Path]) -> None:
    os.environ.update(_FASTER | os.environ)
    with ranks.start(RANKS) as pool:
        pool.run(training.join)
        for run, path in runs.items():
            parts = pool.run(training.train, run, timeout=3600)
            result = parts[0] | {
                key: sum(part[key] for part in parts) for key in ("loss", "accuracy")
            }
            result["curve"] = np.mean([part["curve"] for part in parts], axis=0).tolist()
            # A run that is cut off leaves no file, and so is made again.
            path.with_suffix(".part").write_text(json.dumps(result))
            path.with_suffix(".part").replace(path)
            print(
                "{}: loss {loss:.4f}, {accuracy:.2f}%, {seconds:.0f} s".format(path.stem, **result)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/convergence"))
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns, such as 'lm-*-dense-*'")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    paths = {
        Run(task, shards, method, seed): options.results / f"{task}-{shards}-{method}-{seed}.json"
        for (task, shards), methods in report.STUDIES.items()
        for seed in range(SEEDS)
        for method in methods
    }
    wanted = {run: path for run, path in paths.items() if any(map(path.match, options.only))}
    if missing := {run: path for run, path in wanted.items() if not path.exists()}:
        _make(missing)
    if all(path.exists() for path in paths.values()):
        report.show({run: json.loads(path.read_text()) for run, path in paths.items()})


if __name__ == "__main__":
    main()
