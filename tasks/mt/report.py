"""`mt.report`: the report on translation, with tests against a baseline, curves, and what the memory holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import NonNegativeInt, model_validator

from orchestrator import Context, Gathered, Input, InputError, as_text, fingerprint, made_by, suggest
from tasks.analysis.base import BaseReport, figure_text, p_text
from tasks.analysis.charts import Chart
from tasks.analysis.declarations import FigureChoice, Measure
from tasks.analysis.page import Section
from tasks.analysis.rows import Row, describe, grouped, levels, require_levels, uniform, varying
from tasks.fields import Level, Several, about
from tasks.mt.evaluate import Evaluate
from tasks.mt.metrics import LABELS, CorpusMetric

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.analysis.comparison import Comparison

EXAMPLE_WORDS = range(5, 13)
_METRICS = {
    "bleu": "the share of a translation's word sequences that its reference has too, less for one that is too short. "
    "From 0 to 100; higher is better, as for all scores here.",
    "chrf": "the overlap of character sequences with the reference, from 0 to 100.",
    "bleu_subword": "BLEU over the model's own word pieces, as in the paper. It runs higher than BLEU.",
    "meteor": "the overlap of words with the reference, counting stems and synonyms, from 0 to 100.",
}
_MEMORY_USE = {
    "memory_fill": "the share of the slots that are used.",
    "memory_place": "the share of a translation that comes before a write.",
    "memory_distinct": "the number of different tokens in a memory.",
    "memory_holds_output": "the share of memories that hold a word of their own translation.",
}
_CONTENTS = {"nucleus": "sampled", "different": "the likeliest new", "constant": "constant", "random": "random"}
_ABLATIONS = {"hidden": "its memory hidden", "swapped": "another sentence's memory", "off": "nothing written"}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One snapshot of one gathered cell."""

    cell: Input
    params: Evaluate
    where: Row
    summary: Row

    def table(self, name: str) -> pa.Table:
        table = self.cell.table(name)
        return (
            table.filter([step == self.summary["step"] for step in table["step"].to_pylist()])
            if "step" in self.summary
            else table
        )

    @cached_property
    def sentences(self) -> str:
        """Evaluations can be paired only if these are equal."""
        return fingerprint(self.table("translations").select(["source", "reference"]).to_pydict())

    def describe(self) -> str:
        model, memory = self.params.training.model, self.params.training.memory
        text = f"a transformer of depth {model.layers} and width {model.width}"
        if not memory.size:
            return f"{text}, without memory."
        when = (
            "before it begins"
            if memory.layout == "leading"
            else "at fixed places"
            if memory.schedule
            else "where it chooses"
        )
        text += f" that writes up to {memory.size} {_CONTENTS[memory.content]} tokens to memory, {when}"
        return text + (f"; tested with {_ABLATIONS[self.params.ablation]}." if self.params.ablation else ".")


class Report(BaseReport, name="mt.report", version=1, tables=["summary", "headline", "differences", "contrasts"]):
    """Compare translation models, in tables, contrasts, figures and one HTML page."""

    evaluations: Annotated[Gathered, made_by("mt.evaluate")]
    """An evaluating step, or several as {label: $step}."""
    baseline: dict[str, Level] = {}
    """The axis values of the baseline, as in {row: baseline}. Other cells are paired with it on the other axes."""
    columns: Several[str] = []
    """The axes that go across the page's score tables. The others go down."""
    examples: NonNegativeInt = 2
    """Sentences to show with every model's translation and memory."""
    figures: list[FigureChoice] | None = None
    """Figures of the scores, beside those of the losses and the memory. By default there are none."""
    title: str = "Translation with working memory"
    """The page's title."""

    taken = (*LABELS, "metric", "difference", "p_value", "sentences", "evaluation", "writes")
    published_names = LABELS

    def cells(self) -> Gathered:
        return self.evaluations

    def known_columns(self) -> list[str]:
        metrics = {name for cell in self.evaluations for name in getattr(cell.params, "metrics", ())}
        return [*self.axes(), "step", *(name for name in LABELS if name in metrics)]

    def check(self) -> None:
        super().check()
        with about("baseline"):
            require_levels({axis: [level] for axis, level in self.baseline.items()}, self.known_levels(), "baseline")

    def columns_of(self, comparison: Comparison) -> list[str]:
        return self.known_columns()

    @model_validator(mode="after")
    def _baseline_names_axes(self) -> Self:
        names = [*self.axes(), "step"]
        for field, axes in {"baseline": self.baseline, "columns": self.columns}.items():
            if axis := next((axis for axis in axes if axis not in names), None):
                raise InputError(
                    f"'{axis}' is not a gathered axis, or is a replicate; {suggest(axis, names)}", field=field
                )
        for name in (name for each in self.published if isinstance(each.value, dict) for name in each.value):
            if name not in LABELS:
                raise InputError(f"'{name}' is not a metric; {suggest(name, LABELS)}", field="published")
        return self

    def _evaluations(self, group: Row | None = None) -> list[Evaluation]:
        found = _evaluations(self.evaluations)
        return [each for each in found if all(each.where.get(name) == level for name, level in (group or {}).items())]

    def compare(self, context: Context) -> Comparison:
        from tasks.analysis.comparison import Comparison

        evaluations = self._evaluations()
        rows = [
            each.where | counts | {"$sentence": (each.sentences, number)}
            for each in evaluations
            for number, counts in enumerate(each.table("statistics").to_pylist())
        ]
        by = [*self.axes(), *["step"] * any("step" in each.summary for each in evaluations)]
        measures = [
            Measure(name, label, CorpusMetric(name).score, (0, 100), definition=_METRICS[name])
            for name, label in LABELS.items()
            if any(name in each.summary for each in evaluations)
        ]
        return Comparison(rows, list(dict.fromkeys(by)), measures, ["$sentence"], "sentences", self.over, prefixed=True)

    def summary(self, comparison: Comparison) -> list[Row]:
        rows = super().summary(comparison)
        for row, group in zip(rows, comparison.groups, strict=True):
            summaries = [each.summary for each in self._evaluations(group.levels)]
            for name in (*(each.column for each in comparison.measures), *_MEMORY_USE):
                values = sorted(value for each in summaries if (value := each.get(name)) is not None)
                if name in LABELS:
                    row[f"{name}_sd"] = stdev(values) if len(values) > 1 else None
                else:
                    row[name] = fmean(values) if values else None
            row |= {"replicates": len(summaries), "sentences": row.pop("n")}
        return rows

    def _differences(self, comparison: Comparison) -> tuple[list[Row], list[Row]]:
        """The tests against the baseline, and the groups that have none with their sentences."""
        differences, unpaired = [], []
        for group, candidates in comparison.pairs({}, self.baseline) if self.baseline else ():
            sentences = {each.sentences for each in self._evaluations(group.levels)}
            found = [
                other
                for other in candidates
                if sentences & {each.sentences for each in self._evaluations(other.levels)}
            ]
            if unclear := varying([other.levels for other in found], comparison.by):
                raise InputError(
                    f"the baseline has several values of {unclear[0]}; "
                    "name one under `baseline`, or add the axis to `over`."
                )
            unpaired += [group.levels] * (not found)
            for measure in comparison.measures if found else ():
                if test := comparison.difference(group, found[0], measure):
                    numbers = {name: test[name] for name in ("difference", "low", "high")} | {"p_value": test["p"]}
                    more = {"replicates": max(group.replicates, found[0].replicates), "interval": test["interval"]}
                    differences.append(group.levels | {"metric": measure.column} | numbers | more)
        return differences, unpaired

    def headline(self, comparison: Comparison, summary: list[Row]) -> list[Row]:
        rows, first = super().headline(comparison, summary), comparison.measures[0].column
        differences, unpaired = self._differences(comparison)
        for row, group, full in zip(rows, comparison.groups, summary, strict=True):
            tests = [each for each in differences if each["metric"] == first and group.levels.items() <= each.items()]
            if self.baseline:
                alone = "no baseline" if group.levels in unpaired else None
                row[f"{first} less baseline"] = _difference_text(tests[0]) if tests else alone
            row |= {"replicates": row.pop("replicates"), "sentences": full["sentences"]}
        return rows

    def opening(self, comparison: Comparison) -> list[Section]:
        evaluations, groups = self._evaluations(), [group.levels for group in comparison.groups]
        trainings = [each.params.training for each in evaluations]
        untrained = any(
            each.earlier and each.epochs == each.earlier.epochs and each.memory != each.earlier.memory
            for each in trainings
        )
        toy = any(getattr(each.params.corpus.params, "source", None) == "generated" for each in evaluations)
        parts = [
            "These models translate sentences, and are scored against reference translations of the "
            f"{' and '.join(dict.fromkeys(each.params.split for each in evaluations))} split.",
            "A decoder with working memory can put a token into its memory in place of the next word. It can read that "
            "token later, and it is no part of the translation." * any(each.memory.size for each in trainings),
            *dict.fromkeys(filter(None, map(_coverage, evaluations))),
            "The pairs are toy data, generated by rule." * toy,
            "Some models had no epoch of training with the memory that they are tested with." * untrained,
            self.note,
            "One pair:",
        ]
        rows = [group | {"$model": self._evaluations(group)[0].describe()} for group in groups]
        naming = [name for name in varying(rows, comparison.by) if _tells(rows, name, comparison.by)]
        terms = {describe(where) or "The model": members[0]["$model"] for where, members in grouped(rows, naming)}
        pair = evaluations[0].table("translations").slice(0, 1).to_pylist()[0]
        quote = f"“{pair['source']}” → “{pair['reference']}”"
        return [Section("What was compared", " ".join(filter(None, parts)), quote=quote, terms=terms)]

    def terms(self, comparison: Comparison) -> dict[str, str]:
        test = (
            "the difference on the same sentences, its interval, and p, the chance of one as large if there were none."
        )
        return {"less baseline": f"against {describe(self.baseline)}, {test}"} if self.baseline else {}

    def usual_figures(self, comparison: Comparison, summary: list[Row]) -> list[FigureChoice]:
        return []

    def more_sections(self, comparison: Comparison, context: Context) -> list[Section]:
        summary, (differences, unpaired), sections = self.summary(comparison), self._differences(comparison), []
        shown = varying(summary, comparison.by)
        across = [axis for axis in self.columns if axis in shown]

        def pivot(rows: list[Row], name: str, text: Callable[[Row], str | None]) -> list[Row]:
            return [
                group | {describe({axis: row[axis] for axis in across}) or name: text(row) for row in members}
                for group, members in grouped(rows, [axis for axis in shown if axis not in across])
            ]

        for each in comparison.measures if across else ():
            text = partial(figure_text, column=each.column, prefix=f"{each.column}_")
            sections.append(Section(each.label, "The same figures, side by side.", pivot(summary, each.column, text)))
        if differences:
            context.save("differences", uniform(differences))
            kinds = " or ".join(filter(None, levels(differences, "interval")))
            rows = [
                row
                for metric, part in grouped(differences, ["metric"])
                for row in (
                    {"metric": LABELS[metric["metric"]]} | line for line in pivot(part, "difference", _difference_text)
                )
            ]
            caption = f"With 95% intervals {kinds}. Each p is for its own test, without a correction for the others."
            sections.append(Section("Differences from the baseline", caption, rows))
        if unpaired:
            caption = f"No cell with {describe(self.baseline)} has the same sentences and other axis values as these."
            sections.append(Section("Not tested", caption, unpaired))
        if used := [row for row in summary if row["memory_fill"] is not None]:
            short = {name: name.removeprefix("memory_").replace("_", " ") for name in _MEMORY_USE}
            rows = [{axis: row[axis] for axis in shown} | {short[name]: row[name] for name in short} for row in used]
            sections.append(
                Section("What the memory holds", "", rows, terms={short[name]: _MEMORY_USE[name] for name in short})
            )
        evaluations = self._evaluations()
        signatures = {
            each.label: "; ".join(
                dict.fromkeys(filter(None, (one.summary.get(f"{each.column}_signature") for one in evaluations)))
            )
            for each in comparison.measures
        }
        how = Section(
            "How the scores were computed", "Each metric's settings, in sacreBLEU's notation.", terms=signatures
        )
        return [
            *sections,
            *map(Section.of, _curves(evaluations, comparison.by)),
            *self._examples(comparison, shown),
            how,
        ]

    def _examples(self, comparison: Comparison, shown: list[str]) -> list[Section]:
        """The first sentences of middling length, from each group's first replicate."""
        firsts, sections = [self._evaluations(group.levels)[0] for group in comparison.groups], []
        for sentences in dict.fromkeys(each.sentences for each in firsts):
            members = [each for each in firsts if each.sentences == sentences]
            tables, named = (
                [each.table("translations").to_pylist() for each in members],
                varying([each.where for each in members], shown),
            )
            order = sorted(
                range(len(tables[0])), key=lambda at: len(tables[0][at]["reference"].split()) not in EXAMPLE_WORDS
            )
            for index in order[: self.examples]:
                rows = [
                    {axis: each.where.get(axis) for axis in named}
                    | {"translation, with [memory]": table[index]["annotated"]}
                    for each, table in zip(members, tables, strict=True)
                ]
                text = "“{source}” has the reference “{reference}”".format(**tables[0][index])
                sections.append(Section("Example", text, rows))
        return sections


@lru_cache(maxsize=1)
def _evaluations(cells: Gathered) -> list[Evaluation]:
    return [
        Evaluation(cell, cell.params, where | {name: summary[name] for name in summary.keys() & {"step"}}, summary)
        for cell, where in zip(cells, cells.coordinates(), strict=True)
        for summary in cell.table("summary").to_pylist()
        if isinstance(cell.params, Evaluate)
    ]


def _tells(rows: list[Row], name: str, axes: list[str]) -> bool:
    """Whether an axis by itself changes which model a row has."""
    others = [axis for axis in axes if axis != name]
    return any(len(levels(members, "$model")) > 1 for _, members in grouped(rows, others)) or name == "label"


def _difference_text(row: Row) -> str:
    p = p_text(row["p_value"])
    return f"{figure_text(row, 'difference', '', '{:+.2f}'.format)}" + (f", p {'= ' * (p[0] != '<')}{p}" if p else "")


def _coverage(evaluation: Evaluation) -> str:
    splits = evaluation.params.corpus.table("summary").to_pylist()
    row = next(each for each in splits if each["split"] == evaluation.params.split)
    scored, total = int(evaluation.summary["sentences"]), int(row["pairs"] + row["too_long"] + row["empty_side"])
    return f"They cover {scored:,} of {total:,} pairs; the rest were too long or had an empty side." * (total > scored)


def _curves(evaluations: list[Evaluation], axes: list[str]) -> Iterator[Chart]:
    """Of each training: its losses, and how its memory fills. One panel for each corpus."""
    last = {each.params.model.key: each for each in evaluations if not each.params.ablation}
    rows: list[Row] = [
        each.where | {"$run": each, "$corpus": each.params.corpus.key} for each in last.values() or evaluations
    ]
    axes = varying(rows, [axis for axis in axes if axis != "step"])
    panels = [
        axis for axis in axes if all(len(levels(members, axis)) == 1 for _, members in grouped(rows, ["$corpus"]))
    ]
    color = "trained as" if axes != panels else None
    settings = [each for row in rows for each in row["$run"].params.training.lineage()]
    x = "step" if any(each.validate_every or each.max_steps is not None for each in settings) else "epoch"
    losses, writes = [], []
    places = [row["$run"].table("translations")["memory_after"].to_pylist() for row in rows]
    longest = min(max((before for each in places for sentence in each for before in sentence), default=0), 60)
    for row, sentences in zip(rows, places, strict=True):
        name = ", ".join(as_text(row[axis]) for axis in axes if axis not in panels and row.get(axis) is not None)
        where = {axis: row.get(axis) for axis in panels} | {"trained as": name or "model"}
        losses += [where | point for point in row["$run"].params.model.table("history").to_pylist()]
        counts = Counter(before for sentence in sentences for before in sentence)
        if counts:  # Counted up, since shares of short sentences would fall into bins unevenly.
            totals = accumulate(counts[before] for before in range(longest + 2))
            writes += [where | {"tokens translated": at, "writes": n / len(sentences)} for at, n in enumerate(totals)]
    loss = "Loss is how unexpected a reference token is to the model; lower is better."
    for points, along, value, title, label, caption in [
        (losses, x, "train_loss", "Training loss", "Nats per reference token", loss),
        (losses, x, "valid_loss", "Validation loss", "Nats per reference token", "The same on held-out pairs."),
        (
            writes,
            "tokens translated",
            "writes",
            "Where memory is written",
            "Tokens in memory",
            "The mean over sentences.",
        ),
    ]:
        drawn = []
        for where, members in grouped(
            (row for row in points if row.get(value) is not None), [*panels, "trained as", along]
        ):
            values = sorted(row[value] for row in members)
            drawn.append(
                where | {value: fmean(values)} | ({"low": values[0], "high": values[-1]} if values[1:] else {})
            )
        caption += " Points are means over replicates, and vertical lines span them." * any(
            "low" in row for row in drawn
        )
        if drawn:
            yield Chart(FigureChoice(x=along, color=color, panel=panels, title=title), drawn, value, label, caption)
