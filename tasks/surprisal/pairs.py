"""`surprisal.pairs`: whether a model prefers the good sentence of each minimal pair."""

from __future__ import annotations

import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from orchestrator import Context, FileOrFolder, Input, InputError, as_table
from tasks.analysis.base import figure_text
from tasks.analysis.declarations import Layout, Measure
from tasks.analysis.rows import MOST_METRICS, Row
from tasks.data.downloads import Download
from tasks.data.tables import RECORD_FORMATS, MissingColumns, TableRow, carried_columns, column_name, read_rows
from tasks.data.text import format_of
from tasks.fields import Several, about
from tasks.surprisal.base import TextTask, in_parts

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.loading.language_model import LanguageModel

BLIMP = Download(
    "BLiMP.zip",
    "172a1a714d72e72a89e8384dd531483f3d0f8a9aee3d33dccaf7992d8cecbb73",
    ["https://raw.githubusercontent.com/alexwarstadt/blimp/3e56b06fcabca9b30822fc66435fca6b1aa40bb1/BLiMP.zip"],
    "get BLiMP another way and give its folder as `pairs` (in the shipped plan, --set pairs=PATH)",
)
_SIDES = [("sentence_good", "sentence_bad"), ("good", "bad"), ("grammatical", "ungrammatical")]
_GROUPS = {"phenomenon": ("phenomenon", "linguistics_term"), "paradigm": ("paradigm", "uid", "condition")}
_OWN = ("pair", "good_surprisal", "bad_surprisal", "right", "method", "step", "epoch", "snapshot", "accuracy")
ACCURACY = Measure("accuracy", "Accuracy (%)", limits=(0, 100), is_share=True)


class Pairs(TextTask, name="surprisal.pairs", version=1, tables=["summary", "phenomena", "pairs", "headline"]):
    """Score minimal pairs. A pair is right if its good sentence is the less surprising one."""

    pairs: Several[FileOrFolder] = []
    """BLiMP's files, or tables of your own; or a folder of them."""
    source: Literal["blimp"] | None = None
    """To download BLiMP, if there are no `pairs`."""
    columns: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None
    """The good and the bad sentence, if they are not called good and bad, or as in BLiMP."""
    max_pairs: PositiveInt | None = None
    """Only the first so many of each paradigm."""

    @model_validator(mode="after")
    def _has_pairs(self) -> Self:
        if not (self.pairs or self.source):
            raise InputError("give files or a folder here, or `source: blimp`.", field="pairs")
        return self

    def read(self) -> tuple[list[tuple[str, str]], dict[str, list[Any]]]:
        """The sentences, and all columns."""
        return _read(tuple(self.pairs), tuple(self.columns or ()), self.max_pairs)

    def fetch(self) -> None:
        if not self.pairs:
            BLIMP.fetch()

    def check(self) -> None:
        super().check()
        if self.pairs:
            with about("pairs"):
                self.read()

    def layout(self, table: str | None) -> Layout:
        return Layout([*_OWN, *self.read()[1]]) if self.pairs and table == "pairs" else Layout()

    @staticmethod
    def grouping(result: Input, table: str) -> tuple[list[str], list[str]]:
        return (["phenomenon"], ["pair"]) if table == "pairs" else (list(_GROUPS), [])

    def parts(self) -> list[Any]:
        return in_parts([len(good) + len(bad) for good, bad in self.read()[0]])

    def measure(self, model: LanguageModel, part: Any) -> Mapping[str, Any]:
        import pyarrow as pa

        pairs = self.read()[0][part[0] : part[1]]
        good, bad = self.totals(model, pairs)
        right = [None if None in both else both[0] < both[1] for both in zip(good, bad, strict=True)]  # type: ignore[operator]
        columns = [range(*part), pa.array(good, pa.float64()), pa.array(bad, pa.float64()), pa.array(right, pa.bool_())]
        return {"pairs": dict(zip(_OWN, columns, strict=False))}

    def totals(self, model: LanguageModel, pairs: list[tuple[str, str]]) -> list[list[float | None]]:
        """The bits of the good sentences, and of the bad. Equal ones are scored once, so a tie is exact."""
        sentences = list(dict.fromkeys(sentence for pair in pairs for sentence in pair))
        texts = model.vocabulary.tokenize(sentences, [[(0, len(each))] for each in sentences])
        found = {
            sentence: float(bits.sum()) if model.vocabulary.knows(text, text.spans[0]) else None
            for sentence, text, (bits, _) in zip(sentences, texts, self.token_bits(model, texts), strict=True)
        }
        return [[found[pair[side]] for pair in pairs] for side in (0, 1)]

    def save(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        import pyarrow as pa

        from tasks.analysis.comparison import Comparison

        table, own, marks = tables["pairs"], as_table(self.read()[1]), list(self.snapshots()[0].columns)
        for name in own.column_names:
            table = table.append_column(name, own[name].take(table["pair"]))
        context.save("pairs", table.append_column("method", pa.repeat(self.method(), table.num_rows)))
        if (unknown := table["right"].null_count) == table.num_rows:
            raise InputError("every pair has a word that the model's vocabulary lacks; use another model.")
        if unknown:
            context.note(f"Left out {unknown:,} of {table.num_rows:,} pairs, whose words the vocabulary lacks.")
        rows = table.select([*marks, *_GROUPS, "pair", "right"]).to_pylist()
        rows = [row | {"accuracy": 100.0 * row["right"]} for row in rows if row["right"] is not None]
        summary, phenomena, overall = (
            [
                row | {"method": self.method()}
                for row in Comparison(rows, [*marks, *by], [ACCURACY], ["pair"], "pairs").summary()
            ]
            for by in (_GROUPS, ["phenomenon"], [])
        )
        context.save("summary", summary)
        context.save("phenomena", phenomena)
        shown = [*phenomena * (len(phenomena) > len(overall)), *(row | {"phenomenon": "all"} for row in overall)]
        headline = [
            {name: row[name] for name in (*marks, "phenomenon")}
            | {"accuracy": figure_text(row, "accuracy", "", "{:.1f}".format), "n": row["n"]}
            for row in shown
        ]
        context.save(
            "headline", headline, f"Pairs that are right (%; {self.method()}), with 95% intervals. Chance is 50."
        )
        logged: list[Row] = [*overall, *phenomena[:MOST_METRICS]]
        for row in logged:
            context.log(
                {"/".join(filter(None, ["accuracy", row.get("phenomenon")])): row["accuracy"]}, row.get("step", 0)
            )


def _is_table(path: PurePosixPath | Path) -> bool:
    return path.name[0] not in ".~" and format_of(Path(path)) in (".csv", ".tsv", ".xlsx", *RECORD_FORMATS)


def _files(given: tuple[FileOrFolder, ...]) -> Iterator[Path]:
    for path in (each.path for each in given):
        if not path.is_dir():
            yield path
        elif found := sorted(filter(_is_table, (path / "data" if (path / "data").is_dir() else path).iterdir())):
            yield from found
        else:
            raise InputError(f"{path} holds no table; name the folder with the .jsonl or .csv files.")
    if not given:
        with zipfile.ZipFile(BLIMP.fetch()) as archive, tempfile.TemporaryDirectory() as folder:
            for name in sorted(name for name in archive.namelist() if name.endswith(".jsonl")):
                if _is_table(member := PurePosixPath(name)):
                    (path := Path(folder, member.name)).write_bytes(archive.read(name))
                    yield path


def _table(path: Path, columns: tuple[str, ...]) -> tuple[list[TableRow], tuple[str, ...]]:
    for sides in [tuple(map(column_name, columns))] if columns else _SIDES:
        with suppress(MissingColumns):
            return list(read_rows(path, sides)), sides
    raise InputError(f"{path}:1: no columns {' and '.join(columns or _SIDES[1])}; name the two as `columns`.")


@lru_cache(maxsize=1)
def _read(
    given: tuple[FileOrFolder, ...], columns: tuple[str, ...], most: int | None
) -> tuple[list[tuple[str, str]], dict[str, list[Any]]]:
    pairs, kept, counts = [], [], Counter[tuple[str | None, str]]()
    groups: dict[str, list[Any]] = {name: [] for name in _GROUPS}
    for number, path in enumerate(_files(given), 1):
        rows, sides = _table(path, columns)
        for row in rows:
            if empty := next(
                (side for side in sides if not (isinstance(row.cells[side], str) and row.cells[side])), None
            ):
                raise InputError(f"{row.place}: {empty} is empty, or not text; fill it in or remove the row.")
            cells = {name: cell for name, cell in row.cells.items() if name != "uid" or sides == _SIDES[0]}
            phenomenon, paradigm = (
                next((str(cells[name]) for name in names if cells.get(name) not in (None, "")), None)
                for names in _GROUPS.values()
            )
            paradigm = paradigm or phenomenon or f"file {number}"
            counts[group := (phenomenon, paradigm)] += 1
            if counts[group] <= (most or counts[group]):
                good, bad = (" ".join(row.cells[side].split()) for side in sides)
                pairs.append((good, bad))
                kept.append(row)
                groups["phenomenon"].append(str(phenomenon or paradigm))
                groups["paradigm"].append(paradigm)
    if not pairs:
        raise InputError(f"{path}: the table has no rows; add pairs below the header.")
    return pairs, carried_columns(kept, _OWN) | groups
