"""A result's Arrow tables: saved, read, and stacked over several cells with a column per axis."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, suggest

if TYPE_CHECKING:
    import pyarrow as pa


def as_text(value: Any) -> str:
    """A value as a plan would spell it."""
    return str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def stack(parts: Sequence[tuple[Mapping[str, Any], pa.Table]]) -> pa.Table:
    """Concatenate (axis values, table) pairs, axes first. A column that a table lacks is null there.

    An axis that shares its name with a column of other values is called `<name>_axis`.
    """
    import numpy as np
    import pyarrow as pa

    table = _concatenate([part for _, part in parts]).replace_schema_metadata(parts[0][1].schema.metadata)
    owner = np.repeat(np.arange(len(parts)), [part.num_rows for _, part in parts])
    for position, name in enumerate(dict.fromkeys(name for axes, _ in parts for name in axes)):
        values = [axes.get(name) for axes, _ in parts]
        kinds = {type(value) for value in values if value is not None}
        if len(kinds) > 1 and kinds != {int, float}:
            values = [None if value is None else as_text(value) for value in values]
        column = pa.array(values).take(owner)
        if name in table.column_names and table[name].to_pylist() == column.to_pylist():
            table = table.drop_columns(name)
        table = table.add_column(position, f"{name}_axis" if name in table.column_names else name, column)
    return table


def _concatenate(tables: list[pa.Table]) -> pa.Table:
    """A column that holds text in one table and numbers in another becomes text in all."""
    import pyarrow as pa

    text = {field.name for table in tables for field in table.schema if pa.types.is_string(field.type)}
    schemas = (pa.schema(f.with_type(pa.string()) if f.name in text else f for f in table.schema) for table in tables)
    tables = [table if table.schema == s else table.cast(s) for table, s in zip(tables, schemas, strict=True)]
    return pa.concat_tables(tables, promote_options="permissive")


def write_table(path: Path, rows: Any, caption: str = "") -> None:
    """Write an Arrow table, a data frame, a dict of columns or a list of rows as Parquet."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if isinstance(rows, list):
        rows = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    pq.write_table(
        pa.table(rows).replace_schema_metadata({"caption": caption} if caption else None), path, compression="zstd"
    )


def read_table(folder: Path, name: str) -> pa.Table:
    import pyarrow.parquet as pq

    path = folder / f"{name}.parquet"
    if not path.is_file():
        raise InputError(f"there is no table '{name}'; {suggest(name, (p.stem for p in folder.glob('*.parquet')))}")
    with pq.ParquetFile(path) as file:
        return file.read()
