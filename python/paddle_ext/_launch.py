"""Starts ranks on this machine with Paddle's launcher."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import paddle

from paddle_ext import _processes


def command(ranks: int, log_dir: Path, host: str = "127.0.0.1", on_gpus: bool = False) -> list[str]:
    """Returns the command up to the script and its arguments."""
    launcher = ["-m", "paddle.distributed.launch", "--log_dir", str(log_dir)]
    options = ["--nproc_per_node", str(ranks), "--host", host, "--enable_gpu_log", "False"]
    return ["env", *_devices(ranks, on_gpus), sys.executable, *launcher, *options]


def _devices(ranks: int, on_gpus: bool) -> list[str]:
    """The launcher gives each rank one of the GPUs that it finds, or that the variable lists, and
    fails if they are too few. So the CPU's ranks each get a GPU that does not exist."""
    if on_gpus:
        return ["PADDLE_DISTRI_BACKEND=nccl"]
    hidden = [f"CUDA_VISIBLE_DEVICES={','.join(['-1'] * ranks)}"]
    devices = hidden if paddle.is_compiled_with_cuda() else ["-u", "CUDA_VISIBLE_DEVICES"]
    return [*devices, "PADDLE_DISTRI_BACKEND=gloo"]


def started(
    arguments: Sequence[str], log: Path, interface: str = "lo"
) -> AbstractContextManager[Any]:
    """Runs a launcher. On leaving, it and its ranks are ended."""
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface)
    return _processes.started(arguments, log, os.environ | interfaces)


def log_tails(log_dir: Path, lines: int = 15) -> str:
    return "\n".join(
        f"--- {log.name}\n{_processes.tail(log, lines)}"
        for log in sorted(log_dir.glob("workerlog.*")) or sorted(log_dir.glob("launcher*.log"))
    )
