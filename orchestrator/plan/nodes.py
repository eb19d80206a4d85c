"""A plan's values, each with the place where it was written."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, suggest


@dataclass(frozen=True, slots=True)
class Place:
    where: str
    """`plan.yaml:12`, or the option on the command line."""
    base: Path
    """Where relative paths start."""

    def error(self, field: str, problem: str) -> InputError:
        return InputError(f"{self.where}: {field}: {problem}" if field else f"{self.where}: {problem}")


@dataclass(frozen=True, slots=True)
class Node:
    value: Any
    """A scalar, a list of nodes, a dict of nodes, or a step's result."""
    place: Place
    patches: tuple[tuple[tuple[str, ...], Node], ...] = ()
    """For a `$name`: what `--set` changes inside the value, once that is known."""
    key: Place | None = None
    """Where its key stands, if the value came from elsewhere through a `$name`."""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: node.plain() for name, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def child(self, name: str | int) -> Node | None:
        if isinstance(self.value, dict):
            return self.value.get(name)
        if isinstance(self.value, list) and str(name).isdecimal() and int(name) < len(self.value):
            node: Node = self.value[int(name)]
            return node
        return None

    def mapping(self, field: str, allowed: Iterable[str] | None = None) -> dict[str, Node]:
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

    def items(self) -> list[Node]:
        """The items of a list; a single value is a list of one, and null an empty list."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def with_value(self, path: Sequence[str], new: Node) -> Node:
        """A copy in which the value at `path` is `new`."""
        if not path:
            return new
        if isinstance(self.value, str) and self.value.startswith("$"):
            return replace(self, patches=(*self.patches, (tuple(path), new)))
        child = self.child(path[0])
        if isinstance(self.value, list) and child is not None:
            items = list(self.value)
            items[int(path[0])] = child.with_value(path[1:], new)
            return Node(items, self.place)
        if self.value is not None and not isinstance(self.value, dict):
            raise new.place.error("", f"the value there has no field '{path[0]}'; set it as a whole.")
        changed = (child or Node(None, new.place)).with_value(path[1:], new)
        return Node({**(self.value or {}), path[0]: changed}, self.place)
