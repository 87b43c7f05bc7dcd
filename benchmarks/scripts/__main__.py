"""Runs each script densely and under `paddle-ext run`, on real ranks and with paired seeds."""

import argparse

import numpy as np

from benchmarks import fleet_on_cpu, ranks
from benchmarks.scripts import demands, habits, job, reader
from benchmarks.scripts.report import paired

_READERS = reader.leaves_the_plateau, reader.crnn_leaves_the_plateau
SCRIPTS = {script.__name__: script for script in (*habits.ALL, *demands.ALL, *_READERS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=SCRIPTS, default=list(SCRIPTS)[: -len(_READERS)]
    )
    parser.add_argument("--way", choices=(job.RUN, job.COMPRESS, job.CLASS), default=job.RUN)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sharded", action="store_true", help="under sharding over all ranks")
    args = parser.parse_args()
    with ranks.start(args.ranks) as pool:
        pool.run(fleet_on_cpu.shard_over_all if args.sharded else job.join)
        for script in map(SCRIPTS.__getitem__, args.only):
            dense, compressed = (
                [pool.run(job.run, script, way, seed)[0] for seed in range(args.seeds)]
                for way in (job.DENSE, args.way)
            )
            cells = paired(*([one.figure for one in results] for results in (dense, compressed)))
            saving = np.mean([one.stats.compression_ratio for one in compressed])
            print(f"| {script.__doc__} | {cells} | {saving:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
