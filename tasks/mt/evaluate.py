"""`mt.evaluate`: translates a split and scores the translations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import accumulate, compress
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from models.translation import START
from orchestrator import (
    Context,
    Derived,
    Formerly,
    Input,
    InputError,
    ShardedTask,
    as_table,
    fingerprint,
    made_by,
    read_table,
    stack,
)
from tasks.analysis.rows import Row
from tasks.fields import AtLeastOne, Seed
from tasks.mt.corpus import Corpus
from tasks.mt.metrics import (
    LABELS,
    CorpusMetric,
    Metric,
    Tokenization,
    fetch_wordnet,
    require_latin,
    require_wordnet,
    tokenization_for,
)
from tasks.mt.subwords import LONGEST_SENTENCE, Subwords, encode
from tasks.mt.train import Train
from tasks.training.settings import Checkpoint, Snapshot, check_kept, choose

if TYPE_CHECKING:
    import pyarrow as pa

    from models.translation.search import Output
    from tasks.mt.model import TranslationModel


SHARD_SENTENCES = 400


class Evaluate(ShardedTask, name="mt.evaluate", version=1, tables=["summary", "translations", "statistics"]):
    """Translate held-out sentences, and score them."""

    model: Annotated[Input, made_by("mt.train")]
    """The training."""
    checkpoint: Annotated[Checkpoint | Literal["average"], Formerly("last")] = "best"
    """best, last, all (the kept ones and the last), their average, {epoch: N} or {step: N}."""
    corpus: Annotated[Input, made_by("mt.corpus"), Derived]
    """By default the model's. Its text is cut by the model's own tokenizers."""
    split: Literal["train", "valid", "test"] = "valid"
    """The paper reports on the validation split."""
    metrics: AtLeastOne[Metric] = ["bleu", "chrf", "bleu_subword"]
    """bleu, chrf, bleu_subword (for comparison with the paper) and meteor (needs WordNet)."""
    tokenize: Tokenization = "auto"
    """sacreBLEU's tokenizer for `bleu`. By default 13a; zh for Chinese; char for other scripts without spaces."""
    subwords: Literal["model", "corpus"] = "model"
    """Whose tokenizer `bleu_subword` counts in. With one corpus's, models of different vocabularies compare."""
    max_length: Annotated[int, Field(ge=3, le=LONGEST_SENTENCE)] = LONGEST_SENTENCE
    """Score only the pairs with at most so many tokens on a side. The paper has 40."""
    ablation: Literal["hidden", "swapped", "off"] | None = None
    """Memory is written but its content hidden; it gets another sentence's tokens; or nothing is written."""
    beam: PositiveInt = 1
    """1 is greedy."""
    length_penalty: NonNegativeFloat = 1.0
    """A beam ranks by log probability over length to this power."""
    seed: Seed = 0
    """Decides what is sampled into memory."""
    precision: Literal["float32", "float64", "bfloat16"] = "float32"

    @field_validator("metrics")
    @classmethod
    def _in_usual_order(cls, metrics: list[str]) -> list[str]:
        return [metric for metric in LABELS if metric in metrics]

    @model_validator(mode="before")
    @classmethod
    def _from_the_training(cls, given: Any) -> Any:
        trained = getattr(given.get("model"), "params", None) if isinstance(given, dict) else None
        if not isinstance(trained, Train):
            return given
        # Without memory there is nothing to ablate, and the cells of a baseline share one job.
        idle = not trained.memory.size and given.get("ablation") in ("hidden", "swapped", "off")
        if given.get("checkpoint") is None and trained.validates_once():
            given = given | {"checkpoint": "last"}
        return given | {"corpus": given.get("corpus") or trained.corpus} | ({"ablation": None} if idle else {})

    @model_validator(mode="after")
    def _exists(self) -> Self:
        if self.checkpoint != "average":
            check_kept(self.training, self.checkpoint)
        elif not (self.training.keep.epochs or self.training.keep.steps):
            raise InputError("the training keeps only its last weights; give it `keep`.", field="checkpoint")
        if isinstance(self.corpus.params, Corpus) and not self.corpus.params.has(self.split):
            raise InputError(
                f"the corpus has no `{self.split}` pairs; add them, hold some out with `{self.split}: 0.05`, "
                "or choose another split.",
                field="split",
            )
        return self

    @property
    def training(self) -> Train:
        assert isinstance(self.model.params, Train)
        return self.model.params

    def check(self) -> None:
        if "mecab" in self.tokenize:
            CorpusMetric("bleu", self.tokenize)
        corpus = self.corpus.params
        if "meteor" in self.metrics and isinstance(corpus, Corpus) and corpus.train:
            require_latin(pair[2] for split, pair in corpus.read() if split == self.split)

    def inapplicable(self) -> list[str]:
        samples = self.training.memory.size and self.training.memory.content in ("nucleus", "random")
        return (
            ["length_penalty"] * (self.beam == 1)
            + ["seed"] * (not samples)
            + ["subwords"] * ("bleu_subword" not in self.metrics)
            + ["tokenize"] * ("bleu" not in self.metrics)
        )

    def node_checks(self) -> list[Callable[[], None]]:
        return [require_wordnet] if "meteor" in self.metrics else []

    def flaw_in(self, result: Path) -> str | None:
        references = read_table(result, "translations")["reference"].to_pylist()
        if {"bleu", "meteor"} & {*self.metrics} and tokenization_for(references) != "13a":
            return "scored text without spaces as if it had them"
        dropped = self.corpus.table("dropped").to_pylist() if self.split != "test" else []
        left_out = sum(row["split"] == self.split and row["reason"] == "too long" for row in dropped)
        return f"left out the {left_out:,} longest pairs" if left_out else None

    def fetch(self) -> None:
        if "meteor" in self.metrics:
            fetch_wordnet()

    def pairs(self) -> pa.Table:
        return _pairs(self.corpus.folder, self.split, self.max_length)

    def shards(self) -> list[Any]:
        """Sentences of like length go together."""
        lengths = [len(source) for source in self.pairs()["source"].to_pylist()]
        order, count = sorted(range(len(lengths)), key=lengths.__getitem__), math.ceil(len(lengths) / SHARD_SENTENCES)
        parts = [order[len(order) * part // count : len(order) * (part + 1) // count] for part in range(count)]
        return [{"snapshot": number, "rows": rows} for number in range(len(self.snapshots())) for rows in parts]

    def snapshots(self) -> list[Snapshot]:
        return choose(self.model, "last" if self.checkpoint == "average" else self.checkpoint)

    def model_key(self) -> Any:
        return [self.model, self.precision]

    def load_model(self, snapshot: int, device: str) -> TranslationModel:
        from tasks.mt.model import TranslationModel

        used = choose(self.model, "all") if self.checkpoint == "average" else [self.snapshots()[snapshot]]
        return TranslationModel.load([each.folder for each in used], device, self.precision)

    def translate(self, model: TranslationModel, sources: list[list[int]]) -> list[Output]:
        return model.decode(sources, self.seed, self.beam, self.length_penalty, self.ablation)

    def run_shard(self, model: None, shard: Any, context: Context) -> Mapping[str, Any]:
        import pyarrow as pa

        key = fingerprint([str(self.model.folder), self.precision, self.checkpoint, shard["snapshot"]])
        loaded = context.models.get(key, lambda: self.load_model(shard["snapshot"], context.device))
        pairs, rows = self.pairs().take(shard["rows"]).to_pydict(), []
        outputs = self.translate(loaded, encode(loaded.subwords.source, pairs["source"]))
        for index, (output, ids) in enumerate(
            zip(outputs, encode(loaded.subwords.target, pairs["target"]), strict=True)
        ):
            emitted = accumulate(int(not flag) for flag in output.flags)
            rows.append(
                {
                    "sentence": shard["rows"][index],
                    "source": pairs["source"][index],
                    "reference": pairs["target"][index],
                    "hypothesis": loaded.hypothesis(output),
                    "memory": loaded.memory(output),
                    "annotated": loaded.annotated(output),
                    "memory_after": list(compress(emitted, output.flags)),
                    "tokens": len(output.target),
                    "snapshot": shard["snapshot"],
                    "target_ids": output.target,
                    "reference_ids": ids[1:-1],
                    "memory_ids": output.memory,
                }
            )
        # Without memory its lists are empty, and their types could not be inferred.
        lists = {name: pa.list_(pa.int64()) for name in ("memory_after", "target_ids", "memory_ids")}
        types = lists | {"memory": pa.list_(pa.string())}
        return {"translations": {name: pa.array([row[name] for row in rows], types.get(name)) for name in rows[0]}}

    def finish(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        table = tables["translations"].sort_by([("snapshot", "ascending"), ("sentence", "ascending")])
        tokenize = tokenization_for(table["reference"].to_pylist()) if self.tokenize == "auto" else self.tokenize
        metrics = {name: CorpusMetric(name, tokenize) for name in self.metrics}
        snapshots, summary, statistics, translations = self.snapshots(), [], [], []
        if self.subwords == "corpus":
            table = _cut_anew(table, Subwords.load(self.corpus.folder / "tokens"))
        for number, snapshot in enumerate(snapshots):
            part = table.slice(number * (count := table.num_rows // len(snapshots)), count)
            rows = part.to_pylist()
            counts = {name: metric.statistics(*_sentences(rows, name)) for name, metric in metrics.items()}
            figures: Row = {name: metric.score(counts[name].sum(0)) for name, metric in metrics.items()}
            if self.training.memory.size and self.ablation != "off":
                figures |= memory_use(rows, self.training.memory.size)
            context.log(figures, snapshot.columns.get("step", 0))
            signatures = {f"{name}_signature": metric.signature() for name, metric in metrics.items()}
            summary.append(snapshot.columns | figures | {"sentences": count} | signatures)
            statistics.append((snapshot.columns, as_table({name: each.tolist() for name, each in counts.items()})))
            translations.append(
                (snapshot.columns, part.drop_columns(["snapshot", "target_ids", "reference_ids", "memory_ids"]))
            )
        context.save("translations", stack(translations))
        context.save("statistics", stack(statistics))
        context.save("summary", summary)


@lru_cache(maxsize=1)
def _pairs(corpus: Path, split: str, max_length: int) -> pa.Table:
    """With those that were too long to train on. Kept for the next shard, as the corpus's tables hold all splits."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    kept, dropped = (
        pq.read_table(corpus / f"{name}.parquet", filters=[("split", "==", split)], partitioning=None).to_pylist()
        for name in ("pairs", "dropped")
    )
    rows, subwords = kept + [row for row in dropped if row["reason"] == "too long"], Subwords.load(corpus / "tokens")
    if "line" in rows[0]:  # Corpora of release 0.2 lack it.
        rows.sort(key=lambda row: row["line"])
    sources, targets = (encode(getattr(subwords, side), [row[side] for row in rows]) for side in ("source", "target"))
    rows = [row for row, *ids in zip(rows, sources, targets, strict=True) if max(map(len, ids)) <= max_length]
    if not rows:
        raise InputError(f"no {split} pair is within {max_length} tokens; raise `max_length`.")
    return pa.table({side: [row[side] for row in rows] for side in ("source", "target")})


def _cut_anew(table: pa.Table, subwords: Subwords) -> pa.Table:
    for text, name in {"hypothesis": "target_ids", "reference": "reference_ids"}.items():
        ids = [each[1:-1] for each in encode(subwords.target, table[text].to_pylist())]
        table = table.drop_columns(name).append_column(name, [ids])
    return table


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
