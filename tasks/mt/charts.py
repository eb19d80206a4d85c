"""The translation report's figures: loss curves, and where memory is written."""

from collections import Counter
from statistics import fmean

from orchestrator import as_text
from tasks.mt.comparison import Comparison
from tasks.reporting.figures import Chart
from tasks.rows import Row, grouped, levels, varying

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
