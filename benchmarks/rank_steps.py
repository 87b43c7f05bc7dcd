"""A rank's training steps and their times. PyTorch stays out, as it would add to peak memory."""

import statistics
import time
from collections.abc import Callable

import paddle

by_name: dict[str, Callable[[], None]] = {}


def time_steps(name: str, count: int) -> float:
    """The median, in milliseconds."""
    times = []
    for _ in range(count):
        paddle.distributed.barrier()
        start = time.perf_counter()
        by_name[name]()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
