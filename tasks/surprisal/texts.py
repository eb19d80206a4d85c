"""Reads texts as researchers have them: one on each line, one on each row, or a word or a region on each row."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator import File, InputError, suggest
from tasks.data.tables import (
    MISSING,
    RECORD_FORMATS,
    AnyOf,
    MissingColumns,
    TableRow,
    are_numbers,
    as_number,
    carried_columns,
    column_name,
    read_rows,
    text_lines,
)
from tasks.data.text import format_of, lines

OWN_COLUMNS = ("text", "position", "word", "pieces", "surprisal", "corrected_surprisal", "entropy", "context", "offset")
TAKEN = (*OWN_COLUMNS, "method", "words", "unscored", "step", "epoch", "snapshot", "low", "high", "n", "interval")
_UNITS = ("word", "region", "token")
_WHOLES = ("sentence", "text", "stimulus")
_TEXT_COLUMNS = (*_UNITS[:1], *_WHOLES, *_UNITS[1:])
_IDS = ("text_id", "story", "story_id", "passage", "item", "item_id", "sentence_id", "sent_id", "condition", "sentence")
_READERS = ("subject", "subject_id", "participant", "participant_id")
_ORDERS = ("zone", "position", "word_id", "word_number", "word_index", "region_number", "region_id")
_MARKS = dict.fromkeys(["1", "1.0", "true", "yes", "x"], True) | dict.fromkeys(["0", "0.0", "false", "no", ""], False)
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u4e00-\u9fff\uff00-\uff65]{2}")


@dataclass(frozen=True)
class Text:
    units: list[str]
    """Its words, or its regions."""
    rows: list[int]
    """For each unit, the row of the file that it comes from."""
    prefix: str = ""
    critical: int | None = None

    def written(self, *, by_rows: bool) -> tuple[str, list[tuple[int, int]]]:
        """With the prefix, and the place of each unit. Rows of a script without spaces are joined without one."""
        parts, end, spans = [self.prefix], len(self.prefix), list[tuple[int, int]]()
        for unit in self.units:
            may_join = by_rows or not spans
            space = " " * bool(end and not (may_join and _UNSPACED.fullmatch(parts[-1][-1:] + unit[0])))
            parts.append(space + unit)
            end += len(parts[-1])
            spans.append((end - len(unit), end))
        return "".join(parts), spans


@dataclass(frozen=True)
class Texts:
    texts: list[Text]
    how: str
    """They were read, in words."""
    by_rows: bool = False
    """Whether a row is a unit, and not a text."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """The file's own, with a cell for each row."""

    def of_texts(self) -> dict[str, list[Any]]:
        """The columns that never change within a text, with a cell for each text."""
        return {
            name: [cells[text.rows[0]] for text in self.texts]
            for name, cells in self.columns.items()
            if not self.by_rows or all(len({cells[row] for row in text.rows}) == 1 for text in self.texts)
        }


@lru_cache(maxsize=2)
def read_texts(
    file: File,
    column: str | None,
    ids: tuple[str, ...] | None,
    order: str | None,
    prefix: str | None,
    critical: str | None,
    preamble: str,
) -> Texts:
    path, named = file.path, [name for name in (*(ids or ()), order, prefix, critical) if name]
    if not (column or named or _is_table(path)):
        texts = [Text(words, [], _tidy(preamble)) for line in lines(path) if (words := line.split())]
        if not texts:
            raise InputError(f"{path}: there is no text in it; write one on each line.")
        return Texts(texts, "one on each line")
    rows, column = _rows(path, column)
    for name in named:
        if column_name(name) not in rows[0].cells:
            raise InputError(f"{rows[0].place}: no column {name}; {suggest(name, rows[0].spellings.values())}")
    cells = [_text_in(row, column) for row in rows]
    own = carried_columns(rows, TAKEN, _IDS if ids is None else list(map(column_name, ids)))
    are_words = len(rows) > 1 and not any(" " in cell or _UNSPACED.search(cell) for cell in cells)
    are_placed = {*rows[0].cells} & {*_ORDERS, "region"} - {"position", *map(column_name, named)}
    are_parts = column in _UNITS or (column != "sentence" and (are_words or are_placed))
    if by_rows := bool(ids is not None or order or are_parts):
        own.pop("own_word" if column == "word" else "", None)  # It comes back as `word`.
        groups, how = _group(rows, column, ids, order)
    else:
        groups, how = [[number] for number in range(len(rows))], f"one on each row, in the column {column}"
    texts = []
    for group in groups:
        units, first = [cells[row] for row in group] if by_rows else cells[group[0]].split(), rows[group[0]]
        before = _tidy(f"{preamble} {(first.cells.get(column_name(prefix)) or '') if prefix else ''}")
        at = _critical([rows[row] for row in group], units, critical, by_rows=by_rows) if critical else None
        texts.append(Text(units, group if by_rows else group * len(units), before, at))
    if critical and all(text.critical is None for text in texts):
        raise InputError(f"{rows[0].place}: {critical} marks no place in any text; fill it in.")
    return Texts(texts, how, by_rows, own)


def _tidy(text: str) -> str:
    """A doubled space would be a token of its own, and a very surprising one."""
    return " ".join(text.split())


def _is_table(path: Path) -> bool:
    if format_of(path) in (".csv", ".tsv", ".xlsx", ".xls", ".ods", *RECORD_FORMATS):
        return True
    names = [column_name(cell) for cell in next(text_lines(path), "").split("\t")]
    return len(names) > 1 and bool({*names} & {*_TEXT_COLUMNS})


def _rows(path: Path, column: str | None) -> tuple[list[TableRow], str]:
    try:
        rows = list(read_rows(path, AnyOf([column] if column else _TEXT_COLUMNS)))
    except MissingColumns:
        lacking = column or "sentence, text or word"
        raise InputError(f"{path}:1: no column {lacking}; name the texts' column as `column`.") from None
    if not rows:
        raise InputError(f"{path}: the table has no rows; add texts below the header.")
    return rows, column_name(column) if column else _text_column(rows)


def _text_column(rows: list[TableRow]) -> str:
    names = [name for name in _TEXT_COLUMNS if name in rows[0].cells and not _is_numeric(rows, name)]
    if not names:
        raise InputError(f"{rows[0].place}: the column for texts has only numbers; name the texts' column as `column`.")
    unit, whole = (next((name for name in names if name in kind), None) for kind in (_UNITS, _WHOLES))
    if not (unit and whole) or (unit == "region" and whole != "sentence"):
        return names[0]
    # Beside whole texts, the units are what is to be scored only if they spell those out. Else they are critical words.
    words = Counter[str]()
    for row in rows:
        words[str(row.cells.get(whole))] += len(str(row.cells.get(unit)).split())
    spelt_out = sum(count >= max(2, len(text.split())) for text, count in words.items())
    are_labels = not any(" " in text or _UNSPACED.search(text) for text in words)
    return unit if are_labels or 2 * spelt_out > len(words) else whole


def _is_numeric(rows: list[TableRow], name: str) -> bool:
    return are_numbers((row.cells.get(name) for row in rows), rows[0].decimal)


def _text_in(row: TableRow, column: str) -> str:
    if isinstance(cell := row.cells.get(column), list | dict) or not (text := _tidy("" if cell is None else str(cell))):
        raise InputError(f"{row.place}: the {column} is empty, or not text; fill it in or remove the row.")
    return text


def _group(
    rows: list[TableRow], column: str, ids: Sequence[str] | None, order: str | None
) -> tuple[list[list[int]], str]:
    """The rows of each text, in its order."""
    present = [name for name in rows[0].cells if name != column]
    ids = [name for name in (*_IDS, *_READERS) if name in present] if ids is None else list(map(column_name, ids))
    orders = [*_ORDERS, *["region"] * _is_numeric(rows, "region")]
    order = column_name(order) if order else next((name for name in orders if name in present), None)
    for name in (name for name in ids if name != "condition"):  # A filler may have no condition.
        if 0 < len(blank := [row for row in rows if row.cells.get(name) in (None, "")]) < len(rows):
            raise InputError(f"{blank[0].place}: the {name} is empty, so the row is of no text; fill it in.")
    texts: dict[tuple[str, ...], dict[float, int]] = {}
    for number, row in enumerate(rows):
        places = texts.setdefault(tuple(str(row.cells.get(name)) for name in ids), {})
        place = as_number(row.cells.get(order), row.decimal) if order else number
        if place is None:
            raise InputError(f"{row.place}: the {order} is not a number; correct it.")
        if place in places:
            raise InputError(
                f"{row.place}: this place in its text is also at line {rows[places[place]].line}; keep one row for "
                "each place, or name all the columns that tell texts apart as `text_id`."
            )
        if not order and places and number - 1 not in places:
            raise InputError(f"{row.place}: this text has come before; give `order`, or more columns as `text_id`.")
        places[place] = number
    _require_no_stray_row(rows, list(texts.values()))
    apart = f"told apart by {' and '.join(ids)}" if ids else "as one text"
    how = f"a {column} on each row, {apart}, in the order of {order or 'the rows'}"
    return [[places[place] for place in sorted(places)] for places in texts.values()], how


def _require_no_stray_row(rows: list[TableRow], texts: list[dict[float, int]]) -> None:
    """One that begins a text of its own just where the text above it has a hole."""
    where = {row: (place, places) for places in texts for place, row in places.items()}
    for places in texts:
        place, above = where.get((row := places[first := min(places)]) - 1, (first, places))
        if place == first - 1 and first not in above and max(above) > first:
            raise InputError(
                f"{rows[row].place}: this row fills a hole in the text above it, yet is marked as another text's; "
                "correct that, or name just the columns that tell texts apart as `text_id`."
            )


def _critical(rows: list[TableRow], units: list[str], column: str, *, by_rows: bool) -> int | None:
    """None for a text without one, such as a filler."""
    cells = ["" if (cell := row.cells.get(column_name(column))) is None else str(cell) for row in rows]
    if by_rows:
        if odd := next((row for row, cell in zip(rows, cells, strict=True) if cell.lower() not in _MARKS), None):
            raise InputError(
                f"{odd.place}: {column} has to be 1 or true on the critical row, and 0 or empty on others."
            )
        found = [at for at, cell in enumerate(cells) if _MARKS[cell.lower()]]
    elif (number := as_number(cells[0])) is not None:
        if number not in range(len(units)):
            raise InputError(
                f"{rows[0].place}: the critical position {number} is not within 0 to {len(units) - 1}; correct it."
            )
        found = [int(number)]
    else:
        found = [at for at, unit in enumerate(units) if cells[0] and cells[0] in (unit, unit.strip(".,;:!?\"'“”"))]
    if not found and (by_rows or cells[0].lower() in MISSING):
        return None
    if len(found) != 1:
        raise InputError(f"{rows[0].place}: {column} marks {len(found)} places in this text; mark exactly one.")
    return found[0]
