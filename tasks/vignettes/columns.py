"""The columns of a table of vignettes, and of the tables of their scores."""

from collections.abc import Sequence
from typing import Any

from tasks.readers.text import composed
from tasks.rows import Row, levels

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
