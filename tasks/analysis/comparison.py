"""Groups rows, estimates each group's measures, and contrasts groups with each other."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator import InputError, as_text, suggest
from tasks.analysis.declarations import Contrast, Measure
from tasks.analysis.rows import Row, go_together, grouped, levels, matches, same
from tasks.analysis.statistics import Estimate, estimate, holm


@dataclass(frozen=True)
class Group:
    levels: Row
    estimates: dict[str, Estimate]
    """By measure, for those that it has."""
    rows: int
    """In the replicate that has the fewest."""
    replicates: int


class Comparison:
    def __init__(
        self,
        rows: Sequence[Row],
        by: Sequence[str],
        measures: Sequence[Measure],
        clusters: Sequence[str],
        unit: str,
        over: Sequence[str] = (),
        *,
        prefixed: bool = False,
    ) -> None:
        """`clusters` are the columns that name a row's cluster, `unit` what those are called, `over` the replicates."""
        self.by, self.measures, self.over, self._unit = list(by), list(measures), list(over), unit
        # Numbered by their names, so that neither the order of the rows nor of the cells changes a resample.
        self._numbers = [
            {name: number for number, name in enumerate(sorted({_name(row, columns) for row in rows}))}
            for columns in (clusters, over)
        ]
        self._clusters, self._prefixed = clusters, prefixed or len(measures) > 1
        self.groups = [self._group(*group) for group in grouped(rows, by)]

    def _group(self, group: Row, rows: list[Row]) -> Group:
        estimates, sizes = {}, []
        for measure in self.measures:
            # NaN is the one value that differs from itself.
            known = [row for row in rows if (value := row.get(measure.column)) is not None and value == value]
            if not known:
                continue
            values = np.array([row[measure.column] for row in known], dtype=np.float64)
            if measure.log and values.min() <= 0:
                raise InputError(
                    f"{measure.column} is {values.min():g} in places, which has no logarithm; use `log: []`."
                )
            clusters, replicates = (
                np.array([numbers[_name(row, columns)] for row in known])
                for numbers, columns in zip(self._numbers, (self._clusters, self.over), strict=True)
            )
            values = np.log(values) if measure.log else values
            estimates[measure.column] = estimate(values, clusters, replicates, measure.statistic)
            sizes.append(int(np.unique(replicates, return_counts=True)[1].min()))
        replicates_seen = max((len(each.replicates) for each in estimates.values()), default=0)
        return Group(group, estimates, max(sizes, default=0), replicates_seen)

    def prefix(self, measure: Measure) -> str:
        """Of its `low` and `high` in the summary."""
        return f"{measure.column}_" if self._prefixed else ""

    def covered(self, found: Estimate) -> str:
        """What its interval covers, in words."""
        clusters, replicates = found.covers()
        return "over " + " and ".join([self._unit] * clusters + self.over * replicates)

    def summary(self) -> list[Row]:
        rows = []
        for group in self.groups:
            row, interval = dict(group.levels), None
            for measure in self.measures:
                names = (measure.column, f"{self.prefix(measure)}low", f"{self.prefix(measure)}high")
                row |= dict(zip(names, _bounds(group.estimates.get(measure.column), measure), strict=True))
                if interval is None and row[names[1]] is not None:
                    interval = self.covered(group.estimates[measure.column])
            row |= {"n": group.rows, "interval": interval}
            rows.append(row | ({"replicates": group.replicates} if self.over else {}))
        return rows

    def pairs(self, one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[tuple[Group, list[Group]]]:
        """Each group with the levels `one`, and those with the levels `other` that agree with it on all the rest.

        A cell that lacks an axis, as a baseline may, agrees with every value of it.
        """
        rest = [name for name in self.by if name not in self._with([*one, *other])]
        candidates = [group for group in self.groups if _has(group, other)]
        for group in (group for group in self.groups if _has(group, one) and not _has(group, other)):
            yield (
                group,
                [
                    each
                    for each in candidates
                    if all(None in (both := (each.levels[name], group.levels[name])) or same(*both) for name in rest)
                ],
            )

    def _with(self, names: Sequence[str]) -> list[str]:
        """These, and the columns that vary one to one with one of them."""
        groups = [group.levels for group in self.groups]
        return [name for name in self.by if any(name == each or go_together(groups, name, each) for each in names)]

    def difference(self, one: Group, other: Group, measure: Measure) -> Row | None:
        if not all(measure.column in side.estimates for side in (one, other)):
            return None
        found = one.estimates[measure.column] - other.estimates[measure.column]
        low, high = found.interval()
        return {"difference": found.value, "low": low, "high": high, "p": found.p_value()} | {
            "paired": found.is_paired(),
            "interval": None if low is None else self.covered(found),
        }

    def contrasts(self, wanted: Sequence[Contrast], *, lenient: bool = False) -> list[Row]:
        """With `lenient`, a contrast may lack a side, as when its cells have failed."""
        rows: list[Row] = []
        for contrast in wanted:
            known, found = levels([group.levels for group in self.groups], contrast.of), []
            contrasted = self._with([contrast.of])
            for level in contrast.levels:
                if not lenient and not any(same(level, each) for each in known):
                    raise InputError(f"`contrasts` names the {contrast.of} '{level}'; {suggest(level, known)}")
            for one, others in self.pairs(*({contrast.of: level} for level in contrast.levels)):
                for other, measure in ((other, measure) for other in others for measure in self.measures):
                    within = {
                        name: other.levels[name] if level is None else level for name, level in one.levels.items()
                    }
                    if matches(within, contrast.where) and (difference := self.difference(one, other, measure)):
                        names = {
                            "contrast": " − ".join(map(as_text, contrast.levels)),
                            "value": "log " * measure.log + measure.column,
                        }
                        found.append(names | within | dict.fromkeys(contrasted) | difference)
            if not found and not lenient:
                raise InputError(
                    f"no two groups differ in {contrast.of} alone, so there is nothing to contrast; "
                    "check `where`, or drop from `by` what goes with it."
                )
            rows += found
        unused = {name for name in self._with([each.of for each in wanted]) if all(row[name] is None for row in rows)}
        return [
            {name: cell for name, cell in row.items() if name not in unused} | {"p": p, "p_uncorrected": row["p"]}
            for row, p in zip(rows, holm([row["p"] for row in rows]), strict=True)
        ]


def _name(row: Row, columns: Sequence[str]) -> str:
    return repr([row.get(name) for name in columns])


def _has(group: Group, wanted: Mapping[str, Any]) -> bool:
    return all(same(group.levels.get(name), level) for name, level in wanted.items())


def _bounds(found: Estimate | None, measure: Measure) -> tuple[float | None, ...]:
    """The value, and its interval's two ends."""
    if found is None:
        return None, None, None
    bounds = (found.value, *(found.wilson(measure.limits[1]) if measure.is_share else found.interval()))
    if measure.log:
        return tuple(None if each is None else _exp(each) for each in bounds)
    return tuple(None if each is None else min(max(each, measure.limits[0]), measure.limits[1]) for each in bounds)


def _exp(value: float) -> float:
    return math.exp(value) if value < 709 else math.inf
