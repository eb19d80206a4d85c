"""Writes a table as Parquet, JSON Lines or CSV."""

from __future__ import annotations

import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError
from orchestrator.storage import staged_file
from orchestrator.tables import write_table

if TYPE_CHECKING:
    import pyarrow as pa


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(10_000):
        yield from batch.to_pylist()


def _json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity, so they become null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, list | dict):
        return _json(value)
    if isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))):
        return f"'{value}"
    return value


def write_csv(table: pa.Table, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, table.column_names))
        writer.writerows(map(_cell, row.values()) for row in _rows(table))


def _write_jsonl(table: pa.Table, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_json(row) + "\n" for row in _rows(table))


def export(table: pa.Table, path: Path) -> None:
    writers = {".parquet": lambda table, path: write_table(path, table), ".jsonl": _write_jsonl, ".csv": write_csv}
    if path.suffix.lower() not in writers:
        raise InputError(f"cannot tell the format of {path}; end its name with .parquet, .jsonl or .csv.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged_file(path) as staging:
            writers[path.suffix.lower()](table, staging)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}.") from None
