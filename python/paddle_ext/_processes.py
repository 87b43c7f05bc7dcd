"""Runs a program whose children must not outlive it."""

import contextlib
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil


@contextlib.contextmanager
def started(
    arguments: Sequence[str],
    log: Path,
    environment: Mapping[str, str],
    folder: Path | None = None,
    error_log: Path | None = None,
) -> Iterator[psutil.Popen]:
    """On leaving, the process and its descendants are ended. By default `log` gets stderr too."""
    # A child whose parent has ended is no descendant any more, and a launcher's ranks have sessions
    # of their own. But both inherit this.
    mark = f"PADDLE_EXT_JOB_{uuid.uuid4().hex}"
    with contextlib.ExitStack() as files:
        process = psutil.Popen(
            arguments,
            cwd=folder,
            env={**environment, mark: "1"},
            stdin=subprocess.DEVNULL,
            stdout=files.enter_context(log.open("wb")),
            stderr=files.enter_context(error_log.open("wb")) if error_log else subprocess.STDOUT,
        )
    try:
        yield process
    finally:
        members = [*process.children(recursive=True), process] if process.poll() is None else []
        # Again, until none has had time to start another.
        while members := members or _marked(mark) or _marked_after_a_pause(mark):
            while members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    members.pop().kill()
        process.wait()


def _marked(mark: str) -> list[psutil.Process]:
    marked = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if mark in (process := psutil.Process(pid)).environ():
                marked.append(process)
    return marked


def _marked_after_a_pause(mark: str) -> list[psutil.Process]:
    """A process shows no environment while it is starting another program."""
    time.sleep(0.05)
    return _marked(mark)


def tail(log: Path, lines: int = 15) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
