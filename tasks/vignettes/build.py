"""`vignettes.build`: unites the crossings of one or more designs into a table of vignettes."""

import hashlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from orchestrator import Context, File, InputError, Task, fingerprint, read_table, stack
from tasks.analysis.rows import Row
from tasks.analysis.vignette import FACTORS, TEXTS, UNITS, WORD_COLUMNS
from tasks.data.tables import text_among_numbers
from tasks.vignettes.design import Design, count_crossed, cross, in_order
from tasks.vignettes.nouns import PAPER_LISTS, POOL_NAMES, Noun, Selection, read_pool

MOST_VIGNETTES = 2_000_000
ROWS_AT_ONCE = 20_000
Pools = dict[str, list[list[Noun]]]


class Build(Design, Task, name="vignettes.build", version=1, tables=["vignettes", "nouns"]):
    """Build vignettes: a list of nouns, some text, and a second list."""

    designs: list[Design] = []
    """Several crossings, united without duplicates. What one leaves out, it takes from the parameters above."""

    @model_validator(mode="before")
    @classmethod
    def _share_with_designs(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(given.get("designs"), list)):
            return given
        shared = {name: value for name, value in given.items() if name in Design.model_fields}
        designs = [
            shared | {k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else each
            for each in given["designs"]
        ]
        return given | {"designs": designs}

    @model_validator(mode="after")
    def _one_meaning_per_label(self) -> Self:
        for factor in ("nouns", "fillers", "frames"):
            meanings: dict[str, Any] = {}
            for number, design in enumerate(self.designs):
                for label, level in getattr(design, factor).items():
                    if meanings.setdefault(label, fingerprint(level)) != fingerprint(level):
                        raise InputError(
                            f"'{label}' means something else in an earlier design; give it another label.",
                            field=f"designs.{number}.{factor}",
                        )
        return self

    def inapplicable(self) -> list[str]:
        return list(Design.model_fields) if self.designs else []

    def _crossings(self) -> list[Design]:
        return self.designs or [self]

    def _downloads(self) -> set[str]:
        pools = (pool for design in self._crossings() for pool in design.nouns.values())
        return {pool for pool in pools if isinstance(pool, str) and pool in PAPER_LISTS}

    def fetch(self) -> None:
        for pool in self._downloads():
            PAPER_LISTS[pool].fetch()

    def check(self) -> None:
        if not self._downloads():
            pools = self._pools()
            self._require_few_enough(pools)
            for design in self._crossings():  # Lists and wordings are independent, so they need not be crossed.
                first = {name: dict(islice(getattr(design, name).items(), 1)) for name in ("fillers", "frames")}
                for part in (first | {"lengths": design.lengths[:1]}, {"sets": 1, "rotations": 1}):
                    deque(_crossed(design.model_copy(update=part), pools), 0)

    def run(self, context: Context) -> None:
        import pyarrow as pa

        pools = self._pools()
        for label, sets in pools.items():
            if any(isinstance(design.nouns.get(label), File | Selection) for design in self._crossings()):
                carried = ", ".join(sets[0][0].columns)
                context.note(
                    f"'{label}' has {sum(map(len, sets))} nouns in {len(sets)} sets; "
                    f"the first is {', '.join(noun.word for noun in sets[0])}."
                    + f" Carried into `words`: {carried}."
                    * bool(carried)
                )
        rows = self._united(pools)
        table = pa.concat_tables(map(pa.Table.from_pylist, iter(lambda: list(islice(rows, ROWS_AT_ONCE)), [])))
        context.save("vignettes", table)
        context.log({"vignettes": table.num_rows})
        if nouns := _noun_tables(pools):
            context.save("nouns", table := stack(nouns))
            for note in text_among_numbers(table.drop_columns("word").to_pydict()):
                context.note(note)

    def flaw_in(self, result: Path) -> str | None:
        designs = self._crossings()
        has_file = any(isinstance(pool, File) for design in designs for pool in design.nouns.values())
        is_subset = any((design.sets or design.rotations) and "novel" in design.conditions for design in designs)
        if not (has_file or is_subset):
            return None
        if self._downloads():
            return "drew unbalanced novel lists" if is_subset else None
        try:
            now, then = self.vignettes(), read_table(result, "vignettes").to_pylist()
        except InputError as error:
            return f"may have misread the file of nouns ({error})"
        for column, flaw in {"first": "misread the file of nouns", "second": "drew unbalanced novel lists"}.items():
            if [row[column] for row in now] != [row[column] for row in then]:
                return flaw
        return "dropped the nouns' own columns" if _noun_tables(self._pools()) else None

    def columns(self) -> list[str]:
        return [*UNITS, *FACTORS, *TEXTS]

    def levels(self) -> dict[str, list[Any]]:
        """Of each factor, as far as the parameters tell."""
        names = dict(zip(FACTORS, ("nouns", "set_sizes", "lengths", "fillers", "frames", "conditions"), strict=True))
        return {
            factor: list(dict.fromkeys(level for design in self._crossings() for level in getattr(design, name)))
            for factor, name in names.items()
        }

    def _pools(self) -> Pools:
        designs = self._crossings()
        return {
            label: read_pool(
                pool, max(size for each in designs if label in each.nouns for size in each.set_sizes), column
            )
            for label, (pool, column) in {
                label: (pool, design.column) for design in designs for label, pool in design.nouns.items()
            }.items()
        }

    def vignettes(self) -> list[Row]:
        return list(self._united(self._pools()))

    def _require_few_enough(self, pools: Pools) -> None:
        total = sum(
            count_crossed(design, _words(pools[label])) for design in self._crossings() for label in design.nouns
        )
        if total > MOST_VIGNETTES:
            raise InputError(
                f"this gives {total:,} vignettes, of at most {MOST_VIGNETTES:,}; cross fewer factors, with `designs`."
            )

    def _united(self, pools: Pools) -> Iterator[Row]:
        self._require_few_enough(pools)
        seen: set[bytes] = set()
        for design in self._crossings():
            for row in _crossed(design, pools):
                if (mark := hashlib.blake2b(repr(row).encode(), digest_size=12).digest()) not in seen:
                    yield {"item": len(seen), **row}
                    seen.add(mark)


def _words(sets: list[list[Noun]]) -> list[list[str]]:
    return [[noun.word for noun in nouns] for nouns in sets]


def _crossed(design: Design, pools: Pools) -> Iterator[Row]:
    for label in in_order(design.nouns, POOL_NAMES):
        yield from cross(design, label, _words(pools[label]))


def _noun_tables(pools: Pools) -> list[tuple[Row, Any]]:
    """For each pool whose nouns have columns of their own, a table of those. Names that are taken get `noun_`."""
    import pyarrow as pa

    taken, tables = (*UNITS, *FACTORS, *WORD_COLUMNS, "step", "epoch", "label"), []
    for label, sets in pools.items():
        rows = [
            {"noun_set": number, "word": noun.word}
            | {f"noun_{name}" if name in taken else name: value for name, value in noun.columns.items()}
            for number, nouns in enumerate(sets)
            for noun in nouns
            if noun.columns
        ]
        tables += [({"nouns": label}, pa.Table.from_pylist(rows))] if rows else []
    return tables
