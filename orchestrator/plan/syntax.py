"""Parses YAML into nodes that know their file and line."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from orchestrator.errors import InputError, suggest
from orchestrator.task.files import Text


@dataclass(frozen=True, slots=True)
class Place:
    where: str
    """`plan.yaml:12`, or the option on the command line."""
    base: Path
    """Where relative paths start."""

    def error(self, field: str, problem: str) -> InputError:
        return InputError(f"{self.where}: {field}: {problem}" if field else f"{self.where}: {problem}")


@dataclass(frozen=True, slots=True)
class PlanNode:
    value: Any
    """A scalar, a list of nodes, a dict of nodes, or a step's result."""
    place: Place
    patches: tuple[tuple[tuple[str, ...], PlanNode], ...] = ()
    """For a `$name`: what `--set` changes inside the value, once that is known."""
    key: Place | None = None
    """Where its key stands, if the value came from elsewhere through a `$name`."""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: node.plain() for name, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def child(self, name: str | int) -> PlanNode | None:
        if isinstance(self.value, dict):
            return self.value.get(name)
        if isinstance(self.value, list) and str(name).isdecimal() and int(name) < len(self.value):
            node: PlanNode = self.value[int(name)]
            return node
        return None

    def mapping(self, field: str, allowed: Iterable[str] | None = None) -> dict[str, PlanNode]:
        """The entries of a mapping; null is an empty one."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.place.error(field, "expected a mapping, written as `name: value`.")
        for name, node in self.value.items():
            if allowed is not None and name not in allowed:
                raise (node.key or node.place).error(
                    f"{field}.{name}".lstrip("."), f"unknown key; {suggest(name, allowed)}"
                )
        return self.value

    def items(self) -> list[PlanNode]:
        """The items of a list; a single value is a list of one, and null an empty list."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def with_value(self, path: Sequence[str], new: PlanNode) -> PlanNode:
        """A copy in which the value at `path` is `new`."""
        if not path:
            return new
        if isinstance(self.value, str) and self.value.startswith("$"):
            return replace(self, patches=(*self.patches, (tuple(path), new)))
        child = self.child(path[0])
        if isinstance(self.value, list) and child is not None:
            items = list(self.value)
            items[int(path[0])] = child.with_value(path[1:], new)
            return PlanNode(items, self.place)
        if self.value is not None and not isinstance(self.value, dict):
            raise new.place.error("", f"the value there has no field '{path[0]}'; set it as a whole.")
        changed = (child or PlanNode(None, new.place)).with_value(path[1:], new)
        return PlanNode({**(self.value or {}), path[0]: changed}, self.place)


MAX_DEPTH = 32
MAX_VALUES = 200_000
"""Counted with aliases expanded."""

_WORDS = {
    spelling: value
    for word, value in [("null", None), ("true", True), ("false", False)]
    for spelling in (word, word.title(), word.upper())
} | {"": None, "~": None}
# Digits with a leading zero, such as 007, are a word: read as a number they would lose the zeros.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]{0,99})(\.[0-9]*)?)([eE][-+]?[0-9]{1,3})?")


def scalar(text: str) -> Any:
    """What unquoted text means."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def scalar_node(value: Any, place: Place) -> PlanNode:
    return PlanNode(Text.at(value, place.base) if isinstance(value, str) else value, place)


def parse(text: str, place_of: Callable[[int], Place]) -> PlanNode:
    """Parse one document. `place_of` turns a line number into a place."""
    try:
        return _Parser(YAML(typ="safe", pure=True).parse(text), place_of).document()
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        problem = f"{error.problem}"
        if error.context_mark is not None and error.context_mark.line + 1 != line:
            problem += f" {error.context} that starts on line {error.context_mark.line + 1}"
        fix = (
            "indent with spaces"
            if "'\\t'" in problem
            else "check the indentation and brackets, and quote text that holds : # { or ["
        )
        raise place_of(line).error("", f"not valid YAML ({problem}); {fix}.") from None
    except ReaderError as error:
        raise place_of(text.count("\n", 0, error.position) + 1).error("", "a control character; remove it.") from None


class _Parser:
    def __init__(self, stream: Iterator[Any], place_of: Callable[[int], Place]) -> None:
        self._stream = stream
        self._place_of = place_of
        self._anchors: dict[str, tuple[PlanNode, int, int]] = {}
        self._count = 0
        self._deepest = 0

    def document(self) -> PlanNode:
        root = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, 0)
                if root is not None and node.value is not None:
                    raise node.place.error("", "a second YAML document; keep one plan in a file.")
                root = root or node
        return root or PlanNode(None, self._place_of(1))

    def _place(self, event: Any) -> Place:
        return self._place_of(event.start_mark.line + 1)

    def _grow(self, values: int, depth: int, place: Place) -> None:
        self._count += values
        self._deepest = max(self._deepest, depth)
        if self._count > MAX_VALUES:
            raise place.error("", f"more than {MAX_VALUES:,} values with aliases expanded; move data into files.")
        if depth > MAX_DEPTH:
            raise place.error("", f"nested more than {MAX_DEPTH} levels deep; flatten it.")

    def _node(self, event: Any, depth: int) -> PlanNode:
        place = self._place(event)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(
                    "", f"the alias *{event.anchor} has no anchor before it; define it or quote the text."
                )
            node, size, height = self._anchors[event.anchor]
            self._grow(size, depth + height, place)
            return node
        if event.tag is not None:
            raise place.error("", f"plans have no YAML tags such as {event.tag}; remove it or quote the text.")
        count, deepest, self._deepest = self._count, self._deepest, 0
        self._grow(1, depth, place)
        if isinstance(event, events.ScalarEvent):
            node = scalar_node(event.value if event.style else scalar(event.value), place)
        elif isinstance(event, events.SequenceStartEvent):
            node = PlanNode([self._node(item, depth + 1) for item in self._until(events.SequenceEndEvent)], place)
        else:
            node = PlanNode(self._mapping(depth), place)
        if event.anchor:
            self._anchors[event.anchor] = (node, self._count - count, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), end):
            yield event

    def _mapping(self, depth: int) -> dict[str, PlanNode]:
        entries: dict[str, PlanNode] = {}
        for key in self._until(events.MappingEndEvent):
            place = self._place(key)
            if not isinstance(key, events.ScalarEvent):
                raise place.error("", "a key must be a plain word; quote it if it holds brackets.")
            if key.value in entries:
                raise place.error(key.value, f"this key is also at {entries[key.value].place.where}; remove one.")
            entries[key.value] = replace(self._node(next(self._stream), depth + 1), place=place)
        merged = entries.pop("<<").items() if "<<" in entries else []
        for other in merged:
            entries = other.mapping("<<") | entries
        return entries
