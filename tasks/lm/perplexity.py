"""`lm.perplexity`: how well a model predicts a corpus's held-out text."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import PositiveInt, model_validator

from orchestrator import Context, Derived, Input, InputError, ShardedTask, made_by
from tasks.held import Held
from tasks.lm.corpus import Corpus
from tasks.lm.source import ModelChoice
from tasks.lm.train import Train
from tasks.readers.text import lines
from tasks.rows import grouped

if TYPE_CHECKING:
    import pyarrow as pa

    from models.surprisal import Scorer

LONGEST_WINDOW = 2048
"""By default, for models whose context is longer or has no limit."""
SHARD_TOKENS = 65536


class Perplexity(ModelChoice, ShardedTask, name="lm.perplexity", version=1, tables=["summary"]):
    """Measure perplexity per token and per word, with a sliding window. An LSTM carries its state instead."""

    corpus: Annotated[Input, made_by("lm.corpus"), Derived]
    """By default that of the training. Its text is cut by the model's own tokenizer."""
    split: Literal["valid", "test"] = "test"
    context: PositiveInt | None = None
    """Tokens in the window. By default the model's context, up to 2048."""
    stride: PositiveInt | None = None
    """How far the window moves; each token is scored once. By default half the window."""

    @model_validator(mode="before")
    @classmethod
    def _corpus_of_the_training(cls, given: Any) -> Any:
        trained = getattr(given.get("model"), "params", None) if isinstance(given, dict) else None
        return given | {"corpus": given.get("corpus") or trained.corpus} if isinstance(trained, Train) else given

    @model_validator(mode="after")
    def _split_exists(self) -> Self:
        if isinstance(self.corpus.params, Corpus) and not self.corpus.params.has(self.split):
            raise InputError(
                f"the corpus has no `{self.split}` text; add it, or choose the other split.", field="split"
            )
        return self

    def model_key(self) -> Any:
        return [self.model, self.precision]

    def _text(self, model: Path) -> tuple[list[int], int]:
        return _tokens_and_words(self.corpus.folder / "splits" / f"{self.split}.txt.gz", model)

    def _window(self, model: Path) -> tuple[int, int] | None:
        """The window's length and stride. None for an LSTM."""
        from tasks.lm.loaded import is_lstm
        from tasks.lm.vocabulary import Vocabulary

        if is_lstm(model):
            return None
        return self._within(Vocabulary.of(model).context)

    def check(self) -> None:
        if (self.context or self.stride) and (sizes := self.sizes()).heads != 0:
            self._within(sizes.context)

    def flaw_in(self, result: Path) -> str | None:
        return self.flaw_of_trees()

    def _within(self, most: int | None) -> tuple[int, int]:
        length = self.context or min(most or LONGEST_WINDOW, LONGEST_WINDOW)
        stride = self.stride or max(1, length // 2)
        if length > (most or length):
            raise InputError(f"`context` is {length}, and the model can take {most} tokens; lower it.")
        if stride > length:
            raise InputError(f"`stride` is {stride}, which would skip tokens beyond the window of {length}; lower it.")
        return length, stride

    def shards(self) -> list[Any]:
        """Each holds the positions of the last tokens of its windows."""
        snapshots = self.snapshots()
        last, window = len(self._text(snapshots[0].folder)[0]) - 1, self._window(snapshots[0].folder)
        ends = [*range(window[0], last, window[1]), last] if window else [last]
        step = max(1, SHARD_TOKENS // window[0]) if window else 1
        bounds = [0, *ends]
        return [
            {"snapshot": number, "bounds": bounds[at : at + step + 1]}
            for number in range(len(snapshots))
            for at in range(0, len(ends), step)
        ]

    def load(self, context: Context) -> Held[Scorer]:
        import torch

        from tasks.lm.loaded import load_model, scorer_for

        dtype, device = getattr(torch, self.precision), context.device
        return Held(lambda folder: scorer_for(load_model(folder, dtype).to(device)))

    def run_shard(self, model: Held[Scorer], shard: Any, context: Context) -> Mapping[str, Any]:
        from models.lstm_surprisal import LstmScorer
        from models.prefix_tree import Query

        folder = self.snapshots()[shard["snapshot"]].folder
        scorer, tokens, window = model.get(folder), self._text(folder)[0], self._window(folder)
        if window is None:
            assert isinstance(scorer, LstmScorer)
            return {"bits": [{"snapshot": shard["snapshot"], "bits": scorer.stream_bits(tokens)}]}
        queries = []
        for scored, end in pairwise(shard["bounds"]):
            start = max(0, end - window[0])
            queries.append(Query(tokens[start : end + 1], list(range(scored + 1 - start, end + 1 - start))))
        return {
            "bits": [
                {"snapshot": shard["snapshot"], "bits": float(sum(bits.sum() for bits in scorer.surprisal(queries)))}
            ]
        }

    def finish(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        from tasks.lm.vocabulary import Vocabulary

        summary = []
        for snapshot, (_, rows) in zip(
            self.snapshots(), grouped(tables["bits"].to_pylist(), ["snapshot"]), strict=True
        ):
            (_, *tokens), words = self._text(snapshot.folder)
            bits = math.fsum(row["bits"] for row in rows)
            length, stride = self._window(snapshot.folder) or (None, None)
            figures = {"perplexity": _power(bits / len(tokens)), "word_perplexity": _power(bits / words)}
            unknown = Counter[int | None](tokens)[Vocabulary.of(snapshot.folder).unknown]
            summary.append(
                snapshot.columns
                | figures
                | {"tokens": len(tokens), "words": words, "unknown": unknown, "window": length, "stride": stride}
            )
            context.log(figures, snapshot.columns.get("step", 0))
        context.save("summary", summary)


def _power(bits: float) -> float:
    return math.inf if bits >= 1024 else 2**bits


@lru_cache(maxsize=1)
def _tokens_and_words(text: Path, model: Path) -> tuple[list[int], int]:
    """The ids after one start token, and the number of words. As in WikiText's convention, a line's end is a word."""
    from tasks.lm.tokenizing import chunks
    from tasks.lm.vocabulary import Vocabulary

    vocabulary = Vocabulary.of(model)
    tokens, words = [vocabulary.start], 0
    for chunk in chunks(lines(text)):
        tokens += vocabulary.encode_lines(chunk)
        words += sum(len(line.split()) + 1 for line in chunk)
    return tokens, words
