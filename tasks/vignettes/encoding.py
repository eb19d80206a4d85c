"""Writes a vignette out, and finds the tokens of each noun in it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from models.prefix_tree import Query
from tasks.lm.spacing import Spacing, respace
from tasks.lm.vocabulary import Vocabulary
from tasks.rows import Row
from tasks.vignettes.columns import split_nouns


@dataclass(frozen=True)
class Noun:
    list: int
    position: int
    word: str
    pieces: range
    """Its positions among the tokens."""


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    nouns: list[Noun]
    between_tokens: int
    unknown: list[str]
    """The nouns that the vocabulary lacks."""

    def query(self) -> Query:
        return Query(self.tokens, sorted({position for noun in self.nouns for position in noun.pieces}))


@dataclass(frozen=True)
class Written:
    text: str
    nouns: list[tuple[int, int, str, tuple[int, int]]]
    """Each noun's list, position, word and span of characters, which takes in the space before it."""
    between: tuple[int, int]


def plain_text(vignette: Row) -> str:
    return write_out(vignette, "plain").text


def write_out(vignette: Row, spacing: Spacing) -> Written:
    """`preface first. between second.`, spaced as the model's training text was."""
    text, nouns, gap = "", [], " " * (spacing == "wikitext")

    def add(part: str) -> tuple[int, int]:
        nonlocal text
        start = len(text)
        if part:
            text += (" " if text else gap) + respace(part, spacing)
        return start, len(text)

    add(vignette["preface"])
    for number, column in ((1, "first"), (2, "second")):
        words = split_nouns(vignette[column])
        for position, word in enumerate(words):
            nouns.append((number, position, word, add(word)))
            text += gap + ("," if position < len(words) - 1 else ".")
        if number == 1:
            between = add(vignette["between"])
    return Written(text, nouns, between)


def encode(vignettes: Sequence[Row], vocabulary: Vocabulary) -> list[Encoded]:
    """Each text is tokenized whole, after one start token."""
    texts = [write_out(vignette, vocabulary.spacing) for vignette in vignettes]
    encodings = vocabulary.tokenizer.encode_batch([each.text for each in texts], add_special_tokens=False)
    return [
        _align(each, encoding.ids, encoding.offsets, vocabulary)
        for each, encoding in zip(texts, encodings, strict=True)
    ]


def _align(written: Written, ids: list[int], offsets: list[tuple[int, int]], vocabulary: Vocabulary) -> Encoded:
    tokens = [vocabulary.start, *ids]
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]

    def overlapping(span: tuple[int, int]) -> range:
        # A token that is only a space may come with its offsets trimmed to nothing, just after that space.
        return range(1 + bisect_right(ends, span[0]), 1 + bisect_left(starts, span[1]))

    nouns = [Noun(number, position, word, overlapping(span)) for number, position, word, span in written.nouns]
    unknown = [
        noun.word for noun in nouns if not noun.pieces or any(tokens[at] == vocabulary.unknown for at in noun.pieces)
    ]
    return Encoded(tokens, nouns, len(overlapping(written.between)), list(dict.fromkeys(unknown)))
