"""Finds and replaces `$name` and `${name}` in a plan's values."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orchestrator.errors import suggest
from orchestrator.plan.nodes import Node
from orchestrator.plan.parser import MAX_DEPTH, MAX_VALUES
from orchestrator.tables import as_text
from orchestrator.task.files import Text

NAME = r"[^\W\d][\w-]*"
_PATH = rf"{NAME}(?:\.[\w-]+)*"
_WHOLE = re.compile(rf"\$({_PATH})|\$\{{({_PATH})\}}")
_INSIDE = re.compile(rf"\$\$|\$\{{({_PATH})\}}")
MAX_TEXT = 1 << 20


@dataclass(frozen=True)
class Reference:
    path: str
    """`size.layers`."""
    node: Node
    field: str
    in_text: bool

    @property
    def name(self) -> str:
        return self.path.partition(".")[0]

    def fail(self, problem: str) -> Exception:
        return self.node.place.error(self.field, problem)

    def within(self, value: Node) -> Node:
        """Follow the path's fields into the value of its name."""
        for part in self.path.split(".")[1:]:
            if (child := value.child(part)) is None:
                fix = suggest(part, value.value) if isinstance(value.value, dict) else "only a mapping has fields."
                raise self.fail(f"${self.path}: the value at {value.place.where} has no field '{part}'; {fix}")
            value = child
        return value


def references(node: Node, field: str) -> Iterator[Reference]:
    if isinstance(node.value, dict | list):
        for name, child in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            yield from references(child, f"{field}.{name}")
    elif isinstance(node.value, str):
        if whole := _WHOLE.fullmatch(node.value):
            yield Reference(whole[1] or whole[2], node, field, in_text=False)
        else:
            yield from (Reference(path, node, field, in_text=True) for path in _INSIDE.findall(node.value) if path)
    for _, patch in node.patches:
        yield from references(patch, field)


def substitute(node: Node, field: str, look_up: Callable[[Reference], Node]) -> Node:
    if isinstance(node.value, dict):
        return Node(
            {name: substitute(child, f"{field}.{name}", look_up) for name, child in node.value.items()}, node.place
        )
    if isinstance(node.value, list):
        return Node([substitute(child, f"{field}.{i}", look_up) for i, child in enumerate(node.value)], node.place)
    if not isinstance(node.value, str) or "$" not in node.value:
        return node
    if whole := _WHOLE.fullmatch(node.value):
        result = look_up(Reference(whole[1] or whole[2], node, field, in_text=False))
    else:
        result = _fill(node, field, look_up)
    for path, patch in node.patches:
        result = result.with_value(path, substitute(patch, field, look_up))
    return Node(result.value, result.place, key=node.place)


def within_limits(node: Node, field: str) -> Node:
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


def _fill(node: Node, field: str, look_up: Callable[[Reference], Node]) -> Node:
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
    return Node(Text.at(text, base), node.place)
