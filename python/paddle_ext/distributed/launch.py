"""Starts ranks on this machine with Paddle's launcher."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil


def command(ranks: int, log_dir: Path, host: str = "127.0.0.1") -> list[str]:
    """The script and its arguments follow."""
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--log_dir", str(log_dir)]
    return [*launcher, "--nproc_per_node", str(ranks), "--host", host]


@contextlib.contextmanager
def started(arguments: Sequence[str], log: Path, interface: str = "lo") -> Iterator[psutil.Popen]:
    """Runs a launcher on the CPU. On leaving, it and its ranks are ended."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": interface,
        "PADDLE_DISTRI_BACKEND": "gloo",
    }
    # With it set, even to nothing, the launcher hands out GPUs.
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    with log.open("wb") as output:
        process = psutil.Popen(arguments, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        # Each rank has a process group of its own, so ending the launcher would leave them.
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def log_tails(log_dir: Path, lines: int = 15) -> str:
    return "\n".join(
        f"--- {log.name}\n" + "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
        for log in sorted(log_dir.glob("workerlog.*")) or sorted(log_dir.glob("launcher*.log"))
    )
