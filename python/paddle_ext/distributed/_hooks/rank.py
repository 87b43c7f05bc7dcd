"""A rank under `paddle-ext run`: checks that all others are, compresses, and reports at its end."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import shlex
import time
from pathlib import Path
from typing import Any

import paddle.distributed as dist

from _paddle_ext_command import VARIABLE, report
from _paddle_ext_command.report import Report
from paddle_ext._paddle import process_groups
from paddle_ext.distributed._hooks.run import Automatic

# All ranks have just reached the store.
_ANSWER_SECONDS = 20.0


def start(variable: str) -> None:
    options, rank, process = json.loads(variable), dist.get_rank(), os.getpid()
    say = report.say if rank == 0 else lambda _: None
    bits = options["bits"]
    automatic = Automatic(bits, say, options["dense"], options["log_every"])
    words = [f"--bits={bits}"] * bool(bits)
    words += [f"--dense={pattern}" for pattern in options["dense"]]
    process_groups.after_joining(functools.partial(_expect_all, shlex.join(words)))
    path = "reports" in options and Path(options["reports"], f"{time.time_ns()}-{process}")

    def leave(found: Report) -> bool:
        """Writes it for `run`. Returns False if that has no folder, or the folder is gone."""
        with contextlib.suppress(FileNotFoundError):
            if path:
                found.write(path)
                return True
        return False

    leave(Report(rank, f"rank {rank} was killed before it could report"))

    @functools.cache
    def end() -> None:
        # A forked data loader inherits the exit handlers.
        if os.getpid() != process:
            return
        try:
            automatic.close()
        finally:
            if not leave(found := automatic.report()):
                say(report.last_line([found]))
            else:
                # That line goes to the terminal of `run`, which is not the job's own log.
                automatic.log()

    atexit.register(end)
    # A process that `spawn` has forked runs no other exit handlers.
    multiprocessing.util.Finalize(None, end, exitpriority=0)


def _expect_all(options: str, store: Any) -> None:
    """It takes no collective, since a rank that is not under `run` would never join one."""
    # From now on this rank's children, such as its data loaders, are left alone.
    os.environ.pop(VARIABLE, None)
    size, alike = dist.get_world_size(), f"paddle_ext/run/with {options}"
    store.add(alike, 1)
    count, deadline = store.add("paddle_ext/run", 1), time.monotonic() + _ANSWER_SECONDS
    while count < size and time.monotonic() < deadline:
        time.sleep(0.01)
        count = store.add("paddle_ext/run", 0)
    if count < size:
        raise RuntimeError(
            f"Only {count} of the job's {size} ranks were started under paddle-ext run. Start the "
            "command under it on every machine, each in a Python that has paddle-ext."
        )
    if (count := store.add(alike, 0)) < size:
        raise RuntimeError(
            f"Only {count} of the job's {size} ranks were started with this one's options of "
            f"paddle-ext run ({options or 'none'}). Give the same ones on every machine."
        )
