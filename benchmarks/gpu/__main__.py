"""Times the CUDA ops on Transformer-base's 183 tensors, as shares of a copy's bandwidth.

To profile them, run this with `--no-peers --rounds 1 --repeats 1` under
`ncu --set full -k regex:ProcessAll`.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import launchers, peers
from benchmarks.gpu.ours import Contender, Model
from benchmarks.sizes import transformer_base

SIZES = transformer_base(1)
NUMEL = sum(SIZES)
COPY = "device-to-device copy"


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
    parser.add_argument("--width", type=int, default=512, help="the matrices' columns")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")
    with tempfile.TemporaryDirectory() as folder:
        library = launchers.build_for_this_gpu(Path(folder))
    source, target = torch.randn(2, 2 * NUMEL, device="cuda")
    contenders = {COPY: Contender(lambda: target.copy_(source), 16)}
    contenders |= Model(library, SIZES, args.width, args.dtype).contenders()
    if not args.no_peers:
        contenders |= {name: Contender(*peer) for name, peer in peers.steps(SIZES).items()}
    rounds = [
        {name: _milliseconds(one.step, args.repeats) for name, one in contenders.items()}
        for _ in range(args.rounds)
    ]
    times = {name: statistics.median(one[name] for one in rounds) for name in contenders}
    speeds = {name: one.moved * NUMEL / times[name] / 1e6 for name, one in contenders.items()}
    print(f"{torch.cuda.get_device_name()}: {len(SIZES)} tensors, {NUMEL:,} elements")
    for name, one in contenders.items():
        goal = f" (target {one.target:.0%})" if one.target else ""
        share = speeds[name] / speeds[COPY]
        print(f"  {name:40}{times[name]:8.3f} ms {speeds[name]:7.0f} GB/s {share:5.0%}{goal}")


if __name__ == "__main__":
    main()
