"""Joins the rows of all shards with the vignettes' columns, and summarises them."""

from collections.abc import Mapping
from statistics import median

import pyarrow as pa

from orchestrator import Context, InputError, as_text
from tasks.lm.vocabulary import Vocabulary
from tasks.rows import grouped, varying
from tasks.vignettes.columns import TEXTS, factors_of
from tasks.vignettes.measures import MEASURES, summarise
from tasks.vignettes.score import Score

MOST_METRICS = 200


def save(task: Score, shards: Mapping[str, pa.Table], context: Context) -> None:
    vignettes, snapshots = task.vignettes.table("vignettes").drop_columns(TEXTS), task.snapshots()
    marks = pa.Table.from_pylist([snapshot.columns for snapshot in snapshots])
    tables = {}
    for name, table in shards.items():
        table = table.sort_by([("snapshot", "ascending"), ("row", "ascending")])
        parts = [marks.take(table["snapshot"])] if marks.num_columns else []
        parts += [vignettes.take(table["row"]), table.drop_columns(["snapshot", "row"])]
        tables[name] = pa.table({column: part[column] for part in parts for column in part.column_names})
        context.save(name, _with_noun_columns(task, tables[name]) if name == "words" else tables[name])
    items, left_out = tables["items"].to_pylist(), tables["left_out"].to_pylist()
    if not items:
        raise InputError(
            f"no vignette could be scored (item {left_out[0]['item']}: {left_out[0]['reason']}); "
            "choose nouns that the model knows."
        )
    if left_out:
        context.note(
            f"Left out {len(left_out)} of {len(items) + len(left_out)} items, whose nouns the vocabulary lacks."
        )

    factors = factors_of(vignettes.to_pylist()) if task.by is None else task.by
    by = [*marks.column_names, *factors]
    everything = items + [row | {"repeat_surprisal": None} for row in left_out]
    summary = summarise(everything, by, MEASURES["repeat_surprisal"])
    start_token = Vocabulary.of(snapshots[0].folder).start_token
    for row, (_, members) in zip(summary, grouped(everything, by), strict=True):
        counts = [each["between_tokens"] for each in members if "between_tokens" in each]
        row |= {
            "left_out": len(members) - len(counts),
            "between_tokens": round(median(counts)) if counts else None,
            "start_token": start_token,
        }
    context.save("summary", summary)

    named = [name for name in factors if name == "condition" or name in varying(summary, factors)]
    if len(grouped(summary, named)) <= MOST_METRICS:
        for row in summary:
            parts = [
                as_text(row[name]) if isinstance(row[name], str) else f"{name} {as_text(row[name])}" for name in named
            ]
            context.log({"/".join(["repeat_surprisal", *parts]): row["repeat_surprisal"]}, row.get("step", 0))
    context.log({"items": len(items), "left_out": len(left_out)})


def _with_noun_columns(task: Score, words: pa.Table) -> pa.Table:
    """A noun that is in several sets takes the cells from its vignette's own set, or else from the first."""
    if not (task.vignettes.folder / "nouns.parquet").exists():
        return words
    nouns, keys, rows = (
        task.vignettes.table("nouns"),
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
