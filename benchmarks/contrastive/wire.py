"""On real ranks: the bytes that the interface counts, and what a 16-bit wire changes."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from benchmarks import hosts, ranks
from benchmarks.contrastive.one_rank import features
from paddle_ext.nn import contrastive_loss

RANKS, PAIRS = 4, 512


def join() -> None:
    dist.init_parallel_env()


def gather_both() -> None:
    for x in features(dist.get_rank(), PAIRS):
        dist.all_gather([], paddle.to_tensor(x))


def solve(wire_dtype: str | None, scale: float) -> list[Any]:
    image, text = (
        paddle.to_tensor(x, stop_gradient=False) for x in features(dist.get_rank(), PAIRS)
    )
    (loss := contrastive_loss(image, text, scale, wire_dtype=wire_dtype)).backward()
    return [loss.numpy(), image.grad.numpy(), text.grad.numpy()]


def report() -> None:
    with hosts.two_hosts() as (host, _):
        host.ip("link", "set", "lo", "mtu", "1500", "gso_max_segs", "1")
        with ranks.start(RANKS, [host]) as pool:

            def counted(*job: Any) -> tuple[float, Any]:
                before, results = host.bytes_sent("lo"), pool.run(*job)
                return (host.bytes_sent("lo") - before) / RANKS, results[0]

            pool.run(join)
            gathering, _ = counted(gather_both)
            print(
                f"\n{RANKS} ranks of {PAIRS} pairs; gathering both towers: {gathering:,.0f} bytes"
            )
            for scale in (14.3, 100.0):
                runs = {wire: counted(solve, wire, scale) for wire in (None, "float16", "bfloat16")}
                for wire, (sent, results) in runs.items():
                    errors = (
                        np.linalg.norm(found - exact) / np.linalg.norm(exact)
                        for found, exact in zip(results, runs[None][1], strict=True)
                    )
                    print(
                        f"  scale {scale:5} {wire or 'float32':9}",
                        f"{sent:12,.0f} bytes, {sent / gathering:.3f} ×;",
                        "error of the loss {:.1e}, image {:.1e}, text {:.1e}".format(*errors),
                    )
