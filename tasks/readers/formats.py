"""Decodes delimited text, .xlsx, JSON and Parquet into cells or records, each with its line."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator import InputError
from tasks.readers.text import MAX_LINE_BYTES, raw_lines

MAX_XLSX_BYTES = 2 << 30


def split_cells(path: Path, lines: Sequence[str], separator: str, start: int = 0) -> list[tuple[int, list[str]]]:
    """Each row's first line and cells. `start` is the number of lines that came before these."""
    csv.field_size_limit(MAX_LINE_BYTES)
    # A carriage return inside a line would end the row. NUL cannot occur in the text, so it stands in meanwhile.
    guarded = [re.sub(r"\r(?!\n)", "\0", re.sub(r" +(?=\r?\n?$)", "", line)) for line in lines]
    reader = csv.reader(guarded, delimiter=separator, strict=True, skipinitialspace=True)
    rows, line = [], start + 1
    try:
        for cells in reader:
            rows.append((line, [cell.replace("\0", "\r") for cell in cells]))
            line = start + reader.line_num + 1
        if separator != "\t" or not any("\t" in cell for _, cells in rows for cell in cells):
            return rows
    except csv.Error as error:
        if separator != "\t":
            raise InputError(
                f"{path}:{line}: a stray quotation mark ({error}); double the ones inside a quoted cell."
            ) from None
    # Tab-separated text is often written without any quoting, and then its quotation marks are just text.
    return [(number, text.rstrip("\r\n").split("\t")) for number, text in enumerate(lines, start + 1)]


def text_lines(path: Path) -> list[str]:
    found = list(raw_lines(path))
    return list(io.StringIO(found[0], newline=None)) if len(found) == 1 else found  # Old Macs end lines with CR alone.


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
