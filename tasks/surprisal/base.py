"""What both tasks share: every token's surprisal in a text of any length, under a causal or a masked model."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from orchestrator import InputError, JobError
from tasks.data.tokenizers import TokenizedText
from tasks.loading.choice import ModelTask

if TYPE_CHECKING:
    from models.scoring.prefix_tree import Query
    from models.scoring.scorers import Bits
    from tasks.loading.language_model import LanguageModel

LONGEST_WINDOW = 2048
"""By default."""
PART_CHARACTERS = (20_000, 400_000)
AIMED_PARTS = 32


class TextTask(ModelTask):
    window: Annotated[int, Field(ge=4)] | None = None
    """Tokens that the model reads at once. By default its context, up to 2048; all, if it carries a state."""
    masking: Literal["within-word", "token"] = "within-word"
    """For a masked model: hide a token with the later pieces of its word, or alone."""

    takes_masked = True

    def check(self) -> None:
        super().check()
        if self.window and self.window > (most := self.sizes().context or self.window):
            raise InputError(f"the model can take {most} tokens; lower it.", field="window")

    def method(self) -> str:
        return "causal" if self.vocabulary().mask is None else f"pseudo-log-likelihood, {self.masking}"

    def token_bits(
        self, model: LanguageModel, texts: Sequence[TokenizedText], *, detailed: bool = False
    ) -> list[tuple[Bits, list[int]]]:
        """For each text from its first span on: the tokens' bits, and how many tokens the model had for each.

        If `detailed`, a token's figures begin with its bits, the entropy, and the bits of a boundary and of none. A
        causal model then has one more row, for what follows the text.
        """
        import numpy as np

        vocabulary, longest = model.vocabulary, None if self.carries_state() else LONGEST_WINDOW
        window = min(self.window or longest or 1 << 60, vocabulary.context or 1 << 60)
        if vocabulary.mask is None:
            cut = [_windows(text.tokens + [vocabulary.start] * detailed, _first(text), window) for text in texts]
        else:
            cut = [self._masked_windows(text, vocabulary.end or vocabulary.start, window) for text in texts]
        queries = [query for windows in cut for query in windows]
        scored, results = iter(model.scorer.surprisal(queries, model.boundaries if detailed else None)), []
        for windows in cut:
            bits = np.concatenate([next(scored) for _ in windows] or [np.zeros((0, 5)[: 1 + detailed])])
            if not np.isfinite(bits[:, :2] if detailed else bits).all():
                raise JobError("the model gives a surprisal that is not a number; use `precision: float32`.")
            seen = [
                at - 1 if vocabulary.mask is None else len(each.tokens) - 3 for each in windows for at in each.wanted
            ]
            results.append((bits, seen))
        return results

    def _masked_windows(self, text: TokenizedText, end: int, window: int) -> list[Query]:
        """A token lies in the middle half of its window, but at the text's two ends."""
        from models.scoring.masked import MaskedQuery

        count, room, queries = len(text.tokens) - 1, window - 2, list[Any]()
        runs = [1] * count
        for at in reversed(range(count - 1) if self.masking == "within-word" else ()):
            runs[at] += runs[at + 1] * (text.words[at] == text.words[at + 1])
        bounds = [*range(_first(text) - 1, count, count + 1 if count <= room else max(1, room // 2)), count]
        for low, high in pairwise(bounds):
            start = max(0, min(low - room // 4, count - room))
            tokens = [text.tokens[0], *text.tokens[1 + start : 1 + start + room], end]
            hidden = [min(runs[at], start + room - at) for at in range(low, high)]
            queries.append(MaskedQuery(tokens, [at - start + 1 for at in range(low, high)], hidden))
        return queries


def _first(text: TokenizedText) -> int:
    return text.spans[0].start


def _windows(tokens: list[int], first: int, window: int) -> list[Query]:
    """They move by half their length, each begins with the start token, and each token is scored once."""
    from models.scoring.prefix_tree import Query

    last, queries = len(tokens) - 1, []
    ends = [end for end in (*range(window, last, window // 2), last) if end >= first]
    for scored, end in pairwise([first - 1, *ends]):
        start = max(0, end - window)
        wanted = list(range(scored + 1 - start, end + 1 - start))
        queries.append(Query([tokens[0], *tokens[start + 1 : end + 1]], wanted))
    return queries


def in_parts(sizes: Sequence[int]) -> list[list[int]]:
    """The start and end of runs of items that have about equally many characters."""
    budget = min(max(sum(sizes) // AIMED_PARTS, PART_CHARACTERS[0]), PART_CHARACTERS[1])
    starts, held = [0], 0
    for number, size in enumerate(sizes):
        if held >= budget:
            starts, held = [*starts, number], 0
        held += size
    return [list(pair) for pair in pairwise([*starts, len(sizes)])]


def tokens_of(text: TokenizedText) -> list[range]:
    """For each span, its own tokens. One that lies across two spans belongs to the first."""
    ends = [*(span.stop for span in text.spans[:-1]), len(text.tokens)]
    return [range(start, end) for start, end in pairwise(accumulate([_first(text), *ends], max))]
