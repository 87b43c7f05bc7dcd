"""Starts ranks on this machine with Paddle's launcher."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from paddle_ext import _processes


def command(ranks: int, log_dir: Path, host: str = "127.0.0.1") -> list[str]:
    """The script and its arguments follow."""
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--log_dir", str(log_dir)]
    return [*launcher, "--nproc_per_node", str(ranks), "--host", host]


def started(
    arguments: Sequence[str], log: Path, interface: str = "lo"
) -> AbstractContextManager[Any]:
    """Runs a launcher on the CPU. On leaving, it and its ranks are ended."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": interface,
        "PADDLE_DISTRI_BACKEND": "gloo",
    }
    # With it set, even to nothing, the launcher hands out GPUs.
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return _processes.started(arguments, log, environment)


def log_tails(log_dir: Path, lines: int = 15) -> str:
    return "\n".join(
        f"--- {log.name}\n{_processes.tail(log, lines)}"
        for log in sorted(log_dir.glob("workerlog.*")) or sorted(log_dir.glob("launcher*.log"))
    )
