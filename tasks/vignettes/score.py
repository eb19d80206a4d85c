"""`vignettes.score`: the surprisal of every noun of every vignette under one model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from orchestrator import Context, Input, InputError, Params, ShardedTask, with_table
from tasks.fields import Seed, Several, Where, about, or_its_kind
from tasks.held import Held
from tasks.lm.source import ModelChoice, Sizes
from tasks.rows import require_columns, require_levels
from tasks.vignettes.build import Build
from tasks.vignettes.columns import FACTORS, factors_of
from tasks.vignettes.load import Load

if TYPE_CHECKING:
    import pyarrow as pa

    from models.surprisal import Scorer


class Ablation(Params):
    kind: Literal["random-weights", "shuffle-qk", "shuffle-qk-within-heads", "silence"]
    """Fresh weights; query and key weights shuffled, across or within heads; or heads and layers silenced."""
    seed: Seed = 0
    """Decides the fresh weights, or the shuffle."""
    layers: Several[NonNegativeInt] = []
    """For `silence`: layers, from 0, all of whose attention heads are silenced."""
    heads: list[Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]] = []
    """For `silence`: pairs of [layer, head], from 0."""

    @model_validator(mode="after")
    def _silence_names_its_parts(self) -> Self:
        if (self.kind == "silence") != bool(self.layers or self.heads):
            raise InputError("`layers` or `heads` go with `kind: silence`, which needs one of them.")
        return self

    def check(self, sizes: Sizes) -> None:
        if sizes.heads == 0:
            raise InputError("this model has no attention; use `random-weights`, or a transformer.")
        asked = {"layer": [*self.layers, *(pair[0] for pair in self.heads)], "head": [pair[1] for pair in self.heads]}
        for (part, numbers), count in zip(asked.items(), (sizes.layers, sizes.heads), strict=True):
            if count and max(numbers, default=0) >= count:
                raise InputError(f"there is no {part} {max(numbers)}; the model's {part}s are 0 to {count - 1}.")


class Score(
    ModelChoice, ShardedTask, name="vignettes.score", version=1, tables=["summary", "items", "words", "left_out"]
):
    """Score vignettes with a causal language model."""

    vignettes: Annotated[Input, with_table("vignettes")]
    """The step that built or loaded them."""
    where: Where = {}
    """Score only the vignettes with these values, as in {set_size: 10, condition: [repeat, novel]}."""
    by: Several[str] | None = None
    """The columns that `summary` groups by. By default the paper's factors, and your columns that have few values."""
    ablation: Annotated[Ablation, or_its_kind(Ablation)] | None = None
    """Damage the model first. Its kind alone will do, as in `ablation: random-weights`."""

    def check(self) -> None:
        if isinstance(source := self.vignettes.params, Build | Load):
            for name, columns in {"where": list(self.where), "by": self.by or []}.items():
                with about(name):
                    require_columns(columns, source.columns() if columns else [], name)
            with about("where"):
                require_levels(self.where, source.levels() if self.where else {})
        if self.ablation and self.ablation.kind != "random-weights":
            with about("ablation"):
                self.ablation.check(self.sizes())

    def factors(self) -> list[str]:
        """The columns that `summary` will group by, for vignettes that a built-in task makes."""
        if self.by is not None:
            return self.by
        return factors_of(source.vignettes()) if isinstance(source := self.vignettes.params, Load) else list(FACTORS)

    def flaw_in(self, result: Path) -> str | None:
        return self.flaw_of_trees()

    def model_key(self) -> Any:
        return [self.model, self.precision, self.ablation]

    def shards(self) -> list[Any]:
        from tasks.vignettes import scoring

        return scoring.cut_shards(self)

    def load(self, context: Context) -> Held[Scorer]:
        from tasks.vignettes import scoring

        return scoring.load(self, context.device)

    def run_shard(self, model: Held[Scorer], shard: Any, context: Context) -> Mapping[str, Any]:
        from tasks.vignettes import scoring

        return scoring.score_shard(self, model, shard)

    def finish(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        from tasks.vignettes import score_tables

        score_tables.save(self, tables, context)
