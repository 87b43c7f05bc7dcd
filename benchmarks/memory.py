"""A rank's peak memory under `compress`, beyond the dense job's, in float32 copies of the model."""

import argparse
import resource

import paddle

from benchmarks import ranks
from paddle_ext.distributed import compress

WIDTH, DEPTH = 2048, 12
MODEL_BYTES = 4 * DEPTH * WIDTH**2


def peak_bytes(bits: int | None) -> int:
    paddle.distributed.init_parallel_env()
    start = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(1 / WIDTH))
    layers = [paddle.nn.Linear(WIDTH, WIDTH, start, bias_attr=False) for _ in range(DEPTH)]
    model = paddle.DataParallel(paddle.nn.Sequential(*layers))
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(1e-6, parameters=model.parameters(), grad_clip=clip)
    if bits:
        compress(model, optimizer, bits=bits)
    for _ in range(3):
        model(paddle.randn([2, WIDTH])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    # The ranks look functions up by module name, which here is __main__.
    from benchmarks import memory

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    for size in parser.parse_args().ranks:
        peaks = {}
        for bits in (None, 1, 4):
            # A process has only one peak.
            with ranks.start(size) as pool:
                peaks[bits] = max(pool.run(memory.peak_bytes, bits)) / MODEL_BYTES
        beyond = (f"{bits} bit {peaks[bits] - peaks[None]:+.2f}" for bits in (1, 4))
        print(f"{size} ranks: dense {peaks[None]:.2f},", *beyond, f"(at most {1.1 + 1 / size:.2f})")


if __name__ == "__main__":
    main()
