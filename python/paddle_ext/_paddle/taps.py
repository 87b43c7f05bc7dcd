"""Shows tensors to a Python function: at once in dynamic mode, and in every run of a program."""

from __future__ import annotations

import secrets
import traceback
from collections.abc import Callable

from paddle_ext._paddle import callback, modes, ops
from paddle_ext._paddle.direct import OpSpec, Slot
from paddle_ext._paddle.modes import Tensor

# Is given where its tensors start among the tap's, since the legacy IR shows them one by one.
Visitor = Callable[[int, list[Tensor]], None]

_INPUTS = Slot("x", is_list=True, optional=False), Slot("turn", is_list=False, optional=False)
_TAP = OpSpec("paddle_ext_tap", -1, _INPUTS, ("token", "index"), (("turn_out", 1),))
_listeners: dict[int, tuple[Callable[[int], bool], Visitor, bool]] = {}


def _show(tensors: callback.Tensors, token: int, first: int) -> None:
    # Closed taps, and those of a saved program, have no listener.
    if token in _listeners:
        wanted, visit, raises = _listeners[token]
        try:
            if wanted(first):
                with tensors as shown:
                    visit(first, shown)
        except Exception:
            if raises:
                raise
            traceback.print_exc()


callback.register(_TAP, _show)


class Taps:
    """A program runs them in the order in which they were added."""

    def __init__(self, raises: bool = False) -> None:
        """A visitor's error ends a program's run if it `raises`, and is otherwise only printed."""
        self._raises = raises
        self._tokens: list[int] = []

    def add(
        self, tensors: Callable[[], list[Tensor]], wanted: Callable[[int], bool], visit: Visitor
    ) -> None:
        """`wanted` is asked first, so that other steps cost next to nothing."""
        if modes.is_dynamic():
            if wanted(0):
                visit(0, tensors())
            return
        if not (shown := tensors()):
            return
        self._tokens.append(token := secrets.randbits(63))
        _listeners[token] = wanted, visit, self._raises
        ops.run_op(_TAP, (shown, ops.turn(_TAP.name)), (token, list(range(len(shown)))))

    def close(self) -> None:
        while self._tokens:
            del _listeners[self._tokens.pop()]
