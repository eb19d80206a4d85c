"""`heads.ablate`: recall without each head, or each layer's heads, in turn."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal
from weakref import WeakKeyDictionary

from orchestrator import Context, Input, InputError, with_table
from tasks.analysis.charts import charts_of
from tasks.analysis.declarations import FigureChoice
from tasks.analysis.page import Section, write_page
from tasks.analysis.rows import Row, grouped, uniform, varying
from tasks.analysis.vignette import TEXTS, factors_of
from tasks.heads.base import HeadsTask, mean_rows, needing_heads, sample_of

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import Tensor

    from tasks.loading.language_model import LanguageModel

PART_VIGNETTES = 8
_MEASURES = ("repeat_surprisal", "change", "first_surprisal")
_means: WeakKeyDictionary[Any, tuple[Any, Tensor]] = WeakKeyDictionary()
"""By scorer: the latest means that were computed for it, and over what."""


class Ablate(HeadsTask, name="heads.ablate", version=1, tables=["heads", "items", "headline", "means", "lists"]):
    """Measure repeat surprisal with each attention head, or each layer's heads, taken out."""

    vignettes: Annotated[Input, with_table("vignettes")]
    """The step that built or loaded them."""
    each: Literal["head", "layer"] = "head"
    replace: Literal["mean", "zero"] = "mean"
    """What it puts out instead. Zero also moves the later layers' inputs off their usual range."""

    def rankings(self) -> list[str]:
        return list(_MEASURES) if self.each == "head" else []

    @staticmethod
    def grouping(result: Input, table: str) -> tuple[list[str], list[str]]:
        factors = [name for name in result.table("heads").column_names if name not in (*_MEASURES, "n", "epoch")]
        return factors, ["nouns", "noun_set"] * ("noun_set" in result.table(table).column_names)

    def parts(self) -> list[Any]:
        """In the order of their texts, so that those which begin alike go together."""
        rows = self.rows()
        table = self.vignettes.table("vignettes").select(TEXTS).take(rows).append_column("row", [rows])
        if self.ablation:
            self.ablation.require_other_nouns(table["first"].to_pylist())
        ordered = table.sort_by([(name, "ascending") for name in TEXTS])["row"].to_pylist()
        starts = range(0, len(rows), PART_VIGNETTES)
        return [
            {"rows": ordered[at : at + PART_VIGNETTES], "sample": sample_of(rows), "first": not at} for at in starts
        ]

    def measure(self, model: LanguageModel, part: Any) -> Mapping[str, Any]:
        over = (self.vignettes.key, part["sample"])
        if _means.get(model.scorer, [None])[0] != over:
            with needing_heads():
                _means[model.scorer] = over, self.means(model, part["sample"])
        means = _means[model.scorer][1]
        return {"items": self.sweep(model, part["rows"], means)} | (
            {"means": mean_rows(means)} if part["first"] else {}
        )

    def sweep(self, model: LanguageModel, rows: list[int], means: Tensor) -> pa.Table:
        import numpy as np
        import pyarrow as pa

        from models.ablation import silenced_heads
        from models.scoring.prefix_tree import Query

        count = model.network.config.get_text_config().num_attention_heads
        targets = [
            (layer, head) for layer in range(len(means)) for head in (range(count) if self.each == "head" else [None])
        ]
        changes = [
            (
                layer,
                partial(
                    silenced_heads,
                    model.network,
                    {layer: None if head is None else [head]},
                    means if self.replace == "mean" else None,
                ),
            )
            for layer, head in targets
        ]
        texts = list(self.texts(rows, model.vocabulary))
        lists = [
            [
                [
                    span
                    for (own, position, _), span in zip(written.nouns, text.spans, strict=False)
                    if own == number and position
                ]
                for number in (1, 2)
            ]
            for written, text in texts
        ]
        if not all(first and second for first, second in lists):
            raise InputError("a list of one noun has no repeat surprisal; leave those vignettes out with `where`.")
        queries = [
            Query(text.tokens, sorted({at for spans in both for span in spans for at in span}))
            for (_, text), both in zip(texts, lists, strict=True)
        ]
        scorer: Any = model.scorer
        first, second = np.array(  # (vignettes, 1 + targets) each
            [
                [np.mean([bits[np.searchsorted(query.wanted, span)].sum(0) for span in spans], 0) for spans in both]
                for query, both, bits in zip(queries, lists, scorer.sweep(queries, changes), strict=True)
            ]
        ).swapaxes(0, 1)
        repeat, (layers, heads) = 100 * second / first, zip(*targets * len(rows), strict=True)
        figures = [repeat[:, 1:], repeat[:, 1:] - repeat[:, :1], first[:, 1:]]
        names = {"row": np.repeat(rows, len(targets)), "layer": pa.array(layers), "head": pa.array(heads, pa.int64())}
        return pa.table(names | {name: each.flatten() for name, each in zip(_MEASURES, figures, strict=True)})

    def save(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        import numpy as np
        import pyarrow as pa

        own, marks = self.vignettes.table("vignettes").drop_columns(TEXTS), list(self.snapshots()[0].columns)
        items = tables["items"].sort_by([(name, "ascending") for name in (*marks, "row", "layer", "head")])
        used = own.take(items["row"].unique()).to_pylist()
        factors = [name for name in factors_of(used) if name == "condition" or varying(used, [name])]
        parts = [items.drop_columns("row"), own.take(items["row"])]
        context.save("items", items := pa.table({name: part[name] for part in parts for name in part.column_names}))
        context.save("means", tables["means"])
        self.save_lists(context)
        by, heads = [*marks, "layer", "head", *factors], list[Row]()
        groups = items.group_by(by, use_threads=False).aggregate([(name, "list") for name in _MEASURES])
        for group in (row for batch in groups.to_batches(16) for row in batch.to_pylist()):
            repeat, change, first = (np.array(group[f"{name}_list"]) for name in _MEASURES)
            figures = (np.median(repeat), np.median(repeat) - np.median(repeat - change), first.mean())
            heads.append(
                {name: group[name] for name in by}
                | dict(zip(_MEASURES, map(float, figures), strict=True))
                | {"n": len(repeat)}
            )
        context.save("heads", uniform(heads))
        self._report(grouped(heads, marks)[-1][1], factors, context)

    def _report(self, heads: list[Row], factors: list[str], context: Context) -> None:
        repeated = [row for row in heads if row.get("condition") == "repeat"] or heads
        worst = sorted(repeated, key=lambda row: -row["change"])[:10]
        caption = f"The {self.each}s that raise the median repeat surprisal most when set to {self.replace}."
        context.save("headline", uniform(worst), caption)
        context.log({"largest_change": worst[0]["change"]})
        terms = {
            "change": "in points of repeat surprisal, from the intact model.",
            "first_surprisal": "of the first list's nouns, in bits. Where it rises too, more than recall is broken.",
        }
        sections = [Section("Results", f"{caption} The model is {self.describe_model()}.", worst, terms=terms)]
        sides: dict[str, Any] = {"x": "head", "y": "layer"} if self.each == "head" else {"x": "layer"}
        for value, label, reference in [
            ("change", "Change in repeat surprisal", 0),
            ("first_surprisal", "First list's surprisal", None),
        ]:
            charts = charts_of(heads, [*sides.values(), *factors], [], FigureChoice(**sides), value, label, reference)
            sections += map(Section.of, charts)
        write_page(context.folder / "report.html", "Recall without each " + self.each, sections, context.provenance)
