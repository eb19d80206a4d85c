"""Prints text and tables. Users' text is shown as it is, never read as markup or terminal commands."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, set_cell_size

if TYPE_CHECKING:
    import pyarrow as pa

MOST_ROWS = 60
NARROWEST_COLUMN = 24
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Outlet(io.RawIOBase):
    """Writes to a file descriptor from a thread, and drops what cannot be written."""

    def __init__(self, descriptor: int, writer: ThreadPoolExecutor) -> None:
        self._descriptor = descriptor
        self._writer = writer

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        try:
            self._writer.submit(self._send, bytes(data))
        except RuntimeError:  # The interpreter is ending, and has waited for the thread.
            self._send(bytes(data))
        return len(data)

    def _send(self, data: bytes) -> None:
        with suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]


def print_in_background() -> None:
    """From here on, a closed pipe, a full log or a reader that has paused cannot hold up this process's work."""
    writer = ThreadPoolExecutor(1, "output")
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            outlet = io.BufferedWriter(_Outlet(stream.fileno(), writer))
            setattr(sys, name, io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", line_buffering=True))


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


def megabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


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
