"""Bytes a step as the interface counts them, headers included, against DataParallel's."""

import argparse
from typing import Any

import paddle

import paddle_ext.optimizer
from benchmarks import figures, hosts, ranks

STEPS = 10
TARGETS = {"BinarySGD": 27, "TernarySGD": 14}
_jobs: list[tuple[Any, Any]] = []


def begin(name: str) -> None:
    if not _jobs:
        paddle.distributed.init_parallel_env()
    layers = [paddle.nn.Linear(512, 512) for _ in range(4)]
    model = paddle.DataParallel(paddle.nn.Sequential(*layers))
    home = paddle.optimizer if name == "Momentum" else paddle_ext.optimizer
    optimizer = getattr(home, name)(parameters=model.parameters())
    if name != "Momentum":
        optimizer.take_over(model)
    _jobs.append((model, optimizer))
    train(1)


def train(steps: int) -> None:
    model, optimizer = _jobs[-1]
    for _ in range(steps):
        model(paddle.randn([4, 512])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def measure(size: int) -> dict[str, float]:
    # The ranks look functions up by module name, which here is __main__.
    from benchmarks import traffic

    sent = {}
    with hosts.two_hosts() as (host, _):
        # All ranks share one namespace, whose loopback is given Ethernet's frames.
        host.ip("link", "set", "lo", "mtu", "1500", "gso_max_segs", "1")
        with ranks.start(size, [host]) as pool:
            for name in ("Momentum", *TARGETS):
                pool.run(traffic.begin, name)
                before = host.bytes_sent("lo")
                pool.run(traffic.train, STEPS)
                sent[name] = (host.bytes_sent("lo") - before) / STEPS / size
    return sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4, 6, 8])
    results = {size: measure(size) for size in parser.parse_args().ranks}
    for size, sent in results.items():
        cells = (f"{n} {sent[n]:,.0f} ({sent['Momentum'] / sent[n]:.1f}×)" for n in sent)
        print(f"{size} ranks, bytes a rank and step:", ", ".join(cells))
    with figures.panels("traffic") as (axes,):
        for name, target in TARGETS.items():
            savings = [sent["Momentum"] / sent[name] for sent in results.values()]
            (line,) = axes.plot(list(results), savings, "o-", label=name)
            axes.axhline(target, color=line.get_color(), linestyle=":", label=f"target, {target}×")
        axes.set(xlabel="ranks", ylabel="times fewer bytes than DataParallel", ylim=(0, 32))
        axes.legend(ncols=2, loc="lower center")


if __name__ == "__main__":
    main()
