"""`heads.score`: where each head attends, on repeated random tokens and on vignettes."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt

from orchestrator import Context, Input, InputError
from tasks.analysis.charts import Chart
from tasks.analysis.declarations import FigureChoice
from tasks.analysis.page import Section, write_page
from tasks.analysis.rows import Row, grouped
from tasks.analysis.vignette import WrittenVignette, item_measures
from tasks.data.tokenizers import TokenizedText, Vocabulary
from tasks.fields import Seed
from tasks.heads.base import HeadsTask, mean_rows, needing_heads, sample_of
from tasks.loading.ablation import WITHOUT_NOUNS, Head

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import Tensor

    from tasks.loading.language_model import LanguageModel

SCORES = {
    "induction": "in repeated random tokens, from a token to the one that followed it the first time.",
    "duplicate": "there, from a token to its first occurrence.",
    "previous": "there, from a token to the one before it.",
    "matching": "in a vignette, from the token before the second list to the token before the first.",
    "post_matching": "from that token to the first three nouns of the first list.",
    "recent": "from that token to the three tokens before it.",
    "twin": "from a noun of the second list to the same noun in the first.",
    "successor": "from that noun to what follows its twin, up to the end of the next noun.",
    "retrieval": "from the token before a noun of the second list, which predicts it, to its twin.",
}
PART_VIGNETTES = 64
SHOWN_KEYS = 100


class Score(
    HeadsTask, name="heads.score", version=1, tables=["heads", "summary", "attention", "headline", "means", "lists"]
):
    """Score each head by where it attends. Of vignettes, it takes the condition repeat unless `where` names others."""

    length: Annotated[int, Field(ge=2)] = 25
    """Random tokens before they repeat; fewer if the model's context or vocabulary is too small."""
    sequences: PositiveInt = 32
    """How many such texts."""
    seed: Seed = 0
    show: Head | None = None
    """The [layer, head] whose attention over the first vignette is drawn. By default the best induction head."""

    def rankings(self) -> list[str]:
        return list(SCORES if self.vignettes else WITHOUT_NOUNS)

    @staticmethod
    def grouping(result: Input, table: str) -> tuple[list[str], list[str]]:
        return ["layer", "head"] * (table == "heads"), []

    def check(self) -> None:
        super().check()
        sizes = self.sizes()
        if self.show and any(most and asked >= most for asked, most in zip(self.show, sizes, strict=False)):
            raise InputError(f"the model has {sizes.layers} layers of {sizes.heads} heads, from 0.", field="show")

    def rows(self) -> list[int]:
        rows = super().rows()
        if not self.vignettes or "condition" in self.where:
            return rows
        conditions = self.vignettes.table("vignettes").to_pydict().get("condition")
        return [row for row in rows if conditions and conditions[row] == "repeat"] or rows

    def parts(self) -> list[Any]:
        rows = self.rows()
        return [
            {"sample": sample_of(rows)},
            *({"rows": rows[at : at + PART_VIGNETTES]} for at in range(0, len(rows), PART_VIGNETTES)),
        ]

    def measure(self, model: LanguageModel, part: Any) -> Mapping[str, Any]:
        from models.attention import attention_weights, mean_outputs

        if "rows" in part:
            written, texts = zip(*self.texts(part["rows"], model.vocabulary), strict=True)
            weights = attention_weights(model.network, [text.tokens for text in texts])
            found = (each for given in zip(weights, written, texts, strict=True) for each in _on_a_vignette(*given))
            return {"sums": _sums(found), "recall": _recall(model, written, texts)}
        repeated = self._repeated(model.vocabulary)
        with needing_heads():
            means = self.means(model, part["sample"]) if part["sample"] else mean_outputs(model.network, repeated)
        sums = _sums(each for weights in attention_weights(model.network, repeated) for each in _on_repeats(weights))
        best = max((row for row in sums if row["score"] == "induction"), key=lambda row: row["sum"])
        shown = (
            self._picture(model, part["sample"][0], *self.show or (best["layer"], best["head"]))
            if part["sample"]
            else []
        )
        return {"sums": sums, "means": mean_rows(means)} | ({"attention": shown} if shown else {})

    def _repeated(self, vocabulary: Vocabulary) -> list[list[int]]:
        special = {
            vocabulary.start,
            vocabulary.end,
            vocabulary.unknown,
            *vocabulary.tokenizer.get_added_tokens_decoder(),
        }
        tokens, generator = [each for each in range(vocabulary.size) if each not in special], random.Random(self.seed)
        length = min(self.length, len(tokens), ((vocabulary.context or 1 << 30) - 1) // 2)
        return [[vocabulary.start, *generator.sample(tokens, length) * 2] for _ in range(self.sequences)]

    def _picture(self, model: LanguageModel, row: int, layer: int, head: int) -> list[Row]:
        """From the second list and the token before it. Of a long text, only the keys at its two ends."""
        from models.attention import attention_weights

        ((written, text),) = self.texts([row], model.vocabulary)
        weights = next(attention_weights(model.network, [text.tokens]))[layer, head].tolist()
        names = [model.vocabulary.tokenizer.decode([token], False).strip() for token in text.tokens]
        second = next(span for (number, *_), span in zip(written.nouns, text.spans, strict=False) if number == 2)
        keys = [at for at in range(len(names)) if min(at, len(names) - 1 - at) < SHOWN_KEYS // 2]
        return [
            {
                "layer": layer,
                "head": head,
                "query": f"{at} {names[at]}",
                "key": f"{key} {names[key]}",
                "attention": weights[at][key],
            }
            for at in range(second.start - 1, len(names))
            for key in keys
        ]

    def save(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        marks = list(self.snapshots()[0].columns)
        sums = (
            tables["sums"]
            .group_by([*marks, "layer", "head", "score"], use_threads=False)
            .aggregate([("sum", "sum"), ("count", "sum")])
        )
        heads = [
            where | dict.fromkeys(self.rankings()) | {row["score"]: row["sum_sum"] / row["count_sum"] for row in rows}
            for where, rows in grouped(sums.to_pylist(), [*marks, "layer", "head"])
        ]
        recall, summary = tables["recall"].to_pylist() if "recall" in tables else [], []
        for where, rows in grouped(heads, marks):
            best = {name: None if rows[0][name] is None else max(row[name] for row in rows) for name in self.rankings()}
            values = [row["value"] for row in recall if where.items() <= row.items() and row["value"] is not None]
            context.log(
                figures := best | ({"repeat_surprisal": median(values)} if values else {}), where.get("step", 0)
            )
            summary.append(where | figures)
        last = grouped(heads, marks)[-1][1]
        scored = [name for name in self.rankings() if last[0][name] is not None]
        headline = [
            {
                "score": name,
                "highest heads": ", ".join(f"{row['layer']}.{row['head']} ({row[name]:.2f})" for row in top[:5]),
            }
            for name in scored
            for top in [sorted(last, key=lambda row: -row[name])]
        ]
        context.save("heads", heads)
        context.save("summary", summary, "Each score's highest value among the heads.")
        context.save(
            "headline", headline, "Heads as layer.head, from 0, with the share of their attention that goes there."
        )
        for name in {"means", "attention"} & tables.keys():
            context.save(name, tables[name])
        self.save_lists(context)
        picture = grouped(tables["attention"].to_pylist(), marks)[-1][1] if "attention" in tables else []
        text = f"The share of each head's attention, in {self.describe_model()}, that goes:"
        sections = [Section("Scores", text, headline, terms={name: SCORES[name] for name in scored})]
        sections += map(Section.of, _charts(last, scored, picture, summary))
        write_page(context.folder / "report.html", "Attention heads", sections, context.provenance)


def _on_repeats(weights: Tensor) -> Iterator[tuple[str, Tensor]]:
    length = weights.shape[2] // 2
    for name, back in {"induction": length - 1, "duplicate": length, "previous": 1}.items():
        yield name, weights.diagonal(-back, 2, 3)[..., -length:].mean(-1)


def _on_a_vignette(weights: Tensor, written: WrittenVignette, text: TokenizedText) -> Iterator[tuple[str, Tensor]]:
    first, second = (
        [(word, span) for (number, _, word), span in zip(written.nouns, text.spans, strict=False) if number == wanted]
        for wanted in (1, 2)
    )
    query, twins = second[0][1].start - 1, {word: number for number, (word, _) in reversed(list(enumerate(first)))}
    asked = [
        ("matching", query, [first[0][1].start - 1]),
        ("post_matching", query, [at for _, span in first[:3] for at in span]),
        ("recent", query, list(range(max(query - 3, 0), query))),
    ]
    for word, span in (each for each in second if each[0] in twins):
        twin, *later = (each for _, each in first[twins[word] :])
        asked += [("twin", span[-1], list(twin)), ("retrieval", span.start - 1, list(twin))]
        asked += [("successor", span[-1], list(range(twin.stop, each.stop))) for each in later[:1]]
    return ((name, weights[:, :, at, keys].sum(-1)) for name, at, keys in asked)


def _sums(scores: Iterator[tuple[str, Tensor]]) -> list[Row]:
    """From values (layers, heads) by a score's name."""
    found: dict[str, tuple[Any, int]] = {}
    for name, values in scores:
        total, count = found.get(name, (0, 0))
        found[name] = total + values.double(), count + 1
    return [
        {"layer": layer, "head": head, "score": name, "sum": value, "count": count}
        for name, (total, count) in found.items()
        for layer, values in enumerate(total.tolist())
        for head, value in enumerate(values)
    ]


def _recall(model: LanguageModel, written: Any, texts: Any) -> list[Row]:
    rows = []
    for each, bits in zip(
        written, model.surprisal_of_tokens([TokenizedText(t.tokens, t.spans[:-1]) for t in texts]), strict=True
    ):
        first = sum(number == 1 for number, *_ in each.nouns)
        known: Any = bits
        rows.append({"value": item_measures(known[:first], known[first:])["repeat_surprisal"]})
    return rows


def _charts(heads: list[Row], scored: list[str], picture: list[Row], summary: list[Row]) -> Iterator[Chart]:
    if len(summary) > 1:
        series = {
            "induction": ("attention of the best induction head", 100),
            "repeat_surprisal": ("repeat surprisal", 1),
        }
        rows = [
            {"step": row["step"], "measure": label, "percent": scale * row[name]}
            for name, (label, scale) in series.items()
            for row in summary
            if name in row
        ]
        choice = FigureChoice(x="step", color="measure", title="Induction and recall over training")
        yield Chart(choice, rows, "percent", "Percent", "The lower the repeat surprisal, the better the recall.")
    rows = [
        {"score": name, "layer": row["layer"], "head": row["head"], "attention": row[name]}
        for name in scored
        for row in heads
    ]
    yield Chart(
        FigureChoice(x="head", y="layer", kind="heatmap", panel=["score"], title="Scores by head"), rows, "attention"
    )
    if picture:
        names = {row[side]: row[side].partition(" ")[2] for row in picture for side in ("query", "key")}
        width, height = (len({row[side] for row in picture}) / 8 + 2 for side in ("key", "query"))
        title = "The attention of head {layer}.{head}".format(**picture[0])
        sizes: dict[str, Any] = {"width": width, "height": min(height, 40), "x_label": "To", "y_label": "From"}
        yield Chart(
            FigureChoice(x="key", y="query", kind="heatmap", names=names, title=title, **sizes), picture, "attention"
        )
