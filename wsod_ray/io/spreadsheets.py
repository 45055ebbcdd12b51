"""CSV that a spreadsheet opens without running any of it."""

import csv
import io
from collections.abc import Iterable
from typing import Any, TextIO

from wsod_ray.io import storage


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. It takes one that starts with ' as text."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def quoting_writer(file: TextIO) -> Any:
    """Quoted, a ; in a name starts no new cell where that is the separator."""
    return csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)


def write_sheet(url: str, rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    quoting_writer(text).writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    storage.write(url, text.getvalue().encode())
