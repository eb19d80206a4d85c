"""`mt.evaluate`: translates a split and scores the translations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from orchestrator import Context, Derived, Formerly, Input, InputError, ShardedTask, made_by
from tasks.fields import AtLeastOne, Seed
from tasks.held import Held
from tasks.mt.corpus import Corpus
from tasks.mt.metrics import (
    LABELS,
    Metric,
    Scorer,
    Tokenization,
    fetch_wordnet,
    require_latin,
    require_wordnet,
    tokenization_for,
)
from tasks.mt.subwords import LONGEST_SENTENCE, Subwords, encode
from tasks.mt.train import Train
from tasks.training.snapshots import Checkpoint, check_kept, choose

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.mt.saved import TranslationModel

SHARD_SENTENCES = 400


class Evaluate(ShardedTask, name="mt.evaluate", version=1, tables=["summary", "translations", "statistics"]):
    """Translate held-out sentences, and score them."""

    model: Annotated[Input, made_by("mt.train")]
    """The training."""
    checkpoint: Annotated[Checkpoint, Formerly("last")] = "best"
    """best, last, all (the kept ones and the last), {epoch: N} or {step: N}."""
    corpus: Annotated[Input, made_by("mt.corpus"), Derived]
    """By default the model's. Its text is cut by the model's own tokenizers."""
    split: Literal["train", "valid", "test"] = "valid"
    """The paper reports on the validation split."""
    metrics: AtLeastOne[Metric] = ["bleu", "chrf", "bleu_subword"]
    """bleu, chrf, bleu_subword (for comparison with the paper) and meteor (needs WordNet)."""
    tokenize: Tokenization = "auto"
    """sacreBLEU's tokenizer for `bleu`. By default 13a; zh for Chinese; char for other scripts without spaces."""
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
        check_kept(self.training, self.checkpoint)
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
            Scorer("bleu", self.tokenize)
        corpus = self.corpus.params
        if "meteor" in self.metrics and isinstance(corpus, Corpus) and corpus.train:
            require_latin(target for _, _, target in corpus.read()[self.split])

    def node_checks(self) -> list[Callable[[], None]]:
        return [require_wordnet] if "meteor" in self.metrics else []

    def flaw_in(self, result: Path) -> str | None:
        import pyarrow.parquet as pq

        scored = pq.read_table(result / "translations.parquet", columns=["sentence", "reference"], partitioning=None)
        references = scored["reference"].to_pylist()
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
        return [
            {"snapshot": number, "rows": rows}
            for number in range(len(choose(self.model, self.checkpoint)))
            for rows in parts
        ]

    def model_key(self) -> Any:
        return [self.model, self.precision]

    def load(self, context: Context) -> Held[TranslationModel]:
        return self._held(context.device)

    def _held(self, device: str) -> Held[TranslationModel]:
        import torch

        from tasks.mt.saved import TranslationModel

        return Held(partial(TranslationModel.load, device=device, dtype=getattr(torch, self.precision)))

    def run_shard(self, model: Held[TranslationModel], shard: Any, context: Context) -> Mapping[str, Any]:
        from tasks.mt.translations import translate_shard

        folder = choose(self.model, self.checkpoint)[shard["snapshot"]].folder
        return {"translations": translate_shard(self, model.get(folder), shard)}

    def translator(self, result: Path, *, show_memory: bool) -> Callable[[list[str]], list[str]]:
        import torch

        from tasks.mt.translations import translate_lines

        folder, device = choose(self.model, self.checkpoint)[-1].folder, "cuda" if torch.cuda.is_available() else "cpu"
        model = self._held(device).get(folder)
        return lambda lines: translate_lines(self, model, lines, show_memory=show_memory)

    def finish(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        from tasks.mt.score_tables import save_tables

        save_tables(self, tables["translations"], context)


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
