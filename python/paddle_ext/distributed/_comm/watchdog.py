"""Waits for other ranks, and says which ranks and in which call when that takes long."""

from __future__ import annotations

import contextlib
import enum
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import paddle.distributed as dist

from paddle_ext import _interrupts
from paddle_ext._paddle.process_groups import job_store

# As long as Paddle means to wait on NCCL.
TIMEOUT_SECONDS = 30 * 60
# A rank that has waited half of this says so in Paddle's store, where the others look.
_REPORT_SECONDS = 30.0
_TICK_SECONDS = 1.0
# The longest that TCP waits before it tries a link again.
_RETRANSMIT_SECONDS = 120.0
# Each with what tells it to stop. Only the last one may not have been told.
_watchdogs: list[tuple[threading.Thread, threading.Event]] = []


class Call(enum.IntEnum):
    """All ranks must make these calls in the same order."""

    SETUP = 1
    BACKWARD = enum.auto()
    STEP = enum.auto()
    CONFIRM = enum.auto()
    CLIP = enum.auto()
    CLOSURE = enum.auto()
    CONSOLIDATE = enum.auto()
    LOAD = enum.auto()
    LOSS = enum.auto()
    PROGRAM = enum.auto()
    AUDIT = enum.auto()
    READ = enum.auto()

    def describe(self) -> str:
        return {
            Call.SETUP: "the setup of a compressed optimizer or of compress()",
            Call.BACKWARD: "a training step's backward()",
            Call.STEP: "a training step (backward() or step())",
            Call.CONFIRM: "a step() whose gradients have travelled",
            Call.CLIP: "a step's grad_clip",
            Call.CLOSURE: "a step's closure",
            Call.CONSOLIDATE: "consolidated_state_dict()",
            Call.LOAD: "set_state_dict()",
            Call.LOSS: "contrastive_loss()",
            Call.PROGRAM: "a run of a static program",
            Call.AUDIT: "a training step's comparison of the replicas",
            Call.READ: "a read from the GPU",
        }[self]


class _Wait(NamedTuple):
    call: Call
    ranks: Sequence[int]
    # Tells this wait from the next.
    number: int


class _Process:
    call = Call.SETUP
    waits = 0
    wait: _Wait | None = None
    # Why no collective can be trusted any more.
    fault: str | None = None
    # By a group's ranks: how many calls it has begun.
    calls: dict[tuple[int, ...], int] = {}  # noqa: RUF012 - one for the process
    # Of a call that an error has ended: its key in the store, its number of ranks, and what it was.
    left_early: tuple[str, int, Call] | None = None


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 16} more" * (len(ranks) > 16)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"


def is_out_of_step() -> bool:
    return bool(_Process.fault or _Process.left_early)


def begin(call: Call, ranks: Sequence[int]) -> None:
    """Comes before a call's first collective, and raises if the ranks are out of step."""
    if _Process.left_early:
        _check_that_all_left(*_Process.left_early)
    if _Process.fault:
        raise RuntimeError(
            f"{_Process.fault}, so the ranks are out of step. Start the job again; this rank's "
            "state_dict() can still be saved."
        )
    _Process.call = call
    _Process.calls[tuple(ranks)] = _Process.calls.get(tuple(ranks), 0) + 1


@contextlib.contextmanager
def together(ranks: Sequence[int]) -> Iterator[None]:
    """Goes around collectives that the ranks have agreed to make. Gloo aborts the process if a rank
    that has left them makes another, unless the other ranks have left too."""
    number = _Process.calls.get(tuple(ranks), 0)
    try:
        yield
    except BaseException:
        if not is_out_of_step():
            key = f"paddle_ext/left/{zlib.crc32(repr(list(ranks)).encode())}/{number}"
            _Process.left_early = key, len(ranks), _Process.call
            with contextlib.suppress(Exception):
                job_store().add(key, 1)
        raise


def _check_that_all_left(key: str, size: int, call: Call) -> None:
    deadline = time.monotonic() + _REPORT_SECONDS / 3
    while (left := job_store().add(key, 0)) < size and time.monotonic() < deadline:
        time.sleep(0.05)
    _Process.left_early = None
    if left < size:
        _Process.fault = f"An error ended {call.describe()} on this rank, but not on all others"


def wait(is_done: Callable[[float], bool], ranks: Sequence[int], interruptible: bool) -> None:
    """`is_done` waits for up to so many seconds. Only a wait that comes before any change of state
    is `interruptible`, and only once it is slow: otherwise all ranks can finish the step. Any wait
    that lasts long enough to be reported lets signal handlers run."""
    try:
        is_in_time = _ends_in_time(_Process.call, is_done, ranks, interruptible)
    except BaseException:
        _Process.fault = f"This rank was interrupted while it waited in {_Process.call.describe()}"
        raise
    if not is_in_time:
        raise _give_up(_Process.call)


def wait_to_read(is_done: Callable[[float], bool]) -> None:
    """It may be the script's own read, after which Ctrl-C leaves the ranks in step."""
    if not _ends_in_time(Call.READ, is_done, range(dist.get_world_size()), True):
        raise _give_up(Call.READ)


def _ends_in_time(
    call: Call, is_done: Callable[[float], bool], ranks: Sequence[int], interruptible: bool
) -> bool:
    _start_watchdog()
    _Process.waits += 1
    _Process.wait, start = _Wait(call, ranks, _Process.waits), time.monotonic()
    try:
        while not (done := is_done(_TICK_SECONDS)):
            if (waited := time.monotonic() - start) >= TIMEOUT_SECONDS:
                break
            if interruptible or waited >= _REPORT_SECONDS:
                _interrupts.deliver()
    finally:
        _Process.wait = None
    return done


def _give_up(call: Call) -> RuntimeError:
    _Process.fault = f"This rank gave up after {TIMEOUT_SECONDS:,} s in {call.describe()}"
    return RuntimeError(f"{_Process.fault}. The link is down, or another rank is stuck or gone.")


def lose(error: Exception) -> RuntimeError:
    """Returns the error to raise for a collective that has failed."""
    _Process.fault = f"A collective failed in {_Process.call.describe()}"
    return RuntimeError(
        f"{_Process.fault}. The link has broken, or another rank has ended: it failed, or had "
        f"fewer batches than this one. {error}"
    )


def _start_watchdog() -> None:
    if not _watchdogs or _watchdogs[-1][1].is_set():
        stopped = threading.Event()
        thread = threading.Thread(None, _watch, "paddle_ext_watchdog", (stopped,), daemon=True)
        _watchdogs[:] = [*(one for one in _watchdogs if one[0].is_alive()), (thread, stopped)]
        thread.start()


def stop_watchdog(is_final: bool = False) -> None:
    """The next wait starts it again. A job that has failed does not wait for a dead link."""
    for thread, stopped in _watchdogs:
        stopped.set()
        thread.join(_RETRANSMIT_SECONDS if is_final and not _Process.fault else _TICK_SECONDS)


def _watch(stopped: threading.Event) -> None:
    while not stopped.wait(_TICK_SECONDS):
        if current := _Process.wait:
            # The store is in rank 0's process, which may have ended.
            with contextlib.suppress(Exception):
                _follow(current, stopped)


def _follow(current: _Wait, stopped: threading.Event) -> None:
    start, key = time.monotonic(), f"paddle_ext/waiting/{dist.get_rank()}"

    def lasts(seconds: float) -> bool:
        while _Process.wait == current and time.monotonic() < start + seconds:
            if stopped.wait(_TICK_SECONDS):
                return False
        return _Process.wait == current

    if not lasts(_REPORT_SECONDS / 2):
        return
    # `add` is the only call that reads a key without waiting for it to exist.
    job_store().add(key, current.call)
    try:
        seconds = _REPORT_SECONDS
        while lasts(seconds):
            # Asking the store takes as long as the link to it is down.
            if (report := _report(current, seconds)) and _Process.wait == current:
                print(report, file=sys.stderr, flush=True)
            seconds *= 2
    finally:
        job_store().add(key, -current.call)


def _report(current: _Wait, seconds: float) -> str:
    calls = {rank: job_store().add(f"paddle_ext/waiting/{rank}", 0) for rank in current.ranks}
    start = (
        f"paddle-ext: rank {dist.get_rank()} has waited {seconds:.0f} s in "
        f"{current.call.describe()}"
    )
    absent = [rank for rank, call in calls.items() if call != current.call]
    if not absent:
        return f"{start}, as have all of {name_ranks(current.ranks)}. The link may be slow or down."
    elsewhere = "".join(
        f" Meanwhile {name_ranks(there)} waited in {call.describe()}."
        for call in Call
        if (there := [rank for rank in absent if calls[rank] == call])
    )
    cause = (
        "Every rank must make these calls in the same order."
        if elsewhere
        else "Nothing has been heard from there: the link may be down, or a rank may be busy, "
        "stuck or out of batches."
    )
    return f"{start} for {name_ranks(absent)}.{elsewhere} {cause}"
