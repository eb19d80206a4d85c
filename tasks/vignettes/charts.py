"""Chooses the rows of each figure, so that no figure pools over something that it does not show."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tasks.reporting.figures import Chart
from tasks.rows import Row, describe, grouped, levels, matches, require_columns, varying
from tasks.vignettes.measures import SURPRISAL, Measure, summarise
from tasks.vignettes.report import FigureChoice

MOST_PANELS = 8
_NAMES = {
    "set_size": "set size",
    "length": "length of the intervening text",
    "filler": "kind of filler",
    "nouns": "noun pool",
    "label": "model",
    "step": "training step",
}


@dataclass(frozen=True)
class Comparison:
    summary: list[Row]
    words: pa.Table
    models: list[str]
    """The columns that tell models apart."""
    factors: list[str]
    over: list[str]
    measure: Measure

    @property
    def columns(self) -> list[str]:
        return [*self.models, *self.factors]


def charts(comparison: Comparison, choices: Sequence[FigureChoice] | None) -> list[Chart]:
    return [_chart(comparison, choice) for choice in (_usual(comparison) if choices is None else choices)]


def _usual(comparison: Comparison) -> list[FigureChoice]:
    varied = varying(comparison.summary, [*comparison.factors, *comparison.models])
    models = [name for name in varied if name in comparison.models and name != "step"]
    few = [name for name in models[:1] if len(levels(comparison.summary, name)) <= MOST_PANELS // 2]
    choices = [FigureChoice(x="position", panel=few)]
    for x in [name for name in varied if name != "condition"] or varied:
        others = [name for name in (*models, "nouns") if name in varied and name != x]
        while (
            others
            and len(grouped(_rows(comparison, x, "condition", others, comparison.summary)[0], others)) > MOST_PANELS
        ):
            others.pop()
        choices.append(FigureChoice(x=x, panel=others))
    return choices


def _rows(
    comparison: Comparison, x: str, color: str | None, panels: Sequence[str], rows: list[Row]
) -> tuple[list[Row], Row]:
    """The rows to draw, and the values at which the other columns are held: those that leave the most to see."""

    def drawable(members: list[Row]) -> list[Row]:
        return [row for _, panel in grouped(members, panels) if len(levels(panel, x)) > 1 for row in panel] or members

    def merit(group: tuple[Row, list[Row]]) -> tuple[int, ...]:
        held, members = group
        # A design varies one factor at a time around a centre, and the centre's values are the commonest.
        centre = sum(row[name] == value for name, value in held.items() for row in comparison.summary)
        return len(levels(members, x)), len(drawable(members)), centre, held.get("step") or 0, held.get("set_size") or 0

    hidden = [name for name in varying(comparison.summary, comparison.columns) if name not in (x, color, *panels)]
    held, members = max(grouped(rows, hidden), key=merit)
    return drawable(members), held


def _chart(comparison: Comparison, choice: FigureChoice) -> Chart:
    measure = comparison.measure
    color = choice.color or ("condition" if "condition" in comparison.columns and choice.x != "condition" else None)
    require_columns([choice.x], [*comparison.columns, "position"], "figures")
    require_columns([*choice.panel, *choice.where, *([color] if color else [])], comparison.columns, "figures")
    rows = [
        row
        for row in comparison.summary
        if matches(row, choice.where) and (choice.x == "position" or row[measure.column] is not None)
    ]
    rows = [row for row in rows if row.get(choice.x) is not None] or rows
    if not rows:
        return Chart(
            choice.title or f"By {choice.x}",
            f"Not drawn: no scores have {describe(choice.where)}.",
            [],
            choice.x,
            "",
            "",
        )
    rows, held = _rows(comparison, choice.x, color, choice.panel, rows)
    held |= {name: rows[0][name] for name in choice.panel if name not in varying(rows, choice.panel)}
    panels = varying(rows, choice.panel)
    caption = f"At {describe(held)}." if describe(held) else ""
    shown = [*panels, *([color] if color else [])]
    if choice.x == "position":
        along = summarise(_words_of(comparison, rows), [*shown, "list", "position"], SURPRISAL, comparison.over)
        along = [row | {"list": ("first", "second")[row["list"] - 1]} for row in along]
        title = choice.title or "Surprisal along the lists"
        return Chart(
            title,
            f"Medians over items. {caption}".strip(),
            along,
            "position",
            "surprisal",
            SURPRISAL.label,
            color,
            [*panels, "list"],
            0,
        )
    kept = [*shown, choice.x, measure.column, "low", "high", "n", "published"]
    rows = [{name: row[name] for name in kept if name in row} for row in rows]
    title = choice.title or f"{measure.label.removesuffix(' (%)')} by {_NAMES.get(choice.x, choice.x)}"
    return Chart(title, caption, rows, choice.x, measure.column, measure.label, color, panels, measure.no_memory)


def _words_of(comparison: Comparison, rows: list[Row]) -> list[Row]:
    words = comparison.words
    for name in comparison.columns:
        if not pa.types.is_null(words[name].type):
            words = words.filter(pc.is_in(words[name], pa.array(levels(rows, name), words[name].type)))
    wanted = {tuple(row[name] for name in comparison.columns) for row in rows}
    return [word for word in words.to_pylist() if tuple(word[name] for name in comparison.columns) in wanted]
