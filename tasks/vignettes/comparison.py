"""Builds the report's tables and page from gathered scores."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator import Context, File, Gathered, Input, InputError, as_text, fingerprint, stack
from tasks.reporting.figures import draw
from tasks.reporting.page import Section, write_page
from tasks.reporting.replicates import coordinate_names
from tasks.rows import Row, describe, grouped, matches, require_columns, varying
from tasks.statistics import mean_over_replicates
from tasks.vignettes.charts import Comparison, charts
from tasks.vignettes.columns import SUMMARY_COLUMNS, TEXTS
from tasks.vignettes.encoding import plain_text
from tasks.vignettes.measures import MEASURES, summarise
from tasks.vignettes.report import Report
from tasks.vignettes.score import Score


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
    return f"The first vignette: “{plain_text(first)}”"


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
