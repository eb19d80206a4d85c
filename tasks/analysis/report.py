"""`report`: a table, contrasts, figures and a page over any step's results. The families' reports build on it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import model_validator

from orchestrator import Context, Gathered, InputError, Task, as_text, suggest
from tasks.analysis.charts import Chart, charts_of
from tasks.analysis.declarations import Contrast, FigureChoice, Measure, Published
from tasks.analysis.page import Section, number, write_page
from tasks.analysis.rows import (
    Row,
    coordinate_names,
    describe,
    grouped,
    levels,
    matches,
    require_columns,
    require_levels,
    uniform,
    varying,
)
from tasks.fields import Several, about

if TYPE_CHECKING:
    from tasks.analysis.comparison import Comparison

OWN_COLUMNS = ("low", "high", "n", "interval", "replicates", "published", "contrast", "difference", "paired")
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
        if clash := next((name for name in names if name in (*OWN_COLUMNS[:6], *self.taken)), None):
            raise InputError(
                f"the report has a column '{clash}' of its own; rename that axis, which reruns nothing else."
            )
        if axis := next((axis for axis in self.over if axis not in names), None):
            raise InputError(f"'{axis}' is not an axis that this step gathers; {suggest(axis, names)}", field="over")
        return self

    def axes(self) -> list[str]:
        """The gathered axes that are not replicates."""
        return [name for name in coordinate_names(self.cells()) if name not in self.over]

    def check(self) -> None:
        if (self.figures or self.published or self.contrasts) and (columns := self.known_columns()) is not None:
            self._require(columns)
        for contrast in (each for each in self.contrasts if each.of in self.axes()):
            with about("contrasts"):
                require_levels(
                    {contrast.of: contrast.levels}, {contrast.of: levels(self.cells().coordinates(), contrast.of)}
                )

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
                require_columns(names, columns, parameter)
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
        summary, contrasts = self.summary(comparison), comparison.contrasts(self.contrasts)
        context.save("summary", uniform(summary))
        headline = self.headline(comparison, summary)
        context.save("headline", uniform(headline), f"{self.title}. {self._legend(comparison, summary)}")
        same = {name: summary[0][name] for name in comparison.by if name not in varying(summary, [name])}
        text = f"{self._legend(comparison, summary)} {f'Throughout: {describe(same)}.' * bool(describe(same))}"
        if unused := sum(not any(matches(row, each.where) for row in summary) for each in self.published):
            text += f" {unused} of the plan's {len(self.published)} published entries match no row here."
        terms = {each.label: each.definition for each in comparison.measures if each.definition} | self.terms(
            comparison
        )
        sections = [*self.opening(comparison), Section("Results", text, headline, terms=terms)]
        if contrasts:
            context.save("contrasts", uniform(contrasts))
            sections.append(_contrast_section(contrasts, comparison))
            for row in sections[-1].rows[:MOST_NOTED]:
                context.note("; ".join(f"{name} {cell}" for name, cell in row.items() if cell is not None))
        for choice in self.usual_figures(comparison, summary) if self.figures is None else self.figures:
            sections += map(
                Section.of, self.charts(choice, comparison, contrasts if choice.table == "contrasts" else summary)
            )
        write_page(context.folder / "report.html", self.title, [*sections, *self.more_sections(comparison, context)])

    def columns_of(self, comparison: Comparison) -> list[str]:
        return [*comparison.by, *(each.column for each in comparison.measures)]

    def summary(self, comparison: Comparison) -> list[Row]:
        rows = comparison.summary()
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
            "Where there is none, the data are too few for one." * (None in levels(summary, "interval")),
            f"Each figure is the mean over {' and '.join(self.over)}."
            * any(row.get("replicates", 0) > 1 for row in summary),
            "Published figures are in parentheses." * bool(self.published),
        ]
        return " ".join(filter(None, parts))

    def usual_figures(self, comparison: Comparison, summary: list[Row]) -> list[FigureChoice]:
        varied = varying(summary, comparison.by)
        xs = [name for name in varied if name != "condition"] or varied
        return [FigureChoice(x=x, y=each.column) for each in comparison.measures for x in xs]

    def charts(self, choice: FigureChoice, comparison: Comparison, table: list[Row]) -> list[Chart]:
        wanted = choice.value or choice.y
        measure = next((each for each in comparison.measures if each.column == wanted), comparison.measures[0])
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


class Report(BaseReport, name="report", version=1, tables=["summary", "contrasts", "headline"]):
    """Compare any step's results, in a table, contrasts, figures and one HTML page."""

    results: Gathered
    """A step, or several as {label: $step}."""
    table: str | None = None
    """By default the one that `results` shows."""
    values: Several[str] = []
    """The columns to average. By default those with fractions."""
    by: Several[str] = []
    """The columns to group by, beside the gathered axes and what contrasts and figures name."""
    clusters: str | None = None
    """The column whose rows are not independent, such as the subject. By default each row stands alone."""
    log: Several[str] | None = None
    """The values to average on the log scale. By default perplexities."""

    def cells(self) -> Gathered:
        return self.results

    def check(self) -> None:
        super().check()
        for cell in self.results:
            if self.table and (tables := cell.params.__task__.tables) and self.table not in tables:
                raise InputError(f"the step has no table '{self.table}'; {suggest(self.table, tables)}", field="table")

    def _table_name(self) -> str:
        first = next(iter(self.results))
        saved = sorted(path.stem for path in first.folder.glob("*.parquet"))
        if name := self.table or next(iter(first.params.__task__.tables or (saved if len(saved) == 1 else [])), None):
            return name
        raise InputError(f"it is unclear which table is meant; give `table`, and {suggest('', saved)}")

    def compare(self, context: Context) -> Comparison:
        from tasks.analysis.comparison import Comparison

        table = self.results.table(self._table_name())
        rows, types = table.to_pylist(), {each.name: str(each.type) for each in table.schema}
        if not rows:
            raise InputError(f"the table '{self._table_name()}' has no rows, so there is nothing to report.")
        axes, over = stacked_names(self.axes(), types), stacked_names(self.over, types)
        named = [each.of for each in self.contrasts] + [
            name
            for each in self.figures or []
            for name in (each.x, each.color, *each.panel, each.y if each.kind == "heatmap" else None)
            if name and name in types
        ]
        marks = [name for name in ("step",) if name in types and name not in (*over, *self.values, self.clusters)]
        by = list(dict.fromkeys([*axes, *marks, *self.by, *named]))
        others = [name for name in types if name not in (*by, *over, self.clusters)]
        values = self.values or [
            name for name in others if types[name] in ("double", "float") and name not in OWN_COLUMNS
        ]
        for parameter, names in {"by": by, "values": values, "clusters": filter(None, [self.clusters])}.items():
            require_columns(names, types, parameter)
        if not values or any(not types[name].startswith(("double", "float", "int", "uint", "bool")) for name in values):
            numeric = [name for name in others if types[name].startswith(("double", "float", "int", "bool"))]
            raise InputError(f"`values` must name columns of numbers; {suggest('', numeric)}")
        if clash := next((name for name in (*by, *values) if name in OWN_COLUMNS), None):
            raise InputError(f"the report has a column '{clash}' of its own; rename that column.")
        logs = [name for name in values if "perplexity" in name] if self.log is None else self.log
        measures = [Measure(name, name.replace("_", " "), log=name in logs) for name in values]
        labels = [name for name in others if name not in values and types[name].endswith(("string", "int64", "int32"))]
        if clusters := [self.clusters] if self.clusters else _row_names(rows, [*by, *over], labels):
            return Comparison(rows, by, measures, clusters, f"the values of {' and '.join(clusters)}", over)
        numbered = [row | {"$row": number} for number, row in enumerate(rows)]
        alone = len(grouped(rows, [*by, *over])) == len(rows)
        return Comparison(numbered, by, measures, [] if alone else ["$row"], "rows", over)

    def opening(self, comparison: Comparison) -> list[Section]:
        tasks = {cell.params.__task__.name: cell.params for cell in self.results}
        groups = [group.levels for group in comparison.groups]
        known = {name: [as_text(each) for each in levels(groups, name) if each is not None] for name in comparison.by}
        varied = [f"{name} ({', '.join(known[name][:12])})" for name in varying(groups, comparison.by)]
        text = (
            f"The mean of {' and '.join(each.label for each in comparison.measures)} in the table "
            f"“{self._table_name()}”{' by ' * bool(varied)}{', '.join(varied)}. {self.note} One row of that table:"
        )
        example = next(iter(self.results)).table(self._table_name()).slice(0, 1).to_pylist()
        terms = {name: " ".join((task.__doc__ or "").split("\n\n")[0].split()) for name, task in tasks.items()}
        models = [cell.params.describe_model() for cell in self.results if hasattr(cell.params, "describe_model")]
        terms["Model"] = "; ".join(dict.fromkeys(models))
        quote = describe(
            {name: number(cell) if isinstance(cell, float) else cell for row in example for name, cell in row.items()}
        )
        return [Section("What was compared", text, quote=quote[:600], terms={k: v for k, v in terms.items() if v})]

    def terms(self, comparison: Comparison) -> dict[str, str]:
        logs = {
            each.label: "a geometric mean, with its interval from the log scale."
            for each in comparison.measures
            if each.log
        }
        return logs | {"n": "the rows behind a figure, in each replicate."}


def stacked_names(axes: Sequence[str], columns: Collection[str]) -> list[str]:
    """An axis that shares its name with a column of other values is renamed when tables are stacked."""
    return [f"{name}_axis" if f"{name}_axis" in columns else name for name in axes]


def _row_names(rows: Sequence[Row], groups: Sequence[str], labels: Sequence[str]) -> list[str]:
    """The first column, or else the first few, that tell apart the rows of each group. Rows are paired on these."""
    if len(grouped(rows, groups)) == len(rows):
        return []
    candidates = [*([name] for name in labels), *(list(labels[:count]) for count in range(2, len(labels) + 1))]
    return next((names for names in candidates if len(grouped(rows, [*groups, *names])) == len(rows)), [])


def figure_text(row: Row, column: str, prefix: str = "", form: Any = number) -> str | None:
    """`value [low, high] (published)`"""
    if row[column] is None:
        return None
    low, high, published = (row.get(prefix + name) for name in ("low", "high", "published"))
    interval = "" if low is None or high is None else f" [{form(low)}, {form(high)}]"
    return f"{form(row[column])}{interval}" + ("" if published is None else f" ({published:g})")


def p_text(p: float | None) -> str | None:
    return None if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}"


def with_caption(chart: Chart) -> Chart:
    """Says what its marks are, and only those that it has."""
    barred = [row for row in chart.rows if row.get("low") is not None and chart.choice.kind != "heatmap"]
    kinds = " or ".join(filter(None, levels(barred, "interval")))
    parts = [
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
    text += f" Brackets are 95% intervals {kinds}." if kinds else " The data are too few for intervals or tests."
    meaning = "the chance of a difference this large if there were none"
    meaning += (
        f", corrected for these {tested} tests by Holm's method. The intervals are not corrected."
        if tested > 1
        else "."
    )
    return Section("Contrasts", text, rows, terms={"p": meaning} if tested else {})
