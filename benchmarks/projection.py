"""Projects the gain of compress on nodes of 8 devices from the codec's cost on this CPU."""

import argparse
from typing import Any

import paddle

from benchmarks import figures
from benchmarks.timing import floors, medians
from paddle_ext import _ops

DEVICES = 8
# A two-level bucket has four collectives, and makes one each time that another bucket starts.
BUCKETS, LATE_BUCKETS = 8, 3
NODES = (2, 8, 32, 128)
GIGABITS = (1, 2.5, 10, 25, 50, 100)
# Payload over wire bytes with 1,500-byte frames.
GOODPUT = 1448 / 1514


def codec_cost(numel: int = 2**24) -> float:
    """A rank's extra work in two levels of 2 nodes, in units of the floor of Momentum's update."""
    blocks, world = numel // 256, 2 * DEVICES
    grad, mean = ([paddle.randn([numel])] for _ in range(2))
    common: dict[str, Any] = {"step": [paddle.zeros([1], "int64")], "first_slot": [0]}

    def packets(shards: int, width: int) -> Any:
        return paddle.zeros([shards, blocks // world, width], "uint8")

    def reducer(received: Any, shards: int) -> Any:
        residual, copy = (paddle.zeros([shards * numel // world]) for _ in range(2))
        own = {"residual": [copy], "packets": packets(shards, 34), "numel": [numel]}

        # With overlap it works on a copy of the residual, which is copied back after the vote.
        def reduce() -> None:
            paddle.assign(residual, copy)
            _ops.reduce_(
                bits=1, received=received, first_shard=0, world_size=world, **own, **common
            )
            paddle.assign(copy, residual)

        return reduce

    dense, packed = packets(world, 1024), packets(world, 34)
    shards: dict[str, Any] = {"numel": [numel], "first_shard": 0, "world_size": world}
    stages = {
        "check": lambda: _ops.check_range_(grad=grad, found=paddle.zeros([1], "bool"), limit=1e32),
        "pack": lambda: _ops.encode_(bits=32, grad=grad, packets=dense, **common),
        "reduce in the node": reducer(dense, 2),
        "reduce between nodes": reducer(packets(2, 34), 1),
        "decode": lambda: _ops.decode_(
            bits=1, grad=mean, packets=packed, reduced=True, **shards, **common
        ),
    }
    times = medians(stages | {"floor": floors(numel, "momentum")["momentum floor"]}, 3)
    floor = times.pop("floor")
    print("measured, in floors:", {name: round(took / floor, 2) for name, took in times.items()})
    return sum(times.values()) / floor


def speed_up(args: argparse.Namespace, cost: float, nodes: int, gigabits: float) -> float:
    compute, latency = args.step_ms / 1e3, args.latency_us / 1e6
    wire = 2 * (nodes - 1) / nodes * 4 * args.parameters / (gigabits * 1.25e8 * GOODPUT)
    in_node = (DEVICES - 1) / DEVICES * 4 * args.parameters / (args.node_gbps * 1e9)
    dense = wire + 2 * in_node + 2 * (nodes - 1) * latency
    ours = wire * 34 / 1024 + in_node * (1 + 34 / 1024) + 2 * BUCKETS * (nodes - 1) * latency
    # Both hide behind the backward pass, two thirds of a step. Dense may hide wholly.
    # Our last buckets and two votes can't, and the codec takes the device's own time.
    hidden = compute * 2 / 3
    codec = cost * 20 * args.parameters / (args.memory_gbps * 1e9)
    votes = 2 * (nodes - 1) * latency
    ours = max(ours * LATE_BUCKETS / BUCKETS, ours - hidden) + codec + votes
    return float((compute + max(0, dense - hidden)) / (compute + ours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=float, default=110e6)
    parser.add_argument("--step-ms", type=float, default=150, help="on one device")
    parser.add_argument("--memory-gbps", type=float, default=1500, help="a device's, in GB/s")
    parser.add_argument("--node-gbps", type=float, default=100, help="between devices, in GB/s")
    parser.add_argument("--latency-us", type=float, default=30, help="of one message")
    args = parser.parse_args()
    cost = codec_cost()
    print(f"PROJECTION, not a measurement: steps a second over dense (codec: {cost:.2f} floors)")
    print("nodes" + "".join(f"{gigabits:8g}" for gigabits in GIGABITS), "Gbit/s")
    with figures.panels("projection") as (axes,):
        for nodes in NODES:
            gains = [speed_up(args, cost, nodes, gigabits) for gigabits in GIGABITS]
            print(f"{nodes:5}" + "".join(f"{gain:8.2f}" for gain in gains))
            axes.loglog(GIGABITS, gains, "o-", label=f"{nodes} nodes")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(
            title="Projection, not a measurement", xlabel="Gbit/s a node", ylabel="speed over dense"
        )
        axes.set_xticks(GIGABITS, map(str, GIGABITS))
        axes.set_yticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
        axes.legend()


if __name__ == "__main__":
    main()
