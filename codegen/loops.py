"""Finds the CPU loops, for the table through which a launcher reaches an instruction set."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_LOOP = re.compile(r"(?m)^(template <typename T>\n)?PADDLE_EXT_LOOP (\w+) (\w+)\(([^)]*)\)")


class Loop(NamedTuple):
    # Whether it is compiled for both float and double.
    is_typed: bool
    result: str
    name: str
    parameters: str


def find(headers: Iterable[Path]) -> list[Loop]:
    return [
        Loop(bool(template), result, name, " ".join(parameters.split()))
        for header in headers
        for template, result, name, parameters in _LOOP.findall(header.read_text("utf-8"))
    ]
