"""Translates one shard of an evaluation, and makes the tables of all shards."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from models.translation.memory import MemoryRule
from models.translation.search import Output, Search
from models.translation.tokens import MEM, START
from orchestrator import Context, InputError, stack
from tasks.mt.evaluate import Evaluate
from tasks.mt.metrics import Scorer
from tasks.mt.saved import TranslationModel
from tasks.mt.subwords import LONGEST_SENTENCE, encode
from tasks.rows import Row, grouped
from tasks.training.snapshots import choose

_TEXTS = ("source", "reference", "hypothesis")
_PUBLIC = pa.schema(
    [
        ("sentence", pa.int64()),
        *((name, pa.string()) for name in _TEXTS),
        ("memory", pa.list_(pa.string())),
        ("annotated", pa.string()),
        ("memory_after", pa.list_(pa.int64())),
        ("tokens", pa.int64()),
    ]
)
_SHARD = pa.schema(
    [
        *_PUBLIC,
        ("snapshot", pa.int64()),
        *((name, pa.list_(pa.int64())) for name in ("target_ids", "reference_ids", "memory_ids")),
    ]
)


def outputs_of(task: Evaluate, model: TranslationModel, sources: Sequence[list[int]]) -> list[Output]:
    search = Search(task.beam, task.length_penalty, hide_memory=task.ablation == "hidden")
    if task.ablation == "off":
        model = replace(model, rule=MemoryRule())
    outputs = model.translate(sources, task.seed, search)
    if task.ablation != "swapped":
        return outputs
    # Each takes the memory of the next different sentence that has one; that sentence is of about the same length.
    memories = []
    for index, source in enumerate(sources):
        others = (other % len(sources) for other in range(index + 1, index + len(sources)))
        memories.append(
            next((memory for other in others if sources[other] != source and (memory := outputs[other].memory)), [MEM])
        )
    return model.translate(sources, task.seed, search, memories)


def translate_lines(task: Evaluate, model: TranslationModel, lines: list[str], *, show_memory: bool) -> list[str]:
    """A blank line stays blank."""
    texts = [line for line in lines if line.strip()]
    sources = encode(model.subwords.source, texts)
    if long := next((text for text, ids in zip(texts, sources, strict=True) if len(ids) > LONGEST_SENTENCE), None):
        raise InputError(
            f"the line that begins '{long[:40]}' has over {LONGEST_SENTENCE} tokens; give one sentence a line."
        )
    outputs = map(model.annotated if show_memory else model.hypothesis, outputs_of(task, model, sources))
    return [next(outputs) if line.strip() else "" for line in lines]


def translate_shard(task: Evaluate, model: TranslationModel, shard: Any) -> pa.Table:
    pairs = task.pairs().take(shard["rows"])
    sources, references = pairs["source"].to_pylist(), pairs["target"].to_pylist()
    outputs = outputs_of(task, model, encode(model.subwords.source, sources))
    rows = [
        {
            "snapshot": shard["snapshot"],
            "sentence": sentence,
            "source": source,
            "reference": reference,
            "hypothesis": model.hypothesis(output),
            "memory": model.memory(output),
            "annotated": model.annotated(output),
            "memory_after": [
                before
                for before, flag in zip(accumulate(int(not flag) for flag in output.flags), output.flags, strict=True)
                if flag
            ],
            "tokens": len(output.target),
            "target_ids": output.target,
            "reference_ids": ids[1:-1],
            "memory_ids": output.memory,
        }
        for sentence, source, reference, ids, output in zip(
            shard["rows"], sources, references, encode(model.subwords.target, references), outputs, strict=True
        )
    ]
    return pa.Table.from_pylist(rows, _SHARD)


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
    table, snapshots = (
        table.sort_by([("snapshot", "ascending"), ("sentence", "ascending")]),
        choose(task.model, task.checkpoint),
    )
    scorers = {metric: Scorer(metric) for metric in task.metrics}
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
        (snapshot.columns, table.filter(pc.field("snapshot") == number).select(_PUBLIC.names))
        for number, snapshot in enumerate(snapshots)
    ]
    context.save("translations", stack(parts))
    context.save("statistics", stack(statistics))
    context.save("summary", summary)
