"""Wraps functions of Paddle's modules, classes and objects, until it is told to stop."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from paddle_ext._paddle import modes


class _OnObject:
    """A plain function would be shared with a deep copy of the object, and act on the original."""

    def __init__(self, call: Callable[..., Any], original: Any) -> None:
        functools.update_wrapper(self, original, updated=())
        self._call, self._original = call, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._original, memo)


class Patches:
    def __init__(self) -> None:
        # An owner, a name, our function, and what the owner itself had under that name.
        self._applied: list[tuple[Any, str, Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._applied)

    def has(self, owner: Any, name: str) -> bool:
        return any(applied[:2] == (owner, name) for applied in self._applied)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """A call becomes `around(the original, *its arguments)`."""
        original, applied = getattr(owner, name), self._applied

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            # If something else has wrapped this since, it must stay, and then just passes calls on.
            return around(original, *args, **kwargs) if applied else original(*args, **kwargs)

        wrapper = call if isinstance(owner, type | types.ModuleType) else _OnObject(call, original)
        self.set(owner, name, wrapper)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._applied.append((owner, name, value, vars(owner).get(name)))
        setattr(owner, name, value)

    def remove(self) -> None:
        applied, self._applied = self._applied, []
        while applied:
            owner, name, wrapper, hidden = applied.pop()
            if vars(owner).get(name) is wrapper and hidden:
                setattr(owner, name, hidden)
            elif vars(owner).get(name) is wrapper:
                delattr(owner, name)


# An optimizer's ways in, and the place of `params_grads` among each one's arguments.
STEP_ENTRIES = {"step": None, "apply_gradients": 0, "_apply_optimize": 2}


class StepHook:
    """Wraps the outermost call of each of an optimizer's steps, by whichever way it comes in."""

    def __init__(self, patches: Patches, around: Callable[[StepCall], Any]) -> None:
        self._patches, self._around = patches, around
        self._inside, self._groups_seen = False, 0

    def attach(self, optimizer: Any, name: str, place: int | None) -> None:
        @modes.untraced
        def entry(method: Any, *args: Any, **kwargs: Any) -> Any:
            if self._inside or (place is None and not modes.is_dynamic()):
                return method(*args, **kwargs)
            call = StepCall(method, list(args), kwargs, place)
            if isinstance(call.pairs, dict):
                # Fleet's wrappers call once for each parameter group.
                call.group_index = self._groups_seen
                self._groups_seen = (self._groups_seen + 1) % len(optimizer._param_groups)
                call.ends = self._groups_seen == 0
            self._inside = True
            try:
                return self._around(call)
            except BaseException:
                self._groups_seen = 0
                raise
            finally:
                self._inside = False

        self._patches.wrap(optimizer, name, entry)


class StepCall:
    def __init__(
        self, method: Any, args: list[Any], kwargs: dict[str, Any], place: int | None
    ) -> None:
        self._method, self._args, self._kwargs, self._place = method, args, kwargs, place
        self.group_index = 0
        # Whether this is the last call of its step.
        self.ends = True

    @property
    def begins(self) -> bool:
        return self.group_index == 0

    @property
    def pairs(self) -> Any:
        """The parameters and gradients: a list, a group's dict, or None where they are implied."""
        if self._place is not None and self._place < len(self._args):
            return self._args[self._place]
        return self._kwargs.get("params_grads")

    def take_closure(self) -> Any:
        """Removes it from the arguments of `step`. Returns None if there is none."""
        if self.pairs is not None:
            return None
        return self._args.pop(0) if self._args else self._kwargs.pop("closure", None)

    def proceed(self, pairs: Any = None) -> Any:
        """Calls the optimizer's own method, with other pairs if they are given."""
        args, kwargs = list(self._args), dict(self._kwargs)
        if pairs is not None and self._place is not None and self._place < len(args):
            args[self._place] = pairs
        elif pairs is not None:
            kwargs["params_grads"] = pairs
        return self._method(*args, **kwargs)

    def proceed_with_closure(self, closure: Callable[[], Any]) -> Any:
        return self._method(closure, **self._kwargs)
