"""Builds the translation report's tables from gathered evaluations."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator import Context, Input, InputError, as_text, fingerprint
from tasks.analysis.figures import Chart, draw
from tasks.analysis.page import Section, write_page
from tasks.analysis.rows import Row, describe, grouped, levels, matches, same, varying
from tasks.mt.evaluate import Evaluate
from tasks.mt.metrics import LABELS, CorpusMetric, paired_bootstrap
from tasks.mt.report import Report

MEMORY_USE = ("memory_fill", "memory_place", "memory_distinct", "memory_holds_output")


@dataclass(frozen=True)
class Evaluation:
    """One snapshot of one gathered cell."""

    cell: Input
    summary: Row

    @property
    def params(self) -> Evaluate:
        assert isinstance(self.cell.params, Evaluate)
        return self.cell.params

    def table(self, name: str) -> pa.Table:
        table = self.cell.table(name)
        return table.filter(pc.field("step") == self.summary["step"]) if "step" in self.summary else table

    @cached_property
    def sentences(self) -> str:
        """Evaluations can be paired only if these are equal."""
        return fingerprint(self.table("translations").select(["source", "reference"]).to_pydict())


@dataclass(frozen=True)
class Comparison:
    report: Report
    rows: list[Row]
    """For each evaluation: its coordinates, and itself under `evaluation`."""
    axes: list[str]
    """The coordinates that are not replicates."""
    metrics: list[str]
    summary: list[Row]
    differences: list[Row]
    unpaired: list[Row]


def write_report(report: Report, context: Context) -> None:

    rows = [
        coordinates
        | ({"step": summary["step"]} if "step" in summary else {})
        | {"evaluation": Evaluation(cell, summary)}
        for cell, coordinates in zip(report.evaluations, report.evaluations.coordinates(), strict=True)
        for summary in cell.table("summary").to_pylist()
    ]
    axes = [
        name for name in dict.fromkeys(name for row in rows for name in row) if name not in (*report.over, "evaluation")
    ]
    metrics = [metric for metric in LABELS if any(metric in row["evaluation"].summary for row in rows)]
    summary = [
        _summarise(report, group, [row["evaluation"] for row in members], metrics)
        for group, members in grouped(rows, axes)
    ]
    comparison = Comparison(report, rows, axes, metrics, summary, *_differences(report, rows, axes, metrics))
    context.save("summary", _as_table(summary, axes))
    context.save("headline", _as_table(_headline(comparison), axes), f"{report.title}:")
    if comparison.differences:
        context.save("differences", _as_table(comparison.differences, axes))
    write_translation_page(comparison, context.folder)


def _as_table(rows: list[Row], axes: Sequence[str]) -> list[Row]:
    """An axis with both numbers and words among its values becomes text."""
    mixed = [
        axis for axis in axes if len({isinstance(level, str) for level in levels(rows, axis) if level is not None}) > 1
    ]
    return [row | {axis: as_text(row[axis]) for axis in mixed if row.get(axis) is not None} for row in rows]


def _summarise(report: Report, group: Row, evaluations: list[Evaluation], metrics: list[str]) -> Row:
    row = dict(group)
    for name in (*metrics, *MEMORY_USE):
        values = sorted(value for each in evaluations if (value := each.summary.get(name)) is not None)
        row[name] = fmean(values) if values else None
        if name in metrics:
            row[f"{name}_sd"] = stdev(values) if len(values) > 1 else None
    for entry in report.published:
        if matches(group, entry.where):
            row |= {f"{metric}_published": value for metric, value in entry.value.items()}
    return row | {"replicates": len(evaluations), "sentences": min(each.summary["sentences"] for each in evaluations)}


def _baselines_of(row: Row, baselines: list[Row], report: Report) -> list[Evaluation]:
    """The baseline cells with the row's sentences and its values on the other axes. Several must be replicates."""
    found = [
        baseline
        for baseline in baselines
        if all(
            same(baseline[name], row[name]) for name in baseline.keys() & row.keys() - {*report.baseline, "evaluation"}
        )
        and baseline["evaluation"].sentences == row["evaluation"].sentences
    ]
    if unclear := varying(
        found, [name for each in found[:1] for name in each if name not in (*report.over, "evaluation")]
    ):
        raise InputError(
            f"the baseline has several values of {unclear[0]}; name one under `baseline`, or add the axis to `over`."
        )
    return [baseline["evaluation"] for baseline in found]


def _differences(report: Report, rows: list[Row], axes: list[str], metrics: list[str]) -> tuple[list[Row], list[Row]]:
    """The tests, and the groups that have no baseline to be tested against."""
    wanted = {name: [value] for name, value in report.baseline.items()}
    baselines = [row for row in rows if matches(row, wanted)]
    differences, unpaired = [], []
    for group, members in grouped((row for row in rows if not matches(row, wanted)), axes):
        pairs = [(row["evaluation"], baseline) for row in members for baseline in _baselines_of(row, baselines, report)]
        if not pairs:
            unpaired.append(group)
        tables = [(one.table("statistics"), other.table("statistics"), one.sentences) for one, other in pairs]
        for metric in metrics:
            if tables and all(metric in one.column_names and metric in other.column_names for one, other, _ in tables):
                statistics = [
                    (np.array(one[metric].to_pylist()), np.array(other[metric].to_pylist()), sentences)
                    for one, other, sentences in tables
                ]
                test = paired_bootstrap(CorpusMetric(metric), statistics)
                differences.append(group | {"metric": metric} | test | {"replicates": len(pairs)})
    return differences, unpaired


def score_text(row: Row, metric: str) -> str | None:
    """`mean ± standard deviation (published)`."""
    if row[metric] is None:
        return None
    spread, published = row[f"{metric}_sd"], row.get(f"{metric}_published")
    return (
        f"{row[metric]:.2f}"
        + (f" ± {spread:.2f}" if spread is not None else "")
        + (f" ({published:.2f})" if published is not None else "")
    )


def difference_text(row: Row) -> str:
    return f"{row['difference']:+.2f} [{row['low']:+.2f}, {row['high']:+.2f}], p = {row['p_value']:.3f}"


def _headline(comparison: Comparison) -> list[Row]:
    shown, first = varying(comparison.summary, comparison.axes), comparison.metrics[0]
    tested = {
        tuple(row[axis] for axis in comparison.axes): row for row in comparison.differences if row["metric"] == first
    }
    rows = []
    for row in comparison.summary:
        line = {axis: row[axis] for axis in shown} | {metric: score_text(row, metric) for metric in comparison.metrics}
        if comparison.report.baseline:
            test = tested.get(tuple(row[axis] for axis in comparison.axes))
            alone = {axis: row[axis] for axis in comparison.axes} in comparison.unpaired
            line[f"{first} less baseline"] = difference_text(test) if test else "no baseline" if alone else None
        rows.append(line | {"replicates": row["replicates"], "sentences": row["sentences"]})
    return rows


PLACES = 10


def charts(comparison: Comparison) -> list[Chart]:
    wanted = _loss(comparison, "train_loss"), _loss(comparison, "valid_loss"), _places(comparison)
    return [chart for chart in wanted if chart.rows]


def _by_model(comparison: Comparison) -> tuple[list[str], list[str], list[Row]]:
    """The axes that tell corpora apart, those that tell trainings apart within one, and one row for each training."""
    rows = [row | {"corpus_key": row["evaluation"].params.corpus.key} for row in comparison.rows]
    last = {row["evaluation"].params.model.key: row for row in rows if not row["evaluation"].params.ablation}
    rows = list(last.values()) or rows
    axes = varying(rows, [axis for axis in comparison.axes if axis != "step"])
    corpora = [
        axis for axis in axes if all(len(levels(members, axis)) == 1 for _, members in grouped(rows, ["corpus_key"]))
    ]
    return corpora, [axis for axis in axes if axis not in corpora], rows


def _name(group: Row, axes: list[str]) -> str:
    return ", ".join(as_text(group[axis]) for axis in axes if group[axis] is not None) or "model"


def _loss(comparison: Comparison, column: str) -> Chart:
    panels, models, trainings = _by_model(comparison)
    settings = [each for row in trainings for each in row["evaluation"].params.training.lineage()]
    x = "step" if any(each.validate_every or each.max_steps is not None for each in settings) else "epoch"
    rows = []
    for group, members in grouped(trainings, [*panels, *models]):
        history = [
            point
            for row in members
            for point in row["evaluation"].params.model.table("history").to_pylist()
            if point.get(column) is not None
        ]
        for at, points in grouped(history, [x]):
            losses = sorted(point[column] for point in points)
            spread = {"low": losses[0], "high": losses[-1]} if len(losses) > 1 else {"low": None, "high": None}
            rows.append(
                {axis: group[axis] for axis in panels}
                | {"trained as": _name(group, models)}
                | at
                | {column: fmean(losses)}
                | spread
            )
    title = "Training loss" if column == "train_loss" else "Validation loss"
    return Chart(
        title,
        "Means over replicates; bars span them.",
        rows,
        x,
        column,
        "Nats per reference token",
        "trained as",
        panels,
    )


def _places(comparison: Comparison) -> Chart:
    panels, models, trainings = _by_model(comparison)
    rows = []
    for group, members in grouped(trainings, [*panels, *models]):
        sentences = [
            each
            for row in members
            for each in row["evaluation"].table("translations").select(["memory_after", "tokens"]).to_pylist()
        ]
        counts = Counter(
            min(PLACES * before // max(each["tokens"], 1), PLACES - 1)
            for each in sentences
            for before in each["memory_after"]
        )
        rows += [
            {axis: group[axis] for axis in panels}
            | {
                "trained as": _name(group, models),
                "tenth_of_the_translation": place + 1,
                "writes": counts[place] / len(sentences),
            }
            for place in range(PLACES if counts else 0)
        ]
    return Chart(
        "Where memory is written",
        "At each model's last evaluation.",
        rows,
        "tenth_of_the_translation",
        "writes",
        "Writes per sentence",
        "trained as",
        panels,
        0,
    )


EXAMPLE_WORDS = range(5, 13)
_MEMORY_TEXT = (
    "fill: the share of the slots that are used. place: the share of a translation that comes before a write. Among "
    "the sentences that have a memory, distinct counts its different tokens, and holds_output is the share whose "
    "memory holds a word of their own translation."
)


def write_translation_page(comparison: Comparison, folder: Path) -> None:
    report, shown = comparison.report, varying(comparison.summary, comparison.axes)
    evaluations: list[Evaluation] = [row["evaluation"] for row in comparison.rows]
    sections = []
    for metric in comparison.metrics:
        signature = next(each.summary[f"{metric}_signature"] for each in evaluations if metric in each.summary)
        sections.append(
            Section(
                LABELS[metric],
                signature,
                _pivot(comparison, comparison.summary, metric, partial(score_text, metric=metric)),
            )
        )
    for values, rows in grouped(comparison.differences, ["metric"]):
        text = f"Against {describe(report.baseline)}: a paired bootstrap over sentences, with its 95% interval."
        text += " It does not cover the variation between seeds."
        sections.append(
            Section(
                f"{LABELS[values['metric']]} less the baseline's",
                text,
                _pivot(comparison, rows, "difference", difference_text),
            )
        )
    if comparison.unpaired:
        text = f"No cell with {describe(report.baseline)} has the same sentences and other axis values as these."
        sections.append(Section("Not tested", text, comparison.unpaired))
    with_memory = [row for row in comparison.summary if row["memory_fill"] is not None]
    if with_memory:
        rows = [
            {axis: row[axis] for axis in shown} | {name.removeprefix("memory_"): row[name] for name in MEMORY_USE}
            for row in with_memory
        ]
        sections.append(Section("What the memory holds", _MEMORY_TEXT, rows))
    sections += [Section.of(figure) for figure in draw(charts(comparison), folder)]
    sections += _examples(comparison, shown)

    replicates = sorted(levels(comparison.summary, "replicates"))
    counts = " or ".join(map(str, replicates))
    spread = (
        "Each figure is from a single run."
        if replicates == [1]
        else f"Figures are means ± standard deviations over {', '.join(report.over)} (n = {counts})."
    )
    splits = " and ".join(dict.fromkeys(each.params.split for each in evaluations))
    trainings = [each.params.training for each in evaluations]
    untrained = any(
        each.earlier and each.epochs == each.earlier.epochs and each.memory != each.earlier.memory for each in trainings
    )
    toy = any(getattr(each.params.corpus.params, "source", None) == "generated" for each in evaluations)
    constant = {axis: comparison.summary[0][axis] for axis in comparison.axes if axis not in shown}
    parts = [
        f"Scores on the {splits} split.",
        *dict.fromkeys(filter(None, map(_dropped, evaluations))),
        "The pairs are toy data, generated by rule." * toy,
        "Some models had no epoch of training with the memory that they are tested with." * untrained,
        spread,
        f"Throughout: {describe(constant)}." * bool(constant),
        "Published figures are in parentheses." * bool(report.published),
        report.note,
    ]
    write_page(folder / "report.html", report.title, " ".join(filter(None, parts)), sections)


def _dropped(evaluation: Evaluation) -> str:
    (row,) = (
        each
        for each in evaluation.params.corpus.table("summary").to_pylist()
        if each["split"] == evaluation.params.split
    )
    total: int = row["pairs"] + row["too_long"] + row["empty_side"]
    scored: int = evaluation.summary["sentences"]
    return f"They cover {scored:,} of {total:,} pairs; the rest were too long or had an empty side." * (total > scored)


def _pivot(comparison: Comparison, rows: list[Row], name: str, text: Callable[[Row], str | None]) -> list[Row]:
    shown = varying(comparison.summary, comparison.axes)
    across = [axis for axis in comparison.report.columns if axis in shown]
    return [
        group | {describe({axis: row[axis] for axis in across}) or name: text(row) for row in members}
        for group, members in grouped(rows, [axis for axis in shown if axis not in across])
    ]


def _examples(comparison: Comparison, shown: list[str]) -> list[Section]:
    """The first sentences of middling length, from each group's first replicate."""
    firsts = [
        group | {"on": members[0]["evaluation"].sentences, "evaluation": members[0]["evaluation"]}
        for group, members in grouped(comparison.rows, comparison.axes)
    ]
    sections = []
    for _, members in grouped(firsts, ["on"]):
        tables = [row["evaluation"].table("translations") for row in members]
        references = tables[0]["reference"].to_pylist()
        for index in sorted(
            range(len(references)), key=lambda index: len(references[index].split()) not in EXAMPLE_WORDS
        )[: comparison.report.examples]:
            rows = [
                {axis: row[axis] for axis in varying(members, shown)}
                | {"translation, with [memory]": table["annotated"][index].as_py()}
                for row, table in zip(members, tables, strict=True)
            ]
            sections.append(
                Section(
                    "Example", f"“{tables[0]['source'][index].as_py()}” has the reference “{references[index]}”", rows
                )
            )
    return sections
