"""Draws charts as lines, points, bars or heat maps, with their numbers beside them as CSV."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.transforms import offset_copy

from orchestrator import as_table, as_text, write_csv
from tasks.analysis.charts import Chart
from tasks.analysis.rows import Row, grouped, levels

# Okabe and Ito's colours. Markers and dashes differ too, so that the figures read in greyscale.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "os^Dv<>Ph*"
DASHES = ["-", "--", ":", "-."]
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8.5,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "figure",
}
PANEL_INCHES, PHONE_INCHES, PAGE_INCHES = 2.6, 3.3, 10.0
CHARACTERS_AN_INCH = 14
DOTS_AN_INCH = 200
MOST_TICKS = 12
MOST_MARKERS = 30


class Figures:
    """The figures of one report, in which a level keeps its colour."""

    def __init__(self, charts: Sequence[Chart], folder: Path) -> None:
        self._folder, self._count = folder / "figures", 0
        self._levels: dict[str | None, list[Any]] = {}
        for chart in charts:
            known = self._levels.setdefault(color := chart.choice.color, [])
            known += [level for level in levels([*chart.rows, *chart.baselines], color or "") if level not in known]

    def save(self, chart: Chart) -> tuple[Path, list[tuple[bytes, float]]]:
        """Returns its CSV file, and a PNG with its width in inches for a desk and for a phone."""
        self._folder.mkdir(exist_ok=True)
        self._count += 1
        name = f"{self._count}-{re.sub(r'[^a-z0-9]+', '-', chart.title.lower()).strip('-')[:60]}"
        write_csv(as_table(numbers_of(chart)), table := self._folder / f"{name}.csv")
        with mpl.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure = self.draw(chart, chart.choice.width, chart.choice.height)
            for ending in chart.choice.format:
                undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(ending)
                figure.savefig(table.with_suffix(f".{ending}"), dpi=300, metadata=undated)
            narrow = [self.draw(chart, PHONE_INCHES)] if figure.get_figwidth() > 1.2 * PHONE_INCHES else []
            return table, [(_png(each), each.get_figwidth()) for each in (figure, *narrow)]

    def draw(self, chart: Chart, width: float | None = None, height: float | None = None) -> Figure:
        choice, panels = chart.choice, grouped(chart.rows, chart.choice.panel)
        most = max(1, int((width or PAGE_INCHES + 1) / PANEL_INCHES + (0.8 if width == choice.width and width else 0)))
        columns = math.ceil(len(panels) / math.ceil(len(panels) / most))
        if len(choice.panel) > 1 and (across := len(levels(chart.rows, choice.panel[-1]))) <= most:
            columns = across * (most // across if len(panels) > 3 * across else 1)
        lines = math.ceil(len(panels) / columns)
        width = width or min(max(PANEL_INCHES * columns + 0.6, 4.6), PAGE_INCHES)
        handles, labels = self._legend(chart)
        across = max(1, min(len(labels), int(width * CHARACTERS_AN_INCH / (max(map(_breadth, labels), default=0) + 8))))
        note = textwrap.fill(_described(chart, chart.fixed), int(width * CHARACTERS_AN_INCH))
        above = 0.18 * (math.ceil(len(labels) / across) + bool(choice.color) + len(note.splitlines()))
        room, xs = int(width / columns * CHARACTERS_AN_INCH) - 6, levels(chart.rows, choice.x)
        longest = 0 if _are_numbers(xs) else max(_breadth(_name(chart, each)) for each in xs)
        slanted = 0.6 * longest / CHARACTERS_AN_INCH * ((longest + 1) * len(xs) > room)
        usual = (2.1 + slanted + 0.15 * len(choice.panel)) * lines + above + 0.2
        figure = Figure((width, height or usual), layout="constrained")
        grid = list(figure.subplots(lines, columns, sharey=True, squeeze=False).flat)
        for number, (axes, (values, rows)) in enumerate(zip(grid, panels, strict=False)):
            titles = [_described(chart, {name: value}) for name, value in values.items() if value is not None]
            if choice.kind == "heatmap":
                titles += [f"{_baseline_name(chart, row)}: {row[chart.value]:.3g}" for row in _beside(chart, values)]
            axes.set_title("\n".join(textwrap.fill(title, room) for title in titles))
            axes.set_xlabel(_name(chart, choice.x) if choice.x_label is None else choice.x_label)
            if choice.kind == "heatmap":
                image = _heat_map(axes, chart, rows, room)
            else:
                self._panel(axes, chart, values, rows, room)
            if number % columns == 0:
                down = _name(chart, choice.y) if choice.kind == "heatmap" else _value_name(chart)
                axes.set_ylabel(textwrap.fill(down if choice.y_label is None else choice.y_label, 32))
        for unused in grid[len(panels) :]:
            unused.remove()
        if choice.kind == "heatmap":
            figure.colorbar(image, ax=grid[: len(panels)], label=_value_name(chart), aspect=20 * lines)
        if handles:
            title = _name(chart, choice.color) if choice.color else None
            figure.legend(handles, labels, loc="outside upper center", ncols=across, title=title, frameon=False)
        if note:
            figure.supxlabel(note, fontsize="medium", color="0.3")
        return figure

    def _style(self, chart: Chart, level: Any) -> dict[str, Any]:
        known = self._levels[chart.choice.color]
        index, color = known.index(level), COLORS[known.index(level) % len(COLORS)]
        if (
            len(known) > len(COLORS)
            and all(isinstance(each, int | float | None) for each in known)
            and level is not None
        ):
            ranked = sorted(each for each in known if each is not None)
            color = mpl.colors.to_hex(mpl.colormaps["viridis"](0.9 * ranked.index(level) / len(ranked)))
        dashes = DASHES[index % len(DASHES)] if _kind(chart) == "line" else ""
        return {
            "color": color,
            "marker": MARKERS[index % len(MARKERS)],
            "linestyle": dashes,
            "markersize": 4,
            "lw": 1.3,
        }

    def _bar_style(self, chart: Chart, level: Any) -> dict[str, Any]:
        """Hatched once the colours repeat, and never black, which is for the intervals."""
        color, turn = self._style(chart, level)["color"], self._levels[chart.choice.color].index(level) // len(COLORS)
        return {"facecolor": color.replace("#000000", "0.6"), "hatch": ["", "///", "...", "xx"][turn % 4], "lw": 0}

    def _legend(self, chart: Chart) -> tuple[list[Any], list[str]]:
        entries: list[tuple[Any, str]] = []
        if chart.choice.kind == "heatmap":
            return [], []
        for values, rows in grouped(chart.rows, [chart.choice.color]) if chart.choice.color else []:
            style = self._style(chart, level := values[str(chart.choice.color)])
            handle = Patch(**self._bar_style(chart, level)) if _kind(chart) == "bar" else Line2D([], [], **style)
            entries.append((handle, _name(chart, rows[0].get("label", "none") if level is None else level)))
        for number, name in enumerate(dict.fromkeys(_baseline_name(chart, row) for row in chart.baselines)):
            entries.append((Line2D([], [], color="0.3", lw=1, linestyle=(0, (6, 2, *[1, 2] * number))), name))
        if any(row.get("published") is not None for row in chart.rows):
            entries.append((Line2D([], [], color="black", marker="x", linestyle=""), "published"))
        return [handle for handle, _ in entries], [textwrap.shorten(label, 60, placeholder="…") for _, label in entries]

    def _panel(self, axes: Axes, chart: Chart, panel: Row, rows: list[Row], room: int) -> None:
        x, color, kind = chart.choice.x, chart.choice.color or "", _kind(chart)
        xs, series = levels(chart.rows, x), levels(chart.rows, color)
        on_scale = kind != "bar" and _are_numbers(xs)
        xs = sorted(xs) if _are_numbers(xs) else xs
        for values, members in grouped(rows, [color]):
            style, side = self._style(chart, values[color]), series.index(values[color]) - (len(series) - 1) / 2
            members, slot = (
                sorted(members, key=lambda row: xs.index(row[x])),
                (0.8 if kind == "bar" else 0.5) / len(series),
            )
            at = [row[x] if on_scale else xs.index(row[x]) + side * slot for row in members]
            heights = [row[chart.value] for row in members]
            # Series stand a little apart, so that equal ones do not hide each other.
            apart = side * min(3.0, 12 / len(series)) * on_scale
            moved = offset_copy(axes.transData, axes.get_figure(root=True), apart, units="points")
            if kind == "bar":
                axes.bar(at, heights, slot, **self._bar_style(chart, values[color]))
            else:
                (line,) = axes.plot(
                    at, heights, markevery=max(1, len(at) // MOST_MARKERS * 4 * (kind == "line")), **style
                )
                line.set_transform(moved)
            for place, row in zip(at, members, strict=True):
                marks = []
                if row.get("low") is not None and math.isfinite(row["high"]):
                    ink = "black" if kind == "bar" else style["color"]
                    marks += axes.plot([place, place], [row["low"], row["high"]], color=ink, lw=1)
                if row.get("published") is not None:
                    marks += axes.plot(place, row["published"], "x", color=style["color"], markersize=7)
                for mark in marks:
                    mark.set_transform(moved)
        names = list(dict.fromkeys(_baseline_name(chart, row) for row in chart.baselines))
        for row in _beside(chart, panel):
            ink = self._style(chart, row[color])["color"] if color and row[color] in series else "0.3"
            dashes = (0, (6, 2, *[1, 2] * names.index(_baseline_name(chart, row))))
            axes.axhline(row[chart.value], color=ink, lw=1, linestyle=dashes)
        if chart.reference is not None:
            axes.axhline(chart.reference, color="0.75", lw=0.7, zorder=0)
        axes.grid(axis="y", color="0.93", lw=0.6)
        axes.set_axisbelow(True)
        _ticks(axes, xs, [_name(chart, each) for each in xs], on_scale, room)
        if chart.choice.x_range:
            axes.set_xlim(chart.choice.x_range[0], chart.choice.x_range[1])
        if chart.choice.y_range:
            axes.set_ylim(chart.choice.y_range[0], chart.choice.y_range[1])


def numbers_of(chart: Chart) -> list[Row]:
    """What a chart shows, with what it holds fixed."""
    choice = chart.choice
    sides = [*choice.panel, choice.color, choice.y if choice.kind == "heatmap" else None, choice.x]
    names = [*filter(None, sides), chart.value, "low", "high", "published", "n", *chart.fixed, "baseline"]
    rows = [chart.fixed | row for row in (*chart.rows, *chart.baselines)]
    return [{name: row[name] for name in names if name in row} for row in rows]


def _beside(chart: Chart, panel: Row) -> list[Row]:
    """The baselines that belong in a panel."""
    factors = {name: level for name, level in panel.items() if name != "label"}
    return [row for row in chart.baselines if all(row[name] in (None, level) for name, level in factors.items())]


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=DOTS_AN_INCH)
    return buffer.getvalue()


def _name(chart: Chart, level: Any) -> str:
    text, choice = as_text(level), chart.choice
    is_column = text in (choice.x, choice.y, choice.color, *choice.panel, *chart.fixed)
    return choice.names.get(text, text.replace("_", " ") if is_column else text)


def _value_name(chart: Chart) -> str:
    return chart.choice.names.get(chart.value) or chart.label or chart.value.replace("_", " ")


def _baseline_name(chart: Chart, row: Row) -> str:
    return _name(chart, row["baseline"].removeprefix("label = "))


def _described(chart: Chart, values: Row) -> str:
    return ", ".join(
        _name(chart, level) if name == "label" else f"{_name(chart, name)} = {_name(chart, level)}"
        for name, level in values.items()
    )


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _kind(chart: Chart) -> str:
    if chart.choice.kind != "auto":
        return chart.choice.kind
    return "line" if _are_numbers(levels(chart.rows, chart.choice.x)) else "point"


def _heat_map(axes: Axes, chart: Chart, rows: list[Row], room: int) -> Any:
    sides = (chart.choice.x, str(chart.choice.y))
    xs, ys = (sorted(found) if _are_numbers(found := levels(chart.rows, name)) else found for name in sides)
    cells = np.full((len(ys), len(xs)), np.nan)
    for row in rows:
        cells[ys.index(row[sides[1]]), xs.index(row[sides[0]])] = row[chart.value]
    values = [row[chart.value] for row in chart.rows if math.isfinite(row[chart.value])] or [0]
    low, high, colors = min(values), max(values), "viridis"
    if chart.reference is not None and low < chart.reference < high:
        reach = max(chart.reference - low, high - chart.reference)
        low, high, colors = chart.reference - reach, chart.reference + reach, "RdBu_r"
    low, high = chart.choice.y_range or (low, high)
    image = axes.imshow(cells, colors, aspect="auto", vmin=low, vmax=high)
    _ticks(axes, xs, [_name(chart, each) for each in xs], False, room - 10)
    every = math.ceil(len(ys) / (MOST_TICKS + 4)) if _are_numbers(ys) else 1
    axes.set_yticks(range(len(ys))[::every], [_name(chart, each) for each in ys[::every]])
    return image


def _breadth(text: str) -> float:
    """In small letters."""
    return len(text) + 0.3 * sum(map(str.isupper, text))


def _ticks(axes: Axes, xs: list[Any], names: list[str], on_scale: bool, room: int) -> None:
    if not on_scale:
        needed = (max(map(_breadth, names)) + 1) * len(xs)
        every = math.ceil(needed / room) if _are_numbers(xs) else 1
        slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        slant = {"rotation": 90} if 3 * len(xs) > room * every else slant
        axes.set_xticks(range(len(xs))[::every], names[::every], **slant if needed / every > room else {})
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
    if len(xs) <= MOST_TICKS and sum(map(len, names)) <= min(room, 26):
        axes.set_xticks(xs, names)
