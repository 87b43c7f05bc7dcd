"""Finds the parameters that `dense` names."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

import paddle


def checked(dense: Any) -> list[str]:
    patterns = [dense] if isinstance(dense, str) else dense or []
    if not (isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns)):
        raise TypeError(f"dense must be a pattern or a list of them, but is {dense!r}.")
    return list(patterns)


def matching(patterns: Sequence[str], models: Iterable[paddle.nn.Layer]) -> set[int]:
    """The ids of those whose name matches, or the name of a layer that they are in."""
    names: dict[str, set[int]] = {}
    for model in models if patterns else ():
        for prefix, layer in model.named_sublayers(include_self=True):
            for own, param in layer.named_parameters(prefix, include_sublayers=False):
                # As in a state_dict, a wrapper adds nothing to a name.
                words = [word for word in own.split(".") if word != "_layers"]
                for end in range(len(words)):
                    names.setdefault(".".join(words[: end + 1]), set()).add(id(param))
    found: set[int] = set()
    for pattern in patterns:
        if not (chosen := fnmatch.filter(names, pattern)):
            near = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
            raise ValueError(
                f"dense has {pattern!r}, which matches no parameter. The nearest names are {near}."
            )
        found.update(*map(names.__getitem__, chosen))
    return found
