"""Decodes delimited text, .xlsx, JSON and Parquet into cells or records, each with its line."""

import csv
import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from orchestrator import InputError
from tasks.readers.text import MAX_LINE_BYTES, format_of, raw_lines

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
