"""A vignette: its columns, its text with the place of each noun, and the two measures of recall."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from tasks.analysis.rows import Row, grouped, levels
from tasks.analysis.statistics import Statistic, bootstrap, mean_over_replicates, median, trimmed_mean
from tasks.data.text import composed
from tasks.data.tokenizers import Span

TEXTS = ("preface", "first", "between", "second")
FACTORS = ("nouns", "set_size", "length", "filler", "frame", "condition")
UNITS = ("item", "noun_set", "rotation")
"""They tell apart the items within a combination of factors."""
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


@dataclass(frozen=True)
class Measure:
    column: str
    statistic: Statistic
    label: str
    no_memory: float | None
    definition: str


MEASURES = {
    measure.column: measure
    for measure in [
        Measure(
            "repeat_surprisal",
            median,
            "Repeat surprisal (%)",
            100,
            "Repeat surprisal is the mean surprisal of the second list's nouns as a percentage of the first list's, "
            "leaving out the first noun of each. Near 0 the model recalls the list; at 100 it gains nothing from it. "
            "Figures are medians over items.",
        ),
        Measure(
            "repeat_loss_change",
            trimmed_mean,
            "Repeat loss change (%)",
            0,
            "Repeat loss change is how much lower the mean surprisal of the second list's nouns is than the first "
            "list's, in percent, with every noun counted. Near 100 the model recalls the list; at 0 it gains nothing "
            "from it. Figures are 10% trimmed means over items.",
        ),
    ]
}
SURPRISAL = Measure("surprisal", median, "Surprisal (bits)", None, "")


def item_measures(first: Sequence[float], second: Sequence[float]) -> Row:
    """From the surprisal of each list's nouns. A list of one noun has no repeat surprisal."""
    means = [fmean(bits[1:]) if len(bits) > 1 else None for bits in (first, second)]
    return {
        "repeat_surprisal": 100 * means[1] / means[0] if means[0] and means[1] is not None else None,
        "repeat_loss_change": 100 - 100 * fmean(second) / fmean(first) if any(first) else None,
        "first_surprisal": means[0],
        "second_surprisal": means[1],
    }


def summarise(items: Sequence[Row], by: Sequence[str], measure: Measure, over: Sequence[str] = ()) -> list[Row]:
    """One row for each combination of `by`. With replicates, the mean of their figures."""
    summary = []
    for group, members in grouped(items, by):
        replicates = [rows for _, rows in grouped((row for row in members if row[measure.column] is not None), over)]
        row = group | {
            measure.column: None,
            "low": None,
            "high": None,
            "n": min(map(len, replicates), default=0),
            "interval": None,
        }
        if replicates:
            # Rotations of one set share their nouns, so it is sets that are resampled.
            unit = "noun_set" if all(each.get("noun_set") is not None for each in members) else "item"
            estimates = [
                bootstrap(
                    [each[measure.column] for each in rows],
                    [(each.get("nouns"), each[unit]) for each in rows],
                    measure.statistic,
                )
                for rows in replicates
            ]
            estimate = estimates[0] if len(estimates) == 1 else mean_over_replicates([each.value for each in estimates])
            kind = f"t over {', '.join(over)}" if len(estimates) > 1 else f"bootstrap over {unit.replace('_', ' ')}s"
            row |= {
                measure.column: estimate.value,
                "low": estimate.low,
                "high": estimate.high,
                "interval": None if estimate.low is None else kind,
            }
        summary.append(row | ({"replicates": len(replicates)} if over else {}))
    return summary
