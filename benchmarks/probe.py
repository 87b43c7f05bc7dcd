"""`paddle-ext probe`'s predicted step times, beside those of real jobs on the same shaped link."""

import contextlib
import io
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import paddle

from benchmarks import hosts, ranks
from benchmarks.convergence.models import llama
from paddle_ext._commands import cli
from paddle_ext.distributed import compress

RATES = {"100mbit": "100 Mbit/s", "1gbit": "1 Gbit/s"}
# The model, its input, and the class of its optimizer.
JOBS: dict[str, tuple[Callable[[], Any], Callable[[], Any], str]] = {
    "ResNet-18": (paddle.vision.models.resnet18, lambda: paddle.randn([8, 3, 32, 32]), "Momentum"),
    "Llama": (lambda: llama(512, 64), lambda: paddle.randint(256, shape=[4, 64]), "AdamW"),
}
WAYS = ("dense", "compressed")


def time_job(name: str, way: str) -> tuple[float, int]:
    """The median seconds of a step, and the number of trainable parameters."""
    paddle.distributed.init_parallel_env()
    build, batch, kind = JOBS[name]
    paddle.seed(0)
    network = build()
    model = network if way == "alone" else paddle.DataParallel(network)
    optimizer = getattr(paddle.optimizer, kind)(1e-3, parameters=model.parameters())
    seconds = []
    with compress(model, optimizer) if way == "compressed" else contextlib.nullcontext():
        for _ in range(6 if way == "dense" else 16):
            paddle.distributed.barrier()
            start = time.perf_counter()
            model(batch()).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            seconds.append(time.perf_counter() - start)
    numel = sum(param.size for param in model.parameters() if not param.stop_gradient)
    return statistics.median(seconds[1:]), int(numel)


def run_probe(*arguments: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(["probe", *arguments])
    return output.getvalue()


def main() -> None:
    # Not `__main__`, which the ranks can't import.
    from benchmarks import probe

    with hosts.two_hosts() as pair, ranks.start(1, pair) as pool:
        for rate, label in RATES.items():
            for host in pair:
                host.use_large_frames()
                host.limit(rate)
            for name, (_, _, kind) in JOBS.items():
                alone, numel = max(pool.run(probe.time_job, name, "alone"))
                job = [f"--parameters={numel}", f"--step-time={alone}", f"--optimizer={kind}"]
                start = time.perf_counter()
                said = pool.run(probe.run_probe, *job)[0]
                took = time.perf_counter() - start
                print(
                    f"\n{label}, {name}, {alone:.3f} s alone; the probe took {took:.0f} s\n{said}"
                )
                predictions = re.findall(r"([\d.]+) s (?:dense|compressed)", said)
                for way, predicted in zip(WAYS, map(float, predictions), strict=True):
                    measured, _ = max(pool.run(probe.time_job, name, way))
                    print(
                        f"  {way}: {measured:.3f} s measured, {predicted / measured - 1:+.0%} off"
                    )


if __name__ == "__main__":
    main()
