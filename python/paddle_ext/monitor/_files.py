"""The names and tables of a dump."""

from __future__ import annotations

import csv
import io
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_LONGEST_NAME = 200


def safe_name(name: str) -> str:
    """Fit to be a file's name and a spreadsheet's cell. A usual name stays as it is."""
    safe = re.sub(r"^-|[^A-Za-z0-9_.-]", lambda found: f"_x{ord(found[0]):X}_", name)
    if len(safe) <= _LONGEST_NAME:
        return safe
    return f"{safe[: _LONGEST_NAME - 9]}_{zlib.crc32(safe.encode()):08x}"


def write_table(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """The file is whole or absent. Its byte-order mark is mstt's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.part")
    try:
        with partial.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows(rows)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_summary(path: Path) -> dict[str, dict[str, str]]:
    """Each parameter's cells by lower-case heading, also after a spreadsheet has saved it."""
    text = path.read_text("utf-8-sig", "replace")
    header = re.search(r'(?im)^.*?(?:param_name"? *([,;\t])|([,;\t]) *"?param_name)', text)
    if not header:
        raise ValueError(f"{path} has no header with param_name, in UTF-8.")
    lines = io.StringIO(text[header.start() :])
    table = csv.reader(lines, delimiter=header[1] or header[2], skipinitialspace=True)
    headings, *rows = ([cell.strip() for cell in row] for row in table if "".join(row).strip())
    named = (dict(zip(map(str.lower, headings), row, strict=False)) for row in rows)
    return {cells["param_name"]: cells for cells in named if cells.get("param_name")}
