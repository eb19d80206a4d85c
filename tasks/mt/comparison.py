"""Builds the translation report's tables from gathered evaluations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator import Context, Input, InputError, as_text, fingerprint
from tasks.mt.evaluate import Evaluate
from tasks.mt.metrics import LABELS, Scorer, paired_bootstrap
from tasks.mt.report import Report
from tasks.rows import Row, grouped, levels, matches, same, varying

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
    from tasks.mt.page import write_translation_page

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
                test = paired_bootstrap(Scorer(metric), statistics)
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
