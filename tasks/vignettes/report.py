"""`vignettes.report`: one table, figures and a page over the scores of several models."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from orchestrator import Context, Gathered, Params, Task, made_by
from tasks.analysis.rows import check_axes, coordinate_names, require_columns
from tasks.fields import Several, Where, about
from tasks.vignettes.build import Build
from tasks.vignettes.load import Load
from tasks.vignettes.score import Score
from tasks.vignettes.vignette import ITEM_COLUMNS, SUMMARY_COLUMNS, WORD_COLUMNS


class FigureChoice(Params):
    x: str
    """A factor or an axis; or `position`, for surprisal along the lists."""
    color: str | None = None
    """By default the condition."""
    panel: Several[str] = []
    """One panel for each value. What varies but is not shown is held at one value, which the caption names."""
    where: Where = {}
    """Show only these values."""
    title: str | None = None
    """By default it is made from `x`."""


class Published(Params):
    where: Where = {}
    """The rows of the summary that it belongs to."""
    value: float | dict[str, float]
    """The figure, or one for each condition."""


class Report(Task, name="vignettes.report", version=1, tables=["summary", "headline", "perplexities"]):
    """Compare scores across factors and models, in a table, figures and one HTML page."""

    scores: Annotated[Gathered, made_by("vignettes.score")]
    """A scoring step, or several as {label: $step}."""
    perplexities: Annotated[Gathered, made_by("lm.perplexity")] | None = None
    """Steps whose perplexities the page is to show, gathered like `scores`."""
    over: Several[str] = []
    """The gathered axes that are replicates, such as seed."""
    measure: Literal["repeat_surprisal", "repeat_loss_change"] = "repeat_surprisal"
    """The paper's measure, or that of its follow-up on training checkpoints."""
    figures: list[FigureChoice] | None = None
    """By default, surprisal along the lists and one figure for each factor that varies."""
    published: list[Published] = []
    """Figures from elsewhere, to show beside ours."""
    title: str = "Verbatim short-term memory"
    """The page's title."""
    note: str = ""
    """A paragraph for the top of the page, such as where the published figures come from."""

    @model_validator(mode="after")
    def _over_names_axes(self) -> Self:
        check_axes(self.over, self.scores, {*WORD_COLUMNS, *ITEM_COLUMNS, *SUMMARY_COLUMNS} - {"step", "epoch"})
        return self

    def check(self) -> None:
        if not (self.figures or self.published):
            return
        scores = [cell.params for cell in self.scores if isinstance(cell.params, Score)]
        columns = [name for name in coordinate_names(self.scores) if name not in self.over]
        columns += [f"{name}_axis" for name in columns] + ["step"] * any(each.checkpoint == "all" for each in scores)
        for score in {(each.vignettes.key, str(each.by)): each for each in scores}.values():
            if score.by is None and not isinstance(score.vignettes.params, Build | Load):
                return
            columns += score.factors()
        with about("figures"):
            for figure in self.figures or []:
                require_columns([figure.x], [*columns, "position"], "figures")
                require_columns([*figure.panel, *figure.where, *filter(None, [figure.color])], columns, "figures")
        with about("published"):
            require_columns([name for each in self.published for name in each.where], columns, "published")

    def run(self, context: Context) -> None:
        from tasks.vignettes.comparison import write_report

        write_report(self, context)
