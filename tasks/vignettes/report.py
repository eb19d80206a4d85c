"""`vignettes.report`: the report on recall, which compares models on the vignettes that all of them scored."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from orchestrator import Context, File, Gathered, Input, InputError, as_text, fingerprint, made_by, stack
from tasks.analysis.base import BaseReport, figure_text, shared_levels, stacked_names, with_caption
from tasks.analysis.charts import Chart, charts_of, selects
from tasks.analysis.declarations import FigureChoice, Measure
from tasks.analysis.page import Section
from tasks.analysis.rows import (
    Row,
    coordinate_names,
    describe,
    grouped,
    levels,
    require_levels,
    uniform,
    varying,
    without_missing,
)
from tasks.analysis.vignette import (
    ITEM_COLUMNS,
    MEASURES,
    SUMMARY_COLUMNS,
    SURPRISAL,
    TEXTS,
    WORD_COLUMNS,
    compare,
    write_out,
)
from tasks.fields import about
from tasks.vignettes.build import Build
from tasks.vignettes.load import Load
from tasks.vignettes.score import Score

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.analysis.comparison import Comparison

MOST_MODELS_ALONG_THE_LISTS = 4
_NAMES = {
    "length": "length of the intervening text",
    "filler": "kind of filler",
    "nouns": "noun pool",
    "label": "model",
}
_TERMS = {
    "repeat": "the second list is the first one again.",
    "permute": "the second list has the same nouns in another order.",
    "novel": "the second list has other nouns, so memory cannot help.",
    "set_size": "the number of nouns in a list.",
    "length": "roughly how many tokens stand between the two lists.",
    "filler": "the text between the lists: a story, intact, scrambled, or incongruent (on another subject).",
    "frame": "the wording that introduces each list.",
    "nouns": "the pool that the nouns come from. Arbitrary ones are unrelated; semantic ones share a category.",
    "step": "the training step after which the model was scored.",
}


class Report(
    BaseReport, name="vignettes.report", version=1, tables=["summary", "headline", "contrasts", "perplexities"]
):
    """Compare scores across factors and models, in a table, contrasts, figures and one HTML page."""

    scores: Annotated[Gathered, made_by("vignettes.score")]
    """A scoring step, or several as {label: $step}."""
    perplexities: Annotated[Gathered, made_by("lm.perplexity")] | None = None
    """Steps whose perplexities the page is to show, gathered like `scores`."""
    measure: Literal["repeat_surprisal", "repeat_loss_change"] = "repeat_surprisal"
    """The paper's measure, or that of its follow-up on training checkpoints."""
    figures: list[FigureChoice] | None = None
    """By default, one for each factor that varies, and with `x: position` the surprisal along the lists."""
    title: str = "Verbatim short-term memory"
    """The page's title."""

    taken = {*WORD_COLUMNS, *ITEM_COLUMNS, *SUMMARY_COLUMNS} - {"step", "epoch"}
    published_names = ("repeat", "permute", "novel", *MEASURES)
    along = ("position",)

    def cells(self) -> Gathered:
        return self.scores

    def known_columns(self) -> list[str] | None:
        scores = {(each.vignettes.key, str(each.by)): each for each in _scores(self.scores)}.values()
        if any(each.by is None and not isinstance(each.vignettes.params, Build | Load) for each in scores):
            return None
        steps = ["step"] * any(each.checkpoint == "all" for each in _scores(self.scores))
        axes = [*self.axes(), *(f"{name}_axis" for name in self.axes())]
        return [*axes, *steps, *(name for each in scores for name in each.factors()), self.measure]

    def known_levels(self) -> dict[str, list[Any]]:
        return shared_levels(self.layouts("items")) | super().known_levels()

    def check(self) -> None:
        super().check()
        known = shared_levels(self.layouts("items")) if self.figures else {}
        for figure in self.figures or []:
            with about("figures"):
                require_levels({name: each for name, each in figure.where.items() if name not in self.axes()}, known)

    def compare(self, context: Context) -> Comparison:
        items, dropped = _common_rows(self.scores, "items")
        context.log({"items_left_out": dropped})
        models, over = (stacked_names(names, items.column_names) for names in (self.axes(), self.over))
        if any(len(set(cell.table("summary").to_pydict().get("step", ()))) > 1 for cell in self.scores):
            models.append("step")
        factors = [name for cell in self.scores for name in _factors(cell) if name not in over]
        rows, notes = without_missing(items.to_pylist(), [*models, *over], factors)
        for warning in (*self._warnings(dropped), *notes):
            context.note(warning)
        return compare(rows, list(dict.fromkeys(models + factors)), MEASURES[self.measure], over)

    def _warnings(self, dropped: int) -> list[str]:
        return [
            f"These gave the same surprisal throughout, so their weights are identical: {names}."
            for names in _identical_weights(self.scores)
        ] + [f"{dropped} vignettes are left out for every model, since one lacks a noun or skipped them."] * bool(
            dropped
        )

    def opening(self, comparison: Comparison) -> list[Section]:
        scores = _scores(self.scores)
        models = list(dict.fromkeys(score.describe_model() for score in scores))
        text = (
            "Does a language model remember a list that it has just read? It read short texts (vignettes) with two "
            "lists of nouns, and we measured each noun's surprisal: how unexpected the model found it, in bits. "
            "A model that remembers the first list is less surprised by the second."
        )
        who = {
            "Models" if models[1:] else "Model": f"{len(models)}, named at the end."
            if models[4:]
            else "; ".join(models)
        }
        text = " ".join([text, *self._warnings(_common_rows(self.scores, "items")[1]), self.note, "One vignette:"])
        first = scores[0].vignettes.table("vignettes").slice(0, 1).to_pylist()[0]
        return [Section("What was compared", text, quote=write_out(first).text, terms=who)]

    def terms(self, comparison: Comparison) -> dict[str, str]:
        present = {*comparison.by, *(group.levels.get("condition") for group in comparison.groups)}
        return {name: text for name, text in _TERMS.items() if name in present} | {
            "n": "the vignettes behind a figure."
        }

    def headline(self, comparison: Comparison, summary: list[Row]) -> list[Row]:
        """The conditions side by side."""
        rows, varied = [], varying(summary, comparison.by)
        for group, members in grouped(summary, [name for name in varied if name != "condition"]):
            for row in members:
                name = self.measure if row.get("condition") is None else as_text(row["condition"])
                group[f"{name} " if name in (*varied, "n") else name] = figure_text(
                    row, self.measure, "", "{:.1f}".format
                )
            group["n"] = " / ".join(dict.fromkeys(str(row["n"]) for row in members))
            rows.append(group | ({"replicates": min(row["replicates"] for row in members)} if self.over else {}))
        return rows

    def usual_figures(self, comparison: Comparison, summary: list[Row]) -> list[FigureChoice]:
        varied = [name for name in varying(summary, comparison.by) if name != "condition"]
        panel = [
            name
            for name in varied[:1]
            if name in self.axes() and len(levels(summary, name)) <= MOST_MODELS_ALONG_THE_LISTS
        ]
        hidden = [name for name in varied if name not in panel]

        def centrality(row: Row) -> tuple[int, ...]:
            """A design varies one factor at a time around a centre, and the centre's values are the commonest."""
            agreeing = sum(row[name] is not None and other[name] == row[name] for name in hidden for other in summary)
            return agreeing, row.get("step") or 0, row.get("set_size") or 0

        centre = max((members[0] for _, members in grouped(summary, hidden)), key=centrality)
        where: Any = {name: [centre[name]] for name in hidden if centre[name] is not None}
        return [*super().usual_figures(comparison, summary), FigureChoice(x="position", panel=panel, where=where)]

    def charts(self, choice: FigureChoice, comparison: Comparison, table: list[Row]) -> list[Chart]:
        if choice.x != "position":
            what = comparison.measures[0].label.removesuffix(" (%)") if choice.table == "summary" else "Differences"
            title = choice.title or f"{what} by {_NAMES.get(choice.x, choice.x.replace('_', ' '))}"
            return super().charts(choice.model_copy(update={"title": title}), comparison, table)
        where = {name: each for name, each in choice.where.items() if name != "position"}
        wanted = [row for row in table if selects(row, where, self.axes())]
        by = [*comparison.by, "list", "position"]
        rows = compare(_words_of(self.scores, wanted, comparison.by), by, SURPRISAL, comparison.over).summary()
        rows = [row | {"list": ("first", "second")[row["list"] - 1]} for row in rows]
        layout = {"title": choice.title or "Surprisal along the lists", "panel": [*choice.panel, "list"]}
        caption = "Each point is the median surprisal of the noun at that position of a list, counted from 0."
        charts = charts_of(
            rows, by, self.axes(), choice.model_copy(update=layout), "surprisal", SURPRISAL.label, 0, caption
        )
        fixed = {name: where[name][0] for name in varying(table, where) if len(where[name]) == 1}
        return [with_caption(replace(chart, fixed=fixed | chart.fixed)) for chart in charts]

    def more_sections(self, comparison: Comparison, context: Context) -> list[Section]:
        sources = [
            dict.fromkeys(coordinate_names(self.scores))
            | where
            | {
                "scored with": score.describe_model(),
                "ablation": score.ablation.kind if score.ablation else None,
                "precision": score.precision,
                "start token": cell.table("summary")["start_token"][0].as_py(),
                "vignettes left out": cell.table("left_out").num_rows,
            }
            for cell, where, score in zip(self.scores, self.scores.coordinates(), _scores(self.scores), strict=True)
        ]
        text = "An ablation is damage done to a model before scoring. " * any(row["ablation"] for row in sources)
        models = Section("The models", f"{text}The start token is what each text begins with.", sources)
        return [*([self._perplexity(self.perplexities, context)] if self.perplexities else []), models]

    def _perplexity(self, cells: Gathered, context: Context) -> Section:
        from tasks.analysis.comparison import Comparison

        rows, names = cells.table("summary").to_pylist(), coordinate_names(cells)
        over = [name for name in self.over if name in names]
        by = [name for name in rows[0] if name in (*names, "step") and name not in over]
        measures = [Measure(name, name, log=True) for name in ("perplexity", "word_perplexity")]
        summary = Comparison(rows, by, measures, [], "", over).summary()
        context.save("perplexities", uniform(summary) if over else rows)
        shown = [
            {name: row[name] for name in by}
            | {
                label: figure_text(row, each.column, f"{each.column}_")
                for label, each in zip(("per token", "per word"), measures, strict=True)
            }
            for row in summary
        ]
        text = (
            "How many choices the model is, in effect, unsure between on held-out text; lower is better. Per token it "
            "compares only between models with one tokenizer; per word it compares more widely."
        )
        if any(levels(summary, "interval")):
            text += f" Figures are geometric means, with 95% intervals over {' and '.join(over)}."
        return Section("Perplexity", text, shown)


def _scores(cells: Gathered) -> list[Score]:
    return [cell.params for cell in cells if isinstance(cell.params, Score)]


def _factors(cell: Input) -> list[str]:
    return Score.grouping(cell, "summary")[0]


@lru_cache(maxsize=2)
def _common_rows(cells: Gathered, name: str) -> tuple[pa.Table, int]:
    """That table of all cells, less the vignettes that some model has no score for; and the number of those.

    A model that was given a combination of factors lacks an item if it left it out, or if its `where` skipped it.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    texts, firsts, lacking, asked, parts = {}, {}, set(), set(), []
    for cell, score in zip(cells, _scores(cells), strict=True):
        vignettes, scored = score.vignettes.table("vignettes").to_pylist(), set(cell.table("items")["item"].to_pylist())
        texts[cell.key] = {row["item"]: tuple(row[name] for name in TEXTS) for row in vignettes}
        sets = grouped(vignettes, ["nouns", "noun_set" if "noun_set" in vignettes[0] else "item"])
        firsts[cell.key] = {row["item"]: rows[0]["first"].partition(",")[0] for _, rows in sets for row in rows}
        given = scored | set(cell.table("left_out")["item"].to_pylist())
        asked |= {texts[cell.key][item] for item in given}
        for _, group in grouped(vignettes, _factors(cell)):
            if any(row["item"] in given for row in group):
                lacking |= {texts[cell.key][row["item"]] for row in group if row["item"] not in scored}
    for cell, coordinates in zip(cells, cells.coordinates(), strict=True):
        table = cell.table(name)
        table = table.append_column("$noun", [list(map(firsts[cell.key].get, table["item"].to_pylist()))])
        out = pa.array([item for item, text in texts[cell.key].items() if text in lacking], table["item"].type)
        parts.append((coordinates, table.filter(pc.invert(pc.is_in(table["item"], out)))))
    if not (table := stack(parts)).num_rows:
        raise InputError("no vignette was scored by all of the models; choose nouns that they all know.")
    return table, len(lacking & asked)


def _words_of(cells: Gathered, groups: list[Row], by: list[str]) -> list[Row]:
    import pyarrow as pa
    import pyarrow.compute as pc

    words = _common_rows(cells, "words")[0]
    for name in (name for name in by if not pa.types.is_null(words[name].type)):
        words = words.filter(pc.is_in(words[name], pa.array(levels(groups, name), words[name].type)))
    wanted = {tuple(row[name] for name in by) for row in groups}
    return [word for word in words.to_pylist() if tuple(word[name] for name in by) in wanted]


def _identical_weights(cells: Gathered) -> list[str]:
    """Groups of cells that name different models and yet agree on every item, as a hub's mislabelled revisions do."""
    import numpy as np

    groups: dict[str, list[tuple[Any, dict[str, str]]]] = {}
    for cell, where, score in zip(cells, cells.coordinates(), _scores(cells), strict=True):
        items = cell.table("items")
        bits = np.array([items[name].to_pylist() for name in ("first_surprisal", "second_surprisal")], dtype=float)
        alike = groups.setdefault(fingerprint([score.vignettes, score.where, score.ablation, bits.shape]), [])
        if not (found := [names for other, names in alike if np.allclose(bits, other, 0, 1e-3, equal_nan=True)]):
            alike.append((bits, {}))
            found = [alike[-1][1]]
        model = [score.model.path if isinstance(score.model, File) else score.model, score.revision, score.checkpoint]
        if not (score.ablation and score.ablation.kind == "random-weights") and np.isfinite(bits).any():
            found[0].setdefault(fingerprint(model), describe(where))
    return ["; ".join(names.values()) for alike in groups.values() for _, names in alike if len(names) > 1]
