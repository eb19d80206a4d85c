"""Applies `--set NAME=VALUE` to a plan."""

from orchestrator.errors import suggest
from orchestrator.plan.matrix import Axis
from orchestrator.plan.nodes import Node, Place
from orchestrator.plan.parser import MAX_DEPTH, parse, scalar, scalar_node
from orchestrator.plan.references import references
from orchestrator.task.origin import origin


def split_option(flag: str, option: str) -> tuple[str, Node]:
    """Read `NAME=VALUE`. The value is YAML if it starts with a bracket or a quote, and else one word or number."""
    place = Place(f"{flag} {option}", origin().folder)
    name, equals, text = (part.strip() for part in option.partition("="))
    if not equals or not name:
        raise place.error("", "expected NAME=VALUE.")
    return name, parse(text, lambda _: place) if text.startswith(("[", "{", '"', "'")) else scalar_node(
        scalar(text), place
    )


def apply_override(root: Node, option: str) -> tuple[Node, str]:
    """The changed plan, and the name of the variable, axis or step that was changed."""
    target, value = split_option("--set", option)
    name, *path = target.split(".")
    sections = {
        section: node.mapping(section) for section in ("vars", "matrix", "steps") if (node := root.child(section))
    }
    section = next((section for section, entries in sections.items() if name in entries), None)
    if section is None:
        names = [known for entries in sections.values() for known in entries]
        raise value.place.error("", f"'{name}' is not a variable, an axis or a step; {suggest(name, names)}")
    current = sections[section][name]
    for _ in range(MAX_DEPTH if section == "matrix" else 0):  # Its named values may stand in a variable.
        whole = next((each for each in references(current, name) if each.node is current and not each.in_text), None)
        if whole and whole.name in sections.get("vars", {}):
            current = whole.within(sections["vars"][whole.name])
    if section == "steps":
        if not path:
            raise value.place.error(
                "", f"'{name}' is a step; name one of its parameters, as in {name}.PARAMETER=VALUE."
            )
        if path[0] not in ("resources", "params"):
            path.insert(0, "params")
    elif section == "matrix" and isinstance(current.value, dict):
        axis, names = Axis.read(name, current), list(current.value)
        if path:
            axis.require(Node(path[0], value.place), "")
        elif not isinstance(value.value, dict):
            chosen = [names[axis.require(item, "")] for item in value.items()]
            value = Node({label: current.value[label] for label in chosen}, value.place)
    return root.with_value([section, name, *path], value), name
