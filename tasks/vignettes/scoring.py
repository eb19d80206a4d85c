"""Cuts vignettes into shards that keep shared beginnings together, and scores one shard."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from models import ablation
from models.prefix_tree import cut, shared_length
from models.surprisal import Scorer
from orchestrator import InputError, JobError
from tasks.held import Held
from tasks.lm.loaded import load_model, scorer_for
from tasks.lm.vocabulary import Vocabulary
from tasks.rows import Row, levels, matches, require_columns, require_levels
from tasks.vignettes.columns import ITEM_COLUMNS, TEXTS
from tasks.vignettes.encoding import Encoded, encode
from tasks.vignettes.measures import item_measures
from tasks.vignettes.score import Ablation, Score

# In tree nodes: few enough that a crash loses little, and enough that a GPU is not kept waiting between shards.
SHARD_NODES = (4096, 65536)
AIMED_SHARDS = 32
ENCODED_AT_ONCE = 512

_ROW = [("snapshot", pa.int64()), ("row", pa.int64())]
SCHEMAS = {
    "words": pa.schema(
        [
            *_ROW,
            ("list", pa.int64()),
            ("position", pa.int64()),
            ("word", pa.string()),
            ("pieces", pa.int64()),
            ("surprisal", pa.float64()),
        ]
    ),
    "items": pa.schema(
        [*_ROW, *((name, pa.int64() if name.endswith("tokens") else pa.float64()) for name in ITEM_COLUMNS)]
    ),
    "left_out": pa.schema([*_ROW, ("reason", pa.string())]),
}


def _chosen_rows(task: Score, table: pa.Table) -> list[int]:
    require_columns(["item", *TEXTS], table.column_names, "vignettes")
    require_columns(task.where, table.column_names, "where")
    require_columns(task.by or [], table.column_names, "by")
    rows = table.select(list(task.where) or ["item"]).to_pylist()
    require_levels(task.where, {name: levels(rows, name) for name in task.where})
    if not (chosen := [index for index, row in enumerate(rows) if matches(row, task.where)]):
        raise InputError("no vignette has all the values that `where` asks for; loosen it.")
    return chosen


def _encoded(table: pa.Table, rows: Sequence[int], vocabulary: Vocabulary) -> Iterator[Encoded]:
    for start in range(0, len(rows), ENCODED_AT_ONCE):
        yield from encode(table.select(TEXTS).take(rows[start : start + ENCODED_AT_ONCE]).to_pylist(), vocabulary)


def cut_shards(task: Score) -> list[Any]:
    table, snapshots = task.vignettes.table("vignettes"), task.snapshots()
    chosen = _chosen_rows(task, table)
    rows = (
        table.append_column("_row", pa.array(range(table.num_rows)))
        .take(chosen)
        .sort_by([(name, "ascending") for name in TEXTS])["_row"]
        .to_pylist()
    )
    vocabulary = Vocabulary.of(snapshots[0].folder)
    lengths, shared, previous = [], [], list[int]()
    for row, encoded in zip(rows, _encoded(table, rows, vocabulary), strict=True):
        # A sliding window over the text would look like forgetting.
        if vocabulary.context and len(encoded.tokens) > vocabulary.context:
            raise InputError(
                f"the vignette with item {table['item'][row]} has {len(encoded.tokens)} tokens, and the model's "
                "context is "
                f"{vocabulary.context}; shorten it, or leave it out with `where`."
            )
        lengths.append(len(encoded.tokens))
        shared.append(shared_length(previous, encoded.tokens))
        previous = encoded.tokens
    budget = min(max((sum(lengths) - sum(shared)) // AIMED_SHARDS, SHARD_NODES[0]), SHARD_NODES[1])
    runs = cut(lengths, shared, budget)
    return [
        {"snapshot": number, "rows": rows[run.start : run.stop]} for number in range(len(snapshots)) for run in runs
    ]


def load(task: Score, device: str) -> Held[Scorer]:
    damage, dtype = task.ablation, getattr(torch, task.precision)
    return Held(lambda folder: scorer_for(_load_ablated(damage, dtype, folder).to(device)))


def _load_ablated(damage: Ablation | None, dtype: torch.dtype, folder: Path) -> Any:
    model = load_model(folder, dtype, random_seed=damage.seed if damage and damage.kind == "random-weights" else None)
    try:
        if damage and damage.kind == "silence":
            heads = {layer: [head for other, head in damage.heads if other == layer] for layer, _ in damage.heads}
            ablation.silence_heads(model, {**heads, **dict.fromkeys(damage.layers)})
        elif damage and damage.kind != "random-weights":
            ablation.shuffle_queries_and_keys(model, damage.seed, within_heads=damage.kind.endswith("within-heads"))
    except ablation.CannotAblate as error:
        raise InputError(f"cannot apply the ablation to this model: {error}.") from None
    return model


def score_shard(task: Score, models: Held[Scorer], shard: Any) -> dict[str, pa.Table]:
    folder = task.snapshots()[shard["snapshot"]].folder
    scorer, vocabulary = models.get(folder), Vocabulary.of(folder)
    encoded = list(_encoded(task.vignettes.table("vignettes"), shard["rows"], vocabulary))
    return score_encoded(encoded, [{"snapshot": shard["snapshot"], "row": row} for row in shard["rows"]], scorer)


def score_encoded(encoded: Sequence[Encoded], names: Sequence[Row], scorer: Scorer) -> dict[str, pa.Table]:
    """The rows of `words`, `items` and `left_out`, each beginning with its vignette's entry in `names`."""
    tables: dict[str, list[Row]] = {"words": [], "items": [], "left_out": []}
    known = []
    for name, each in zip(names, encoded, strict=True):
        if each.unknown:
            tables["left_out"].append(name | {"reason": f"not in the model's vocabulary: {', '.join(each.unknown)}"})
        else:
            known.append((name, each, each.query()))
    for (name, each, query), bits in zip(known, scorer.surprisal([query for *_, query in known]), strict=True):
        if not math.isfinite(bits.sum()):
            raise JobError(
                "the model gives a surprisal that is not a number; use `precision: float32`, or check its weights."
            )
        at = dict(zip(query.wanted, bits.tolist(), strict=True))
        lists: dict[int, list[float]] = {1: [], 2: []}
        for noun in each.nouns:
            lists[noun.list].append(surprisal := sum(at[position] for position in noun.pieces))
            tables["words"].append(
                name
                | {
                    "list": noun.list,
                    "position": noun.position,
                    "word": noun.word,
                    "pieces": len(noun.pieces),
                    "surprisal": surprisal,
                }
            )
        tables["items"].append(
            name
            | item_measures(lists[1], lists[2])
            | {"tokens": len(each.tokens), "between_tokens": each.between_tokens}
        )
    return {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in tables.items()}
