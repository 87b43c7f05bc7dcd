"""Holds Ctrl-C back while state changes, so that a handler never sees half of a step."""

from __future__ import annotations

# Not `signal`, whose conversions to enums take a twentieth of a small model's step.
import _signal as signal  # type: ignore[import-not-found]
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

# A job that saves a checkpoint when it is preempted does so on SIGTERM.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The script's own handlers while ours stand in, and the frames of the signals that they are owed.
_handlers: dict[int, Any] = {}
_owed: dict[int, Any] = {}


def _on_main_thread() -> bool:
    """Python runs handlers nowhere else."""
    return threading.current_thread() is threading.main_thread()


def _note(number: int, frame: Any) -> None:
    is_repeated, _owed[number] = number in _owed, frame
    # So that a step which never ends can still be stopped.
    if is_repeated:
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
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                _handlers[number] = handler
                signal.signal(number, _note)
        yield
    finally:
        try:
            for held_number, handler in _handlers.items():
                signal.signal(held_number, handler)
            deliver()
        finally:
            _handlers.clear()
            _owed.clear()
