"""`report`: compares any step's results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from orchestrator import Context, Gathered, InputError, as_text, suggest
from tasks.analysis.base import OWN_COLUMNS, BaseReport, shared_levels, stacked_names
from tasks.analysis.declarations import Measure
from tasks.analysis.page import Section, number
from tasks.analysis.rows import (
    Row,
    coordinate_names,
    describe,
    grouped,
    levels,
    require_columns,
    varying,
    without_missing,
)
from tasks.fields import Several, about

if TYPE_CHECKING:
    from tasks.analysis.comparison import Comparison


class Report(BaseReport, name="report", version=1, tables=["summary", "contrasts", "headline"]):
    """Compare any step's results, in a table, contrasts, figures and one HTML page."""

    results: Gathered
    """A step, or several as {label: $step}."""
    table: str | None = None
    """By default the one that `results` shows."""
    values: Several[str] = []
    """The columns to average. By default those with fractions."""
    by: Several[str] = []
    """The columns to group by, beside the axes and what contrasts and figures name. By default the step's own."""
    clusters: Several[str] = []
    """The columns that name rows which are not independent, such as the subject. By default the step's own."""
    log: Several[str] | None = None
    """The values to average on the log scale. By default perplexities."""

    def cells(self) -> Gathered:
        return self.results

    def check(self) -> None:
        super().check()
        for cell in self.results:
            if self.table and (tables := cell.params.__task__.tables) and self.table not in tables:
                raise InputError(f"the step has no table '{self.table}'; {suggest(self.table, tables)}", field="table")
        if columns := self.known_columns():
            for name in ("values", "by", "clusters", "log"):
                with about(name):
                    require_columns(getattr(self, name) or [], columns, name)

    def known_columns(self) -> list[str] | None:
        each = [layout.columns for layout in self.layouts(self.table)]
        axes = [name + suffix for name in coordinate_names(self.results) for suffix in ("", "_axis")]
        return None if None in each else list(dict.fromkeys([*(name for own in each for name in own or ()), *axes]))

    def known_levels(self) -> dict[str, list[Any]]:
        return shared_levels(self.layouts(self.table)) | super().known_levels()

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
        told = [
            cell.params.grouping(cell, self._table_name()) for cell in self.results if hasattr(cell.params, "grouping")
        ]
        factors, usual = (
            [name for name in dict.fromkeys(name for each in told for name in each[at]) if name in types]
            for at in (0, 1)
        )
        clusters = (
            usual if {*self.clusters} <= {*usual} and usual[-1:] == (self.clusters or usual)[-1:] else self.clusters
        )
        by = self._grouping(rows, types, [*over, *self.values, *self.clusters], axes, factors)
        others = [name for name in types if name not in (*by, *over, *clusters)]
        values = self.values or [
            name for name in others if types[name] in ("double", "float") and name not in OWN_COLUMNS
        ]
        for parameter, names in {"by": by, "values": values, "clusters": clusters}.items():
            require_columns(names, types, parameter)
        require_columns(self.log or [], values, "log")
        if not values or any(not types[name].startswith(("double", "float", "int", "uint", "bool")) for name in values):
            numeric = [name for name in others if types[name].startswith(("double", "float", "int", "bool"))]
            raise InputError(f"`values` must name columns of numbers; {suggest('', numeric)}")
        if clash := next(
            (name for name in (*by, *values) if name in (self._reserved() if name in by else OWN_COLUMNS)), None
        ):
            raise InputError(f"the report has a column '{clash}' of its own; rename that column.")
        if nested := next((name for name in by if "<" in types[name]), None):
            raise InputError(f"the column '{nested}' holds lists or records, which cannot be grouped by; use another.")
        rows, notes = without_missing(rows, [*axes, *over], by)
        for note in notes:
            context.note(note)
        logs = [name for name in values if "perplexity" in name] if self.log is None else self.log
        share: dict[str, Any] = {"limits": (0, 1), "is_share": True}
        own = {each.column: each for layout in self.layouts(self.table) for each in layout.measures}
        measures = [
            own[name]
            if name in own and name not in logs
            else Measure(name, name.replace("_", " "), log=name in logs, **share if types[name] == "bool" else {})
            for name in values
        ]
        labels = [name for name in others if name not in values and types[name].endswith(("string", "int64", "int32"))]
        if clusters := clusters or _row_names(rows, [*by, *over], labels):
            return Comparison(
                rows, by, measures, clusters, f"the values of {' and '.join(varying(rows, clusters))}", over
            )
        # Without names, a group's rows are taken to be the same ones in every replicate.
        cells = grouped(rows, [*by, *over])
        numbered = [row | {"$row": number} for _, members in cells for number, row in enumerate(members)]
        return Comparison(numbered, by, measures, [] if len(cells) == len(rows) else [*by, "$row"], "rows", over)

    def _grouping(
        self, rows: list[Row], types: dict[str, str], other_uses: list[str], axes: list[str], factors: list[str]
    ) -> list[str]:
        named = [name for each in self.contrasts for name in (each.of, *each.where)]
        for each in self.figures or []:
            is_side = (
                each.kind == "heatmap" or each.value or self.values or types.get(str(each.y)) not in ("double", "float")
            )
            sides = [each.x, each.color, *each.panel, *each.where, each.y if is_side else None]
            named += [name for name in sides if name and name in types and name not in self.values]
        if not factors and "low" in types:  # Each row of such a table is a figure by itself.
            factors = [name for name in types if types[name].endswith("string") and name != "interval"]
        usual = [name for name in ("step", *([] if self.by else varying(rows, factors))) if name in types]
        return list(dict.fromkeys([*axes, *(name for name in usual if name not in other_uses), *self.by, *named]))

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


def _row_names(rows: Sequence[Row], groups: Sequence[str], labels: Sequence[str]) -> list[str]:
    """The first column, or else the first few, that tell apart the rows of each group. Rows are paired on these."""
    if len(grouped(rows, groups)) == len(rows):
        return []
    candidates = [*([name] for name in labels), *(list(labels[:count]) for count in range(2, len(labels) + 1))]
    return next((names for names in candidates if len(grouped(rows, [*groups, *names])) == len(rows)), [])
