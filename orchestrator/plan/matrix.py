"""A plan's axes, and the combinations of their values that `exclude`, `sample` and `--where` leave."""

import heapq
import itertools
import json
import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.errors import InputError, suggest, without_password
from orchestrator.plan.syntax import PlanNode, scalar
from orchestrator.tables import as_text
from orchestrator.task.keys import digest

MAX_CELLS = 100_000

Point = dict[str, int]
"""For each of some axes, the index of a value."""


def label_of(value: Any) -> Any:
    """What stands for an unnamed value in tables: itself, or its JSON if it is a list or a mapping."""
    if isinstance(value, dict | list):
        return json.dumps(value, sort_keys=True, ensure_ascii=False)
    return str(value) if isinstance(value, str) else value


def _name_label(name: str) -> Any:
    """A name such as `12` sorts and plots as a number, provided that no spelling is lost."""
    value = scalar(name)
    return value if type(value) in (int, float) and as_text(value) == name else name


@dataclass(frozen=True)
class Axis:
    name: str
    labels: list[Any]
    values: list[PlanNode]

    @classmethod
    def read(cls, name: str, node: PlanNode) -> Self:
        if isinstance(node.value, dict):
            axis = cls(name, [_name_label(label) for label in node.value], list(node.value.values()))
        else:
            axis = cls(name, [label_of(item.plain()) for item in node.items()], node.items())
        if not axis.values:
            raise node.place.error(f"matrix.{name}", "an axis needs values; give a list, or a mapping of named values.")
        seen = set()
        for label, value in zip(axis.labels, axis.values, strict=True):
            if as_text(label) in seen:
                raise value.place.error(f"matrix.{name}", f"the value {as_text(label)} is there twice; remove one.")
            seen.add(as_text(label))
        return axis

    def find(self, value: Any) -> int | None:
        wanted = label_of(value)
        for index, label in enumerate(self.labels):
            if as_text(label) == as_text(wanted) or ({type(label), type(wanted)} == {int, float} and label == wanted):
                return index
        return None

    def require(self, node: PlanNode, field: str, more: str = "") -> int:
        if (index := self.find(node.plain())) is None:
            text = as_text(node.plain())
            raise node.place.error(
                field, f"{self.name} has no value {text}; {suggest(text, map(as_text, self.labels))}{more}"
            )
        return index


class Matrix:
    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = {axis.name: axis for axis in axes}
        self._kept = {axis.name: list(range(len(axis.values))) for axis in axes}
        self._excluded: list[dict[str, set[int]]] = []
        self._drawn: list[Point] = [{}]
        """The combinations that `sample` chose, on the axes that it is over."""

    def axis(self, name: str, node: PlanNode, field: str) -> Axis:
        if name not in self.axes:
            raise node.place.error(field, f"unknown axis '{name}'; {suggest(name, self.axes)}")
        return self.axes[name]

    def exclude(self, rule: PlanNode, overridden: Collection[str]) -> None:
        """Drop the combinations that match a rule. Only on an axis that `--set` changed may it name absent values."""
        matches = {}
        for name, values in rule.mapping("exclude").items():
            axis = self.axis(name, values, "exclude")
            nodes = [values] if values.value is None else values.items()
            if not nodes:
                raise values.place.error(f"exclude.{name}", "an empty list matches nothing; remove the rule.")
            found = (axis.find(n.plain()) if name in overridden else axis.require(n, f"exclude.{name}") for n in nodes)
            matches[name] = {index for index in found if index is not None}
        if not matches:
            raise rule.place.error("exclude", "a rule needs at least one `axis: value`.")
        self._excluded.append(matches)

    def sample(self, count: int, seed: int, over: Sequence[str]) -> None:
        """A higher count begins with the same draws. In all but a huge grid, so do other axis values."""
        names, generator = [name for name in self.axes if name in over], random.Random(seed)
        rules = [rule for rule in self._excluded if rule.keys() <= {*names}]
        sizes, seen, self._drawn = [len(self.axes[name].values) for name in names], set[tuple[int, ...]](), []
        if math.prod(sizes) <= MAX_CELLS:
            grid = (dict(zip(names, row, strict=True)) for row in itertools.product(*map(range, sizes)))
            allowed = (point for point in grid if _allowed(point, rules))
            self._drawn = heapq.nsmallest(count, allowed, lambda point: digest([seed, self.labels(point)]))
            return
        while len(self._drawn) < count and len(seen) < min(math.prod(sizes), 10 * MAX_CELLS):
            if (draw := tuple(map(generator.randrange, sizes))) not in seen:
                seen.add(draw)
                point = dict(zip(names, draw, strict=True))
                self._drawn += [point] * _allowed(point, rules)

    def keep(self, name: str, values: Sequence[PlanNode]) -> None:
        axis = self.axis(name, values[0], "")
        self._kept[name] = sorted({axis.require(value, "") for value in values})

    def points(self, names: Collection[str]) -> list[Point]:
        """The distinct combinations on these axes that occur in the filtered product, in the plan's order."""
        shown = [name for name in self.axes if name in names]
        hidden = [name for name in self.axes if name not in names and any(name in rule for rule in self._excluded)]
        sampled = [name for name in shown + hidden if self._drawn and name in self._drawn[0]]
        kept = (point for point in self._drawn if all(index in self._kept[name] for name, index in point.items()))
        drawn = [
            dict(zip(sampled, row, strict=True)) for row in {tuple(map(point.__getitem__, sampled)) for point in kept}
        ]
        free = [name for name in shown + hidden if name not in sampled]
        if (count := len(drawn) * math.prod(len(self._kept[name]) for name in free)) > MAX_CELLS:
            raise InputError(
                f"{' × '.join(shown + hidden)} has {count:,} combinations, over {MAX_CELLS:,}; split the plan."
            )
        whole = (point | rest for point, rest in itertools.product(drawn, self._product(free)))
        found = {tuple(map(point.__getitem__, shown)) for point in whole if _allowed(point, self._excluded)}
        return [dict(zip(shown, row, strict=True)) for row in sorted(found)]

    def _product(self, names: list[str]) -> list[Point]:
        return [dict(zip(names, row, strict=True)) for row in itertools.product(*(self._kept[name] for name in names))]

    def labels(self, point: Point) -> dict[str, Any]:
        labels = {name: self.axes[name].labels[index] for name, index in point.items()}
        # They name folders, runs and rows, so an address is without its password.
        return labels | {name: without_password(each) for name, each in labels.items() if isinstance(each, str)}


def _allowed(point: Point, rules: Sequence[dict[str, set[int]]]) -> bool:
    return not any(all(point[name] in values for name, values in rule.items()) for rule in rules)
