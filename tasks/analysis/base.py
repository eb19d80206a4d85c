"""What every report does: a table, contrasts, figures and a page, from a comparison of its cells."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import model_validator

from orchestrator import Context, Gathered, InputError, Task, as_text, missing_from, suggest
from tasks.analysis.charts import Chart, charts_of
from tasks.analysis.declarations import Contrast, FigureChoice, Layout, Published
from tasks.analysis.page import Section, number, write_page
from tasks.analysis.rows import (
    MOST_METRICS,
    Row,
    coordinate_names,
    describe,
    go_together,
    levels,
    matches,
    metric_name,
    require_columns,
    require_levels,
    uniform,
    varying,
)
from tasks.fields import Several, about

if TYPE_CHECKING:
    from tasks.analysis.comparison import Comparison

OWN_COLUMNS = ("low", "high", "n", "interval", "replicates", "published")
CONTRAST_COLUMNS = ("contrast", "value", "difference", "paired", "p", "p_uncorrected")
MOST_NOTED = 6


class BaseReport(Task):
    over: Several[str] = []
    """The gathered axes that are replicates, such as seed. They are averaged, and intervals cover them too."""
    contrasts: list[Contrast] = []
    """Differences between two levels of a column or an axis, each with its interval and p-value."""
    figures: list[FigureChoice] | None = None
    """By default, one for each thing that varies."""
    published: list[Published] = []
    """Figures from elsewhere, to show beside ours."""
    title: str = "Report"
    """The page's title."""
    note: str = ""
    """A paragraph for the top of the page, such as where the published figures come from."""

    taken: ClassVar[Collection[str]] = ()
    """Its columns that no axis may be named after."""
    published_names: ClassVar[Collection[str]] = ()
    """What `published` may have figures for, even if this study lacks it."""
    along: ClassVar[tuple[str, ...]] = ()
    """What its figures can have as `x`, beside the summary's columns."""

    @abstractmethod
    def cells(self) -> Gathered: ...

    @abstractmethod
    def compare(self, context: Context) -> Comparison:
        """Read the cells' rows, and group them."""

    @abstractmethod
    def opening(self, comparison: Comparison) -> list[Section]:
        """What was compared, for a reader who has not seen the plan."""

    def known_columns(self) -> list[str] | None:
        """All that contrasts and figures may name, if that is known before the cells are."""
        return None

    def terms(self, comparison: Comparison) -> dict[str, str]:
        """Definitions of the names in the table of results."""
        return {}

    def more_sections(self, comparison: Comparison, context: Context) -> list[Section]:
        return []

    @model_validator(mode="after")
    def _names_axes(self) -> Self:
        names = coordinate_names(self.cells())
        if clash := next((name for name in names if name in self._reserved()), None):
            raise InputError(
                f"the report has a column '{clash}' of its own; rename that axis, which reruns nothing else."
            )
        if axis := next((axis for axis in self.over if axis not in names), None):
            raise InputError(f"'{axis}' is not an axis that this step gathers; {suggest(axis, names)}", field="over")
        return self

    def _reserved(self) -> list[str]:
        return [*OWN_COLUMNS, *CONTRAST_COLUMNS * bool(self.contrasts), *self.taken]

    def layouts(self, table: str | None) -> list[Layout]:
        tasks = {cell.key: cell.params for cell in self.cells()}.values()
        return [task.layout(table) if hasattr(task, "layout") else Layout() for task in tasks]

    def known_levels(self) -> dict[str, list[Any]]:
        """Of the columns and axes whose levels are known before the cells are."""
        return {} if self.cells().missing else {name: levels(self.cells().coordinates(), name) for name in self.axes()}

    def axes(self) -> list[str]:
        """The gathered axes that are not replicates."""
        return [name for name in coordinate_names(self.cells()) if name not in self.over]

    def check(self) -> None:
        if (self.figures or self.published or self.contrasts) and (columns := self.known_columns()) is not None:
            self._require(columns)
        known = self.known_levels() if self.contrasts else {}
        for contrast in self.contrasts:
            with about("contrasts"):
                require_levels({contrast.of: contrast.levels}, known, "contrasts")
                require_levels(contrast.where, known)

    def _require(self, columns: Sequence[str]) -> None:
        named = {
            "contrasts": [name for each in self.contrasts for name in (each.of, *each.where)],
            "published": [name for each in self.published for name in each.where],
            "figures": [
                name
                for each in self.figures or []
                for name in (each.x, each.y, each.value, each.color, *each.panel, *each.where)
                if name and (each.table == "summary" or name not in ("contrast", "value", "difference"))
            ],
        }
        for parameter, names in named.items():
            with about(parameter):
                require_columns(names, [*columns, *self.along * (parameter == "figures")], parameter)
        if not self.contrasts and any(each.table == "contrasts" for each in self.figures or []):
            raise InputError("a figure of contrasts needs `contrasts`; add them.", field="figures")

    def flaw_in(self, result: Path) -> str | None:
        coordinates = self.cells().coordinates()
        if varying(coordinates, self.over):
            return "gave intervals that did not cover both items and replicates"
        return "left a baseline out of the figures" if len({tuple(each) for each in coordinates}) > 1 else None

    def run(self, context: Context) -> None:
        comparison = self.compare(context)
        self._require(self.columns_of(comparison))
        summary, contrasts = (
            self.summary(comparison),
            comparison.contrasts(self.contrasts, lenient=bool(self.cells().missing)),
        )
        context.save("summary", uniform(summary))
        headline = self.headline(comparison, summary)
        what = " and ".join(each.label for each in comparison.measures)
        context.save("headline", uniform(headline), f"{self.title}: {what}. {self._legend(comparison, summary)}")
        same = {name: summary[0][name] for name in comparison.by if name not in varying(summary, [name])}
        text = f"{self._legend(comparison, summary)} {f'Throughout: {describe(same)}.' * bool(describe(same))}"
        if unused := sum(not any(matches(row, each.where) for row in summary) for each in self.published):
            text += f" {unused} of the plan's {len(self.published)} published entries match no row here."
        terms = {each.label: each.definition for each in comparison.measures if each.definition} | self.terms(
            comparison
        )
        lacking = dict(missing_from(self))
        gaps = [Section("Missing cells", "These failed, and all on this page is without them.", terms=lacking)] * bool(
            lacking
        )
        self._log(comparison, summary, contrasts, context)
        sections = [*self.opening(comparison), *gaps, Section("Results", text, headline, terms=terms)]
        if contrasts:
            context.save("contrasts", uniform(contrasts))
            sections.append(_contrast_section(contrasts, comparison))
            for row in sections[-1].rows[:MOST_NOTED]:
                context.note("; ".join(f"{name} {cell}" for name, cell in row.items() if cell is not None))
        for choice in self.usual_figures(comparison, summary) if self.figures is None else self.figures:
            sections += map(
                Section.of, self.charts(choice, comparison, contrasts if choice.table == "contrasts" else summary)
            )
        sections += self.more_sections(comparison, context)
        write_page(context.folder / "report.html", self.title, sections, context.provenance)

    def _log(self, comparison: Comparison, summary: list[Row], contrasts: list[Row], context: Context) -> None:
        varied, figures = varying(summary, comparison.by), dict[str, Any]()
        for row in summary:
            figures |= {metric_name(each.column, row, varied): row[each.column] for each in comparison.measures}
        for row in contrasts:
            figures[metric_name(f"{row['value']}/{row['contrast'].replace('−', '-')}", row, varied)] = row["difference"]
        context.log(figures if len(figures) <= MOST_METRICS else {})

    def columns_of(self, comparison: Comparison) -> list[str]:
        return [*comparison.by, *(each.column for each in comparison.measures)]

    def summary(self, comparison: Comparison) -> list[Row]:
        rows = comparison.summary()
        known = [*(each.column for each in comparison.measures), *map(as_text, levels(rows, "condition"))]
        for name in (name for each in self.published if isinstance(each.value, dict) for name in each.value):
            if name not in (*known, *self.published_names):
                raise InputError(f"`published` has a figure for '{name}'; {suggest(name, known)}")
        for row, measure in ((row, measure) for row in rows for measure in comparison.measures if self.published):
            row[name := f"{comparison.prefix(measure)}published"] = None
            for value in (each.value for each in self.published if matches(row, each.where)):
                if isinstance(value, dict):
                    row[name] = value.get(measure.column, value.get(as_text(row.get("condition")), row[name]))
                elif measure == comparison.measures[0]:
                    row[name] = value
        return rows

    def headline(self, comparison: Comparison, summary: list[Row]) -> list[Row]:
        """For reading: what varies, and then each figure with its interval."""
        shown = varying(summary, comparison.by)
        return [
            {name: row[name] for name in shown}
            | {each.column: figure_text(row, each.column, comparison.prefix(each)) for each in comparison.measures}
            | {name: row[name] for name in ("n", "replicates") if name in row}
            for row in summary
        ]

    def _legend(self, comparison: Comparison, summary: list[Row]) -> str:
        kinds = " or ".join(filter(None, levels(summary, "interval")))
        parts = [
            f"Brackets are 95% intervals {kinds}." * bool(kinds),
            "Where no interval is given, the data are too few, or all alike." * (None in levels(summary, "interval")),
            f"Each figure is the mean over {' and '.join(self.over)}."
            * any(row.get("replicates", 0) > 1 for row in summary),
            "Published figures are in parentheses." * bool(self.published),
        ]
        return " ".join(filter(None, parts))

    def usual_figures(self, comparison: Comparison, summary: list[Row]) -> list[FigureChoice]:
        varied = varying(summary, comparison.by)
        varied = [name for at, name in enumerate(varied) if not any(go_together(summary, name, n) for n in varied[:at])]
        xs = [name for name in varied if name != "condition"] or varied
        return [FigureChoice(x=x, y=each.column) for each in comparison.measures for x in xs]

    def charts(self, choice: FigureChoice, comparison: Comparison, table: list[Row]) -> list[Chart]:
        measures = {each.column: each for each in comparison.measures}
        wanted = choice.value or (None if choice.y in (*comparison.by, *CONTRAST_COLUMNS) else choice.y)
        require_columns(filter(None, [wanted]), measures, "figures")
        measure = measures[wanted] if wanted else comparison.measures[0]
        if choice.table == "contrasts":
            rows = [row for row in table if row["value"].removeprefix("log ") == measure.column]
            columns, value = ["contrast", *(name for name in comparison.by if name in table[0])], "difference"
            what = f"{'log ' * measure.log}{measure.label[:1].lower()}{measure.label[1:]}"
            label = f"{names[0]}: {what}" if len(names := levels(rows, "contrast")) == 1 else f"Difference in {what}"
            reference: float | None = 0
        else:
            prefix = comparison.prefix(measure)
            rows = [row | {name: row.get(prefix + name) for name in ("low", "high", "published")} for row in table]
            columns, value, label, reference = comparison.by, measure.column, measure.label, measure.reference
        return [with_caption(each) for each in charts_of(rows, columns, self.axes(), choice, value, label, reference)]


def shared_levels(layouts: Sequence[Layout]) -> dict[str, list[Any]]:
    """Of the columns whose levels every one of these tells."""
    names = [name for name in layouts[0].levels if all(name in each.levels for each in layouts)]
    return {name: list(dict.fromkeys(level for each in layouts for level in each.levels[name])) for name in names}


def stacked_names(axes: Sequence[str], columns: Collection[str]) -> list[str]:
    """An axis that shares its name with a column of other values is renamed when tables are stacked."""
    return [f"{name}_axis" if f"{name}_axis" in columns else name for name in axes]


def figure_text(row: Row, column: str, prefix: str = "", form: Any = number) -> str | None:
    """`value [low, high] (published)`"""
    if row[column] is None:
        return None
    low, high, published = (row.get(prefix + name) for name in ("low", "high", "published"))
    if form is number and low is not None and high is not None and 0 < high - low < 0.1 <= abs(row[column]):
        form = f"{{:.{min(1 - math.floor(math.log10(high - low)), 6)}f}}".format
    interval = "" if low is None or high is None else f" [{form(low)}, {form(high)}]"
    return f"{form(row[column])}{interval}" + ("" if published is None else f" ({published:g})")


def p_text(p: float | None) -> str | None:
    return None if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}"


def with_caption(chart: Chart) -> Chart:
    """Says what its marks are, and only those that it has."""
    barred = [row for row in chart.rows if row.get("low") is not None and chart.choice.kind != "heatmap"]
    kinds = " or ".join(filter(None, levels(barred, "interval")))
    low, high = (chart.choice.kind != "heatmap" and chart.choice.y_range) or (-math.inf, math.inf)
    beyond = sum(not min(low, high) <= row[chart.value] <= max(low, high) for row in chart.rows)
    parts = [
        f"{beyond} of {len(chart.rows)} values lie beyond the axis's range." * bool(beyond),
        f"Vertical lines are 95% intervals {kinds}." * bool(barred),
        "Dashed horizontal lines are the cells that lack this axis."
        * bool(chart.baselines and chart.choice.kind != "heatmap"),
        chart.caption,
    ]
    return replace(chart, caption=" ".join(filter(None, parts)))


def _contrast_section(contrasts: list[Row], comparison: Comparison) -> Section:
    shown = varying(contrasts, [*(name for name in comparison.by if name in contrasts[0]), "value"])
    rows = [
        {"contrast": row["contrast"]}
        | {name: row[name] for name in shown}
        | {"difference": figure_text(row, "difference"), "p": p_text(row["p"])}
        for row in contrasts
    ]
    ways = " or ".join(
        dict.fromkeys("paired on what both sides share" if row["paired"] else "unpaired" for row in contrasts)
    )
    kinds = " or ".join(filter(None, levels(contrasts, "interval")))
    tested = sum(row["p"] is not None for row in contrasts)
    text = f"Differences in {' and '.join(levels(contrasts, 'value')).replace('_', ' ')}, {ways}."
    throughout = {name: contrasts[0].get(name) for name in comparison.by if name not in shown}
    held = {name: throughout[name] for name in varying([group.levels for group in comparison.groups], throughout)}
    text += f" At {describe(held)}." if describe(held) else ""
    text += (
        f" Brackets are 95% intervals {kinds}."
        if kinds
        else " The data are too few or too alike for intervals and tests."
    )
    meaning = "the chance of a difference this large if there were none"
    meaning += (
        f", corrected for these {tested} tests by Holm's method. The intervals are not corrected."
        if tested > 1
        else "."
    )
    return Section("Contrasts", text, rows, terms={"p": meaning} if tested else {})
