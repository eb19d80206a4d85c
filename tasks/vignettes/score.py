"""`vignettes.score`: the surprisal of every noun of every vignette under one model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

from orchestrator import Context, Input, InputError, with_table
from tasks.analysis.declarations import Layout
from tasks.analysis.rows import (
    MOST_METRICS,
    Row,
    grouped,
    metric_name,
    require_columns,
    require_levels,
    varying,
)
from tasks.analysis.vignette import (
    FACTORS,
    ITEM_COLUMNS,
    MEASURES,
    SUMMARY_COLUMNS,
    TEXTS,
    WORD_COLUMNS,
    chosen_rows,
    compare,
    factors_of,
    item_measures,
    tokenized,
)
from tasks.data.tokenizers import TokenizedText
from tasks.fields import Several, Where, about
from tasks.loading.choice import ModelTask
from tasks.vignettes.build import Build
from tasks.vignettes.load import Load

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.loading.language_model import LanguageModel

# In tree nodes: few enough that a crash loses little, and enough that a GPU is not kept waiting between shards.
SHARD_NODES = (4096, 65536)
AIMED_SHARDS = 32
_TYPES = {
    "words": dict(zip(WORD_COLUMNS, ("int64", "int64", "string", "int64", "float64"), strict=True)),
    "items": {name: "int64" if name.endswith("tokens") else "float64" for name in ITEM_COLUMNS},
    "left_out": {"reason": "string"},
}


class Score(ModelTask, name="vignettes.score", version=1, tables=["summary", "items", "words", "left_out"]):
    """Score vignettes with a causal language model."""

    vignettes: Annotated[Input, with_table("vignettes")]
    """The step that built or loaded them."""
    where: Where = {}
    """Score only the vignettes with these values, as in {set_size: 10, condition: [repeat, novel]}."""
    by: Several[str] | None = None
    """The columns that `summary` groups by. By default the paper's factors, and your columns that have few values."""

    def check(self) -> None:
        super().check()
        if isinstance(source := self.vignettes.params, Build | Load):
            for name, columns in {"where": list(self.where), "by": self.by or []}.items():
                with about(name):
                    require_columns(columns, source.columns() if columns else [], name)
            with about("where"):
                require_levels(self.where, source.levels() if self.where else {})

    def factors(self) -> list[str]:
        """The columns that `summary` will group by, for vignettes that a built-in task makes."""
        if self.by is not None:
            return self.by
        return factors_of(source.vignettes()) if isinstance(source := self.vignettes.params, Load) else list(FACTORS)

    def layout(self, table: str | None) -> Layout:
        if not isinstance(source := self.vignettes.params, Build | Load):
            return Layout()
        columns = {
            "items": [*source.columns(), *ITEM_COLUMNS, *["step", "epoch"] * (self.checkpoint == "all")],
            "summary": [*self.factors(), *SUMMARY_COLUMNS, "repeat_surprisal", "between_tokens"],
        }
        return Layout(columns.get(table or "summary"), source.levels())

    @staticmethod
    def grouping(result: Input, table: str) -> tuple[list[str], list[str]]:
        own = (*SUMMARY_COLUMNS, "repeat_surprisal", "between_tokens")
        factors = [name for name in result.table("summary").column_names if name not in own]
        has_sets = "noun_set" in result.table(table).column_names
        return factors + ["list"] * (table == "words"), ["nouns", "noun_set"] * has_sets

    def parts(self) -> list[Any]:
        """Rows in the order of their texts, cut where the least of a shared beginning is lost."""
        from models.scoring.prefix_tree import cut, shared_length

        table, vocabulary = self.vignettes.table("vignettes"), self.vocabulary()
        require_columns(self.by or [], table.column_names, "by")
        chosen = chosen_rows(table, self.where)
        if self.ablation:
            self.ablation.require_other_nouns(table["first"].take(chosen).to_pylist())
        numbered = table.select(TEXTS).append_column("row", [range(table.num_rows)]).take(chosen)
        rows = numbered.sort_by([(name, "ascending") for name in TEXTS])["row"].to_pylist()
        lengths, shared, previous = [], [], list[int]()
        for _, text in tokenized(table, rows, vocabulary):
            lengths.append(len(text.tokens))
            shared.append(shared_length(previous, previous := text.tokens))
        budget = min(max((sum(lengths) - sum(shared)) // AIMED_SHARDS, SHARD_NODES[0]), SHARD_NODES[1])
        return [{"rows": rows[run.start : run.stop]} for run in cut(lengths, shared, budget)]

    def measure(self, model: LanguageModel, part: Any) -> Mapping[str, Any]:
        return score_rows(model, self.vignettes.table("vignettes"), part["rows"])

    def save(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        import pyarrow as pa

        vignettes, marks, joined = (
            self.vignettes.table("vignettes").drop_columns(TEXTS),
            self.snapshots()[0].columns,
            {},
        )
        for name in _TYPES:
            table = tables[name].sort_by([(column, "ascending") for column in (*marks, "row")])
            parts = [table.select(list(marks)), vignettes.take(table["row"]), table.drop_columns([*marks, "row"])]
            joined[name] = pa.table({column: part[column] for part in parts for column in part.column_names})
            context.save(name, _with_noun_columns(self.vignettes, joined[name]) if name == "words" else joined[name])
        items, left_out = joined["items"].to_pylist(), joined["left_out"].to_pylist()
        if not items:
            raise InputError(
                f"no vignette could be scored (item {left_out[0]['item']}: {left_out[0]['reason']}); "
                "choose nouns that the model knows."
            )
        if left_out:
            context.note(
                f"Left out {len(left_out)} of {len(items + left_out)} items, whose nouns the vocabulary lacks."
            )
        factors = factors_of(vignettes.to_pylist()) if self.by is None else self.by
        self._summarise(items + [row | {"repeat_surprisal": None} for row in left_out], factors, context)
        context.log({"items": len(items), "left_out": len(left_out)})

    def _summarise(self, items: list[Row], factors: list[str], context: Context) -> None:
        by = [*self.snapshots()[0].columns, *factors]
        summary, start_token = compare(items, by, MEASURES["repeat_surprisal"]).summary(), self.vocabulary().start_token
        for row, (_, members) in zip(summary, grouped(items, by), strict=True):
            counts = [each["between_tokens"] for each in members if "between_tokens" in each]
            row |= {
                "left_out": len(members) - len(counts),
                "between_tokens": round(median(counts)) if counts else None,
                "start_token": start_token,
            }
        context.save("summary", summary)
        named = [name for name in factors if name == "condition" or name in varying(summary, factors)]
        for row in summary if len(grouped(summary, named)) <= MOST_METRICS else []:
            context.log({metric_name("repeat_surprisal", row, named): row["repeat_surprisal"]}, row.get("step", 0))


def score_rows(model: LanguageModel, vignettes: pa.Table, rows: Sequence[int]) -> dict[str, pa.Table]:
    """The tables `words`, `items` and `left_out`, with each vignette's `row` in place of its columns."""
    import pyarrow as pa

    from models.scoring.prefix_tree import Query

    tables: dict[str, list[Row]] = {name: [] for name in _TYPES}
    known = []
    for row, (written, text) in zip(rows, tokenized(vignettes, rows, model.vocabulary), strict=True):
        nouns = TokenizedText(text.tokens, text.spans[:-1])
        pairs = zip(written.nouns, nouns.spans, strict=True)
        if unknown := dict.fromkeys(word for (*_, word), span in pairs if not model.vocabulary.knows(text, span)):
            tables["left_out"].append({"row": row, "reason": f"not in the model's vocabulary: {', '.join(unknown)}"})
        else:
            known.append((row, written, nouns, len(text.spans[-1])))
    scores = model.surprisal_of_tokens([nouns for _, _, nouns, _ in known])
    for (row, written, nouns, between), bits in zip(known, scores, strict=True):
        words: list[Row] = [
            {"row": row} | dict(zip(WORD_COLUMNS, (*noun, len(span), surprisal), strict=True))
            for noun, span, surprisal in zip(written.nouns, nouns.spans, bits, strict=True)
        ]
        first, second = ([word["surprisal"] for word in words if word["list"] == number] for number in (1, 2))
        tables["words"] += words
        tables["items"].append(
            {"row": row, **item_measures(first, second), "tokens": len(nouns.tokens), "between_tokens": between}
        )
    found = {name: pa.Table.from_pylist(tables[name], pa.schema({"row": "int64"} | _TYPES[name])) for name in tables}
    if held := model.memories([Query(nouns.tokens, [span.start for span in nouns.spans]) for _, _, nouns, _ in known]):
        found["words"] = found["words"].append_column("memory_tokens", [[each for text in held for each in text]])
    return found


def _with_noun_columns(vignettes: Input, words: pa.Table) -> pa.Table:
    """A noun that is in several sets takes the cells from its vignette's own set, or else from the first."""
    import pyarrow as pa

    if not (vignettes.folder / "nouns.parquet").exists():
        return words
    nouns, keys, rows = (
        vignettes.table("nouns"),
        ["nouns", "noun_set", "word"],
        dict[tuple[str, int | None, str], int](),
    )
    for row, (pool, number, word) in enumerate(zip(*nouns.select(keys).to_pydict().values(), strict=True)):
        rows.setdefault((pool, number, word), row)
        rows.setdefault((pool, None, word), row)
    found = [
        rows.get((pool, number, word), rows.get((pool, None, word)))
        for pool, number, word in zip(*words.select(keys).to_pydict().values(), strict=True)
    ]
    own = nouns.drop_columns(keys).take(pa.array(found, pa.int64()))
    return pa.table([*words.columns, *own.columns], [*words.column_names, *own.column_names])
