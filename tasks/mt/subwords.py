"""The tokenizers of a pair of languages."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokenizers import Tokenizer

from models.translation import END, START
from tasks.data.text import composed

LONGEST_SENTENCE = 1024
"""In tokens, for the test split and for `translate`. A longer line is a document."""


def tidy(text: str) -> str:
    """One space between words, whatever stood there. Scorers split on white space too."""
    return composed(" ".join(text.split()))


@dataclass(frozen=True)
class Subwords:
    source: Tokenizer
    target: Tokenizer

    @classmethod
    def load(cls, folder: Path) -> Self:
        both = cls(*(Tokenizer.from_file(str(folder / f"{side}-tokenizer.json")) for side in ("source", "target")))
        both.source.encode_special_tokens = both.target.encode_special_tokens = True  # `[end]` in a text is just text.
        return both

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.source.save(str(folder / "source-tokenizer.json"), pretty=False)
        self.target.save(str(folder / "target-tokenizer.json"), pretty=False)

    def spell(self, ids: Sequence[int]) -> str:
        """Target tokens as text, with the space that begins a word."""
        return str(self.target.decode(ids, skip_special_tokens=False))


def encode(tokenizer: Tokenizer, sentences: Sequence[str]) -> list[list[int]]:
    """With start and end tokens."""
    return [[START, *each.ids, END] for each in tokenizer.encode_batch_fast([tidy(text) for text in sentences])]
