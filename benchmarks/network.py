"""ResNet-18's step time between two hosts on a slow link, beside Paddle's and PyTorch's ways."""

import argparse
import statistics

from benchmarks import figures, hosts, ranks, resnet_jobs
from benchmarks.resnet_jobs import PADDLE_ALONE, TORCH_ALONE

DENSE = "Paddle DataParallel"
CONTENDERS = [
    *(PADDLE_ALONE, DENSE, "compress, 1 bit", "BinarySGD", "TernarySGD"),
    *(TORCH_ALONE, "PyTorch DDP", "PyTorch fp16 hook"),
    *("PyTorch PowerSGD, rank 1", "PyTorch PowerSGD, rank 4"),
]
RATES = {"100mbit": "100 Mbit/s", "1gbit": "1 Gbit/s"}


def measure(pool: ranks.Ranks, names: list[str], rounds: int) -> dict[str, tuple[float, float]]:
    """Each step's time, and its time beyond the same framework's one-rank step of that round."""
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, taken in times.items():
            steps = 1 if taken and taken[0] > 1500 else 3
            taken.append(max(pool.run(resnet_jobs.time_steps, name, steps)))
    results = {}
    for name, taken in times.items():
        alone = times[TORCH_ALONE if name.startswith("PyTorch") else PADDLE_ALONE]
        beyond = [mine - base for mine, base in zip(taken, alone, strict=True)]
        results[name] = statistics.median(taken), statistics.median(beyond)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, results = parser.parse_args().rounds, {}
    with hosts.two_hosts() as pair, ranks.start(1, pair) as pool:
        # With large frames the kernel's share of the two cores stays small, as with a real card.
        for host in pair:
            host.ip("link", "set", host.interface, "gso_max_segs", "44")
        pool.run(resnet_jobs.prepare, CONTENDERS, pair[0].address)
        for rate, label in RATES.items():
            for host in pair:
                host.limit(rate)
            results[label] = measure(pool, CONTENDERS, rounds)
    with figures.panels("network", len(results)) as panels:
        for axes, (label, times) in zip(panels, results.items(), strict=True):
            print(f"\n{label}")
            beyond = {name: extra for name, (_, extra) in times.items() if "one rank" not in name}
            for name, (took, extra) in times.items():
                under = f"{beyond[DENSE] / extra:6.1f}× under dense" if name in beyond else ""
                print(f"  {name:26}{took:8.0f} ms, {extra:6.0f} ms beyond one rank {under}")
            colours = ["C7" if name.startswith(("Paddle", "PyTorch")) else "C0" for name in beyond]
            axes.bar_label(
                axes.barh(list(beyond), list(beyond.values()), color=colours), fmt=" %.0f"
            )
            axes.set(title=label, xlabel="ms beyond a one-rank step")
            axes.margins(x=0.15)
            axes.invert_yaxis()


if __name__ == "__main__":
    main()
