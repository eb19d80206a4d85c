"""Translates one shard of an evaluation, or lines of text."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import pyarrow as pa

from models.translation.memory import MemoryRule
from models.translation.search import Output, Search
from models.translation.tokens import MEM
from orchestrator import InputError
from tasks.mt.evaluate import Evaluate
from tasks.mt.saved import TranslationModel
from tasks.mt.subwords import LONGEST_SENTENCE, encode

_TEXTS = ("source", "reference", "hypothesis")
COLUMNS = pa.schema(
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
        *COLUMNS,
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
