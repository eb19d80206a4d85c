"""Prints text and tables. Users' text is shown as it is, never read as markup or terminal commands."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, set_cell_size

if TYPE_CHECKING:
    import pyarrow as pa

MOST_ROWS = 60
NARROWEST_COLUMN = 24
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s"
    minutes = int(seconds // 60)
    return f"{minutes} min {int(seconds % 60)} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def some(names: Sequence[str], most: int = 10) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most:,} more" if len(names) > most else "")


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if 0.1 <= abs(value) < 1e7 or value == 0 else f"{value:.3g}"
    return "" if value is None else printable(str(value)).replace("\n", "\\n").replace("\t", " ")


def print_rows(header: Sequence[str], rows: Sequence[Sequence[Any]], *, clip: bool = False) -> None:
    """Aligned columns, numbers to the right. With `clip`, long text is cut to fit a terminal."""
    lines = [[_text(value) for value in row] for row in [header, *rows]]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(header))]
    numeric = [all(isinstance(row[column], int | float | None) for row in rows) for column in range(len(header))]
    if clip and sys.stdout.isatty():
        while sum(widths) + 2 * len(widths) > shutil.get_terminal_size().columns and max(widths) > NARROWEST_COLUMN:
            widths[widths.index(max(widths))] -= 1

    def fit(text: str, width: int, right: bool) -> str:
        if cell_len(text) > width:
            return set_cell_size(text, width - 1) + "…"
        return text.rjust(width) if right else set_cell_size(text, width)

    print("\n".join("  ".join(map(fit, line, widths, numeric)).rstrip() for line in lines), flush=True)


def print_table(table: pa.Table) -> None:
    if caption := (table.schema.metadata or {}).get(b"caption"):
        say(caption.decode())
    head = table.slice(0, MOST_ROWS)
    print_rows(table.column_names, list(zip(*(column.to_pylist() for column in head.columns), strict=True)), clip=True)
    if table.num_rows > MOST_ROWS:
        say(f"… {count(table.num_rows, 'row')} in all; `results --output FILE` writes them.")
