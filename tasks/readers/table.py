"""Reads a table as people save it: finds its header, and gives its rows by column name."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator import InputError, as_text
from tasks.readers.formats import RECORD_FORMATS, records, sheets, split_cells, text_lines
from tasks.readers.text import composed, format_of

SEPARATORS = ",;\t|"
MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "#div/0!", "#value!", "-", ".")
"""What stands for a missing value in a column of numbers."""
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
    decimal: str = "."
    """The decimal mark that its file may use beside the point."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


class MissingColumns(InputError):
    pass


def read_rows(path: Path, required: Sequence[str]) -> Iterator[Row]:
    """The rows that are not blank. The header is the first row that names all `required` columns."""
    required = [column_name(name) for name in required]
    if format_of(path) in RECORD_FORMATS:
        return _from_records(path, required)
    if _is_spreadsheet(path):
        return rows_of(path, _sheet(path, required), required)
    tried = []
    for start, line in enumerate(islice(text_lines(path), HEADER_WITHIN)):
        # A header of one column has no separator to go by.
        for separator in sorted(SEPARATORS, key=lambda each: (each not in line, each != _usual_separator(path))):
            tried.append([cell.strip().strip('"') for cell in line.split(separator)])
            if _is_header(tried[-1], required):
                return rows_of(path, split_cells(path, separator, start), required, decimal_mark(separator))
    raise _missing(path, required, tried)


def read_grid(path: Path) -> tuple[list[tuple[int, list[str]]], str]:
    """Of a sheet or delimited text that may lack a header: the rows that are not blank, and the decimal mark."""
    if _is_spreadsheet(path):
        return list(_filled(_sheet(path))), "."
    head = list(islice(text_lines(path), 200))
    separator = max("\t;|,", key=lambda separator: sum(separator in line for line in head))
    return list(_filled(split_cells(path, separator))), decimal_mark(separator)


def decimal_mark(separator: str) -> str:
    return "," if separator == ";" else "."


def as_number(cell: Any, decimal: str = ".") -> int | float | None:
    """None for what is no number. Leading zeros make a code, such as 007, and so do more digits than fit."""
    text = unicodedata.normalize("NFKC", str(cell)).replace("−", "-").replace(decimal, ".")
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]*)", text):
        return int(text) if len(text) <= 18 else None
    is_float = re.fullmatch(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?", text)
    return float(text) if is_float else None


def are_numbers(cells: Iterable[Any], decimal: str = ".") -> bool:
    given = [cell for cell in cells if str(cell).lower() not in MISSING]
    return bool(given) and all(as_number(cell, decimal) is not None for cell in given)


def typed_column(rows: Sequence[Row], name: str) -> list[Any]:
    """Numbers if all cells are numbers or missing, and else text."""
    cells, decimal = [row.cells.get(name) for row in rows], rows[0].decimal
    if not are_numbers(cells, decimal):
        return [None if cell in (None, "") else as_text(cell) for cell in cells]
    numbers = [as_number(cell, decimal) for cell in cells]
    if any(isinstance(number, float) for number in numbers):
        return [None if number is None else float(number) for number in numbers]
    return numbers


def text_among_numbers(columns: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    """A sentence about each column that is text although most of its cells are numbers."""
    for name, cells in columns.items():
        texts = [cell for cell in cells if isinstance(cell, str) and cell.lower() not in MISSING]
        odd = [text for text in texts if as_number(text, ",") is None]
        if 0 < len(odd) < len(texts) / 2:
            yield f"The column '{name}' is text, and not numbers, because of '{odd[0]}'."


def column_name(cell: Any) -> str:
    return "" if cell is None else "_".join(str(cell).lower().split())


def _is_spreadsheet(path: Path) -> bool:
    if format_of(path) in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: this format cannot be read; save it as .xlsx or .csv.")
    return format_of(path) == ".xlsx"


def _usual_separator(path: Path) -> str:
    return "\t" if format_of(path) == ".tsv" else ","


def _filled(grid: Grid) -> Iterator[tuple[int, list[Any]]]:
    """Without blank rows, and without the fences of a table that was copied out of Markdown."""
    rows = ((line, cells) for line, raw in grid if any(cells := [_clean(cell) for cell in raw]))
    return (row for row in rows if not re.fullmatch(r"```\w*", "".join(row[1])))


def _clean(cell: Any) -> Any:
    return composed(cell.replace("\r\n", "\n").strip()) if isinstance(cell, str) else cell


def _is_header(cells: Iterable[Any], required: Sequence[str]) -> bool:
    return set(required) <= set(map(column_name, cells))


def _missing(place: object, required: Sequence[str], candidates: Iterable[Iterable[Any]]) -> MissingColumns:
    nearest = max(
        ([column_name(cell) for cell in cells] for cells in candidates),
        key=lambda names: len(set(required) & set(names)),
        default=[],
    )
    lacking = ", ".join(name for name in required if name not in nearest)
    return MissingColumns(f"{place}: no column {lacking}; the table needs a header with {', '.join(required)}.")


def rows_of(path: Path, grid: Grid, required: Sequence[str], decimal: str = ".") -> Iterator[Row]:
    filled = _filled(grid)
    above = []
    for line, cells in islice(filled, HEADER_WITHIN):
        if _is_header(cells, required):
            header = _distinct(f"{path}:{line}", cells)
            break
        above.append(cells)
    else:
        raise _missing(path, required, above)
    for line, cells in filled:
        if [column_name(cell) for cell in cells] == header:  # Files joined end to end repeat their header.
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
        yield Row(path, line, {name: cell for name, cell in zip(header, padded, strict=False) if name}, decimal)


def _distinct(place: str, cells: Iterable[Any]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{place}: two columns are called '{twice}'; rename one.")
    return names


def _from_records(path: Path, required: Sequence[str]) -> Iterator[Row]:
    for line, record in records(path):
        place = f"{path}:{line}"
        if isinstance(record, dict) and not _is_header(record, required):  # They may be a level down.
            nested = [(outer, inner) for outer, inner in record.items() if isinstance(inner, dict)]
            record = {name: cell for _, inner in nested for name, cell in inner.items()} | record
            record |= {f"{outer}.{name}": cell for outer, inner in nested for name, cell in inner.items()}
        if not isinstance(record, dict) or not _is_header(record, required):
            raise _missing(place, required, [record] if isinstance(record, dict) else [])
        yield Row(path, line, dict(zip(_distinct(place, record), map(_clean, record.values()), strict=True)))


def _sheet(path: Path, required: Sequence[str] = ()) -> list[tuple[int, list[str]]]:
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
