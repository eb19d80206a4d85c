"""Reads a table as people save it: delimited text, .xlsx, JSON or Parquet, by the names in its header."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from orchestrator import InputError, as_text
from tasks.data.text import MAX_LINE_BYTES, composed, format_of, raw_lines

MAX_XLSX_BYTES = 2 << 30
RECORD_FORMATS = (".parquet", ".jsonl", ".ndjson", ".json")
"""Those whose tables cannot lack a header."""


class StrayQuote(InputError):
    pass


def _quoted_cells(path: Path, separator: str, start: int) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_LINE_BYTES)
    # A carriage return inside a line would end the row. NUL cannot occur in the text, so it stands in meanwhile.
    guarded = (
        line.rstrip("\r\n").rstrip(" ").replace("\r", "\0") + "\n" for line in islice(text_lines(path), start, None)
    )
    reader, line = csv.reader(guarded, delimiter=separator, strict=True, skipinitialspace=True), start + 1
    try:
        for cells in reader:
            yield line, [cell.replace("\0", "\r") for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise StrayQuote(
            f"{path}:{line}: a stray quotation mark ({error}); double the ones inside a quoted cell."
        ) from None


def split_cells(path: Path, separator: str, start: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and cells, after the first `start` lines."""
    with suppress(StrayQuote):
        rows = _quoted_cells(path, separator, start)
        if separator != "\t" or not any("\t" in cell for _, cells in rows for cell in cells):
            return _quoted_cells(path, separator, start)
    # Tab-separated text is often written without any quoting, and then its quotation marks are just text.
    numbered = islice(enumerate(text_lines(path), 1), start, None)
    return ((number, text.rstrip("\r\n").split("\t")) for number, text in numbered)


def text_lines(path: Path) -> Iterator[str]:
    first = list(islice(lines := raw_lines(path), 2))
    return io.StringIO(first[0], newline=None) if len(first) == 1 else chain(first, lines)  # Old Macs have CR alone.


def sheets(path: Path) -> dict[str, list[tuple[int, list[str]]]]:
    """Each sheet's rows, as text."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_XLSX_BYTES:
                raise InputError(f"{path}: unpacks to over {MAX_XLSX_BYTES >> 30} GiB; save it as CSV or Parquet.")
        with path.open("rb") as file:
            grids = {}
            for each in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                each.reset_dimensions()  # Some programs record a wrong size.
                grids[each.title] = [
                    (line, [_sheet_text(cell) for cell in cells]) for line, cells in enumerate(each.values, 1)
                ]
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise InputError(f"{path}: not a readable .xlsx file ({error}); save it again, or as CSV.") from None
    return grids


def _sheet_text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{first_line + error.lineno - 1}: not valid JSON ({error.msg}); correct it.") from None
    except RecursionError:
        raise InputError(f"{path}:{first_line}: nested too deeply; flatten it.") from None


def read_json(path: Path) -> Any:
    return _decode("".join(raw_lines(path)), path, 1)


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    return (
        (number, _decode(line.strip(), path, number)) for number, line in enumerate(raw_lines(path), 1) if line.strip()
    )


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(4096):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({error}); write it again.") from None


def records(path: Path) -> Iterator[tuple[int, Any]]:
    """The records of Parquet or JSON, each with its line or number."""
    if format_of(path) == ".parquet":
        return enumerate(parquet_records(path), 1)
    if is_json_lines(path):
        return json_lines(path)
    document = read_json(path)
    if not isinstance(document, dict):
        return enumerate(document if isinstance(document, list) else [document], 1)
    # A data frame's columns, as lists or by row number.
    columns = [list(each.values()) if isinstance(each, dict) and "0" in each else each for each in document.values()]
    if all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
        return enumerate((dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)), 1)
    return iter([(1, document)])


def is_json_lines(path: Path) -> bool:
    """Data sets often call them .json. Then the first line is a whole record, and another follows."""
    if format_of(path) != ".json":
        return format_of(path) in (".jsonl", ".ndjson")
    first = [line.strip() for line in islice(filter(str.strip, raw_lines(path)), 2)]
    return len(first) == 2 and first[0][0] + first[0][-1] + first[1][0] == "{}{"


SEPARATORS = ",;\t|"
MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "#div/0!", "#value!", "-", ".")
"""What stands for a missing value in a column of numbers."""
HEADER_WITHIN = 50
"""How many lines may stand above the header."""

Grid = Iterable[tuple[int, Sequence[Any]]]


@dataclass(frozen=True)
class TableRow:
    path: Path
    line: int
    cells: dict[str, Any]
    """By column name, in lower case and with _ for spaces.

    Text is stripped; nothing is ever read as a number, a date or a missing value.
    """
    decimal: str = "."
    """The decimal mark that its file may use beside the point."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The columns' names as the header has them."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


class MissingColumns(InputError):
    pass


class AnyOf(tuple[str, ...]):
    """Columns of running text, of which a header needs just one. A cell below it may well be that column's name."""


def read_rows(path: Path, required: Sequence[str]) -> Iterator[TableRow]:
    """The rows that are not blank. The header is the first row that names all `required` columns."""
    required = (AnyOf if isinstance(required, AnyOf) else list)(map(column_name, required))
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


def read_grid(path: Path) -> tuple[Iterator[tuple[int, list[str]]], str]:
    """Of a sheet or delimited text that may lack a header: the rows that are not blank, and the decimal mark."""
    if _is_spreadsheet(path):
        return _filled(_sheet(path)), "."
    head = list(islice(text_lines(path), 200))
    separator = max("\t;|,", key=lambda separator: sum(separator in line for line in head))
    return _filled(split_cells(path, separator)), decimal_mark(separator)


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


def typed_column(rows: Sequence[TableRow], name: str) -> list[Any]:
    """Numbers if all cells are numbers or missing, and else text."""
    cells, decimal = [row.cells.get(name) for row in rows], rows[0].decimal
    if not are_numbers(cells, decimal):
        return [None if cell in (None, "") else as_text(cell) for cell in cells]
    numbers = [as_number(cell, decimal) for cell in cells]
    if any(isinstance(number, float) for number in numbers):
        return [None if number is None else float(number) for number in numbers]
    return numbers


def carried_columns(
    rows: Sequence[TableRow], taken: Collection[str], labels: Collection[str] = ()
) -> dict[str, list[Any]]:
    """All columns, typed, under their own names; or as `own_<name>` where one is `taken`."""
    spellings = {name: row.spellings[name] for row in rows for name in row.cells}
    columns = {}
    for name, spelt in spellings.items():
        cells = [row.cells.get(name) for row in rows]
        is_boolean = all(isinstance(cell, bool | None) for cell in cells)
        free = spelt
        while free in taken or (free != spelt and free in spellings.values()):
            free = f"own_{free}"
        columns[free] = cells if is_boolean else typed_column(rows, name)
        if name in labels and len({*columns[free]}) < len({*cells}):  # Items 1.1 and 1.10 are two.
            columns[free] = [as_text(cell) for cell in cells]
    return columns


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
    names = set(map(column_name, cells))
    return bool(names & {*required}) if isinstance(required, AnyOf) else names >= {*required}


def _missing(place: object, required: Sequence[str], candidates: Iterable[Iterable[Any]]) -> MissingColumns:
    nearest = max(
        ([column_name(cell) for cell in cells] for cells in candidates),
        key=lambda names: len(set(required) & set(names)),
        default=[],
    )
    lacking = ", ".join(name for name in required if name not in nearest)
    return MissingColumns(f"{place}: no column {lacking}; the table needs a header with {', '.join(required)}.")


def rows_of(path: Path, grid: Grid, required: Sequence[str], decimal: str = ".") -> Iterator[TableRow]:
    filled = _filled(grid)
    above = []
    for line, cells in islice(filled, HEADER_WITHIN):
        if _is_header(cells, required):
            header = _distinct(f"{path}:{line}", cells)
            spellings = dict(zip(header, cells, strict=True))
            break
        above.append(cells)
    else:
        raise _missing(path, required, above)
    for line, cells in filled:
        if [column_name(cell) for cell in cells] == header and (header[1:] or not isinstance(required, AnyOf)):
            continue  # Files joined end to end repeat their header.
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
        named = {name: cell for name, cell in zip(header, padded, strict=False) if name}
        yield TableRow(path, line, named, decimal, spellings)


def _distinct(place: str, cells: Iterable[Any]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{place}: two columns are called '{twice}'; rename one.")
    return names


def _from_records(path: Path, required: Sequence[str]) -> Iterator[TableRow]:
    for line, record in records(path):
        place = f"{path}:{line}"
        if isinstance(record, dict) and not _is_header(record, required):  # They may be a level down.
            nested = [(outer, inner) for outer, inner in record.items() if isinstance(inner, dict)]
            record = {name: cell for _, inner in nested for name, cell in inner.items()} | record
            record |= {f"{outer}.{name}": cell for outer, inner in nested for name, cell in inner.items()}
        if not isinstance(record, dict) or not _is_header(record, required):
            raise _missing(place, required, [record] if isinstance(record, dict) else [])
        spellings = dict(zip(_distinct(place, record), record, strict=True))
        yield TableRow(path, line, {name: _clean(record[key]) for name, key in spellings.items()}, ".", spellings)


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
