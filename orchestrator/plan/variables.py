"""A plan's variables, which may be defined by other variables."""

from orchestrator.errors import suggest
from orchestrator.plan.nodes import Node
from orchestrator.plan.parser import MAX_DEPTH
from orchestrator.plan.references import Reference, references, substitute, within_limits


class Variables:
    def __init__(self, written: dict[str, Node], overridden: set[str]) -> None:
        self._written = written
        self._overridden = overridden
        self._open: list[str] = []
        self.resolved: dict[str, Node] = {}
        for name in written:
            self._resolve(name)

    def fill(self, node: Node, field: str) -> Node:
        return within_limits(substitute(node, field, self._look_up), field)

    def is_overridden(self, node: Node) -> bool:
        names = {reference.name for reference in references(node, "")}
        return any(name in self._overridden or self.is_overridden(self._written[name]) for name in names)

    def _resolve(self, name: str) -> Node:
        if name not in self.resolved:
            self._open.append(name)
            self.resolved[name] = self.fill(self._written[name], f"vars.{name}")
            self._open.pop()
        return self.resolved[name]

    def _look_up(self, reference: Reference) -> Node:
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
