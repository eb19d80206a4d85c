"""`surprisal.score`: the surprisal of every word of any text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator import Context, File, Input, InputError, as_table, suggest
from tasks.analysis.base import figure_text, with_caption
from tasks.analysis.charts import charts_of
from tasks.analysis.declarations import FigureChoice, Layout, Measure
from tasks.analysis.page import Section, write_page
from tasks.analysis.rows import MOST_METRICS, Row, grouped, metric_name, uniform
from tasks.data.tables import column_name
from tasks.data.tokenizers import TokenizedText, Vocabulary
from tasks.fields import Several, about
from tasks.surprisal.base import TextTask, in_parts, tokens_of
from tasks.surprisal.texts import OWN_COLUMNS, TAKEN, Text, Texts, read_texts

if TYPE_CHECKING:
    import pyarrow as pa

    from models.scoring.scorers import Bits
    from tasks.analysis.comparison import Comparison
    from tasks.loading.language_model import LanguageModel

_TYPES = {
    "words": dict(zip(OWN_COLUMNS, ("int64", "int64", "string", "int64", *["float64"] * 3, "int64"), strict=False)),
    "tokens": {"text": "int64", "position": "int64", "token": "string", "surprisal": "float64", "entropy": "float64"},
    "texts": {"text": "int64", "surprisal": "float64", "words": "int64", "unscored": "int64"},
}
MOST_CONDITIONS = 12
SHOWN_TEXTS, SHOWN_WORDS, SHOWN_OFFSETS = 12, 300, 3


class Score(
    TextTask, name="surprisal.score", version=1, tables=["words", "texts", "tokens", "critical", "summary", "headline"]
):
    """Give each word of some texts its surprisal, in bits."""

    texts: File
    """One text on each line; or a table with a text, a word or a region on each row."""
    column: str | None = None
    """The table's column that holds them, if it is not called word, sentence, text, stimulus, region or token."""
    text_id: Several[str] | None = None
    """For a word on each row: the columns that say which text it is of. By default those such as item and condition."""
    order: str | None = None
    """And the column of its place in that text. By default one such as zone or position, or else the rows' order."""
    prefix: str | None = None
    """A column with a context that is read before the text, and not scored."""
    preamble: str = ""
    """Such a context for all texts."""
    critical: str | None = None
    """A column with the critical word's position, from 0, or that word. With a word on each row, 1 marks its row."""
    by: Several[str] | None = None
    """The columns that `summary` groups by. By default those that sort the texts into a few named groups."""

    def read(self) -> Texts:
        ids = None if self.text_id is None else tuple(self.text_id)
        return read_texts(self.texts, self.column, ids, self.order, self.prefix, self.critical, self.preamble)

    def check(self) -> None:
        super().check()
        with about("texts"):
            self.read()
        with about("by"):
            self._factors()

    def _factors(self) -> list[str]:
        read = self.read()
        names = {column_name(name): name for name in read.columns}
        if self.by is not None:
            if unknown := next((name for name in self.by if column_name(name) not in names), None):
                raise InputError(f"the file has no column '{unknown}'; {suggest(unknown, read.columns)}")
            return [names[column_name(name)] for name in self.by]
        columns, most = read.of_texts(), min(MOST_CONDITIONS, len(read.texts) / 2)
        found = {
            name: cells
            for name, cells in columns.items()
            if column_name(name) == "condition" or (isinstance(cells[0], str | bool) and 1 < len({*cells}) <= most)
        }
        for name in [
            name for name in reversed(found) if column_name(name) != "condition"
        ]:  # Less what another implies.
            if any(
                len({*zip(found[name], each, strict=True)}) == len({*each}) for n, each in found.items() if n != name
            ):
                del found[name]
        return [name for name in found if column_name(name) != "item"]

    def layout(self, table: str | None) -> Layout:
        own = self.read().columns
        levels = {name: list(dict.fromkeys(own[name])) for name in self._factors()}
        return Layout([*TAKEN, *own] if table in (None, "words", "texts", "critical") else None, levels)

    @staticmethod
    def grouping(result: Input, table: str) -> tuple[list[str], list[str]]:
        names = result.table("summary").column_names
        factors = [name for name in names[: names.index("surprisal")] if name not in TAKEN]
        return factors, _clusters(result.table(table)) if table != "summary" else []

    def parts(self) -> list[Any]:
        return in_parts([len(text.prefix) + sum(map(len, text.units)) for text in self.read().texts])

    def measure(self, model: LanguageModel, part: Any) -> Mapping[str, Any]:
        import pyarrow as pa

        from models.scoring.prefix_tree import Query

        read, tables = self.read(), {name: list[Row]() for name in _TYPES}
        texts = read.texts[part[0] : part[1]]
        written, spans = zip(*(text.written(by_rows=read.by_rows) for text in texts), strict=True)
        tokenized = model.vocabulary.tokenize(written, spans)
        scored = zip(texts, tokenized, self.token_bits(model, tokenized, detailed=True), strict=True)
        for number, (text, tokens, (bits, seen)) in enumerate(scored, part[0]):
            for name, rows in _rows_of(text, tokens, bits, seen, model.vocabulary).items():
                tables[name] += [{"text": number} | row for row in rows]
        found = {name: pa.Table.from_pylist(rows, pa.schema(_TYPES[name])) for name, rows in tables.items()}
        starts = [Query(text.tokens, [span.start for span in text.spans]) for text in tokenized]
        if not self.window and (held := model.memories(starts)):
            found["words"] = found["words"].append_column("memory_tokens", [[each for text in held for each in text]])
        return found

    def save(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        import numpy as np
        import pyarrow as pa
        import pyarrow.compute as pc

        read, marks, words = self.read(), list(self.snapshots()[0].columns), tables["words"]
        context.note(f"Read {len(read.texts):,} text{'s' * (len(read.texts) > 1)}, {read.how}.")
        if self.critical:
            critical = pa.array([text.critical for text in read.texts], pa.int64())
            words = words.append_column("offset", pc.subtract(words["position"], critical.take(words["text"])))
            word = next(text.units[text.critical] for text in read.texts if text.critical is not None)
            context.note(f"The first critical word is “{word}”.")
            if critical.null_count:
                context.note(f"{critical.null_count:,} texts have no critical word, and are not in `summary`.")
        rows = np.tile(np.array([row for text in read.texts for row in text.rows], int), len(self.snapshots()))
        words = self._beside(words, as_table(read.columns), rows)
        if read.by_rows:  # In the order of the file.
            words = words.take(np.lexsort([rows, np.arange(len(rows)) * len(self.snapshots()) // len(rows)]))
        context.save("words", words)
        context.save("texts", self._beside(tables["texts"], as_table(read.of_texts()), tables["texts"]["text"]))
        context.save("tokens", self._beside(tables["tokens"], pa.table({}), []))
        if unscored := words["surprisal"].null_count:
            context.note(f"{unscored:,} words have no score: the vocabulary lacks them, or they share another's token.")
        if self.critical:
            context.save("critical", measured := words.filter(pc.equal(words["offset"], 0)))
        self._report(words, measured if self.critical else words, [*marks, *self._factors()], context)

    def _beside(self, table: pa.Table, own: pa.Table, rows: Any) -> pa.Table:
        import pyarrow as pa

        for name in own.column_names:
            table = table.append_column(name, own[name].take(rows))
        return table.append_column("method", pa.repeat(self.method(), table.num_rows))

    def _compare(self, words: pa.Table, by: Sequence[str]) -> Comparison:
        from tasks.analysis.comparison import Comparison

        clusters = _clusters(words)
        rows = words.select(list(dict.fromkeys([*by, *clusters, "surprisal"]))).to_pylist()
        return Comparison(
            rows, by, [Measure("surprisal", "Surprisal (bits)", limits=(0, math.inf))], clusters, f"{clusters[0]}s"
        )

    def _report(self, words: pa.Table, measured: pa.Table, by: list[str], context: Context) -> None:
        import pyarrow.compute as pc

        summary, what = self._compare(measured, by).summary(), "the critical word" if self.critical else "a word"
        caption = f"The mean surprisal of {what} in bits ({self.method()}), with 95% intervals where there can be any."
        headline = [
            {name: row[name] for name in by} | {"surprisal": figure_text(row, "surprisal"), "n": row["n"]}
            for row in summary
        ]
        context.save("summary", uniform([row | {"method": self.method()} for row in summary]))
        context.save("headline", uniform(headline), caption)
        for row in summary[:MOST_METRICS]:
            context.log({metric_name("surprisal", row, self._factors()): row["surprisal"]}, row.get("step", 0))
        if "step" in by:
            words, by = words.filter(pc.equal(words["step"], pc.max(words["step"]))), self._factors()
        about_it = f"Surprisal is how unexpected a word is, here to {self.describe_model()}. {caption}"
        sections = [Section("Results", about_it, headline)]
        if by or self.critical:
            x = "offset" if self.critical else "position"
            near = words.filter(pc.less_equal(pc.abs(words[x]), SHOWN_OFFSETS if self.critical else 30))
            label = "Words from the critical one" if self.critical else None
            choice = FigureChoice(x=x, x_label=label, color=next(iter(by), None), title="Word by word")
            charts = charts_of(
                self._compare(near, [*by, x]).summary(), [*by, x], [], choice, "surprisal", "Surprisal (bits)"
            )
            sections += [Section.of(with_caption(chart)) for chart in charts]
        shown = words.filter(pc.and_(pc.less(words["text"], SHOWN_TEXTS), pc.less(words["position"], SHOWN_WORDS)))
        texts = grouped(shown.sort_by([("text", "ascending"), ("position", "ascending")]).to_pylist(), ["text"])
        legend = (
            f"The first texts, up to {SHOWN_WORDS} words. The darker a word, the more surprising; darkest from 25 bits."
        )
        sections.append(
            Section("Texts", legend, shaded=[[(row["word"], row["surprisal"]) for row in rows] for _, rows in texts])
        )
        write_page(context.folder / "report.html", "Surprisal, word by word", sections, context.provenance)


def _clusters(table: pa.Table) -> list[str]:
    """The versions of an item are not independent, nor are the words of a text."""
    return [next((name for name in table.column_names if column_name(name) == "item"), "text")]


def _rows_of(
    text: Text, tokenized: TokenizedText, bits: Bits, seen: list[int], vocabulary: Vocabulary
) -> dict[str, list[Row]]:
    """One text's rows of each table."""
    tokens, first, figures = tokenized.tokens, tokenized.spans[0].start, bits.tolist()

    def boundary(at: int) -> float:
        """The bits that the token at this place, or the end, spends on there being a boundary before it."""
        if at == len(tokens) or tokens[at] in vocabulary.spaced:
            return float(figures[at - first][2])
        return float(figures[0][3]) if at == 1 else 0.0

    words, pieces = [], []
    for position, (unit, own) in enumerate(zip(text.units, tokens_of(tokenized), strict=True)):
        word: Row = {"position": position, "word": unit, "pieces": len(own)}
        if vocabulary.knows(tokenized, own):
            plain = math.fsum(figures[at - first][0] for at in own)
            word |= {"surprisal": plain, "entropy": figures[own[0] - first][1], "context": seen[own[0] - first]}
            if vocabulary.mask is None:
                correction = boundary(own.stop) - boundary(own.start) if vocabulary.spaced else 0
                word["corrected_surprisal"] = max(plain + correction, 0)
        words.append(word)
        pieces += [
            {"position": position, "token": vocabulary.tokenizer.id_to_token(tokens[at])}
            | dict(zip(("surprisal", "entropy"), figures[at - first], strict=False))
            for at in own
        ]
    known = [word["surprisal"] for word in words if "surprisal" in word]
    total = {"surprisal": math.fsum(known) if known else None, "words": len(words), "unscored": len(words) - len(known)}
    return {"words": words, "tokens": pieces, "texts": [total]}
