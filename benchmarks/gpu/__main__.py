"""Times the CUDA ops on Transformer-base's 183 tensors, as shares of a copy's bandwidth."""

import argparse
import itertools
import math
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import launchers, peers, structs
from benchmarks.gpu.launchers import Buffer, Launchers
from benchmarks.sizes import transformer_base

SIZES, BATCH_NUM = transformer_base(1), 4
NUMEL = sum(SIZES)
COPY = "device-to-device copy"
# A step, the bytes that it must move for each element, and the share that it should reach.
Contender = tuple[Callable[[], Any], float, float | None]


def _buffer(tensor: Any) -> Buffer:
    return Buffer(tensor.data_ptr(), str(tensor.dtype).removeprefix("torch."), tensor)


def _filled(numel: int, value: float = 0, dtype: Any = torch.float32) -> Buffer:
    return _buffer(torch.full([numel], value, dtype=dtype, device="cuda"))


def _ours(library: Launchers) -> dict[str, Contender]:
    rate = {"learning_rate": _filled(1, 1e-3), "lr_scale": 1}
    grads = [_buffer(torch.randn(size, device="cuda")) for size in SIZES]
    weights = [dict.fromkeys(("param", "exact"), _filled(size)) for size in SIZES]
    first, second = ([_filled(size) for size in SIZES] for _ in range(2))
    slots = [0, *itertools.accumulate(-(-size // 256) for size in SIZES)]
    steps = [_filled(1, 0, torch.int64) for _ in SIZES]

    def table(**columns: Any) -> list[dict[str, Any]]:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    spans = table(numel=SIZES, first_slot=slots[:-1], step=steps)
    common = {"weights": weights, "grad": grads, "numel": SIZES}
    history = [_filled(BATCH_NUM * size) for size in SIZES]
    asgd = table(**common, d=first, y=history, m=steps, batch_num=[BATCH_NUM] * len(SIZES))
    powers = {f"beta{i}_pow": [_filled(1, 0.9) for _ in SIZES] for i in (1, 2)}
    adam = table(**common, moment1=[_filled(size) for size in SIZES], moment2=second, **powers)
    betas = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "weight_decay": 0.01}
    found = {"limit": 1e32, "found": _filled(1, 0, torch.bool)}
    result: dict[str, Contender] = {
        "asgd_": (library.prepare("asgd", asgd, rate), 28, 0.85),
        "adam_": (library.prepare("adam", adam, rate | betas), 28, 0.85),
        "check_range_": (library.prepare("check", table(grad=grads, numel=SIZES), found), 4, None),
    }
    rows = table(x=grads, numel=SIZES, row=[_filled(9, 0, torch.float64) for _ in SIZES])
    bounds = {"bounds": _filled(3), "bound_count": 3}
    result["summarise_"] = library.prepare("summary", rows, bounds), 4, None
    side = math.isqrt(NUMEL) // 256 * 256
    tile = [{"logits": _buffer(torch.randn(side**2, device="cuda")), "rows": side, "columns": side}]
    for op, dtype, moved in (("fold", torch.float64, 4), ("weigh", torch.float32, 8)):
        totals = {name: _filled(side, 9, dtype) for name in ("of_rows", "of_columns")}
        result[f"{op}_tile_"] = library.prepare(op, tile, totals), moved * side**2 / NUMEL, None
    columns = [512 if size > 2048 and size % 512 == 0 else 0 for size in SIZES]
    codes = [
        _filled(c + size // c, 128, torch.uint8) if c else None
        for size, c in zip(SIZES, columns, strict=True)
    ]
    in_units = table(numel=SIZES, first_slot=slots[:-1], step=steps, codes=codes, columns=columns)
    residuals = [_filled(size) for size in SIZES]
    measured = table(
        span=in_units,
        grad=grads,
        up_residual=residuals,
        sketch=[_filled(32) for _ in SIZES],
        workspace=[_filled(size // 32 + 1024) for size in SIZES],
    )
    result["measure_"] = library.prepare("measure", measured, {"world_size": 1}), 8, None
    for codec in ("binary", "ternary", "4-bit"):
        width = structs.PACKET_BYTES[codec]
        packets = {
            "data": _filled(slots[-1] * width, 0, torch.uint8),
            "shards": 1,
            "length": slots[-1],
            "codec": structs.CODECS[codec],
        }
        arrival = {"arrival": {"packets": packets, "sources": 1}}
        apply, rule = {"apply": rate | arrival}, {"rule": {"mu": 0.9, "rescale_grad": 1}}
        moments = table(span=in_units, weights=weights, moment1=first, moment2=second, **powers)
        for name, op, tensors, options, moved in (
            (
                "encode_",
                "encode",
                table(span=in_units, grad=grads, residual=residuals),
                {"packets": packets},
                12,
            ),
            (
                "decode_",
                "decode",
                table(span=in_units, grad=[_filled(size) for size in SIZES]),
                arrival | {"world_size": 1},
                4,
            ),
            (
                "decode_momentum_",
                "momentum",
                table(span=spans, weights=weights, velocity=first),
                apply | rule,
                16,
            ),
            ("decode_adamw_", "adamw", moments, apply | betas, 24),
        ):
            launch = library.prepare(op, tensors, options)
            result[f"{name}, {codec}"] = launch, moved + width / 256, 0.8
    return result


def _milliseconds(step: Callable[[], Any], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="for a run under Nsight Compute")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")
    with tempfile.TemporaryDirectory() as folder:
        library = launchers.build_for_this_gpu(Path(folder))
    source, target = torch.randn(2, 2 * NUMEL, device="cuda")
    contenders: dict[str, Contender] = {COPY: (lambda: target.copy_(source), 16, None)}
    contenders |= _ours(library)
    if not args.no_peers:
        contenders |= {name: (*peer, None) for name, peer in peers.steps(SIZES).items()}
    rounds = [
        {name: _milliseconds(step, args.repeats) for name, (step, *_) in contenders.items()}
        for _ in range(args.rounds)
    ]
    times = {name: statistics.median(one[name] for one in rounds) for name in contenders}
    speeds = {name: moved * NUMEL / times[name] / 1e6 for name, (_, moved, _) in contenders.items()}
    print(f"{torch.cuda.get_device_name()}: {len(SIZES)} tensors, {NUMEL:,} elements")
    for name, (*_, target_share) in contenders.items():
        goal = f" (target {target_share:.0%})" if target_share else ""
        share = speeds[name] / speeds[COPY]
        print(f"  {name:40}{times[name]:8.3f} ms {speeds[name]:7.0f} GB/s {share:5.0%}{goal}")


if __name__ == "__main__":
    main()
