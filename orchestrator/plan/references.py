"""`$name` references in a plan's values, and the variables that they can name."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from orchestrator.errors import InputError, suggest
from orchestrator.plan.syntax import MAX_DEPTH, MAX_VALUES, PlanNode, scalar, scalar_node
from orchestrator.tables import as_text
from orchestrator.task.files import Text

NAME = r"[^\W\d][\w-]*"
_PATH = rf"{NAME}(?:\.[\w-]+)*"
_WHOLE = re.compile(rf"\$({_PATH})|\$\{{({_PATH})\}}")
_INSIDE = re.compile(rf"\$\$|\$\{{({_PATH})\}}")
_CALL = re.compile(r"\$(range|logspace)\((.*)\)")
MAX_TEXT = 1 << 20


@dataclass(frozen=True)
class Reference:
    path: str
    """`size.layers`."""
    node: PlanNode
    field: str
    in_text: bool

    @property
    def name(self) -> str:
        return self.path.partition(".")[0]

    def fail(self, problem: str) -> Exception:
        return self.node.place.error(self.field, problem)

    def within(self, value: PlanNode) -> PlanNode:
        """Follow the path's fields into the value of its name."""
        for part in self.path.split(".")[1:]:
            if (child := value.child(part)) is None:
                fix = suggest(part, value.value) if isinstance(value.value, dict) else "only a mapping has fields."
                raise self.fail(f"${self.path}: the value at {value.place.where} has no field '{part}'; {fix}")
            value = child
        return value


def references(node: PlanNode, field: str) -> Iterator[Reference]:
    if isinstance(node.value, dict | list):
        for name, child in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            yield from references(child, f"{field}.{name}")
    elif isinstance(node.value, str):
        if call := _CALL.fullmatch(node.value):
            yield from (each for argument in _arguments(call, node) for each in references(argument, field))
        elif re.match(r"\$(a?range|logspace|linspace) *\(", node.value):
            usage = "write $range(START, END) or $logspace(FIRST, LAST, COUNT); within [] or {}, in quotes."
            raise node.place.error(field, f"'{node.value}' is no range; {usage}")
        elif whole := _WHOLE.fullmatch(node.value):
            yield Reference(whole[1] or whole[2], node, field, in_text=False)
        else:
            yield from (Reference(path, node, field, in_text=True) for path in _INSIDE.findall(node.value) if path)
    for _, patch in node.patches:
        yield from references(patch, field)


def substitute(node: PlanNode, field: str, look_up: Callable[[Reference], PlanNode]) -> PlanNode:
    if isinstance(node.value, dict):
        return PlanNode(
            {name: substitute(child, f"{field}.{name}", look_up) for name, child in node.value.items()}, node.place
        )
    if isinstance(node.value, list):
        return PlanNode([substitute(child, f"{field}.{i}", look_up) for i, child in enumerate(node.value)], node.place)
    if not isinstance(node.value, str) or "$" not in node.value:
        return node
    if call := _CALL.fullmatch(node.value):
        numbers = [substitute(argument, field, look_up).value for argument in _arguments(call, node)]
        try:
            if any(isinstance(each, float) and not 1e-150 < (abs(each) or 1) < 1e150 for each in numbers):
                raise InputError("a number here is too large or too small; change it.")
            values = (_range if call[1] == "range" else _logspace)(numbers)
        except InputError as error:
            raise node.place.error(field, str(error)) from None
        result = PlanNode([PlanNode(value, node.place) for value in values], node.place)
    elif whole := _WHOLE.fullmatch(node.value):
        result = look_up(Reference(whole[1] or whole[2], node, field, in_text=False))
    else:
        result = _fill(node, field, look_up)
    for path, patch in node.patches:
        result = result.with_value(path, substitute(patch, field, look_up))
    return PlanNode(result.value, result.place, key=node.place)


def _arguments(call: re.Match[str], node: PlanNode) -> list[PlanNode]:
    return [scalar_node(scalar(text.strip()), node.place) for text in call[2].split(",")]


def _range(numbers: list[Any]) -> list[Any]:
    if len(numbers) not in (2, 3) or any(type(each) not in (int, float) for each in numbers) or numbers[2:] == [0]:
        raise InputError("expected $range(START, END) or $range(START, END, STEP), with numbers.")
    start, end, step = (Decimal(str(each)) for each in [*numbers, 1][:3])  # So that 0.1 + 0.2 is 0.3.
    if not 0 < (count := math.ceil((end - start) / step)) <= MAX_VALUES:
        raise InputError(f"this gives {max(count, 0):,} values, as its end is left out; change it.")
    kind = int if all(isinstance(each, int) for each in numbers) else float
    return [kind(start + step * number) for number in range(count)]


def _logspace(numbers: list[Any]) -> list[Any]:
    fits = len(numbers) == 3 and all(type(each) in (int, float) and each > 0 for each in numbers)
    if not (fits and isinstance(numbers[2], int) and 2 <= numbers[2] <= MAX_VALUES):
        raise InputError("expected $logspace(FIRST, LAST, COUNT), with both ends above 0 and a count of at least 2.")
    first, last, count = numbers
    between = [first * (last / first) ** (number / (count - 1)) for number in range(1, count - 1)]
    if isinstance(first, int) and isinstance(last, int):
        return list(dict.fromkeys([first, *map(round, between), last]))
    return list(dict.fromkeys([float(first), *(float(f"{each:.3g}") for each in between), float(last)]))


def within_limits(node: PlanNode, field: str) -> PlanNode:
    """Variables multiply as aliases do."""
    level, count = [node], 0
    for _ in range(MAX_DEPTH + 1):
        groups = [
            each.value.values() if isinstance(each.value, dict) else each.value
            for each in level
            if isinstance(each.value, dict | list)
        ]
        if not groups:
            return node
        if (count := count + sum(map(len, groups))) > MAX_VALUES:
            break
        level = [child for group in groups for child in group]
    raise node.place.error(
        field, f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels with variables filled in; move data into files."
    )


def _fill(node: PlanNode, field: str, look_up: Callable[[Reference], PlanNode]) -> PlanNode:
    base, size = node.place.base, 0

    def text_for(match: re.Match[str]) -> str:
        nonlocal base, size
        if not match[1]:
            return "$"
        reference = Reference(match[1], node, field, in_text=True)
        value = look_up(reference).value
        if not isinstance(value, str | int | float):
            raise reference.fail(f"${{{reference.path}}} is not text or a number, so it cannot stand inside text.")
        if match.start() == 0 and isinstance(value, Text):
            base = value.base  # In `${folder}/file`, the path starts where the folder's does.
        if (size := size + len(as_text(value))) > MAX_TEXT:
            raise reference.fail(f"the text grows beyond {MAX_TEXT:,} characters; move it into a file.")
        return as_text(value)

    text = _INSIDE.sub(text_for, node.value)
    return PlanNode(Text.at(text, base), node.place)


class Variables:
    def __init__(self, written: dict[str, PlanNode], overridden: set[str]) -> None:
        self._written = written
        self._overridden = overridden
        self._open: list[str] = []
        self.resolved: dict[str, PlanNode] = {}
        for name in written:
            self._resolve(name)

    def fill(self, node: PlanNode, field: str) -> PlanNode:
        return within_limits(substitute(node, field, self._look_up), field)

    def is_overridden(self, node: PlanNode) -> bool:
        names = {reference.name for reference in references(node, "")}
        return any(name in self._overridden or self.is_overridden(self._written[name]) for name in names)

    def _resolve(self, name: str) -> PlanNode:
        if name not in self.resolved:
            self._open.append(name)
            self.resolved[name] = self.fill(self._written[name], f"vars.{name}")
            self._open.pop()
        return self.resolved[name]

    def _look_up(self, reference: Reference) -> PlanNode:
        if reference.name not in self._written:
            raise reference.fail(
                f"${reference.name} is not a variable, and only those can be used here; "
                f"{suggest(reference.name, self._written)}"
            )
        if reference.name in self._open:
            raise reference.fail(f"variables form a cycle ({' → '.join([*self._open, reference.name])}); break it.")
        if len(self._open) > MAX_DEPTH:
            raise reference.fail(f"variables refer to variables more than {MAX_DEPTH} levels deep; flatten them.")
        return reference.within(self._resolve(reference.name))
