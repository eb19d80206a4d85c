"""Joins the translations of all shards, and scores them."""

from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from models.translation.tokens import START
from orchestrator import Context, stack
from tasks.mt.evaluate import Evaluate
from tasks.mt.metrics import Scorer, tokenization_for
from tasks.mt.translations import COLUMNS
from tasks.rows import Row, grouped
from tasks.training.snapshots import choose


def _sentences(rows: list[Row], metric: str) -> tuple[list[str], list[str]]:
    if metric != "bleu_subword":
        return [row["hypothesis"] for row in rows], [row["reference"] for row in rows]
    # As in the paper, the start token counts as a match.
    hypotheses, references = (
        [" ".join(map(str, [START, *row[side]])) for row in rows] for side in ("target_ids", "reference_ids")
    )
    return hypotheses, references


def memory_use(rows: list[Row], size: int) -> Row:
    used = [row for row in rows if row["memory_ids"]]
    use: Row = {"memory_fill": fmean(len(row["memory_ids"]) for row in rows) / size}
    if not used:
        return use
    return use | {
        "memory_place": fmean(before / max(row["tokens"], 1) for row in used for before in row["memory_after"]),
        "memory_distinct": fmean(len(set(row["memory_ids"])) for row in used),
        "memory_holds_output": fmean(
            any(word.isalnum() and word in row["hypothesis"].split() for word in row["memory"]) for row in used
        ),
    }


def save_tables(task: Evaluate, table: pa.Table, context: Context) -> None:
    table = table.sort_by([("snapshot", "ascending"), ("sentence", "ascending")])
    snapshots = choose(task.model, task.checkpoint)
    tokenize = tokenization_for(table["reference"].to_pylist()) if task.tokenize == "auto" else task.tokenize
    scorers = {metric: Scorer(metric, tokenize) for metric in task.metrics}
    summary, statistics = [], []
    for snapshot, (_, rows) in zip(snapshots, grouped(table.to_pylist(), ["snapshot"]), strict=True):
        counts = {metric: scorer.statistics(*_sentences(rows, metric)) for metric, scorer in scorers.items()}
        figures: Row = {metric: scorer.score(np.sum(counts[metric], axis=0)) for metric, scorer in scorers.items()}
        if task.training.memory.size and task.ablation != "off":
            figures |= memory_use(rows, task.training.memory.size)
        context.log(figures, snapshot.columns.get("step", 0))
        signatures = {f"{metric}_signature": scorer.signature() for metric, scorer in scorers.items()}
        summary.append(snapshot.columns | figures | {"sentences": len(rows)} | signatures)
        statistics.append((snapshot.columns, pa.table({metric: each.tolist() for metric, each in counts.items()})))
    parts = [
        (snapshot.columns, table.filter(pc.field("snapshot") == number).select(COLUMNS.names))
        for number, snapshot in enumerate(snapshots)
    ]
    context.save("translations", stack(parts))
    context.save("statistics", stack(statistics))
    context.save("summary", summary)
