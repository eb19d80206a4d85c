"""Reads a plan's file, and applies `--set` and `--where` to it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from orchestrator.errors import InputError, suggest
from orchestrator.plan.matrix import MAX_CELLS, Axis, Matrix
from orchestrator.plan.references import NAME, Variables, references
from orchestrator.plan.syntax import MAX_DEPTH, Place, PlanNode, parse, scalar, scalar_node
from orchestrator.plan.validation import validate
from orchestrator.task.base import Params
from orchestrator.task.files import File, locate, origin
from orchestrator.task.registry import ROOT, Registry, Source


def split_option(flag: str, option: str) -> tuple[str, PlanNode]:
    """Read `NAME=VALUE`. The value is YAML if it starts with a bracket or a quote, and else one word or number."""
    place = Place(f"{flag} {option}", origin().folder)
    name, equals, text = (part.strip() for part in option.partition("="))
    if not equals or not name:
        raise place.error("", "expected NAME=VALUE.")
    return name, parse(text, lambda _: place) if text.startswith(("[", "{", '"', "'")) else scalar_node(
        scalar(text), place
    )


def apply_override(root: PlanNode, option: str) -> tuple[PlanNode, str]:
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
        is_own = (given := current.child("params")) and given.child(path[0])
        if path[0] not in ("resources", "params") and (is_own or path[0] not in ("partial", "timeout", "priority")):
            path.insert(0, "params")
    elif section == "matrix" and isinstance(current.value, dict):
        axis, names = Axis.read(name, current), list(current.value)
        others = f" For other values, write --set '{name}={{LABEL: VALUE}}'."
        if path:
            axis.require(PlanNode(path[0], value.place), "", others)
        elif not isinstance(value.value, dict):
            chosen = [names[axis.require(item, "", others)] for item in value.items()]
            value = PlanNode({label: current.value[label] for label in chosen}, value.place)
    return root.with_value([section, name, *path], value), name


MAX_BYTES = 1 << 20
SHIPPED = ROOT / "plans"
SECTIONS = ("name", "vars", "matrix", "exclude", "sample", "include", "steps")
STEP_KEYS = ("task", "params", "resources", "gather", "partial", "timeout", "priority")


class Sample(Params):
    """A random part of the matrix."""

    count: Annotated[int, Field(ge=1, le=MAX_CELLS)]
    """Combinations. Raising it keeps the earlier ones."""
    seed: int = 0
    over: list[str] = []
    """The axes to draw from, by default all. Each draw is crossed with the others."""


@dataclass(frozen=True)
class Plan:
    name: str
    path: Path
    text: str
    overrides: tuple[str, ...]
    where: tuple[str, ...]
    variables: dict[str, PlanNode]
    matrix: Matrix
    steps: dict[str, PlanNode]
    registry: Registry
    is_narrowed: bool
    """Whether overrides or `--where` have changed the axes, so that a job may lack some of its usual cells."""


def shipped_plans() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find_plan(plan: str) -> Path:
    """A path, or else the name of a shipped plan."""
    if locate(plan).is_file():
        return Path(plan)
    if plan in shipped_plans():
        return SHIPPED / f"{plan}.yaml"
    choices = [*shipped_plans(), *(str(path) for path in Path(plan).parent.glob("*.y*ml"))]
    raise InputError(f"'{plan}' is neither a plan file nor a shipped plan; {suggest(plan, choices)}")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB; move data into files of its own.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def read_plan(path: Path, overrides: Sequence[str] = (), where: Sequence[str] = ()) -> Plan:
    text, base = _read_text(locate(path)), path.absolute().parent
    root = parse(text, lambda line: Place(f"{path}:{line}", base))
    _check_outline(root)
    overridden = set()
    for override in overrides:
        root, name = apply_override(root, override)
        overridden.add(name)

    variables = Variables(_section(root, "vars").mapping("vars"), overridden)
    axes = _section(root, "matrix").mapping("matrix")
    matrix = Matrix([Axis.read(name, variables.fill(node, f"matrix.{name}")) for name, node in axes.items()])
    overridden |= {name for name, node in axes.items() if variables.is_overridden(node)}
    for rule in variables.fill(_section(root, "exclude"), "exclude").items():
        matrix.exclude(rule, overridden)
    if (node := variables.fill(_section(root, "sample"), "sample")).value is not None:
        sample = validate(Sample, node, "sample")
        over = [matrix.axis(name, node, "sample.over").name for name in sample.over or matrix.axes]
        matrix.sample(sample.count, sample.seed, over)
    _select(matrix, where)
    if not matrix.points([]):
        raise _section(root, "exclude").place.error("exclude", "no combination of axis values is left; exclude fewer.")

    name_node = variables.fill(_section(root, "name"), "name")
    name = path.stem if name_node.value is None else name_node.value
    if not isinstance(name, str) or not 0 < len(name.strip()) <= 200:
        raise name_node.place.error("name", "expected text of 1 to 200 characters.")
    sources = [_read_source(node) for node in variables.fill(_section(root, "include"), "include").items()]
    steps = _section(root, "steps").mapping("steps")
    return Plan(
        str(name),
        Path(os.path.normpath(path.absolute())),
        text,
        tuple(overrides),
        tuple(where),
        variables.resolved,
        matrix,
        steps,
        Registry(sources),
        bool(where or overridden & axes.keys()),
    )


def _section(root: PlanNode, name: str) -> PlanNode:
    return root.child(name) or PlanNode(None, root.place)


def _check_outline(root: PlanNode) -> None:
    root.mapping("", SECTIONS)
    owners: dict[str, str] = {}
    for section in ("vars", "matrix", "steps"):
        for name, node in _section(root, section).mapping(section).items():
            if not re.fullmatch(NAME, name):
                raise node.place.error(
                    f"{section}.{name}", "a name starts with a letter and holds letters, digits, _ and -."
                )
            if owners.setdefault(name, section) != section:
                raise node.place.error(
                    f"{section}.{name}", f"this name is already used under {owners[name]}; rename one."
                )
            if section == "steps":
                node.mapping(f"steps.{name}", STEP_KEYS)
    if "steps" not in owners.values():
        raise _section(root, "steps").place.error("steps", "a plan needs at least one step.")


def _select(matrix: Matrix, where: Sequence[str]) -> None:
    wanted: dict[str, list[PlanNode]] = {}
    for option in where:
        name, node = split_option("--where", option)
        whole = node.value in (None, []) or matrix.axis(name, node, "").find(node.plain()) is not None
        wanted.setdefault(name, []).extend([node] if whole else node.items())
    for name, values in wanted.items():
        matrix.keep(name, values)


def _read_source(node: PlanNode) -> Source:
    try:
        path = File.of(node.value).path
    except InputError as error:
        raise node.place.error("include", str(error)) from None
    return Source(path, _read_text(path))
