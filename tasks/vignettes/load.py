"""`vignettes.load`: takes vignettes from a user's table."""

import re
from pathlib import Path
from typing import Any

from orchestrator import Context, File, InputError, Task, as_text, read_table
from tasks.analysis.rows import Row, levels
from tasks.analysis.vignette import ITEM_COLUMNS, SUMMARY_COLUMNS, TEXTS, UNITS, WORD_COLUMNS, split_nouns
from tasks.data.tables import TableRow, read_rows, text_among_numbers, typed_column
from tasks.fields import about
from tasks.vignettes.nouns import without_marks


class Load(Task, name="vignettes.load", version=1, tables=["vignettes"]):
    """Load vignettes from a table of your own."""

    path: File
    """A table with preface, first, between and second; the lists are comma-separated.

    Other columns are carried along.
    """

    def check(self) -> None:
        with about("path"):
            self.vignettes()

    def run(self, context: Context) -> None:
        rows = self.vignettes()
        for note in text_among_numbers({name: [row[name] for row in rows] for name in rows[0] if name not in TEXTS}):
            context.note(note)
        context.save("vignettes", rows)
        context.log({"vignettes": len(rows)})

    def flaw_in(self, result: Path) -> str | None:
        try:
            same = read_table(result, "vignettes").to_pylist() == self.vignettes()
        except InputError as error:
            return f"may have misread the table ({error})"
        return None if same else "misread the table"

    def columns(self) -> list[str]:
        return list(self.vignettes()[0])

    def levels(self) -> dict[str, list[Any]]:
        rows = self.vignettes()
        return {name: levels(rows, name) for name in rows[0]}

    def vignettes(self) -> list[Row]:
        found = list(read_rows(self.path.path, TEXTS))
        if not found:
            raise InputError(f"{self.path.path}: the table has no rows; add vignettes below the header.")
        names = [name for name in dict.fromkeys(name for row in found for name in row.cells) if name not in TEXTS]
        if taken := next((name for name in names if name in (*WORD_COLUMNS, *ITEM_COLUMNS, *SUMMARY_COLUMNS)), None):
            raise InputError(f"{self.path.path}: the scores have a column '{taken}' of their own; rename yours.")
        columns = {"item": list(range(len(found)))} | {
            name: (_labels if name in UNITS else typed_column)(found, name) for name in names
        }
        rows = []
        places: dict[Any, str] = {}
        for index, row in enumerate(found):
            item = columns["item"][index]
            if item is None or item in places:
                problem = "the item has no name" if item is None else f"the item {item} is also at {places[item]}"
                raise InputError(f"{row.place}: {problem}; give each row its own, or rename the column item.")
            places[item] = row.place
            rows.append(
                {name: values[index] for name, values in columns.items()}
                | {name: _text(row.cells[name], name, row.place) for name in TEXTS}
            )
        return rows


def _text(cell: Any, column: str, place: str) -> str:
    if column in ("preface", "between"):
        if isinstance(cell, list | dict):
            raise InputError(f"{place}: {column} is not text; write it as one string.")
        return "" if cell is None else str(cell)
    nouns = [] if cell is None or isinstance(cell, dict) else split_nouns(cell)
    if not nouns or any("," in noun for noun in nouns):
        raise InputError(f"{place}: {column} is not a list of nouns; write them with commas between them.")
    if isinstance(cell, list):
        return ", ".join(nouns)
    if len(nouns) == 1 and (mark := re.search(r"[;|、， ]", nouns[0])):
        raise InputError(
            f"{place}: {column} has {'spaces' if mark[0] == ' ' else mark[0]} and no commas, so '{nouns[0]}' would be "
            "one noun; separate the nouns with commas."
        )
    if re.search(r"(^| )(and|or) ", nouns[-1]) and (
        nouns[-1].startswith(("and ", "or ")) or " " not in "".join(nouns[:-1])
    ):
        raise InputError(f"{place}: '{nouns[-1]}' would be one noun of {column}; separate the nouns by commas alone.")
    if nouns[0].startswith("[") and nouns[-1].endswith("]"):  # A list as pandas writes one into a cell.
        nouns = [noun.strip("[]").strip("'\"") for noun in nouns]
    return ", ".join(map(without_marks, nouns))


def _labels(rows: list[TableRow], name: str) -> list[Any]:
    """As numbers only where that tells the same ones apart: the items 1.1 and 1.10 differ."""
    typed, texts = typed_column(rows, name), [row.cells.get(name) for row in rows]
    texts = [None if text in (None, "") else as_text(text) for text in texts]
    return typed if len(set(typed)) == len(set(texts)) and typed.count(None) == texts.count(None) else texts
