"""How much memory the current device can still give."""

from pathlib import Path

import paddle
import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    if paddle.get_device().startswith("gpu"):
        cuda = paddle.device.cuda
        return cuda.get_device_properties().total_memory - cuda.memory_allocated()
    available: int = psutil.virtual_memory().available
    # A container is killed at its own limit, which psutil does not see.
    for limit in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            available = min(available, int(text) - psutil.Process().memory_info().rss)
    return available
