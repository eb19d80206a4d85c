"""Writes a report as one HTML file that needs nothing else, and its figures beside it."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tasks.analysis.charts import Chart
from tasks.analysis.rows import Row, describe

PIXELS_AN_INCH = 105


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    rows: Sequence[Row] = ()
    """A table."""
    chart: Chart | None = None
    terms: Mapping[str, str] = field(default_factory=dict)
    """Definitions, which stand before the table."""
    quote: str = ""
    shaded: Sequence[Sequence[tuple[str, float | None]]] = ()
    """Texts as words, each with a number of bits to shade it by."""

    @classmethod
    def of(cls, chart: Chart) -> "Section":
        fixed = f"At {describe(chart.fixed)}. " if chart.fixed else ""
        return cls(chart.title, f"{fixed}{chart.caption}", chart=chart if chart.rows else None)


def number(value: float) -> str:
    if abs(value) >= 1e7 or 0 < abs(value) < 0.1:
        return f"{value:.2g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}"


def _cell(value: Any) -> str:
    return number(value) if isinstance(value, float) else "" if value is None else str(value)


def write_page(
    path: Path, title: str, sections: Sequence[Section], provenance: Mapping[str, Any] | None = None
) -> None:
    """The charts also go into a folder `figures` beside it. `provenance` is the context's."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from tasks.analysis.figures import Figures, numbers_of

    figures = Figures([section.chart for section in sections if section.chart], path.parent)

    def drawn(chart: Chart) -> dict[str, Any]:
        table, images = figures.save(chart)
        encoded = [(base64.b64encode(png).decode(), round(inches * PIXELS_AN_INCH)) for png, inches in images]
        return {"name": table.stem, "images": encoded, "rows": numbers_of(chart)}

    templates = Environment(
        loader=PackageLoader("tasks.analysis", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"cell": _cell, "drawn": drawn}
    templates.filters["columns"] = lambda rows: {
        name: all(isinstance(row.get(name), int | float | None) for row in rows)
        for name in dict.fromkeys(name for row in rows for name in row)
        if any(row.get(name) is not None for row in rows)
    }
    path.write_text(
        templates.get_template("page.html").render(title=title, sections=sections, made=provenance),
        "utf-8",
        "backslashreplace",
    )
