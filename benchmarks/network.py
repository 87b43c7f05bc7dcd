"""Step times between two hosts on links of three speeds, beside Paddle's and PyTorch's ways."""

import argparse
import contextlib
import itertools
import statistics
from collections.abc import Iterator

from benchmarks import figures, hosts, network_jobs, rank_steps, ranks
from benchmarks.network_jobs import PADDLE_ALONE, RESNET, SMALL_TENSORS, TORCH_ALONE, TRANSFORMER

DENSE = "Paddle DataParallel"
PADDLE = [PADDLE_ALONE, DENSE, "compress"]
TORCH = [TORCH_ALONE, "PyTorch DDP", "PyTorch fp16 hook"]
TORCH += ["PyTorch PowerSGD, rank 1", "PyTorch PowerSGD, rank 4"]
# Each list takes turns in one pair of processes. All of the Transformers would not fit in memory.
CONTENDERS = {
    RESNET: [[*PADDLE, "BinarySGD", "TernarySGD", *TORCH]],
    TRANSFORMER: [[*PADDLE, "BinaryAdamW"], TORCH],
    SMALL_TENSORS: [PADDLE],
}
STEPS_TO_SETTLE = 15
UNSHAPED = "unshaped"
LINKS = {UNSHAPED: "unshaped link", "1gbit": "1 Gbit/s", "100mbit": "100 Mbit/s"}
# Each step's time, and its time beyond the same framework's one-rank step of that round.
Times = dict[str, tuple[float, float]]


def measure(pool: ranks.Ranks, names: list[str], rounds: int) -> Times:
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, taken in times.items():
            # A step that takes many seconds is bound by the link, and hardly varies.
            if not taken or taken[0] < 3000 or len(taken) < 2:
                steps = 3 if taken and taken[0] < 600 else 1
                taken.append(max(pool.run(rank_steps.time_steps, name, steps)))
    results = {}
    for name, taken in times.items():
        alone = times[TORCH_ALONE if name.startswith("PyTorch") else PADDLE_ALONE]
        beyond = [mine - base for mine, base in zip(taken, alone, strict=False)]
        results[name] = statistics.median(taken), statistics.median(beyond)
    return results


@contextlib.contextmanager
def settled_job(
    network: str, names: list[str], link: str, steps_to_settle: dict[str, int], timeout: int = 300
) -> Iterator[ranks.Ranks]:
    """A rank on each of two hosts, ready to be measured."""
    with hosts.two_hosts() as pair, ranks.start(1, pair) as pool:
        for host in pair:
            host.use_large_frames()
        pool.run(network_jobs.prepare, network, names, pair[0].address, timeout=300)
        for host in pair if link != UNSHAPED else ():
            host.limit(link)
        for name, steps in steps_to_settle.items():
            pool.run(rank_steps.time_steps, name, steps, timeout=timeout)
        yield pool


def on_each_link(network: str, links: list[str], rounds: int) -> dict[str, Times]:
    results: dict[str, Times] = {link: {} for link in LINKS if link in links}
    # Each link gets a new job, which finds out for itself whether overlap pays.
    for names, (link, times) in itertools.product(CONTENDERS[network], results.items()):
        to_settle = dict.fromkeys(filter(network_jobs.is_ours, names), STEPS_TO_SETTLE)
        with settled_job(network, names, link, to_settle) as pool:
            times |= measure(pool, names, rounds)
    return results


def report(network: str, results: dict[str, Times]) -> None:
    with figures.panels(f"network_{network.lower()}", len(results)) as panels:
        for axes, (link, times) in zip(panels, results.items(), strict=True):
            print(f"\n{network}, {LINKS[link]}")
            beyond = {name: extra for name, (_, extra) in times.items() if "one rank" not in name}
            for name, (took, extra) in times.items():
                under = (
                    f"{beyond[DENSE] / extra:6.1f}× under dense" if beyond.get(name, 0) > 0 else ""
                )
                print(
                    f"  {name:26}{took:8.0f} ms, {extra:6.0f} ms beyond one rank {under}",
                    flush=True,
                )
            colours = ["C7" if name.startswith(("Paddle", "PyTorch")) else "C0" for name in beyond]
            axes.bar_label(
                axes.barh(list(beyond), list(beyond.values()), color=colours), fmt=" %.0f"
            )
            axes.set(title=f"{network}, {LINKS[link]}", xlabel="ms beyond a one-rank step")
            axes.margins(x=0.15)
            axes.invert_yaxis()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--models", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    args = parser.parse_args()
    for network in args.models:
        report(network, on_each_link(network, args.links, args.rounds))


if __name__ == "__main__":
    main()
