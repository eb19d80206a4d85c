"""Pools of noun sets: the project's own, the paper's, and a user's."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args

from orchestrator import File, InputError
from tasks.downloads import Download
from tasks.readers.formats import read_json, split_cells, text_lines
from tasks.readers.table import MissingColumns, read_rows, sheet
from tasks.readers.text import composed, format_of

MATERIALS = Path(__file__).parent / "materials"
PoolName = Literal["arbitrary", "semantic", "paper-arbitrary", "paper-semantic"]
POOL_NAMES: tuple[str, ...] = get_args(PoolName)
Pool = PoolName | File | list[list[str]]

_PAPER = "https://raw.githubusercontent.com/KristijanArmeni/verbatim-memory-in-NLMs/9004c6318b44aed6d70f6ef6cab8a862e42b292c/data/noun_lists"
PAPER_LISTS = {
    pool: Download(name, sha256, [f"{_PAPER}/{name}"], f"get {name} another way and give its path in place of {pool}")
    for pool, name, sha256 in [
        ("paper-arbitrary", "random_lists.json", "d59a9bbf42b93bc269c31f39a184fdc7ddf3d7b353088cd57fc7920c0827d0ad"),
        (
            "paper-semantic",
            "categorized_lists.json",
            "f2b1bd9d686d9d5a70cdebc098bbe485ce4b9572967063db44e46a931bc8147b",
        ),
    ]
}
_NOUN_COLUMNS = ("noun", "nouns", "word", "words")
_SET_COLUMNS = ("set", "noun_set", "category")
_ALWAYS_NAMED = (".parquet", ".jsonl", ".ndjson", ".json")
"""The formats whose tables cannot lack a header."""


def read_pool(pool: Pool, set_size: int) -> list[list[str]]:
    """A pool's sets. A flat list of nouns is cut, in order, into as many sets of at least `set_size` as it gives."""
    if isinstance(pool, list):
        sets = [_tidy(nouns, "`nouns`") for nouns in pool]
    elif isinstance(pool, File):
        sets = _read(pool.path)
    else:
        sets = _read(PAPER_LISTS[pool].fetch() if pool in PAPER_LISTS else MATERIALS / f"{pool}.txt")
    if sets and all(len(nouns) == 1 for nouns in sets):
        flat, count = [nouns[0] for nouns in sets], max(1, len(sets) // set_size)
        return [flat[start:end] for start, end in pairwise(len(flat) * number // count for number in range(count + 1))]
    return sets


def _tidy(cells: Any, place: str) -> list[str]:
    nouns = [composed(" ".join(str(cell).split())) for cell in cells if cell is not None and str(cell).strip()]
    if spoilt := next((noun for noun in nouns if "," in noun), None):
        raise InputError(f"{place}: the noun '{spoilt}' holds a comma, which is what separates nouns; remove it.")
    return nouns


def _read(path: Path) -> list[list[str]]:
    if format_of(path) == ".json" and (sets := _json_sets(path)) is not None:
        return sets
    for column in _NOUN_COLUMNS:
        try:
            rows = read_rows(path, [column])
        except MissingColumns:
            continue
        by = next((name for name in _SET_COLUMNS if rows and name in rows[0].cells), None)
        if by is None and not _has_header(path, column):
            break
        named: dict[Any, list[str]] = {}
        for row in rows:
            if by and row.cells.get(by) in (None, ""):
                raise InputError(f"{row.place}: the column '{by}' is empty; fill it in on every row.")
            named.setdefault(row.cells[by] if by else row.place, []).extend(
                _tidy(str(row.cells[column]).split(","), row.place)
            )
        return [nouns for nouns in named.values() if nouns]
    return _without_header(path)


def _grid(path: Path) -> list[tuple[int, list[str]]]:
    if format_of(path) in _ALWAYS_NAMED:
        raise InputError(f"{path}: no column noun; the table needs one, and may have a column set.")
    if format_of(path) == ".xlsx":
        grid = sheet(path)
    else:
        lines = text_lines(path)
        grid = split_cells(path, lines, max(",;\t", key=lambda separator: sum(line.count(separator) for line in lines)))
    return [(line, cells) for line, cells in grid if any(cell.strip() for cell in cells)]


def _has_header(path: Path, column: str) -> bool:
    """`word` is itself a likely noun, so it names a column only where nothing else would make sense."""
    if column.startswith("noun") or format_of(path) in _ALWAYS_NAMED:
        return True
    grid = _grid(path)
    rows = [[cell.strip().lower() for cell in cells if cell.strip()] for _, cells in grid]
    at = next((index for index, cells in enumerate(rows) if column in cells), 0)
    if len(rows[at]) == 1:
        return at == 0
    if any(len(cells) > 1 for cells in rows[:at]):
        return False
    if all(any(re.fullmatch(r"-?[\d.,]+", cell) for cell in cells) for cells in rows[at + 1 :]):
        return True
    raise InputError(
        f"{path}:{grid[at][0]}: '{column}' could be a noun or a column's name; "
        "call the column noun, or move this set further down."
    )


def _without_header(path: Path) -> list[list[str]]:
    rows = [(line, _tidy(",".join(cells).split(","), f"{path}:{line}")) for line, cells in _grid(path)]
    alone = [line for line, nouns in rows if len(nouns) == 1]
    if alone and len(alone) < len(rows):
        several = [line for line, nouns in rows if len(nouns) != 1]
        raise InputError(
            f"{path}:{min(alone, several, key=len)[0]}: some lines have one noun and others several; "
            "write one noun on each line, one set on each line, or a table with a column noun."
        )
    return [nouns for _, nouns in rows]


def _json_sets(path: Path) -> list[list[str]] | None:
    """A list of nouns or of sets, or the paper's layout, which spells out every rotation at every set size."""
    document = read_json(path)
    if isinstance(document, dict):
        lists = [
            each
            for value in document.values()
            for each in (value if isinstance(value, list) and value and isinstance(value[0], list) else [value])
        ]
        if any(isinstance(value, list) and value and isinstance(value[0], list) for value in document.values()):
            longest = max(map(len, lists))
            distinct = {tuple(sorted(map(str, each))): None for each in lists if len(each) == longest}
            lists = [next(each for each in lists if tuple(sorted(map(str, each))) == members) for members in distinct]
        document = lists
    if not isinstance(document, list) or any(isinstance(each, dict) for each in document):
        return None
    return [_tidy(each if isinstance(each, list) else [each], str(path)) for each in document]
