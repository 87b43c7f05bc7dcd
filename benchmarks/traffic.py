"""Bytes a step as the interface counts them, headers included, against DataParallel's."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

import paddle_ext.optimizer
from benchmarks import figures, hosts, ranks
from benchmarks.convergence.models import LanguageModel
from paddle_ext.distributed import compress

STEPS = 5
_MODELS: dict[str, Callable[[], Any]] = {
    "width 768": lambda: paddle.nn.Sequential(*(paddle.nn.Linear(768, 768) for _ in range(3))),
    "words": lambda: LanguageModel(2048, 32, tied=False),
    "tied words": lambda: LanguageModel(2048, 32, tied=True),
}
_jobs: list[tuple[Any, Any, Any]] = []


class Job(NamedTuple):
    model: str
    # One of our classes, or stock AdamW with clipping: dense if there are no bits.
    optimizer: str = "AdamW"
    bits: int | None = None

    def __str__(self) -> str:
        return f"{self.optimizer}{f', {self.bits} bit' if self.bits else ''}, {self.model}"


JOBS = [
    Job("width 768", "BinarySGD"),
    Job("width 768", "TernarySGD"),
    Job("width 768", bits=1),
    Job("width 768", bits=4),
    Job("words", bits=1),
    Job("tied words", bits=1),
]


def begin(name: str, optimizer_name: str, bits: int | None) -> None:
    if not _jobs:
        paddle.distributed.init_parallel_env()
    model = paddle.DataParallel(_MODELS[name]())
    if optimizer_name == "AdamW":
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=clip)
    else:
        optimizer = getattr(paddle_ext.optimizer, optimizer_name)(parameters=model.parameters())
    if bits:
        compress(model, optimizer, bits=bits)
    inputs = paddle.randint(2048, shape=[1, 32]) if "words" in name else paddle.randn([4, 768])
    _jobs.append((model, optimizer, inputs))
    # The first two steps go at 4 bits.
    train(3)


def train(steps: int) -> None:
    model, optimizer, inputs = _jobs[-1]
    for _ in range(steps):
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def savings(size: int) -> dict[Job, float]:
    # The ranks look functions up by module name, which here is __main__.
    from benchmarks import traffic

    sent = {}
    with hosts.two_hosts() as (host, _):
        # All ranks share one namespace, whose loopback is given Ethernet's frames.
        host.ip("link", "set", "lo", "mtu", "1500", "gso_max_segs", "1")
        with ranks.start(size, [host]) as pool:
            for job in (*map(Job, _MODELS), *JOBS):
                pool.run(traffic.begin, *job)
                before = host.bytes_sent("lo")
                pool.run(traffic.train, STEPS)
                sent[job] = host.bytes_sent("lo") - before
    return {job: sent[Job(job.model)] / sent[job] for job in JOBS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4, 8])
    results = {size: savings(size) for size in parser.parse_args().ranks}
    print("In brackets stands the saving against an all-reduce of half the bytes.")
    with figures.panels("traffic") as (axes,):
        for job in JOBS:
            found = [by_job[job] for by_job in results.values()]
            print(f"{job!s:28}", *(f"{saving:5.1f}× ({saving / 2:4.1f}×)" for saving in found))
            axes.plot(list(results), found, "o-", label=str(job))
        axes.set(xlabel="ranks", ylabel="times fewer bytes than DataParallel", ylim=(0, 32))
        axes.legend(ncols=2, loc="lower center", fontsize="small")


if __name__ == "__main__":
    main()
