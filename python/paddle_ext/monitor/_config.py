"""What to dump, from arguments or from mstt's JSON config. Each error names its key."""

from __future__ import annotations

import difflib
import itertools
import json
import math
import numbers
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_ext import _arguments

LEVELS = ("L0", "L1", "L2")
_COMMON_KEYS = ("task", "dump_path", "rank", "step", "grad_probe")
_OWN_KEYS = ("grad_level", "param_list", "bounds")


def _items(key: str, value: Any) -> list[Any]:
    if isinstance(value, str | numbers.Number | range):
        return [value]
    if isinstance(value, dict) or not isinstance(value, Iterable | None):
        raise TypeError(f"{key} must be a list, but is {value!r}.")
    return [] if value is None else list(value)


class Selection:
    """Steps or ranks: numbers and ranges such as "2-5", which include both ends. None is all."""

    def __init__(self, key: str, value: Any) -> None:
        self._ranges = []
        for item in _items(key, value):
            ends = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", str(item))
            chosen = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else item
            if not (isinstance(chosen, range) and chosen):
                raise ValueError(
                    f'{key} must hold numbers from 0 on, or ranges like "2-5", but has {item!r}.'
                )
            self._ranges.append(chosen)

    def __contains__(self, number: int) -> bool:
        return not self._ranges or any(number in chosen for chosen in self._ranges)


@dataclass(frozen=True)
class Config:
    dump_path: Path
    level: str
    names: list[str]
    steps: Selection
    ranks: Selection
    bounds: list[float]


def checked(
    dump_path: Any, grad_level: Any, param_list: Any, step: Any, rank: Any, bounds: Any
) -> Config:
    if not isinstance(dump_path, str | os.PathLike) or dump_path == "":
        raise TypeError(f"dump_path must be a path, but is {dump_path!r}.")
    if str(grad_level).upper() not in LEVELS:
        raise ValueError(f"grad_level must be one of {LEVELS}, but is {grad_level!r}.")
    names, edges = _items("param_list", param_list), _items("bounds", bounds)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"param_list must hold names, but is {param_list!r}.")
    if not all(
        isinstance(x, numbers.Real) and not isinstance(x, bool) and math.isfinite(x) for x in edges
    ) or any(low >= high for low, high in itertools.pairwise(edges)):
        raise ValueError(f"bounds must be finite numbers that rise, but is {bounds!r}.")
    selections = Selection("step", step), Selection("rank", rank)
    return Config(
        _arguments.path(dump_path).absolute(), grad_level.upper(), names, *selections, edges
    )


def arguments_in(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds {config!r}.")
    if config.get("task", "grad_probe") != "grad_probe":
        raise ValueError(f'task must be "grad_probe", but {path} has {config["task"]!r}.')
    if not isinstance(own := config.get("grad_probe", {}), dict):
        raise ValueError(f"grad_probe must be an object, but {path} has {own!r}.")
    # mstt's other tasks have keys in the same file, so only near misses of ours are refused.
    for key in config.keys() - set(_COMMON_KEYS):
        if near := difflib.get_close_matches(key.lower(), _COMMON_KEYS + _OWN_KEYS, 1, 0.8):
            where = " under grad_probe" if near[0] in _OWN_KEYS else ""
            raise ValueError(f"{path} has the key {key!r}; did you mean {near[0]!r}{where}?")
    for key in own.keys() - set(_OWN_KEYS):
        raise ValueError(f"{path} has the key {key!r} under grad_probe, which takes {_OWN_KEYS}.")
    return {key: config.get(key) for key in ("dump_path", "rank", "step")} | own
