"""`mt.evaluate`: translates a split and scores the translations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, field_validator, model_validator

from orchestrator import Context, Derived, Input, InputError, ShardedTask, made_by
from tasks.fields import AtLeastOne, Seed
from tasks.held import Held
from tasks.mt.corpus import Corpus
from tasks.mt.metrics import LABELS, Metric, fetch_wordnet, require_wordnet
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
    checkpoint: Checkpoint = "last"
    """last, best, all (the kept ones and the last), {epoch: N} or {step: N}."""
    corpus: Annotated[Input, made_by("mt.corpus"), Derived]
    """By default the model's. Its text is cut by the model's own tokenizers."""
    split: Literal["train", "valid", "test"] = "valid"
    """The paper reports on the validation split."""
    metrics: AtLeastOne[Metric] = ["bleu", "chrf", "bleu_subword"]
    """bleu, chrf, bleu_subword (for comparison with the paper) and meteor (needs WordNet)."""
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
        return given | {"corpus": given.get("corpus") or trained.corpus} | ({"ablation": None} if idle else {})

    @model_validator(mode="after")
    def _exists(self) -> Self:
        check_kept(self.training, self.checkpoint)
        if isinstance(self.corpus.params, Corpus) and not self.corpus.params.has(self.split):
            raise InputError(
                f"the corpus has no `{self.split}` pairs; add them, or choose another split.", field="split"
            )
        return self

    @property
    def training(self) -> Train:
        assert isinstance(self.model.params, Train)
        return self.model.params

    def check(self) -> None:
        if "meteor" in self.metrics:
            require_wordnet()

    def fetch(self) -> None:
        if "meteor" in self.metrics:
            fetch_wordnet()

    def pairs(self) -> pa.Table:
        return _pairs(self.corpus.folder, self.split)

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
def _pairs(corpus: Path, split: str) -> pa.Table:
    """Kept for the next shard, as the corpus's table holds the training pairs too."""
    import pyarrow.parquet as pq

    return pq.read_table(corpus / "pairs.parquet", filters=[("split", "==", split)], partitioning=None)
