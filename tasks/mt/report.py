"""`mt.report`: the paper's tables over several evaluations, with tests, curves, and what the memory holds."""

from typing import Annotated, Self

from pydantic import NonNegativeInt, model_validator

from orchestrator import Context, Gathered, InputError, Params, Task, made_by, suggest
from tasks.analysis.rows import check_axes, coordinate_names
from tasks.fields import Level, Several, Where
from tasks.mt.metrics import LABELS, Metric

OWN_COLUMNS = (
    *LABELS,
    "metric",
    "difference",
    "low",
    "high",
    "p_value",
    "replicates",
    "sentences",
    "evaluation",
    "writes",
)


class Published(Params):
    where: Where = {}
    """The rows of the summary that it belongs to."""
    value: dict[Metric, float]
    """The figure for each metric."""


class Report(Task, name="mt.report", version=1, tables=["summary", "headline", "differences"]):
    """Compare translation models, in tables, figures and one HTML page."""

    evaluations: Annotated[Gathered, made_by("mt.evaluate")]
    """An evaluating step, or several as {label: $step}."""
    over: Several[str] = []
    """The gathered axes that are replicates, such as seed."""
    baseline: dict[str, Level] = {}
    """The axis values of the baseline, as in {row: baseline}. Other cells are paired with it on the other axes."""
    columns: Several[str] = []
    """The axes that go across the page's score tables. The others go down."""
    published: list[Published] = []
    """Figures from elsewhere, to show beside ours."""
    examples: NonNegativeInt = 2
    """Sentences to show with every model's translation and memory."""
    title: str = "Translation with working memory"
    """The page's title."""
    note: str = ""
    """A paragraph for the top of the page, such as where the published figures come from."""

    @model_validator(mode="after")
    def _names_axes(self) -> Self:
        check_axes(self.over, self.evaluations, OWN_COLUMNS)
        names = [name for name in (*coordinate_names(self.evaluations), "step") if name not in self.over]
        used = {
            "baseline": list(self.baseline),
            "columns": self.columns,
            "published": [name for each in self.published for name in each.where],
        }
        for field, axes in used.items():
            for axis in axes:
                if axis not in names:
                    raise InputError(
                        f"'{axis}' is not a gathered axis, or is a replicate; {suggest(axis, names)}", field=field
                    )
        return self

    def run(self, context: Context) -> None:
        from tasks.mt.comparison import write_report

        write_report(self, context)
