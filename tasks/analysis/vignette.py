"""A vignette: its columns, its text with the place of each noun, and the two measures of recall."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator import InputError
from tasks.analysis.declarations import Measure
from tasks.analysis.rows import Row, levels, matches, require_columns, require_levels
from tasks.data.text import composed
from tasks.data.tokenizers import Span, TokenizedText, Vocabulary

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.analysis.comparison import Comparison

TEXTS = ("preface", "first", "between", "second")
FACTORS = ("nouns", "set_size", "length", "filler", "frame", "condition")
UNITS = ("item", "noun_set", "rotation", "adjacent_pairs")
"""They describe the items within a combination of factors."""
WORD_COLUMNS = ("list", "position", "word", "pieces", "surprisal")
ITEM_COLUMNS = (
    "repeat_surprisal",
    "repeat_loss_change",
    "first_surprisal",
    "second_surprisal",
    "tokens",
    "between_tokens",
)
SUMMARY_COLUMNS = (
    "low",
    "high",
    "n",
    "interval",
    "left_out",
    "start_token",
    "published",
    "replicates",
    "reason",
    "step",
    "epoch",
)
MOST_LEVELS = 24
TOKENIZED_AT_ONCE = 512


def split_nouns(cell: Any) -> list[str]:
    """A list's nouns, from comma-separated text or from a list."""
    parts = cell if isinstance(cell, list) else str(cell).split(",")
    return [composed(" ".join(words)) for part in parts if (words := str(part).split())]


def factors_of(vignettes: Sequence[Row]) -> list[str]:
    """The paper's factors, and those of a user's columns that sort the items into a few groups."""

    def sorts_into_groups(name: str) -> bool:
        if any(isinstance(row[name], list | dict) for row in vignettes):
            return False
        return len(levels(vignettes, name)) <= min(MOST_LEVELS, len(vignettes) / 2)

    own = [name for name in vignettes[0] if name not in (*TEXTS, *FACTORS, *UNITS) and sorts_into_groups(name)]
    return own + [name for name in FACTORS if name in vignettes[0]]


class WrittenVignette(NamedTuple):
    text: str
    nouns: list[tuple[int, int, str]]
    """Each one's list, position and word."""
    spans: list[Span]
    """Those of the nouns, and last that of `between`."""


def write_out(vignette: Row) -> WrittenVignette:
    """`preface first. between second.`"""
    text, nouns, spans = "", [], []

    def add(part: str) -> Span:
        nonlocal text
        text += " " * bool(text and part) + part
        return len(text) - len(part), len(text)

    add(vignette["preface"])
    for number, column in ((1, "first"), (2, "second")):
        words = split_nouns(vignette[column])
        for position, word in enumerate(words):
            nouns.append((number, position, word))
            spans.append(add(word))
            text += "," if position < len(words) - 1 else "."
        if number == 1:
            between = add(vignette["between"])
    return WrittenVignette(text, nouns, [*spans, between])


def chosen_rows(vignettes: "pa.Table", where: Mapping[str, Sequence[Any]]) -> list[int]:
    for name, columns in {"vignettes": ["item", *TEXTS], "where": list(where)}.items():
        require_columns(columns, vignettes.column_names, name)
    rows = vignettes.select(list(where) or ["item"]).to_pylist()
    require_levels(where, {name: levels(rows, name) for name in where})
    if not (chosen := [index for index, row in enumerate(rows) if matches(row, where)]):
        raise InputError("no vignette has all the values that `where` asks for; loosen it.")
    return chosen


def tokenized(
    vignettes: "pa.Table", rows: Sequence[int], vocabulary: Vocabulary
) -> Iterator[tuple[WrittenVignette, TokenizedText]]:
    for start in range(0, len(rows), TOKENIZED_AT_ONCE):
        part = vignettes.select(["item", *TEXTS]).take(rows[start : start + TOKENIZED_AT_ONCE]).to_pylist()
        written = list(map(write_out, part))
        texts = vocabulary.tokenize([each.text for each in written], [each.spans for each in written])
        for vignette, text in zip(part, texts, strict=True):
            if vocabulary.context and len(text.tokens) > vocabulary.context:  # A window would look like forgetting.
                raise InputError(
                    f"the vignette with item {vignette['item']} has {len(text.tokens)} tokens, and the model's "
                    f"context is {vocabulary.context}; shorten it, or leave it out with `where`."
                )
        yield from zip(written, texts, strict=True)


MEASURES = {
    "repeat_surprisal": Measure(
        "repeat_surprisal",
        "Repeat surprisal (%)",
        "median",
        (0, math.inf),
        100,
        "the mean surprisal of the second list's nouns as a percentage of the first list's, leaving out the first noun "
        "of each. Near 0 the model recalls the list; at 100 it gains nothing from it; above 100 the second list is the "
        "harder one, so 231 would be 2.31 times the surprisal. Figures are medians over vignettes.",
    ),
    "repeat_loss_change": Measure(
        "repeat_loss_change",
        "Repeat loss change (%)",
        "trimmed_mean",
        (-math.inf, 100),
        0,
        "how much lower the mean surprisal of the second list's nouns is than the first list's, in percent, with every "
        "noun counted. Near 100 the model recalls the list; at 0 it gains nothing from it; below 0 the second list is "
        "the harder one. Figures are means over vignettes, without the lowest and highest 10%.",
    ),
}
SURPRISAL = Measure("surprisal", "Surprisal (bits)", "median", (0, math.inf), 0)


def item_measures(first: Sequence[float], second: Sequence[float]) -> Row:
    """From the surprisal of each list's nouns. A list of one noun has no repeat surprisal."""
    means = [fmean(bits[1:]) if len(bits) > 1 else None for bits in (first, second)]
    return {
        "repeat_surprisal": 100 * means[1] / means[0] if means[0] and means[1] is not None else None,
        "repeat_loss_change": 100 - 100 * fmean(second) / fmean(first) if any(first) else None,
        "first_surprisal": means[0],
        "second_surprisal": means[1],
    }


def compare(rows: Sequence[Row], by: Sequence[str], measure: Measure, over: Sequence[str] = ()) -> "Comparison":
    """The rotations of a set share their nouns, so it is sets that count as independent.

    `$noun`, a set's first, tells apart the sets of different steps that share a number.
    """
    from tasks.analysis.comparison import Comparison

    unit = "noun_set" if all(row.get("noun_set") is not None for row in rows) else "item"
    return Comparison(rows, by, [measure], ["nouns", unit, "$noun"], unit.replace("_", " ") + "s", over)
