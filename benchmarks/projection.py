"""Projects the gain of compress under AdamW on nodes of 8 GPUs, from an H100's kernel times."""

import argparse
import math
from typing import NamedTuple

import numpy as np

from benchmarks import figures
from paddle_ext.distributed._core import layout, plan, sharded
from paddle_ext.distributed._core.codec import BINARY, BLOCK
from paddle_ext.distributed._options import BUCKET_NUMEL

DEVICES = 8
NODES = (2, 8, 32, 128)
GIGABITS = (1, 10, 25, 50, 100, 200, 400)
# Payload over wire bytes with 1,500-byte frames.
GOODPUT = 1448 / 1514
# The scales and the sketches add about 3% to the packets.
PACKED_BYTES = 1.03 * BINARY.packet_bytes / BLOCK
# The milliseconds for 61M elements, as `make gpu` has measured them. A sketch counts as a check.
CHECK, MEASURE, ENCODE, REDUCE, DECODE, RESCALE = 0.080, 0.451, 0.334, 0.095, 0.171, 0.328
# A bucket has six collectives, and makes one each time that another bucket starts.
LATE_BUCKETS = 5
BACKWARD = 2 / 3


class Job(NamedTuple):
    title: str
    parameters: float
    # On one device, which for the second is about 8,192 tokens at 350 TFLOPS.
    step_seconds: float
    is_sharded: bool


JOBS = Job("110M, DataParallel", 110e6, 0.15, False), Job("7B, sharded", 7e9, 1.0, True)


class Cluster(NamedTuple):
    nodes: int
    gigabits: float
    # Between two devices of a node, and for one message between nodes.
    node_bytes_a_second: float
    latency: float

    def across(self, size: float) -> float:
        """Returns the seconds of one reduce-scatter or all-gather of so many bytes."""
        return (self.nodes - 1) / self.nodes * size / (self.gigabits * 1.25e8 * GOODPUT)

    def within(self, size: float) -> float:
        return (DEVICES - 1) / DEVICES * size / self.node_bytes_a_second

    @property
    def rounds(self) -> float:
        """Each collective between the nodes pays for a message to every other one."""
        return (self.nodes - 1) * self.latency

    @property
    def vote(self) -> float:
        """It is gathered in one round, and sent down a tree."""
        return (1 + math.log2(self.nodes * DEVICES)) * self.latency


def dense_step(job: Job, cluster: Cluster, gradient_bytes: int) -> float:
    """Its gradients fully overlap the backward pass, and its weights the forward pass."""

    def leg(item_bytes: int) -> float:
        size = item_bytes * job.parameters
        return cluster.across(size) + cluster.within(size) + cluster.rounds

    backward = BACKWARD * job.step_seconds
    if job.is_sharded:
        return max(backward, leg(gradient_bytes)) + max(job.step_seconds - backward, leg(2))
    return job.step_seconds - backward + max(backward, 2 * leg(gradient_bytes))


def _buckets(numel: float, owners: int, parts: int) -> int:
    return math.ceil(numel / layout.bucket_limit(int(numel), owners, BUCKET_NUMEL, parts))


def compressed_step(job: Job, cluster: Cluster) -> float:
    """The codec takes the device's own time, and the votes wait for the other hosts."""
    ranks, packets = cluster.nodes * DEVICES, PACKED_BYTES * job.parameters
    link = 2 * cluster.across(packets) + cluster.within(4 * job.parameters + packets)
    if job.is_sharded:
        # Nothing overlaps. The metadata takes two collectives, and a rank encodes an eighth.
        scatters = _buckets(job.parameters / DEVICES, cluster.nodes, sharded.PARTS)
        link += (2 + scatters + _buckets(job.parameters, ranks, sharded.PARTS)) * cluster.rounds
        kernels, votes = 2 * CHECK + RESCALE + MEASURE + ENCODE / DEVICES + DECODE, 4
    else:
        # Each bucket has its own metadata, so four of its collectives are between the nodes.
        buckets = _buckets(job.parameters, ranks, plan.EARLY_PARTS)
        link += 4 * buckets * cluster.rounds
        link = max(link * min(1, LATE_BUCKETS / buckets), link - BACKWARD * job.step_seconds)
        kernels, votes = CHECK + MEASURE + ENCODE + 2 * REDUCE + DECODE + RESCALE, 3
    return job.step_seconds + link + kernels * 1e-3 * job.parameters / 61e6 + votes * cluster.vote


def gain(job: Job, cluster: Cluster, gradient_bytes: int) -> float:
    return dense_step(job, cluster, gradient_bytes) / compressed_step(job, cluster)


def break_even(job: Job, cluster: Cluster, gradient_bytes: int) -> float:
    """Returns the slowest link, in Gbit/s, on which compression no longer pays."""
    speeds = np.geomspace(0.1, 10_000, 1001).tolist()
    return next(x for x in speeds if gain(job, cluster._replace(gigabits=x), gradient_bytes) <= 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--node-gbps", type=float, default=300, help="between devices, in GB/s")
    parser.add_argument("--latency-us", type=float, default=30, help="of one message")
    args = parser.parse_args()
    clusters = [Cluster(nodes, 1, args.node_gbps * 1e9, args.latency_us / 1e6) for nodes in NODES]
    print("PROJECTION, not a measurement: steps a second over dense in float32 (and in 16 bits)")
    print("| job | nodes |", *(f"{gigabits} |" for gigabits in GIGABITS), "stops paying at |")
    with figures.panels("projection", len(JOBS)) as panels:
        for axes, job in zip(panels, JOBS, strict=True):
            for cluster in clusters:
                links = [cluster._replace(gigabits=gigabits) for gigabits in GIGABITS]
                wide, half = ([gain(job, link, size) for link in links] for size in (4, 2))
                cells = (f"{a:.2f} ({b:.2f}) |" for a, b in zip(wide, half, strict=True))
                ends = "{:.0f} ({:.0f}) |".format(*(break_even(job, cluster, n) for n in (4, 2)))
                print(f"| {job.title} | {cluster.nodes} |", *cells, ends)
                axes.loglog(GIGABITS, half, "o-", label=f"{cluster.nodes} nodes")
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set(title=f"{job.title}: a projection", xlabel="Gbit/s a node")
            axes.set_ylabel("speed over dense in 16 bits")
            axes.set_xticks(GIGABITS, map(str, GIGABITS))
            axes.set_yticks([0.5, 1, 2, 5, 10], ["0.5×", "1×", "2×", "5×", "10×"])
            axes.legend()


if __name__ == "__main__":
    main()
