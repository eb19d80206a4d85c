"""What both tasks share: a model with attention, some vignettes, and the heads' mean outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from orchestrator import Context, Input, InputError, with_table
from tasks.analysis.rows import Row, require_columns, require_levels
from tasks.analysis.vignette import WrittenVignette, chosen_rows, tokenized
from tasks.data.tokenizers import TokenizedText, Vocabulary
from tasks.fields import Where, about
from tasks.loading.choice import ModelTask

if TYPE_CHECKING:
    from torch import Tensor

    from tasks.loading.language_model import LanguageModel

MEAN_TEXTS = 24


class HeadsTask(ModelTask):
    vignettes: Annotated[Input, with_table("vignettes")] | None = None
    """The step that built or loaded them."""
    where: Where = {}
    """Use only the vignettes with these values, as in {noun_set: [0, 1, 2]}."""

    def check(self) -> None:
        super().check()
        if self.sizes().heads == 0:
            raise InputError("this model has no attention, and so no heads; name a transformer.", field="model")
        if self.has_memory():
            raise InputError("this model attends only within a segment; name one without `memory`.", field="model")
        source: Any = self.vignettes and self.vignettes.params
        if self.where and hasattr(source, "levels"):
            with about("where"):
                require_columns(self.where, source.columns(), "where")
                require_levels(self.where, source.levels())

    def rows(self) -> list[int]:
        """Of the vignettes that are used: those chosen whose nouns the model knows."""
        if self.vignettes is None:
            return []
        rows, vocabulary = chosen_rows(self.vignettes.table("vignettes"), self.where), self.vocabulary()
        pairs = zip(rows, self.texts(rows, vocabulary), strict=True)
        if not (
            known := [row for row, (_, text) in pairs if all(vocabulary.knows(text, each) for each in text.spans[:-1])]
        ):
            raise InputError("every vignette has a noun that the model's vocabulary lacks; choose other nouns.")
        return known

    def texts(self, rows: Sequence[int], vocabulary: Vocabulary) -> Iterator[tuple[WrittenVignette, TokenizedText]]:
        return tokenized(self.vignettes.table("vignettes"), rows, vocabulary) if self.vignettes else iter(())

    def means(self, model: LanguageModel, sample: Sequence[int]) -> Tensor:
        from models.attention import mean_outputs

        return mean_outputs(model.network, [text.tokens for _, text in self.texts(sample, model.vocabulary)])

    def save_lists(self, context: Context) -> None:
        """So that a later step can tell whether it tests the heads on the nouns that chose them."""
        if self.vignettes:
            context.save("lists", {"first": self.vignettes.table("vignettes")["first"].take(self.rows()).unique()})


def sample_of(rows: Sequence[int]) -> list[int]:
    """The vignettes over which means are taken, evenly spaced."""
    count = min(MEAN_TEXTS, len(rows))
    return [rows[number * len(rows) // count] for number in range(count)]


def mean_rows(means: Tensor) -> list[Row]:
    return [{"layer": layer, "mean": mean} for layer, mean in enumerate(means.tolist())]


@contextmanager
def needing_heads() -> Iterator[None]:
    from models.ablation import CannotAblate

    try:
        yield
    except CannotAblate as error:
        raise InputError(f"cannot get at this model's heads: {error}.") from None
