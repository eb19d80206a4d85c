"""What a report is told: its measures, contrasts, figures and published values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from orchestrator import InputError, Params
from tasks.fields import AtLeastOne, Level, Several, Where

Inches = Annotated[float, Field(ge=1, le=40)]
Range = Annotated[list[float], Field(min_length=2, max_length=2)]


@dataclass(frozen=True)
class Measure:
    """A column, and how its rows become one figure."""

    column: str
    label: str
    statistic: str | Callable[[Any], float] = "mean"
    """mean, median, trimmed_mean; or for a column of counts, a function of their sum."""
    limits: tuple[float, float] = (-math.inf, math.inf)
    """The values that it can take. An interval ends there."""
    reference: float | None = None
    """A value that figures mark with a line."""
    definition: str = ""
    log: bool = False
    """All is computed on logarithms, so a mean is geometric."""
    is_share: bool = False
    """Each row has one of the two `limits`, as for right and wrong."""


@dataclass(frozen=True)
class Layout:
    """What a task's method `layout(table)` knows of that table before the job has run.

    Its method `grouping(result, table)` gives the columns that are not to be pooled, and those that name clusters.
    """

    columns: Sequence[str] | None = None
    levels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    measures: Sequence[Measure] = ()


class Contrast(Params):
    of: str
    """A column or an axis."""
    levels: Annotated[list[Level], Field(min_length=2, max_length=2)]
    """[b, a] is b minus a, within each combination of whatever else the report groups by."""
    where: Where = {}
    """Only within these values."""


class Published(Params):
    where: Where = {}
    """The rows of the summary that it belongs to."""
    value: float | dict[str, float]
    """The figure; or one for each value, metric or condition."""


class FigureChoice(Params):
    x: str
    """A column or an axis."""
    y: str | None = None
    """The value to draw, by default the first. For a heat map, the column or axis that goes down."""
    kind: Literal["auto", "line", "point", "bar", "heatmap"] = "auto"
    """By default lines where `x` is numeric, else points; and a heat map where `y` is a column or axis."""
    value: str | None = None
    """The value that a heat map shows, by default the first."""
    table: Literal["summary", "contrasts"] = "summary"
    """With `contrasts`, it draws the differences."""
    color: str | None = None
    """By default the condition, or else the first other thing that varies."""
    panel: Several[str] = []
    """One panel for each value. Whatever else varies gets panels too."""
    where: Where = {}
    """Show only these values."""
    title: str | None = None
    """By default it is made from `x`."""
    width: Inches | None = None
    """In inches. One column of a paper is about 3.3."""
    height: Inches | None = None
    x_range: Range | None = None
    y_range: Range | None = None
    """For a heat map, the range of its colours."""
    x_label: str | None = None
    y_label: str | None = None
    names: dict[str, str] = {}
    """What to call levels and columns in the figure, as in {openai-community/gpt2: GPT-2}."""
    format: AtLeastOne[Literal["png", "pdf", "svg"]] = ["png", "pdf"]

    @model_validator(mode="after")
    def _heat_map_has_two_sides(self) -> Self:
        if self.kind == "heatmap" and not self.y:
            raise InputError("a heat map needs the column or axis that goes down; add it.", field="y")
        return self
