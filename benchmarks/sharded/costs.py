"""The bytes, memory and time of a step."""

import contextlib
import resource
import statistics
from typing import Any

import paddle
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_ext
from benchmarks import fleet_on_cpu, hosts, rank_steps, ranks
from paddle_ext.distributed import compress

ALONE, DENSE, COMPRESSED = "one rank", "dense", "compressed"
_LARGE = 2048, 12
_kept = contextlib.ExitStack()


def _layers(width: int, depth: int, has_biases: bool = True) -> tuple[Any, Any]:
    start = paddle.ParamAttr(initializer=paddle.nn.initializer.Uniform(-0.03, 0.03))
    layers = [paddle.nn.Linear(width, width, start, has_biases and None) for _ in range(depth)]
    return paddle.nn.Sequential(*layers), paddle.randn([4, width])


def _transformer() -> tuple[Any, Any]:
    layer = paddle.nn.TransformerEncoderLayer(512, 8, 2048, 0.0)
    return paddle.nn.TransformerEncoder(layer, 16), paddle.randn([1, 64, 512])


_MODELS = {
    "width 768": lambda: _layers(768, 8),
    "large": lambda: _layers(*_LARGE, False),
    "Transformer": _transformer,
}


def prepare(name: str, way: str, is_half: bool = False, ranks_per_node: int | None = None) -> None:
    model, inputs = _MODELS[name]()
    model = fleet_on_cpu.InBfloat16(model) if is_half else model
    # Stock's has no half types on a CPU.
    make = (paddle_ext if is_half else paddle).optimizer.AdamW
    optimizer = make(1e-5, parameters=model.parameters(), multi_precision=is_half)
    if way == ALONE:
        mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    else:
        optimizer = _kept.enter_context(fleet_on_cpu.split_params(model, optimizer))
    if way == COMPRESSED:
        _kept.enter_context(compress(model, optimizer, ranks_per_node=ranks_per_node))

    def step() -> None:
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    rank_steps.by_name[way] = step
    # The first two go at 4 bits.
    rank_steps.time_steps(way, 3)


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def show_bytes() -> None:
    for size in (2, 4, 8):
        with hosts.two_hosts() as (host, _), contextlib.ExitStack() as stack:
            # All ranks share one namespace, whose loopback is given Ethernet's frames.
            host.ip("link", "set", "lo", "mtu", "1500", "gso_max_segs", "1")
            pool = stack.enter_context(ranks.start(size, [host]))
            pool.run(fleet_on_cpu.shard_over_all)
            for is_half in (False, True):
                sent = []
                for way in (DENSE, COMPRESSED):
                    pool.run(prepare, "width 768", way, is_half)
                    before = host.bytes_sent("lo")
                    pool.run(rank_steps.time_steps, way, 4)
                    sent.append(host.bytes_sent("lo") - before)
                dtype = "bfloat16" if is_half else "float32"
                print(f"{size} ranks, {dtype} weights: {sent[0] / sent[1]:.1f}× fewer bytes")


def show_memory() -> None:
    model_bytes = 4 * _LARGE[0] ** 2 * _LARGE[1]
    for size, ranks_per_node in ((2, None), (4, None), (4, 2)):
        peaks = []
        for way in (DENSE, COMPRESSED):
            # A process has only one peak.
            with ranks.start(size) as pool:
                pool.run(fleet_on_cpu.shard_over_all)
                pool.run(prepare, "large", way, False, ranks_per_node)
                peaks.append(max(pool.run(peak_bytes)) / model_bytes)
        levels = 2 if ranks_per_node else 1
        print(f"{size} ranks, {levels} level(s): dense {peaks[0]:.2f}, {peaks[1] - peaks[0]:+.2f}")


def show_time() -> None:
    times: dict[str, list[float]] = {way: [] for way in (ALONE, DENSE, COMPRESSED)}
    with hosts.two_hosts() as pair, ranks.start(1, pair) as pool:
        # A connection keeps the frame size that it began with.
        for host in pair:
            host.use_large_frames()
        pool.run(fleet_on_cpu.shard_over_all)
        for way in times:
            pool.run(prepare, "Transformer", way)
        for host in pair:
            host.limit("1gbit")
        for _ in range(7):
            for way, taken in times.items():
                taken.append(max(pool.run(rank_steps.time_steps, way, 1)))
    for way, taken in times.items():
        beyond = statistics.median(a - b for a, b in zip(taken, times[ALONE], strict=True))
        print(f"{way:12}{statistics.median(taken):6.0f} ms, {beyond:5.0f} ms beyond one rank")
