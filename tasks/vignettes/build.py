"""`vignettes.build`: unites the crossings of one or more designs into a table of vignettes."""

from typing import Any, Self

from pydantic import model_validator

from orchestrator import Context, File, InputError, Task, fingerprint
from tasks.rows import Row
from tasks.vignettes.crossing import cross, in_order
from tasks.vignettes.design import Design
from tasks.vignettes.nouns import PAPER_LISTS, POOL_NAMES, read_pool

MOST_VIGNETTES = 2_000_000


class Build(Design, Task, name="vignettes.build", version=1, tables=["vignettes"]):
    """Build vignettes: a list of nouns, some text, and a second list."""

    designs: list[Design] = []
    """Several crossings, united without duplicates. What one leaves out, it takes from the parameters above."""

    @model_validator(mode="before")
    @classmethod
    def _share_with_designs(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(given.get("designs"), list)):
            return given
        shared = {name: value for name, value in given.items() if name in Design.model_fields}
        designs = [
            shared | {k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else each
            for each in given["designs"]
        ]
        return given | {"designs": designs}

    @model_validator(mode="after")
    def _one_meaning_per_label(self) -> Self:
        for factor in ("nouns", "fillers", "frames"):
            meanings: dict[str, Any] = {}
            for number, design in enumerate(self.designs):
                for label, level in getattr(design, factor).items():
                    if meanings.setdefault(label, fingerprint(level)) != fingerprint(level):
                        raise InputError(
                            f"'{label}' means something else in an earlier design; give it another label.",
                            field=f"designs.{number}.{factor}",
                        )
        return self

    def _crossings(self) -> list[Design]:
        return self.designs or [self]

    def _downloads(self) -> set[str]:
        pools = (pool for design in self._crossings() for pool in design.nouns.values())
        return {pool for pool in pools if isinstance(pool, str) and pool in PAPER_LISTS}

    def fetch(self) -> None:
        for pool in self._downloads():
            PAPER_LISTS[pool].fetch()

    def check(self) -> None:
        if not self._downloads():
            self.vignettes()

    def run(self, context: Context) -> None:
        rows = self._unite(pools := self._pools())
        for label, sets in pools.items():
            if any(isinstance(design.nouns.get(label), File) for design in self._crossings()):
                context.note(
                    f"'{label}' has {sum(map(len, sets))} nouns in {len(sets)} sets; the first is {', '.join(sets[0])}."
                )
        context.save("vignettes", rows)
        context.log({"vignettes": len(rows)})

    def _pools(self) -> dict[str, list[list[str]]]:
        designs = self._crossings()
        return {
            label: read_pool(pool, max(size for each in designs if label in each.nouns for size in each.set_sizes))
            for label, pool in {label: pool for design in designs for label, pool in design.nouns.items()}.items()
        }

    def vignettes(self) -> list[Row]:
        return self._unite(self._pools())

    def _unite(self, pools: dict[str, list[list[str]]]) -> list[Row]:
        distinct: dict[tuple[Any, ...], Row] = {}
        for design in self._crossings():
            for label in in_order(design.nouns, POOL_NAMES):
                for row in cross(design, label, pools[label]):
                    distinct.setdefault(tuple(row.values()), row)
                    if len(distinct) > MOST_VIGNETTES:
                        raise InputError(f"over {MOST_VIGNETTES:,} vignettes; cross fewer factors, with `designs`.")
        return [{"item": item, **row} for item, row in enumerate(distinct.values())]
