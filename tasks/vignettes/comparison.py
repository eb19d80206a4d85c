"""Builds the report's tables and page from gathered scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator import Context, File, Gathered, Input, InputError, as_text, fingerprint, stack
from tasks.analysis.figures import Chart, draw
from tasks.analysis.page import Section, write_page
from tasks.analysis.rows import Row, coordinate_names, describe, grouped, levels, matches, require_columns, varying
from tasks.analysis.statistics import mean_over_replicates
from tasks.vignettes.report import FigureChoice, Report
from tasks.vignettes.score import Score
from tasks.vignettes.vignette import MEASURES, SUMMARY_COLUMNS, SURPRISAL, TEXTS, Measure, summarise, write_out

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


def write_report(report: Report, context: Context) -> None:
    measure = MEASURES[report.measure]
    items, words, dropped = _common_items(report)
    # An axis that shares its name with another column of other values was renamed when the tables were stacked.
    axes = [
        f"{name}_axis" if f"{name}_axis" in items.column_names else name for name in coordinate_names(report.scores)
    ]
    over = [axis for axis, name in zip(axes, coordinate_names(report.scores), strict=True) if name in report.over]
    factors = list(dict.fromkeys(name for cell in report.scores for name in _factors(cell) if name not in axes))
    models = [axis for axis in axes if axis not in over]
    if any(len(set(cell.table("summary").to_pydict().get("step", ()))) > 1 for cell in report.scores):
        models.append("step")

    summary = summarise(items.to_pylist(), [*models, *factors], measure, over)
    _add_published(report, summary)
    headline = _headline(summary, varying(summary, [*models, *factors]), measure.column)
    context.save("summary", summary)
    context.save("headline", headline, f"{report.title}. {measure.label}, with 95% intervals:")
    context.log({"items_left_out": dropped})

    comparison = Comparison(summary, words, models, factors, over, measure)
    kinds = " or ".join(dict.fromkeys(row["interval"] for row in summary if row["interval"]))
    intervals = (
        f" Brackets and bars are 95% intervals ({kinds}); n counts the items behind each figure." if kinds else ""
    )
    if over:
        intervals += f" Where there are several values of {', '.join(over)}, a figure is the mean over them."
    if dropped:
        intervals += f" {dropped} items are left out for every model, since one lacks a noun or skipped them."
    if unused := sum(not any(matches(row, entry.where) for row in summary) for entry in report.published):
        intervals += f" {unused} of the plan's {len(report.published)} published entries match no row here."
    for names in _identical_weights(report):
        context.note(warning := f"These gave the same surprisal throughout, so their weights are identical: {names}.")
        intervals += f" {warning}"
    wanted = charts(comparison, report.figures)
    constant = {name: summary[0][name] for name in [*models, *factors] if name not in varying(summary, [name])}
    sections = [
        Section(measure.label, f"Throughout: {describe(constant)}." if constant else "", headline),
        *(Section.of(figure) for figure in draw([chart for chart in wanted if chart.rows], context.folder)),
        *(Section(chart.title, chart.caption) for chart in wanted if not chart.rows),
        Section("What was scored", _example(report), _sources(report)),
    ]
    if report.perplexities:
        context.save("perplexities", perplexities := _perplexities(report.perplexities, report.over))
        caveat = (
            "Perplexity per token compares only between models with one tokenizer; per word it compares more widely."
        )
        sections.insert(1, Section("Perplexity", caveat, perplexities))
    write_page(
        context.folder / "report.html", report.title, f"{measure.definition}{intervals} {report.note}".strip(), sections
    )


def _scores(report: Report) -> list[Score]:
    return [cell.params for cell in report.scores if isinstance(cell.params, Score)]


def _factors(cell: Input) -> list[str]:
    own = (*SUMMARY_COLUMNS, "repeat_surprisal", "between_tokens")
    return [name for name in cell.table("summary").column_names if name not in own]


def _common_items(report: Report) -> tuple[pa.Table, pa.Table, int]:
    """All cells' items and words, less the vignettes that some model has no score for, and the number of those.

    A model that was given a combination of factors lacks an item if it left it out, or if its `where` skipped it.
    """
    cells = list(zip(report.scores, _scores(report), strict=True))
    texts, lacking = {}, set()
    for cell, score in cells:
        vignettes, items = score.vignettes.table("vignettes").to_pylist(), cell.table("items")
        texts[cell.key] = {row["item"]: tuple(row[name] for name in TEXTS) for row in vignettes}
        scored = set(items["item"].to_pylist())
        given = scored | set(cell.table("left_out")["item"].to_pylist())
        for _, group in grouped(vignettes, _factors(cell)):
            if any(row["item"] in given for row in group):
                lacking |= {texts[cell.key][row["item"]] for row in group if row["item"] not in scored}

    def kept(name: str) -> pa.Table:
        parts = []
        for cell, coordinates in zip(report.scores, report.scores.coordinates(), strict=True):
            table = cell.table(name)
            out = pa.array([item for item, text in texts[cell.key].items() if text in lacking], table["item"].type)
            parts.append((coordinates, table.filter(pc.invert(pc.is_in(table["item"], out)))))
        return stack(parts)

    if not (items := kept("items")).num_rows:
        raise InputError("no vignette was scored by all of the models; choose nouns that they all know.")
    return items, kept("words"), len(lacking)


def _identical_weights(report: Report) -> list[str]:
    """Groups of cells that name different models and yet agree on every item, as a hub's mislabelled revisions do."""
    groups: dict[str, list[tuple[NDArray[np.float64], dict[str, str]]]] = {}
    for cell, where, score in zip(report.scores, report.scores.coordinates(), _scores(report), strict=True):
        items = cell.table("items")
        bits = np.array([items[name].to_pylist() for name in ("first_surprisal", "second_surprisal")], dtype=float)
        alike = groups.setdefault(fingerprint([score.vignettes, score.where, score.ablation, bits.shape]), [])
        if not (found := [names for other, names in alike if np.allclose(bits, other, 0, 1e-3, equal_nan=True)]):
            alike.append((bits, {}))
            found = [alike[-1][1]]
        model = [score.model.path if isinstance(score.model, File) else score.model, score.revision, score.checkpoint]
        if not (score.ablation and score.ablation.kind == "random-weights") and np.isfinite(bits).any():
            found[0].setdefault(fingerprint(model), describe(where))
    return ["; ".join(names.values()) for alike in groups.values() for _, names in alike if len(names) > 1]


def _perplexities(cells: Gathered, over: list[str]) -> list[Row]:
    """With replicates, their mean and its interval."""
    rows: list[Row] = cells.table("summary").to_pylist()
    if not set(over) & set(coordinate_names(cells)):
        return rows
    means = []
    for group, members in grouped(
        rows, [name for name in rows[0] if name in (*coordinate_names(cells), "step") and name not in over]
    ):
        for name in ("perplexity", "word_perplexity"):
            estimate = mean_over_replicates([row[name] for row in members])
            group |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        means.append(group | {"replicates": len(members)})
    return means


def _add_published(report: Report, summary: list[Row]) -> None:
    if report.published:
        for row in summary:
            row["published"] = None
    for entry in report.published:
        require_columns(entry.where, summary[0], "published")
        for row in summary:
            value = entry.value.get(as_text(row.get("condition"))) if isinstance(entry.value, dict) else entry.value
            if value is not None and matches(row, entry.where):
                row["published"] = value


def _headline(summary: list[Row], varied: list[str], column: str) -> list[Row]:
    """For reading: the conditions side by side."""
    rows = []
    for group, members in grouped(summary, [name for name in varied if name != "condition"]):
        for row in members:
            interval = "" if row["low"] is None else f" [{row['low']:.1f}, {row['high']:.1f}]"
            name = as_text(row["condition"]) if row.get("condition") is not None else column
            group[f"{name} " if name in varied or name == "n" else name] = (
                None if row[column] is None else f"{row[column]:.1f}{interval}"
            )
        group["n"] = " / ".join(dict.fromkeys(str(row["n"]) for row in members))
        if "replicates" in members[0]:
            group["replicates"] = min(row["replicates"] for row in members)
        if any(row.get("published") is not None for row in members):
            group["published"] = " / ".join(
                "–" if row["published"] is None else f"{row['published']:g}" for row in members
            )
        rows.append(group)
    return rows


def _example(report: Report) -> str:
    first = _scores(report)[0].vignettes.table("vignettes").slice(0, 1).to_pylist()[0]
    return f"The first vignette: “{write_out(first).text}”"


def _sources(report: Report) -> list[Row]:
    return [
        coordinates
        | {
            "scored with": score.describe_model(),
            "damage": score.ablation.kind if score.ablation else None,
            "precision": score.precision,
            "start token": cell.table("summary")["start_token"][0].as_py(),
            "items left out": cell.table("left_out").num_rows,
        }
        for cell, coordinates, score in zip(report.scores, report.scores.coordinates(), _scores(report), strict=True)
    ]
