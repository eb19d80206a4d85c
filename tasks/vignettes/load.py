"""`vignettes.load`: takes vignettes from a user's table."""

import json
import re
from typing import Any

from orchestrator import Context, File, InputError, Task
from tasks.fields import about
from tasks.readers.table import read_rows
from tasks.rows import Row
from tasks.vignettes.columns import ITEM_COLUMNS, SUMMARY_COLUMNS, TEXTS, WORD_COLUMNS, split_nouns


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
        context.save("vignettes", rows)
        context.log({"vignettes": len(rows)})

    def vignettes(self) -> list[Row]:
        found = read_rows(self.path.path, TEXTS)
        if not found:
            raise InputError(f"{self.path.path}: the table has no rows; add vignettes below the header.")
        names = [name for name in dict.fromkeys(name for row in found for name in row.cells) if name not in TEXTS]
        if taken := next((name for name in names if name in (*WORD_COLUMNS, *ITEM_COLUMNS, *SUMMARY_COLUMNS)), None):
            raise InputError(f"{self.path.path}: the scores have a column '{taken}' of their own; rename yours.")
        columns = {"item": list(range(len(found)))} | {
            name: _typed([row.cells.get(name) for row in found]) for name in names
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
    if len(nouns) == 1 and ";" in nouns[0]:
        raise InputError(f"{place}: {column} has semicolons and no commas; separate the nouns with commas.")
    return ", ".join(nouns)


def _typed(cells: list[Any]) -> list[Any]:
    """A column is numeric only if all its cells are numbers that spell back as written: `007` is a word."""
    texts = [
        None
        if cell in (None, "")
        else json.dumps(cell, ensure_ascii=False)
        if isinstance(cell, list | dict | bool)
        else str(cell)
        for cell in cells
    ]
    filled = [text for text in texts if text is not None]
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in filled):
        return [None if text is None else int(text) for text in texts]
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,7})(\.(0|[0-9]{0,7}[1-9]))?", text) for text in filled):
        return [None if text is None else float(text) for text in texts]
    return texts
