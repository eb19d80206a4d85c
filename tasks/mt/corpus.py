"""`mt.corpus`: sentence pairs, with a subword vocabulary for each language."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from orchestrator import Context, File, FileOrFolder, InputError, Params, Task
from tasks.fields import about
from tasks.mt import ted
from tasks.mt.generated import generated_pairs
from tasks.readers.table import read_rows
from tasks.readers.text import lines

SPLITS = ("train", "valid", "test")
Pairs = list[tuple[int, str, str]]
"""Line or row number, source, target."""


class Aligned(Params):
    source: File
    """One sentence on each line, plain or gzip."""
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
    """Your own pairs, in place of `source`: {source: FILE, target: FILE}, or one table with those two columns."""
    valid: Aligned | File | None = None
    test: Aligned | File | None = None
    vocabulary: Annotated[int, Field(ge=260)] = 8192
    """Subwords for each language at most, fitted on the training split."""
    max_length: Annotated[int, Field(ge=3)] = 40
    """Training and validation pairs with more tokens on a side, start and end included, are dropped."""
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
            found = {split: _own(getattr(self, split), split) for split in filter(self.has, SPLITS)}
        return {split: pairs[: self.max_pairs] for split, pairs in found.items()}

    def run(self, context: Context) -> None:
        from tasks.mt.tokenizing import write_corpus

        write_corpus(self, context)


def _own(given: Aligned | File, split: str) -> Pairs:
    with about(split):
        if isinstance(given, Aligned):
            pairs = _aligned(given.source.path, given.target.path)
        else:
            rows = read_rows(given.path, ["source", "target"])
            texts = (
                ["" if row.cells[side] is None else str(row.cells[side]) for side in ("source", "target")]
                for row in rows
            )
            pairs = [(row.line, source, target) for row, (source, target) in zip(rows, texts, strict=True)]
        if not any(source and target for _, source, target in pairs):
            raise InputError("there is no pair with text on both sides; name files with sentences in them.")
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
