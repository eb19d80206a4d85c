"""Reads a table as people save it: finds its header, and gives its rows by column name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator import InputError
from tasks.readers.formats import json_lines, parquet_records, read_json, sheets, split_cells, text_lines
from tasks.readers.text import composed, format_of

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50
"""How many lines may stand above the header."""

Grid = Iterable[tuple[int, Sequence[Any]]]


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, Any]
    """By column name, in lower case and with _ for spaces.

    Text is stripped; nothing is ever read as a number, a date or a missing value.
    """

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


class MissingColumns(InputError):
    pass


def read_rows(path: Path, required: Sequence[str]) -> list[Row]:
    """The rows that are not blank. The header is the first row that names all `required` columns."""
    match format_of(path):
        case ".parquet":
            return _from_records(path, enumerate(parquet_records(path), 1), required)
        case ".jsonl" | ".ndjson":
            return _from_records(path, json_lines(path), required)
        case ".json":
            document = read_json(path)
            return _from_records(path, enumerate(document if isinstance(document, list) else [document], 1), required)
        case ".xlsx":
            return _from_grid(path, sheet(path, required), required)
        case ".xls" | ".ods" | ".numbers":
            raise InputError(f"{path}: this format cannot be read; save it as .xlsx or .csv.")
    return _from_grid(path, _delimited(path, required), required)


def _name(cell: Any) -> str:
    return "" if cell is None else "_".join(str(cell).lower().split())


def _clean(cell: Any) -> Any:
    return composed(cell.replace("\r\n", "\n").strip()) if isinstance(cell, str) else cell


def _is_header(cells: Iterable[Any], required: Sequence[str]) -> bool:
    return set(required) <= set(map(_name, cells))


def _missing(place: object, required: Sequence[str], candidates: Iterable[Iterable[Any]]) -> MissingColumns:
    nearest = max(
        ([_name(cell) for cell in cells] for cells in candidates),
        key=lambda names: len(set(required) & set(names)),
        default=[],
    )
    lacking = ", ".join(name for name in required if name not in nearest)
    return MissingColumns(f"{place}: no column {lacking}; the table needs a header with {', '.join(required)}.")


def _from_grid(path: Path, grid: Grid, required: Sequence[str]) -> list[Row]:
    filled = ((line, cells) for line, raw in grid if any(cells := [_clean(cell) for cell in raw]))
    above = []
    for line, cells in islice(filled, HEADER_WITHIN):
        if _is_header(cells, required):
            header = _distinct(f"{path}:{line}", cells)
            break
        above.append(cells)
    else:
        raise _missing(path, required, above)
    rows = []
    for line, cells in filled:
        if [_name(cell) for cell in cells] == header:  # Files joined end to end repeat their header.
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}:{line}: {len(cells)} cells under {len(header)} column names; "
                "put quotes around a cell that holds the separator."
            )
        if any(name in required for name in header[len(cells) :]):
            raise InputError(f"{path}:{line}: only {len(cells)} of {len(header)} cells; complete the row or remove it.")
        padded = [*cells, *[""] * (len(header) - len(cells))]
        # The first column may number the rows, without a name.
        if any(cell and not name for name, cell in zip(header[1:], padded[1:], strict=False)):
            raise InputError(
                f"{path}:{line}: a cell under no column name; "
                "name the column, or put quotes around a cell that holds the separator."
            )
        rows.append(Row(path, line, {name: cell for name, cell in zip(header, padded, strict=False) if name}))
    return rows


def _distinct(place: str, cells: Iterable[Any]) -> list[str]:
    names = [_name(cell) for cell in cells]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{place}: two columns are called '{twice}'; rename one.")
    return names


def _from_records(path: Path, records: Iterable[tuple[int, Any]], required: Sequence[str]) -> list[Row]:
    rows = []
    for line, record in records:
        place = f"{path}:{line}"
        if not isinstance(record, dict) or not _is_header(record, required):
            raise _missing(place, required, [record] if isinstance(record, dict) else [])
        rows.append(Row(path, line, dict(zip(_distinct(place, record), map(_clean, record.values()), strict=True))))
    return rows


def _delimited(path: Path, required: Sequence[str]) -> Grid:
    found = text_lines(path)
    tried = []
    for start, line in enumerate(found[:HEADER_WITHIN]):
        for separator in SEPARATORS:
            tried.append([cell.strip().strip('"') for cell in line.split(separator)])
            if _is_header(tried[-1], required):
                return split_cells(path, found[start:], separator, start)
    raise _missing(path, required, tried)


def sheet(path: Path, required: Sequence[str] = ()) -> list[tuple[int, list[str]]]:
    """The cells, as text, of the one sheet that has the columns."""
    grids = sheets(path)
    fitting = [
        title
        for title, grid in grids.items()
        if any(any(cells) and _is_header(cells, required) for _, cells in grid[:HEADER_WITHIN])
    ]
    if len(fitting) > 1:
        raise InputError(f"{path}: the sheets {' and '.join(fitting)} could each be the table; keep one.")
    grid = grids[fitting[0]] if fitting else next(iter(grids.values()), [])
    width = max((len(cells) for _, cells in grid), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in grid]
