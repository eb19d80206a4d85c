"""The parameter `ablation`: how a model is damaged, and which of its heads are chosen for that."""

from __future__ import annotations

import random
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from orchestrator import Input, InputError, Params, fingerprint, suggest, with_table
from tasks.fields import Seed, Several
from tasks.training.settings import Sizes

if TYPE_CHECKING:
    from tasks.loading.language_model import LanguageModel

Head = Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]
WITHOUT_NOUNS = ("induction", "duplicate", "previous")
"""The scores that come from random tokens."""
CONTROLS = ("hidden", "swapped")
_CHOSEN = ("top-heads", "random-heads")


class Ablation(Params):
    kind: Literal[
        "random-weights",
        "shuffle-qk",
        "shuffle-qk-within-heads",
        "silence",
        "top-heads",
        "random-heads",
        "hidden",
        "swapped",
    ]
    """Fresh weights; query and key weights shuffled; given heads silenced; the best heads, or as many others; or a
    memory across segments hidden, or swapped for another text's."""
    seed: Seed = 0
    """Decides the fresh weights, the shuffle, or the random heads."""
    layers: Several[NonNegativeInt] = []
    """For `silence`: layers, from 0, all of whose attention heads are silenced."""
    heads: list[Head] = []
    """For `silence`: pairs of [layer, head], from 0."""
    scores: Annotated[Input, with_table("heads")] | None = None
    """For `top-heads` and `random-heads`: the step that scored or ablated this model's heads."""
    by: str = "induction"
    """The column of its table `heads` whose highest values count; in the condition repeat, if it has conditions."""
    count: NonNegativeInt = 1
    """How many heads. The random ones are other heads of the same layers."""
    replace: Literal["mean", "zero"] = "mean"
    """What the chosen heads put out. The means are over that step's texts."""

    @model_validator(mode="after")
    def _names_its_parts(self) -> Self:
        if (self.kind == "silence") != bool(self.layers or self.heads):
            raise InputError("`layers` or `heads` go with `kind: silence`, which needs one of them.")
        if (self.kind in _CHOSEN) != bool(self.scores) or (
            not self.scores and {"by", "count", "replace"} & self.model_fields_set
        ):
            raise InputError(
                "`scores`, `by`, `count` and `replace` go with top-heads and random-heads, which need `scores`."
            )
        return self

    def inapplicable(self) -> list[str]:
        return ["seed"] * (self.kind in ("silence", "top-heads", *CONTROLS)) + ["by", "count", "replace"] * (
            not self.scores
        )

    def check(self, sizes: Sizes) -> None:
        if self.kind in ("random-weights", *CONTROLS):
            return
        if sizes.heads == 0:
            raise InputError("this model has no attention; use `random-weights`, or a transformer.")
        asked = {"layer": [*self.layers, *(pair[0] for pair in self.heads)], "head": [pair[1] for pair in self.heads]}
        for (part, numbers), count in zip(asked.items(), (sizes.layers, sizes.heads), strict=True):
            if count and max(numbers, default=0) >= count:
                raise InputError(f"there is no {part} {max(numbers)}; the model's {part}s are 0 to {count - 1}.")
        if self.scores and sizes.layers and sizes.heads and self.count > sizes.layers * sizes.heads:
            raise InputError(f"the model has only {sizes.layers * sizes.heads} heads; lower `count`.")
        if self.scores and hasattr(maker := self.scores.params, "rankings") and self.by not in maker.rankings():
            raise InputError(f"its heads cannot be ranked by '{self.by}'; {suggest(self.by, maker.rankings())}")

    def require_other_nouns(self, lists: Iterable[str]) -> None:
        """Than those that had a say in which heads these are."""
        if not self.scores or self.by in WITHOUT_NOUNS or not (self.scores.folder / "lists.parquet").exists():
            return
        used, tested = (
            {frozenset(noun.strip() for noun in each.split(",")) for each in side}
            for side in (self.scores.table("lists")["first"].to_pylist(), lists)
        )
        for nouns in tested:
            if any(2 * len(nouns & other) > min(len(nouns), len(other)) for other in used):
                raise InputError(
                    f"the heads were chosen on nouns that they are to be tested on ({', '.join(sorted(nouns)[:3])}, "
                    "…), which overstates their part; give the two steps different sets, by `where: {noun_set: […]}`."
                )

    def top_among_random(self, step: int | None) -> int:
        top = self.model_copy(update={"kind": "top-heads"}).chosen(step) if self.kind == "random-heads" else {}
        return sum(len({*top[layer]} & {*heads}) for layer, heads in self.chosen(step).items()) if top else 0

    def _rows(self, table: str, step: int | None) -> list[dict[str, Any]]:
        rows = self.scores.table(table).to_pylist() if self.scores else []
        return [row for row in rows if row.get("step", step) == step]

    def chosen(self, step: int | None) -> dict[int, list[int]]:
        """By layer. `step` is that of the snapshot, if there are several."""
        scores: dict[tuple[int, int], list[float]] = {}
        rows = self._rows("heads", step)
        for row in [row for row in rows if row.get("condition") == "repeat"] or rows:
            if row[self.by] is None:
                raise InputError(
                    f"that step has not measured {self.by} on its vignettes; choose another score as `by`."
                )
            scores.setdefault((row["layer"], row["head"]), []).append(row[self.by])
        heads: dict[int, list[int]] = {}
        for layer, head in sorted(scores, key=lambda each: -fmean(scores[each]))[: self.count]:
            heads.setdefault(layer, []).append(head)
        if self.kind == "top-heads":
            return heads
        for layer, best in heads.items():  # Some of the best have to serve where they are over half of a layer.
            order = [head for other, head in scores if other == layer]
            random.Random(f"{self.seed} {layer}").shuffle(order)
            heads[layer] = sorted(order, key=best.__contains__)[: len(best)]
        return heads

    def applied_to(self, model: LanguageModel, step: int | None) -> AbstractContextManager[None]:
        """Fresh weights are not among these: they are another model."""
        import torch

        from models.ablation import shuffled_queries_and_keys, silenced_heads

        if self.kind == "random-weights":
            return nullcontext()
        if self.kind in CONTROLS:
            if not hasattr(model.scorer, "controlled"):
                raise InputError(f"this model has no memory across segments to be {self.kind}; remove the ablation.")
            controlled: AbstractContextManager[None] = model.scorer.controlled(self.kind)
            return controlled
        if self.scores:
            means = torch.tensor([row["mean"] for row in self._rows("means", step)]) if self.replace == "mean" else None
            ablation = silenced_heads(model.network, self.chosen(step), means)
        elif self.kind == "silence":
            heads = {layer: [head for other, head in self.heads if other == layer] for layer, _ in self.heads}
            ablation = silenced_heads(model.network, {**heads, **dict.fromkeys(self.layers)})
        else:
            ablation = shuffled_queries_and_keys(model.network, self.seed, within_heads=self.kind != "shuffle-qk")
        return model.ablated(fingerprint(self), ablation)
