"""Draws estimates against one column, as PNG and PDF, with the numbers beside them as CSV."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from orchestrator import as_text, write_csv
from tasks.analysis.rows import Row, describe, grouped, levels

# Okabe and Ito's colours. Markers and dashes differ too, so that the figures read in greyscale.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "os^Dv<>Ph*"
DASHES = ["-", "--", ":", "-."]
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "pdf.fonttype": 42,
}
PANELS_IN_A_ROW = 4
MOST_TICKS = 12
MOST_MARKERS = 30


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    rows: list[Row]
    """With the columns named below, and optionally `low`, `high` and `published`."""
    x: str
    y: str
    y_label: str
    color: str | None = None
    panels: Sequence[str] = ()
    baseline: float | None = None
    """A value of y to mark with a line."""


@dataclass(frozen=True)
class Drawn:
    chart: Chart
    png: Path


def draw(charts: Sequence[Chart], folder: Path) -> list[Drawn]:
    (folder / "figures").mkdir(exist_ok=True)
    drawn = []
    for number, chart in enumerate(charts, 1):
        png = folder / "figures" / f"{number}-{re.sub(r'[^a-z0-9]+', '-', chart.title.lower()).strip('-')[:60]}.png"
        with mpl.rc_context(STYLE):
            figure = _figure(chart)
            figure.savefig(png, dpi=160)
            figure.savefig(png.with_suffix(".pdf"), metadata={"CreationDate": None})
        write_csv(pa.Table.from_pylist(chart.rows), png.with_suffix(".csv"))
        drawn.append(Drawn(chart, png))
    return drawn


def _figure(chart: Chart) -> Figure:
    panels = grouped(chart.rows, chart.panels)
    lines = math.ceil(len(panels) / PANELS_IN_A_ROW)
    columns = math.ceil(len(panels) / lines)
    if (
        len(chart.panels) > 1
        and (across := len(levels(chart.rows, chart.panels[-1]))) <= PANELS_IN_A_ROW
        and len(panels) == across * len(grouped(chart.rows, chart.panels[:-1]))
    ):
        lines, columns = len(panels) // across, across
    series = levels(chart.rows, chart.color or "")
    figure = Figure(figsize=(max(3.0 * columns, 4.0) + 1.6, 2.9 * lines + 0.2), layout="constrained")
    grid = list(figure.subplots(lines, columns, sharey=True, squeeze=False).flat)
    for number, (axes, (values, rows)) in enumerate(zip(grid, panels, strict=False)):
        axes.set_title(
            "\n".join(textwrap.fill(describe({name: value}), 44) for name, value in values.items() if value is not None)
        )
        _panel(axes, chart, rows, series)
        if number % columns == 0:
            axes.set_ylabel(chart.y_label)
    for unused in grid[len(panels) :]:
        unused.remove()
    handles = [Line2D([], [], **_style(index)) for index in range(len(series))] if chart.color else []
    labels = [textwrap.fill(as_text(level), 24) for level in series] if chart.color else []
    if any(row.get("published") is not None for row in chart.rows):
        handles.append(Line2D([], [], color="black", marker="x", linestyle=""))
        labels.append("published")
    if handles:
        figure.legend(handles, labels, loc="outside right center", title=chart.color, frameon=False, handlelength=3)
    return figure


def _style(index: int) -> dict[str, Any]:
    return {
        "color": COLORS[index % len(COLORS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index % len(DASHES)],
        "markersize": 4.5,
        "linewidth": 1.3,
    }


def _panel(axes: Axes, chart: Chart, rows: list[Row], series: list[Any]) -> None:
    xs = levels(chart.rows, chart.x)
    numeric = all(type(x) in (int, float) for x in xs)
    for values, members in grouped(rows, [chart.color or ""]):
        index = series.index(values[chart.color or ""])
        style = _style(index)
        if numeric:
            members = sorted(members, key=lambda row: row[chart.x])
            at = [row[chart.x] for row in members]
        else:
            at = [xs.index(row[chart.x]) + (index - (len(series) - 1) / 2) * 0.5 / len(series) for row in members]
            style["linestyle"] = ""
        axes.plot(at, [row[chart.y] for row in members], markevery=max(1, len(at) // MOST_MARKERS * 4), **style)
        for x, row in zip(at, members, strict=True):
            if row.get("low") is not None:
                axes.vlines(x, row["low"], row["high"], color=style["color"], linewidth=1)
            if row.get("published") is not None:
                axes.plot(x, row["published"], "x", color=style["color"], markersize=7, markeredgewidth=1.1)
    if chart.baseline is not None:
        axes.axhline(chart.baseline, color="0.75", linewidth=0.7, zorder=0)
    axes.set_xlabel(chart.x.replace("_", " "))
    axes.grid(axis="y", color="0.93", linewidth=0.6)
    axes.set_axisbelow(True)
    _ticks(axes, xs, numeric)


def _ticks(axes: Axes, xs: list[Any], numeric: bool) -> None:
    names = [as_text(x) for x in xs]
    if not numeric:
        slanted: dict[str, Any] = (
            {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) * len(xs) > 36 else {}
        )
        axes.set_xticks(range(len(xs)), names, **slanted)
        axes.set_xlim(-0.5, len(xs) - 0.5)
        return
    ordered = sorted(xs)
    positive = [x for x in ordered if x > 0]
    # Levels that multiply, such as 4, 26, 99, 435, would crowd one end of a linear scale.
    if (
        len(positive) > 2
        and ordered[0] >= 0
        and positive[-1] > 10 * positive[0]
        and ordered[len(xs) // 2] < positive[-1] / 3
    ):
        if ordered[0] > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.4)
            axes.set_xlim(-positive[0] / 2, 1.5 * positive[-1])
        axes.minorticks_off()
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if positive[-1] >= 1000 else "{x:g}")
    elif all(type(x) is int for x in xs):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if len(xs) <= MOST_TICKS and sum(map(len, names)) <= 26:
        axes.set_xticks(xs, names)
