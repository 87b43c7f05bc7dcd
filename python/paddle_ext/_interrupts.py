"""Holds signals back while state changes, so that a handler never sees half of a step."""

from __future__ import annotations

# Not `signal`, whose conversions to enums take a twentieth of a small model's step.
import _signal as signal  # type: ignore[import-not-found]
import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

# A scheduler can be told to send any signal before it preempts a job. Profilers keep their timers.
_SIGNALS = sorted(signal.valid_signals() - {signal.SIGPROF, signal.SIGVTALRM})
# The script's own handlers while ours stand in, and the frames of the signals that they are owed.
_handlers: dict[int, Any] = {}
_owed: dict[int, Any] = {}


def _on_main_thread() -> bool:
    """Python runs handlers nowhere else."""
    return threading.current_thread() is threading.main_thread()


def _note(number: int, frame: Any) -> None:
    is_repeated, _owed[number] = number in _owed, frame
    # So that Ctrl-C can stop a step which never ends. A SIGTERM often comes twice: from the
    # scheduler, and from the launcher.
    if is_repeated and number == signal.SIGINT:
        deliver()


def deliver() -> None:
    """Runs the handlers that are owed. Call it only where they may raise."""
    while _owed and _on_main_thread():
        number, frame = _owed.popitem()
        _handlers[number](number, frame)


@contextlib.contextmanager
def held() -> Iterator[None]:
    if _handlers or not _on_main_thread():
        yield
        return
    try:
        for number in itertools.compress(_SIGNALS, map(callable, map(signal.getsignal, _SIGNALS))):
            _handlers[number] = signal.getsignal(number)
            signal.signal(number, _note)
        yield
    finally:
        try:
            for held_number, handler in _handlers.items():
                # A handler that has run may have installed another.
                if signal.getsignal(held_number) is _note:
                    signal.signal(held_number, handler)
            deliver()
        finally:
            _handlers.clear()
            _owed.clear()
