"""`recall.accuracy`: how many answers of a generated test a model gets right."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import model_validator

from orchestrator import Context, Derived, Input, InputError, JobError, made_by
from tasks.analysis.declarations import Layout, Measure
from tasks.analysis.rows import grouped, metric_name
from tasks.data.tokenizers import Vocabulary
from tasks.loading.choice import ModelTask, with_trainings_corpus
from tasks.recall.corpus import Corpus

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.loading.language_model import LanguageModel

PART_EXAMPLES = 2000
ACCURACY = Measure("accuracy", "Accuracy (%)", limits=(0, 100), is_share=True)


class Accuracy(ModelTask, name="recall.accuracy", version=1, tables=["summary", "positions", "items"]):
    """Test recall. An answer is right if it alone is the likeliest token, given the right answers before it."""

    corpus: Annotated[Input, made_by("recall.corpus"), Derived]
    """By default that of the training. Another must have the same symbols."""

    @model_validator(mode="before")
    @classmethod
    def _corpus_of_the_training(cls, given: Any) -> Any:
        return with_trainings_corpus(given)

    def layout(self, table: str | None) -> Layout:
        return Layout(measures=[ACCURACY] * (table == "items"))

    @staticmethod
    def grouping(result: Input, table: str) -> tuple[list[str], list[str]]:
        return ["length", "gap", *["position"] * (table == "positions")], ["example"] * (table == "items")

    def parts(self) -> list[Any]:
        vocabulary, test = self.vocabulary(), self.corpus.table("test")
        if vocabulary.tokenizer.get_vocab() != Vocabulary.of(self.corpus.folder / "tokenizer").tokenizer.get_vocab():
            raise InputError("the model has other tokens than this corpus; train it on one with as many `symbols`.")
        if (longest := max(map(len, test["inputs"].to_pylist()))) > (vocabulary.context or longest):
            raise InputError(
                f"an example has {longest} tokens, and the model's context is {vocabulary.context}; raise that."
            )
        return list(range(0, test.num_rows, PART_EXAMPLES))

    def measure(self, model: LanguageModel, part: Any) -> Mapping[str, Any]:
        import torch

        from models.scoring.prefix_tree import Query

        corpus, rows, queries = self.corpus.params, [], []
        assert isinstance(corpus, Corpus)
        for each in self.corpus.table("test").slice(part, PART_EXAMPLES).to_pylist():
            asked = sorted(zip(each["places"], each["answers"], range(each["length"]), strict=True))
            # An associative answer is not written into the input, so each has a query of its own.
            for run in [[one] for one in asked] if corpus.kind == "associative" else [asked]:
                queries.append(Query([*each["inputs"][: run[-1][0] + 1], run[-1][1]], [at + 1 for at, *_ in run]))
            sizes = {name: each[name] for name in ("example", "length", "gap")}
            rows += [sizes | {"position": position, "chance": 100 * corpus.chance(position)} for *_, position in asked]
        scored = (each for bits in model.scorer.surprisal(queries, torch.zeros(1, 0)) for each in bits.tolist())
        for row, (bits, _, likeliest) in zip(rows, scored, strict=True):
            if math.isnan(bits):
                raise JobError("the model gives a surprisal that is not a number; use `precision: float32`.")
            row |= {"accuracy": 100.0 * (bits <= likeliest + 1e-6), "surprisal": bits}
        for row, held in zip(rows, (each for text in model.memories(queries) or () for each in text), strict=False):
            row["memory_tokens"] = held
        return {"items": rows}

    def save(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        from tasks.analysis.comparison import Comparison

        corpus, rows, marks = self.corpus.params, tables["items"].to_pylist(), list(self.snapshots()[0].columns)
        trained = getattr(getattr(getattr(self.model, "params", None), "corpus", None), "params", None)
        context.save("items", tables["items"])
        for name, by in {"positions": ["length", "gap", "position"], "summary": ["length", "gap"]}.items():
            summary = Comparison(rows, [*marks, *by], [ACCURACY], ["example"], "examples").summary()
            for row, (_, members) in zip(summary, grouped(rows, [*marks, *by]), strict=True):
                row["chance"] = fmean(each["chance"] for each in members)
                row["in_training"] = None
                if isinstance(trained, Corpus) and isinstance(corpus, Corpus):
                    is_seen = row["length"] in trained.lengths and row["gap"] in trained.gaps
                    row["in_training"] = is_seen and trained.kind == corpus.kind
            context.save(
                name, summary, "Answers that are right (%), with 95% intervals. The examples are generated by rule."
            )
        for row in summary:
            context.log({metric_name("accuracy", row, by): row["accuracy"]}, row.get("step", 0))
