"""Finds how much of the link's time shows in a step whose backward pass could just hide it."""

import statistics

from benchmarks import hosts, rank_steps, ranks
from benchmarks.overlap_job import lengthen_backward, prepare

MEGABITS, ROUNDS, STEPS_TO_SETTLE = 50, 5, 15


def show(is_sharded: bool) -> None:
    with hosts.two_hosts() as pair, ranks.start(1, pair) as pool:
        pool.run(prepare, is_sharded)
        before = pair[0].bytes_sent()
        pool.run(rank_steps.time_steps, "step", 1)
        link = 8 * (pair[0].bytes_sent() - before) / (MEGABITS * 1e6)
        pool.run(lengthen_backward, link)
        times: dict[str, list[float]] = {"10gbit": [], f"{MEGABITS}mbit": []}
        for host in pair:
            host.limit(f"{MEGABITS}mbit")
        # The job's own trial of overlap ends in these.
        pool.run(rank_steps.time_steps, "step", STEPS_TO_SETTLE, timeout=300)
        for _ in range(ROUNDS):
            for rate, taken in times.items():
                for host in pair:
                    host.limit(rate)
                taken.append(max(pool.run(rank_steps.time_steps, "step", 1)))
    shown = statistics.median(slow - fast for fast, slow in zip(*times.values(), strict=True))
    job = "sharded" if is_sharded else "DataParallel"
    print(f"{job}: the link takes {1e3 * link:.0f} ms, of which {shown / (1e3 * link):.0%} shows")


if __name__ == "__main__":
    for is_sharded in (False, True):
        show(is_sharded)
