"""Builds the report's tables and page from gathered scores."""

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator import Context, InputError, as_text, stack
from tasks.reporting.figures import draw
from tasks.reporting.page import Section, write_page
from tasks.reporting.replicates import coordinate_names
from tasks.rows import Row, describe, grouped, matches, require_columns, varying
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
    grouping = dict.fromkeys(name for cell in report.scores for name in cell.table("summary").column_names)
    factors = [name for name in grouping if name not in (*SUMMARY_COLUMNS, "repeat_surprisal", "between_tokens", *axes)]
    models = [axis for axis in axes if axis not in over]
    if any(len(set(cell.table("summary").to_pydict().get("step", ()))) > 1 for cell in report.scores):
        models.append("step")

    summary = summarise(items.to_pylist(), [*models, *factors], measure, over)
    _add_published(report, summary)
    headline = _headline(summary, varying(summary, [*models, *factors]), measure.column)
    context.save("summary", summary)
    context.save("headline", headline)
    context.log({"items_left_out": dropped})

    comparison = Comparison(summary, words, models, factors, over, measure)
    kinds = " or ".join(dict.fromkeys(row["interval"] for row in summary if row["interval"]))
    intervals = (
        f" Brackets and bars are 95% intervals ({kinds}); n counts the items behind each figure." if kinds else ""
    )
    if over:
        intervals += f" Where there are several values of {', '.join(over)}, a figure is the mean over them."
    if dropped:
        intervals += (
            f" {dropped} items are left out for every model, because some model's vocabulary lacks one of their nouns."
        )
    constant = {name: summary[0][name] for name in [*models, *factors] if name not in varying(summary, [name])}
    sections = [
        Section(measure.label, f"Throughout: {describe(constant)}." if constant else "", headline),
        *(Section.of(figure) for figure in draw(charts(comparison, report.figures), context.folder)),
        Section("What was scored", _example(report), _sources(report)),
    ]
    if report.perplexities:
        context.save("perplexities", perplexities := report.perplexities.table("summary"))
        caveat = (
            "Perplexity per token compares only between models with one tokenizer; per word it compares more widely."
        )
        sections.insert(1, Section("Perplexity", caveat, perplexities.to_pylist()))
    write_page(
        context.folder / "report.html", report.title, f"{measure.definition}{intervals} {report.note}".strip(), sections
    )


def _scores(report: Report) -> list[Score]:
    return [cell.params for cell in report.scores if isinstance(cell.params, Score)]


def _common_items(report: Report) -> tuple[pa.Table, pa.Table, int]:
    """All cells' items and words, less the vignettes that some model could not score, and the number of those."""
    texts = {}
    for score in _scores(report):
        if score.vignettes.key not in texts:
            rows = score.vignettes.table("vignettes").select(["item", *TEXTS]).to_pylist()
            texts[score.vignettes.key] = {row["item"]: tuple(row[name] for name in TEXTS) for row in rows}
    cells = list(
        zip(
            report.scores,
            report.scores.coordinates(),
            (texts[score.vignettes.key] for score in _scores(report)),
            strict=True,
        )
    )
    unscored = {by_item[item] for cell, _, by_item in cells for item in cell.table("left_out")["item"].to_pylist()}

    def kept(name: str) -> pa.Table:
        parts = []
        for cell, coordinates, by_item in cells:
            table = cell.table(name)
            out = pa.array([item for item, text in by_item.items() if text in unscored], table["item"].type)
            parts.append((coordinates, table.filter(pc.invert(pc.is_in(table["item"], out)))))
        return stack(parts)

    if not (items := kept("items")).num_rows:
        raise InputError("no vignette could be scored by all of the models; choose nouns that they all know.")
    return items, kept("words"), len(unscored)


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
