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

from orchestrator import Context, Derived, Input, InputError, made_by
from tasks.analysis.rows import grouped
from tasks.data.text import lines
from tasks.data.tokenizers import Vocabulary, chunks
from tasks.lm.corpus import Corpus
from tasks.loading.choice import ModelTask, with_trainings_corpus

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.loading.language_model import LanguageModel

LONGEST_WINDOW = 2048
"""By default, for models whose context is longer or has no limit."""
SHARD_TOKENS = 65536


class Perplexity(ModelTask, name="lm.perplexity", version=1, tables=["summary"]):
    """Measure perplexity per token and per word, with a sliding window. A state or memory is carried instead."""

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
        return with_trainings_corpus(given)

    @model_validator(mode="after")
    def _split_exists(self) -> Self:
        if isinstance(self.corpus.params, Corpus) and not self.corpus.params.has(self.split):
            raise InputError(
                f"the corpus has no `{self.split}` text; add it, or choose the other split.", field="split"
            )
        return self

    def check(self) -> None:
        super().check()
        if self.context or self.stride:
            self._within(self.sizes().context)

    def _text(self) -> tuple[list[int], int]:
        return _tokens_and_words(self.corpus.folder / "splits" / f"{self.split}.txt.gz", self.snapshots()[0].folder)

    def _window(self) -> tuple[int, int] | None:
        """The window's length and stride. None for a model that carries a state."""
        return None if self.carries_state() else self._within(self.vocabulary().context)

    def _within(self, most: int | None) -> tuple[int, int]:
        length = self.context or min(most or LONGEST_WINDOW, LONGEST_WINDOW)
        stride = self.stride or max(1, length // 2)
        if length > (most or length):
            raise InputError(f"`context` is {length}, and the model can take {most} tokens; lower it.")
        if stride > length:
            raise InputError(f"`stride` is {stride}, which would skip tokens beyond the window of {length}; lower it.")
        return length, stride

    def parts(self) -> list[Any]:
        """Each holds the positions of the last tokens of its windows."""
        last, window = len(self._text()[0]) - 1, self._window()
        bounds = [0, *(range(window[0], last, window[1]) if window else ()), last]
        step = max(1, SHARD_TOKENS // window[0]) if window else 1
        return [{"bounds": bounds[at : at + step + 1]} for at in range(0, len(bounds) - 1, step)]

    def measure(self, model: LanguageModel, part: Any) -> Mapping[str, Any]:
        from models.scoring.prefix_tree import Query

        tokens, window = self._text()[0], self._window()
        if window is None:
            scorer: Any = model.scorer
            return {"bits": {"bits": [scorer.stream_bits(tokens)]}}
        queries = []
        for scored, end in pairwise(part["bounds"]):
            start = max(0, end - window[0])
            queries.append(Query(tokens[start : end + 1], list(range(scored + 1 - start, end + 1 - start))))
        return {"bits": {"bits": [float(sum(bits.sum() for bits in model.scorer.surprisal(queries)))]}}

    def save(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        (_, *tokens), words = self._text()
        length, stride = self._window() or (None, None)
        unknown = Counter[int | None](tokens)[self.vocabulary().unknown]
        sizes = {"tokens": len(tokens), "words": words, "unknown": unknown, "window": length, "stride": stride}
        summary = []
        for snapshot, rows in grouped(tables["bits"].to_pylist(), list(self.snapshots()[0].columns)):
            bits = math.fsum(row["bits"] for row in rows)
            figures = {"perplexity": _power(bits / len(tokens)), "word_perplexity": _power(bits / words)}
            summary.append(snapshot | figures | sizes)
            context.log(figures, snapshot.get("step", 0))
        context.save("summary", summary)


def _power(bits: float) -> float:
    return math.inf if bits >= 1024 else 2**bits


@lru_cache(maxsize=1)
def _tokens_and_words(text: Path, model: Path) -> tuple[list[int], int]:
    """The ids after one start token, and the number of words. As in WikiText's convention, a line's end is a word."""
    vocabulary = Vocabulary.of(model)
    tokens, words = [vocabulary.start], 0
    for chunk in chunks(lines(text)):
        tokens += vocabulary.encode_lines(chunk)
        words += sum(len(line.split()) + 1 for line in chunk)
    return tokens, words
