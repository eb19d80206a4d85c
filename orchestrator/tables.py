"""A result's Arrow tables: saved, read, written as text, and stacked over several cells with a column per axis."""

from __future__ import annotations

import csv
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, JobError, suggest

if TYPE_CHECKING:
    import pyarrow as pa


def as_text(value: Any) -> str:
    """A value as a plan would spell it."""
    return str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def stack(parts: Sequence[tuple[Mapping[str, Any], pa.Table]]) -> pa.Table:
    """Concatenate (axis values, table) pairs, axes first. A column that a table lacks is null there.

    An axis that shares its name with a column of other values is called `<name>_axis`.
    """
    import numpy as np

    table = _concatenate([part for _, part in parts]).replace_schema_metadata(parts[0][1].schema.metadata)
    owner = np.repeat(np.arange(len(parts)), [part.num_rows for _, part in parts])
    for position, name in enumerate(dict.fromkeys(name for axes, _ in parts for name in axes)):
        values = [axes.get(name) for axes, _ in parts]
        column = _column(values).take(owner)
        if name in table.column_names and table[name].to_pylist() == column.to_pylist():
            table = table.drop_columns(name)
        table = table.add_column(position, f"{name}_axis" if name in table.column_names else name, column)
    return table


def _column(values: list[Any]) -> pa.Array:
    import pyarrow as pa

    kinds = {type(value) for value in values if value is not None}
    if len(kinds) < 2 or kinds == {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    return _as_texts(values)


def _as_texts(values: list[Any]) -> pa.Array:
    import pyarrow as pa

    return pa.array([None if value is None else as_text(value) for value in values], pa.string())


def _concatenate(tables: list[pa.Table]) -> pa.Table:
    """A column whose values no one type can hold exactly becomes text in all."""
    import pyarrow as pa

    types: dict[str, set[Any]] = {}
    for table in tables:
        for field in table.schema:
            types.setdefault(field.name, set()).add(field.type)
    for name in [name for name, found in types.items() if len(found) > 1]:
        try:
            having = [table.select([name]) for table in tables if name in table.column_names]
            pa.concat_tables(having, promote_options="permissive")
        except pa.ArrowException:
            tables = [
                table.set_column(at, name, _as_texts(table[name].to_pylist()))
                if (at := table.schema.get_field_index(name)) >= 0
                else table
                for table in tables
            ]
    return pa.concat_tables(tables, promote_options="permissive")


def as_table(rows: Any) -> pa.Table:
    """From an Arrow table, a data frame, a dict of columns or a list of rows."""
    import pyarrow as pa

    if isinstance(rows, list):
        rows = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    return pa.table(rows)


def write_table(path: Path, rows: Any, caption: str = "") -> None:
    import pyarrow.parquet as pq

    table = as_table(rows).replace_schema_metadata({"caption": caption} if caption else None)
    with path.open("wb") as file:
        pq.write_table(table, file, compression="zstd", write_page_checksum=True)


def read_table(folder: Path, name: str) -> pa.Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    path = folder / f"{name}.parquet"
    if not path.is_file():
        raise InputError(f"there is no table '{name}'; {suggest(name, (p.stem for p in folder.glob('*.parquet')))}")
    data = pa.BufferReader(path.read_bytes())  # Read first, so that a failing disk is not taken for damage.
    try:
        return pq.ParquetFile(data, page_checksum_verification=True).read()
    except (OSError, ValueError, pa.ArrowException):
        raise JobError(f"{path} is damaged; run the plan again to redo it.") from None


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


def write_jsonl(table: pa.Table, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_json(row) + "\n" for row in _rows(table))
