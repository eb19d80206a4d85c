"""Lays a table out as charts, so that nothing that varies is pooled or hidden."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tasks.analysis.declarations import FigureChoice
from tasks.analysis.rows import Row, describe, go_together, grouped, levels, matches, varying

MOST_PANELS = 16


@dataclass(frozen=True)
class Chart:
    """One figure. Its rows have the columns that `choice` and `value` name, and may have `low`, `high`, `published`."""

    choice: FigureChoice
    rows: list[Row]
    value: str
    label: str = ""
    """Of the value."""
    caption: str = ""
    reference: float | None = None
    """A value to mark with a line."""
    fixed: Row = field(default_factory=dict)
    """What is the same in all rows, while the table has other values too."""
    baselines: Sequence[Row] = ()
    """Rows that lack `x`, drawn across the panels. Each has its name under `baseline`."""

    @property
    def title(self) -> str:
        down = f" and {self.choice.y}" if self.choice.kind == "heatmap" else ""
        usual = f"{self.label or self.value} by {self.choice.x}{down}".replace("_", " ")
        return self.choice.title or usual[0].upper() + usual[1:]


def charts_of(
    table: Sequence[Row],
    columns: Sequence[str],
    axes: Collection[str],
    choice: FigureChoice,
    value: str,
    label: str,
    reference: float | None = None,
    caption: str = "",
) -> list[Chart]:
    """`columns` tell the table's rows apart. Those of them that are `axes` may be lacking, as in a baseline."""
    is_map = choice.kind == "heatmap" or choice.y in columns
    sides = [choice.x, *([str(choice.y)] if is_map else [])]
    named = [*sides, *filter(None, [choice.color]), *choice.panel]
    order = [*named, *columns]
    columns = [
        name
        for name in columns
        if name in (*named, "label") or not any(go_together(table, name, each) for each in order[: order.index(name)])
    ]
    kept = [row for row in table if row.get(value) is not None and selects(row, choice.where, axes)]
    rows = [row for row in kept if all(row.get(name) is not None for name in sides)]
    baselines = [row for row in kept if any(row.get(name) is None for name in sides)]
    if not rows:
        wanted = " and ".join(filter(None, [f"a {choice.x}", describe(choice.where)]))
        return [Chart(choice, [], value, label, f"Not drawn: no row of the {choice.table} has {wanted}.")]
    color = None if is_map else choice.color
    free = [name for name in varying(rows, columns) if name not in (*sides, color, *choice.panel)]
    if not (is_map or color) and free:
        color = "condition" if "condition" in free else next((name for name in free if _told_apart(rows, name)), None)
    free = [name for name in free if name != color]
    if "label" in (choice.x, color):
        rows = _in_every_panel(rows, [*free, *choice.panel])
    # In a design that varies one factor at a time, most cells have one value of x, and belong in other figures.
    along = [row for _, group in grouped(rows, free) if len(levels(group, choice.x)) > 1 for row in group]
    if along and len(along) < len(rows) and len(grouped(rows, free)) > len(grouped(along, free)) + 2:
        caption += f" Not shown are {len(rows) - len(along)} rows of the table that have only one {choice.x}."
        rows = along
    panels, pages = varying(rows, [*free, *choice.panel]), list[str]()
    while len(panels) > 1 and max(len(grouped(part, panels)) for _, part in grouped(rows, pages)) > MOST_PANELS:
        pages.append(panels.pop(0))
    charts = []
    for _, part in grouped(rows, pages):
        shown = varying(part, panels)
        hidden = [name for name in varying(table, columns) if name not in (*sides, color, *shown)]
        fixed = {name: part[0][name] for name in hidden if part[0][name] is not None}
        beside = [
            row for row in baselines if all(row[name] in (None, fixed[name]) for name in fixed if name not in axes)
        ]
        naming = [name for name in varying(kept, columns) if name in axes and name not in (color, *shown)]
        beside = [row | {"baseline": describe({name: row[name] for name in naming}) or "baseline"} for row in beside]
        kind = "heatmap" if is_map else choice.kind
        laid_out = choice.model_copy(update={"kind": kind, "color": color, "panel": shown})
        charts.append(Chart(laid_out, part, value, label, caption.strip(), reference, fixed, beside))
    return charts


def _in_every_panel(rows: list[Row], panels: Sequence[str]) -> list[Row]:
    """A row that lacks an axis of the panels, repeated for each of that axis's values."""
    whole = [values for values, _ in grouped(rows, panels) if None not in values.values()]
    spread = []
    for row in rows:
        fitting = [values for values in whole if all(row[name] in (None, level) for name, level in values.items())]
        spread += [row | values for values in fitting] or [row]
    return spread


def selects(row: Row, where: Mapping[str, Sequence[object]], axes: Collection[str]) -> bool:
    """A row that lacks an axis has every value of it."""
    return matches(
        row, {name: values for name, values in where.items() if name not in axes or row.get(name) is not None}
    )


def _told_apart(rows: Sequence[Row], name: str) -> bool:
    """Whether colours can tell a column's levels apart."""
    found = levels(rows, name)
    return len(found) <= 7 or all(isinstance(level, int | float) for level in found)
