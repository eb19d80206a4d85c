"""Pools of noun sets: the project's own, the paper's, and a user's."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, Literal, get_args

from orchestrator import File, InputError, Params, suggest
from tasks.analysis.rows import require_columns, same
from tasks.data.downloads import Download
from tasks.data.tables import (
    MISSING,
    RECORD_FORMATS,
    MissingColumns,
    TableRow,
    are_numbers,
    as_number,
    column_name,
    is_json_lines,
    read_grid,
    read_json,
    read_rows,
    rows_of,
    typed_column,
)
from tasks.data.text import MATERIALS, composed, format_of
from tasks.fields import AtLeastOne, Level

PoolName = Literal["arbitrary", "semantic", "paper-arbitrary", "paper-semantic"]
POOL_NAMES: tuple[str, ...] = get_args(PoolName)


class Bounds(Params):
    min: float | None = None
    max: float | None = None


class Selection(Params):
    path: File
    """A table of nouns."""
    where: dict[str, Bounds | AtLeastOne[Level]]
    """Keeps the nouns with these values in their columns, as in {kind: animal} or {rating: {min: 4}}."""

    def keeps(self, columns: dict[str, Any]) -> bool:
        for name, wanted in self.where.items():
            require_columns([column_name(name)], columns, "where")
            cell = columns[column_name(name)]
            if not isinstance(wanted, Bounds):
                fits = any(same(cell, level) for level in wanted)
            elif isinstance(cell, str):
                raise InputError(f"{self.path.path}: the column '{name}' is not all numbers; correct it.")
            else:
                fits = cell is not None and (wanted.min is None or cell >= wanted.min)
                fits = fits and (wanted.max is None or cell <= wanted.max)
            if not fits:
                return False
        return True


Pool = PoolName | File | Selection | list[list[str]]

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
_SURE_HEADERS = ("noun", "nouns")
_HEADERS = (*_SURE_HEADERS, "word", "words", "stimulus", "stimuli", "item", "items")
"""By preference. The later ones are likely nouns too."""
_SET_COLUMNS = ("set", "noun_set")
_MOST_TITLE_LINES = 5
_MARK = re.compile(r"^(?:[-*•–—·](?:\s+|(?=[^\W\d]))|\(?\d+[.)](?!\d|$)\s*|\(?[a-z]\)\s+)|\s+#.*$")
_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u2060\ufeff]|^[\u200c\u200d]|[\u200c\u200d]$")

_Cells = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Noun:
    word: str
    columns: dict[str, Any] = field(default_factory=dict)
    """Its other cells, where it comes from a table."""


def read_pool(pool: Pool, set_size: int, column: str | None = None) -> list[list[Noun]]:
    """A pool's sets. A flat list of nouns is cut, in order, into as many sets of at least `set_size` as it gives."""
    if isinstance(pool, list):
        sets = [_nouns(nouns, "`nouns`") for nouns in pool]
    elif isinstance(pool, Selection):
        sets = _read(pool.path.path, column and column_name(column))
        sets = list(filter(None, ([noun for noun in nouns if pool.keeps(noun.columns)] for nouns in sets)))
    elif isinstance(pool, File):
        sets = _read(pool.path, column and column_name(column))
    else:
        sets = _read(PAPER_LISTS[pool].fetch() if pool in PAPER_LISTS else MATERIALS / f"{pool}.txt", None)
    if sets and all(len(nouns) == 1 for nouns in sets):
        flat, count = [nouns[0] for nouns in sets], max(1, len(sets) // set_size)
        return [flat[start:end] for start, end in pairwise(len(flat) * number // count for number in range(count + 1))]
    return sets


def without_marks(text: str) -> str:
    """A noun less what is typed around it: a bullet or number, quotes, invisible characters, a closing period."""
    word = _MARK.sub("", " ".join(_INVISIBLE.sub("", text).split()))
    word = word[1:-1] if len(word) > 2 and word[0] + word[-1] in ("''", "“”", "‘’") else word
    return word.removesuffix(".") if word.count(".") == 1 and len(word) > 1 else word


def _nouns(cells: Iterable[Any], place: str, columns: dict[str, Any] | None = None) -> list[Noun]:
    words = [composed(" ".join(str(cell).split())) for cell in cells if cell is not None and str(cell).strip()]
    if spoilt := next((word for word in words if "," in word), None):
        raise InputError(f"{place}: the noun '{spoilt}' holds a comma, which is what separates nouns; remove it.")
    return [Noun(word, columns or {}) for word in words]


def _read(path: Path, column: str | None) -> list[list[Noun]]:
    """A file with a header is a table. In any other, all cells are nouns, and what puts that in doubt is refused."""
    if format_of(path) in RECORD_FORMATS:
        if format_of(path) == ".json" and not (column or is_json_lines(path)) and (sets := _json_sets(path)):
            return sets
        for name in [column] if column else _HEADERS[:-2]:
            with suppress(MissingColumns):
                return _from_table(list(read_rows(path, [name])), name)
        raise InputError(f"{path}: no column {column or 'noun'}; name the one that holds the nouns as `column`.")
    rows, decimal = read_grid(path)
    grid = [(line, cells) for line, cells in rows if cells[0][:1] != "#" or (cells[0] == "#" and cells[1:])]
    if len(grid) > 1 and len(grid[0][1]) == 1 and column_name(grid[0][1][0]) in _SURE_HEADERS and len(grid[1][1]) > 1:
        grid = grid[1:]  # Above sets or a table, it is only a title.
    if grid and (header := _header(path, grid, column, decimal)):
        return _from_table(list(rows_of(path, grid[header[0] :], [header[1]], decimal)), header[1])
    return _without_header(path, grid, decimal)


def _numeric_columns(grid: _Cells, decimal: str) -> list[bool]:
    columns = zip_longest(*(cells for _, cells in grid), fillvalue="")
    return [are_numbers(column, decimal) and 2 * column.count("") <= len(column) for column in columns]


def _header(path: Path, grid: _Cells, column: str | None, decimal: str) -> tuple[int, str] | None:
    """The header's row and the nouns' column. A header names that column, or stands as text above numbers."""
    names = [[column_name(cell) for cell in cells] for _, cells in grid[: _MOST_TITLE_LINES + 1]]
    top = next((at for at, row in enumerate(names) if len(row) > 1 and any(row[1:])), 0)
    for at, row in enumerate(names):
        below = [
            name for name, is_numeric in zip(row, _numeric_columns(grid[at + 1 :], decimal), strict=False) if is_numeric
        ]
        above_numbers = any(as_number(name, decimal) is None and name not in MISSING[1:] for name in below)
        worded = [name for name in row if name and name not in (*below, *_SET_COLUMNS)]
        present = [name for name in ([column] if column else _HEADERS) if name in row]
        # Beside a column of words, `item` or a column of numbers holds ids.
        is_id = [name for name in present if worded not in ([name], []) and (name in below or "item" in name)]
        named = next((name for name in present if column or name not in is_id), None)
        is_sure = column or named in _SURE_HEADERS or {*_SET_COLUMNS, "category"} & {*row}
        fits = above_numbers or (not below and (is_sure or (at == top and sum(map(bool, row)) == 1)))
        if named and at >= top and (fits or (is_sure and row == [named])):
            return at, named
        if at == top:
            texts, doubtful = worded if above_numbers else None, next(iter(present), None)
    place = f"{path}:{grid[top][0]}"
    if column:
        raise InputError(f"{place}: no column {column}; {suggest(column, filter(None, names[top]))}")
    if texts and len(texts) == 1:
        return top, texts[0]
    if texts is not None:
        raise InputError(f"{place}: it is unclear which column holds the nouns; call it noun, or name it as `column`.")
    if doubtful:
        raise InputError(
            f"{place}: '{doubtful}' could be a noun or a column's name; call the column noun, or move this set down."
        )
    return None


def _from_table(rows: list[TableRow], column: str) -> list[list[Noun]]:
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    by = next((name for name in _SET_COLUMNS if name in names), None)
    others = {name: typed_column(rows, name) for name in names if name not in (column, by)}
    sets: dict[Any, list[Noun]] = {}
    for index, row in enumerate(rows):
        if by and row.cells.get(by) in (None, ""):
            raise InputError(f"{row.place}: the column '{by}' is empty; fill it in on every row.")
        cell, columns = row.cells[column], {name: values[index] for name, values in others.items()}
        words = cell if isinstance(cell, list) else [] if cell is None else map(without_marks, str(cell).split(","))
        if nouns := _nouns(words, row.place, columns):
            sets.setdefault(row.cells[by] if by else row.line, []).extend(nouns)
    return _in_blocks(rows[0].path, sets) if names == [column] else list(sets.values())


def _without_header(path: Path, grid: _Cells, decimal: str) -> list[list[Noun]]:
    rows = {
        line: nouns
        for line, cells in grid
        if (nouns := _nouns(map(without_marks, re.split("[,，、]", ",".join(cells))), f"{path}:{line}"))
    }
    if not rows:
        raise InputError(f"{path}: there are no nouns in it; write one on each line.")
    (line, first), *_ = rows.items()
    words = [[noun.word for noun in nouns] for nouns in rows.values()]
    if len({*_numeric_columns([(0, " ".join(each).split()) for each in words], decimal)}) > 1:
        raise InputError(
            f"{path}:{line}: numbers stand beside the nouns; add a header that names the columns, one of them noun."
        )
    if _looks_like_a_title(words[0], [word for each in words[1:] for word in each]):
        raise InputError(
            f"{path}:{line}: '{', '.join(words[0])}' could be a title or a header; put # before it, or if it is not, "
            "put a line `noun` above it. Sets in columns need a table with the columns noun and set."
        )
    alone = [line for line, nouns in rows.items() if len(nouns) == 1]
    if 0 < len(alone) < len(rows):
        raise InputError(
            f"{path}:{min(alone, [each for each in rows if each not in alone], key=len)[0]}: some lines have one noun "
            "and others several; write one noun on each line, one set on each line, or a table with a column noun."
        )
    if alone and all(len(word.split()) > 2 for (word,) in words):
        raise InputError(
            f"{path}:{line}: '{first[0].word}' could be one noun or a set; "
            "put commas between a set's nouns, or a line `noun` above the first."
        )
    if last := next((line for line, nouns in rows.items() if re.match("(and|or) ", nouns[-1].word)), None):
        raise InputError(f"{path}:{last}: '{rows[last][-1].word}' would be one noun; separate nouns by commas alone.")
    if label := next((line for line, nouns in rows.items() if re.search(r":( |$)", nouns[0].word)), None):
        raise InputError(f"{path}:{label}: a label with a colon stands among the nouns; put it on a line after a #.")
    return _in_blocks(path, rows)


def _looks_like_a_title(first: list[str], rest: list[str]) -> bool:
    """Whether the first line has a trait that is rare in the rest."""
    titles = r"(?i)^targets?$|\w[ _](list|study)$"
    traits = (titles, r"^[^a-z]*[A-Z]", r"\d", r"\S+ \S+ \S+", r"(?i)(\b|_)(nouns?|words|stimuli|items)(\b|_)")
    return any(
        all(re.search(trait, word) for word in first) and sum(bool(re.search(trait, w)) for w in rest) < len(rest) / 5
        for trait in traits
    )


def _in_blocks(path: Path, rows: dict[int, list[Noun]]) -> list[list[Noun]]:
    """With one noun on each line, blank lines separate sets, provided that none is left with a single noun."""
    blocks: dict[int, list[int]] = {}
    for index, line in enumerate(rows):
        blocks.setdefault(line - index, []).append(line)
    sizes = [len(block) for block in blocks.values()]
    if len(sizes) < 2 or min(sizes) == 1 or any(len(nouns) > 1 for nouns in rows.values()):
        return list(rows.values())
    if odd := next((block for block in blocks.values() if len(block) != sizes[0]), None):
        raise InputError(
            f"{path}:{odd[0]}: blank lines divide the nouns into groups of {sizes[0]} and {len(odd)}, which may or may "
            "not be sets; remove the blank lines, or write one set on each line."
        )
    return [[rows[line][0] for line in block] for block in blocks.values()]


def _json_sets(path: Path) -> list[list[Noun]] | None:
    """A list of nouns or of sets, or the paper's layout, which spells out every rotation at every set size."""
    document = read_json(path)
    if isinstance(document, dict) and not {*_SURE_HEADERS} & {*map(column_name, document)}:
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
    return [_nouns(each if isinstance(each, list) else [each], str(path)) for each in document]
