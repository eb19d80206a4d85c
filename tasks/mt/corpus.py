"""`mt.corpus`: sentence pairs, with a subword vocabulary for each language."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from orchestrator import Context, File, FileOrFolder, InputError, Params, Task
from tasks.fields import Seed, about
from tasks.mt import ted
from tasks.mt.generated import generated_pairs
from tasks.readers.formats import RECORD_FORMATS, records
from tasks.readers.holdout import Amount, hold_out, is_amount
from tasks.readers.table import MissingColumns, column_name, read_grid, read_rows
from tasks.readers.text import format_of, lines

SPLITS = ("train", "valid", "test")
_LANGUAGES = (
    "arabic|chinese|czech|dutch|english|finnish|french|german|greek|hebrew|hindi|italian|japanese|korean|mandarin|"
    "persian|polish|portuguese|romanian|russian|spanish|swedish|thai|turkish|ukrainian|vietnamese"
)
_CODES = (
    "ar|cs|de|el|en|es|fa|fi|fr|he|hi|it|ja|ko|nl|pl|pt|ro|ru|sv|th|tr|uk|vi|zh|cmn|deu|eng|fra|jpn|kor|por|rus|spa"
)
_COLUMN_NAME = re.compile(
    rf"(text[_ ]|sentence[_ ])?({_LANGUAGES}|{_CODES}|src|tgt|trg|source|target|input|output|original|translation|[01])"
    r"([-_]\w{2,4}|[_ ](text|sentence))?"
)
Pairs = list[tuple[int, str, str]]
"""Line or row number, source, target."""


class Aligned(Params):
    source: File
    """One sentence on each line, plain or compressed."""
    target: File
    """Their translations, line for line."""


class Corpus(Task, name="mt.corpus", version=1, tables=["summary", "pairs", "dropped"]):
    """Prepare sentence pairs for translation."""

    source: Literal["ted", "generated"] | None = None
    """A corpus by name. `generated` is toy data made by rule."""
    pair: Annotated[str, Field(pattern=r"^[a-z]+-[a-z]+$")] | None = None
    """For TED: pt-en, ru-en or tr-en."""
    path: FileOrFolder | None = None
    """For TED: its archive or an unpacked folder, in place of the download."""
    train: Aligned | File | None = None
    """Your own pairs, in place of `source`: {source: FILE, target: FILE}, or one table."""
    valid: Amount | Aligned | File | None = None
    """Likewise; or a count or share of `train`'s pairs to hold out."""
    test: Amount | Aligned | File | None = None
    columns: Annotated[list[str] | list[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    """A table's source and target, by name or by number from 1. By default source and target, or the only two."""
    seed: Seed = 0
    """Decides what is held out."""
    vocabulary: Annotated[int, Field(ge=260)] = 8192
    """Subwords for each language at most, fitted on the training split."""
    max_length: Annotated[int, Field(ge=3)] = 40
    """Training leaves out pairs with more tokens on a side, start and end included, also from its validation loss."""
    max_pairs: PositiveInt | None = None
    """Read only this many pairs of each split."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.source) == bool(self.train) or (self.source and (self.valid or self.test)):
            raise InputError("give either `source`, or your own pairs as `train`, `valid` and `test`.")
        if (self.source == "ted") != bool(self.pair) or (self.path and self.source != "ted"):
            raise InputError("`pair` and `path` go with `source: ted`, which needs a `pair`.")
        if self.pair and not self.path and self.pair not in ted.PUBLISHED_PAIRS:
            raise InputError(
                f"choose from {', '.join(ted.PUBLISHED_PAIRS)}, or give a `path` that has this pair.", field="pair"
            )
        return self

    def has(self, split: str) -> bool:
        return bool(self.source or getattr(self, split))

    def fetch(self) -> None:
        if self.source == "ted" and not self.path:
            ted.ARCHIVE.fetch()

    def check(self) -> None:
        if self.path or self.train:
            self.read()

    def read(self) -> dict[str, Pairs]:
        if self.source == "generated":
            found = {
                split: [(number, *pair) for number, pair in enumerate(generated_pairs(split), 1)] for split in SPLITS
            }
        elif self.pair:
            with ted.opened(self.path.path if self.path else ted.ARCHIVE.fetch(), self.pair) as files:
                found = {split: _aligned(*both) for split, both in files.items()}
        else:
            given = {split: getattr(self, split) for split in filter(self.has, SPLITS)}
            found = {split: [] if is_amount(each) else _own(each, split, self.columns) for split, each in given.items()}
            if any(map(is_amount, given.values())):
                pairs, found["train"] = found["train"], []
                split_of = hold_out((source for _, source, _ in pairs), self.valid, self.test, self.seed)
                for pair in pairs:
                    found[split_of(pair[1])].append(pair)
        return {split: pairs[: self.max_pairs] for split, pairs in found.items()}

    def run(self, context: Context) -> None:
        from tasks.mt.tokenizing import write_corpus

        write_corpus(self, context)


def _own(given: Aligned | File, split: str, columns: list[str] | list[int] | None) -> Pairs:
    with about(split):
        pairs = (
            _aligned(given.source.path, given.target.path)
            if isinstance(given, Aligned)
            else _table(given.path, columns)
        )
        if not any(source and target for _, source, target in pairs):
            raise InputError("there is no pair with text on both sides; name files with sentences in them.")
    return pairs


def _table(path: Path, columns: list[str] | list[int] | None) -> Pairs:
    names = [name for name in columns or () if isinstance(name, str)]
    numbers = [number - 1 for number in columns or () if isinstance(number, int)]
    if not numbers:
        try:
            return _named(path, names or ["source", "target"])
        except MissingColumns:
            if names:
                raise
    if format_of(path) in RECORD_FORMATS:
        line, first = next(records(path), (1, {}))
        if isinstance(first, list):
            return _numbered(path, [(line, list(map(str, cells))) for line, cells in records(path)], numbers)
        fields = first if isinstance(first, dict) else {}
        keys = list(next((each for each in fields.values() if isinstance(each, dict)), fields))
        return _named(path, [keys[number] for number in _sides(f"{path}:{line}", len(keys), numbers)])
    return _numbered(path, read_grid(path)[0], numbers)


def _named(path: Path, names: list[str]) -> Pairs:
    rows = ((row.line, [row.cells[column_name(name)] for name in names]) for row in read_rows(path, names))
    return [(line, _text(source), _text(target)) for line, (source, target) in rows]


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _sides(place: str, width: int, numbers: list[int]) -> list[int]:
    if width <= max(numbers or [1]):
        raise InputError(f"{place}: only {width} of {max(numbers or [1]) + 1} cells; complete the row or remove it.")
    if width > 2 and not numbers:
        raise InputError(
            f"{place}: {width} cells, and no header with source and target; name the two, as in `columns: [1, 2]`, "
            "or put quotes around a cell that holds the separator."
        )
    return numbers or [0, 1]


def _numbered(path: Path, grid: list[tuple[int, list[str]]], numbers: list[int]) -> Pairs:
    """The first row of several cells is a header if it names languages, or sides, in the two columns."""
    top = next((at for at, (_, cells) in enumerate(grid) if sum(map(bool, cells)) > 1), 0)
    for _, cells in grid[top : top + 1]:
        named = [at for at, cell in enumerate(cells) if _COLUMN_NAME.fullmatch(cell.lower())]
        if len(cells) == 2 and named and re.fullmatch(r"[a-z]{2,3} [a-z]{2,3}", " ".join(cells)):
            named = [0, 1]  # A known language's code, and another's.
        if {*numbers} <= {*named} and len(named) >= 2:
            grid, numbers = grid[top + 1 :], numbers or (named if len(named) == 2 < len(cells) else [])
    pairs = []
    for line, cells in grid:
        source, target = _sides(f"{path}:{line}", len(cells) if numbers or any(cells[2:]) else len(cells[:2]), numbers)
        pairs.append((line, cells[source], cells[target]))
    return pairs


def _aligned(source: Path, target: Path) -> Pairs:
    sources, targets = ([line.strip() for line in lines(path)] for path in (source, target))
    while len(sources) != len(targets) and not (longer := max(sources, targets, key=len))[-1]:
        longer.pop()  # Blank lines at the very end shift nothing.
    if len(sources) != len(targets):
        raise InputError(
            f"{source} has {len(sources)} lines and {target} has {len(targets)}; they must match line for line."
        )
    return [(number, *pair) for number, pair in enumerate(zip(sources, targets, strict=True), 1) if any(pair)]
