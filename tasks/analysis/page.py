"""Writes a report as one HTML file that needs nothing else."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tasks.analysis.figures import Drawn
from tasks.analysis.rows import Row


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    rows: Sequence[Row] = ()
    figure: Drawn | None = None

    @classmethod
    def of(cls, figure: Drawn) -> "Section":
        return cls(figure.chart.title, figure.chart.caption, figure.chart.rows, figure)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 0.1 or value == 0 else f"{value:.2g}"
    return "" if value is None else str(value)


def write_page(path: Path, title: str, introduction: str, sections: Sequence[Section]) -> None:
    templates = Environment(
        loader=PackageLoader("tasks.analysis", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["cell"] = _cell
    templates.filters["embedded"] = lambda png: base64.b64encode(png.read_bytes()).decode()
    templates.filters["columns"] = lambda rows: {
        name: all(isinstance(row.get(name), int | float | None) for row in rows)
        for name in dict.fromkeys(name for row in rows for name in row)
        if any(row.get(name) is not None for row in rows)
    }
    page = templates.get_template("page.html").render(title=title, introduction=introduction, sections=sections)
    path.write_text(page, encoding="utf-8")
