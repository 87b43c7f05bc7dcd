"""Step times between two hosts under `bits="auto"`, beside each fixed setting."""

import argparse

from benchmarks import network, network_jobs
from benchmarks.network import CONTENDERS, DENSE, LINKS
from benchmarks.network_jobs import PADDLE_ALONE, RESNET, TRANSFORMER

_FIXED, _AUTO = [DENSE, "compress, 1", "compress, 2", "compress, 4"], "compress, auto"
# The choice, and then the trial of overlap.
_STEPS_TO_SETTLE = {_AUTO: 40} | dict.fromkeys(_FIXED[1:], network.STEPS_TO_SETTLE)


def show(model: str, link: str, rounds: int) -> None:
    names = [PADDLE_ALONE, *_FIXED, _AUTO]
    with network.settled_job(model, names, link, _STEPS_TO_SETTLE, timeout=600) as pool:
        times = {name: took for name, (took, _) in network.measure(pool, names, rounds).items()}
        bits, _ = pool.run(network_jobs.chosen_bits)
    cells = " | ".join(f"{times[name]:,.0f}" for name in names[1:])
    over = times[_AUTO] / min(times[name] for name in _FIXED) - 1
    print(f"| {model}, {LINKS[link]} | {cells} | {bits} | {over:+.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", choices=CONTENDERS, default=[RESNET, TRANSFORMER])
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    args = parser.parse_args()
    for model in args.models:
        for link in args.links:
            show(model, link, args.rounds)
