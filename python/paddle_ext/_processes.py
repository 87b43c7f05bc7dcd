"""Runs a program whose children must not outlive it."""

import contextlib
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil


@contextlib.contextmanager
def started(
    arguments: Sequence[str], log: Path, environment: Mapping[str, str], folder: Path | None = None
) -> Iterator[psutil.Popen]:
    """On leaving, the process and its descendants are ended."""
    with log.open("wb") as output:
        process = psutil.Popen(
            arguments,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        yield process
    finally:
        # Each of a launcher's ranks has a process group of its own, so a signal would miss them.
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def tail(log: Path, lines: int = 15) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
