"""The commands that help to write a plan, and the JSON Schema that editors check it against."""

import inspect
import json
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from pydantic_core import to_jsonable_python

from orchestrator.cli.output import print_rows, say
from orchestrator.errors import InputError, suggest
from orchestrator.plan.reader import SHIPPED, Sample, find_plan, read_plan, shipped_plans
from orchestrator.plan.study import Options, Resources
from orchestrator.tables import as_text
from orchestrator.task.base import Derived
from orchestrator.task.keys import models_in
from orchestrator.task.registry import Registry

WithPlan = Annotated[str | None, typer.Option("--plan", metavar="PLAN", help="Also the tasks that this plan includes.")]


def _registry(plan: str | None) -> Registry:
    return read_plan(find_plan(plan)).registry if plan else Registry()


def init(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A shipped plan.", autocompletion=shipped_plans)
    ] = None,
    output: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="By default NAME.yaml.")] = None,
) -> None:
    """Copy a shipped plan, and the schema that editors check it against. Without a name, list them."""
    if name is None:
        abouts = {
            each: (SHIPPED / f"{each}.yaml").read_text(encoding="utf-8").splitlines()[1] for each in shipped_plans()
        }
        print_rows(["plan", "what it is"], [[each, about.lstrip("# ")] for each, about in abouts.items()])
        return
    if name not in shipped_plans():
        raise InputError(f"no shipped plan is called '{name}'; {suggest(name, shipped_plans())}")
    output = output or Path(f"{name}.yaml")
    if output.exists():
        raise InputError(f"{output} exists already; name another file, as in `orchestrator init {name} mine.yaml`.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # Under another file name it is another study, which gets an MLflow experiment of its own.
        text = (SHIPPED / f"{name}.yaml").read_text(encoding="utf-8")
        output.write_text(text if output.stem == name else text.replace(f"\nname: {name}\n", "\n"), encoding="utf-8")
        if not (beside := output.with_name(FILE)).exists() or TITLE in beside.read_text(
            encoding="utf-8", errors="replace"
        ):
            shutil.copyfile(SHIPPED / FILE, beside)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}.") from None
    say(f"Wrote {output}. Edit it, then: orchestrator run {output}")


def schema(plan: WithPlan = None) -> None:
    """Print the JSON Schema of plans, for editors."""
    print(json.dumps(plan_schema(_registry(plan)), sort_keys=True, separators=(",", ":")))


def tasks(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A task to describe.")] = None,
    plan: WithPlan = None,
) -> None:
    """List the tasks, or describe one with its parameters."""
    registry = _registry(plan)
    if name is None:
        print_rows(
            ["task", "what it does"],
            [[each, (registry.find(each).__doc__ or "").strip().partition("\n")[0]] for each in registry.names()],
        )
        say(f"\n`orchestrator tasks NAME` describes one. Shipped plans: {', '.join(shipped_plans())}.")
        return
    task = registry.find(name)
    say(f"{name}: {inspect.cleandoc(task.__doc__ or '')}")
    if task.__task__.tables:
        say(f"Tables: {', '.join(task.__task__.tables)}")
    say("\n" + "\n".join(_parameters(task, "")))


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in _choices(argument)]


def _parameters(model: type[BaseModel], indent: str) -> Iterator[str]:
    for name, field in sorted(model.model_fields.items(), key=lambda item: not item[1].is_required()):
        default, choices = field.get_default(call_default_factory=True), _choices(field.annotation)
        line = f"{indent}{name}" + (
            ""
            if field.is_required() or isinstance(default, BaseModel)
            else f" = {as_text(to_jsonable_python(default))}"
        )
        line += " (required)" * (field.is_required() and Derived not in field.metadata)
        yield line + (f"  ({' | '.join(map(as_text, choices))})" if len(choices) > 1 else "")
        yield from textwrap.wrap(
            field.description or "", 100, initial_indent=f"{indent}    ", subsequent_indent=f"{indent}    "
        )
        for inner in dict.fromkeys(models_in(field.annotation)):
            # One that repeats the outer fields adds nothing, and an undocumented one is not for plans to write.
            if not issubclass(model, inner) and any(each.description for each in inner.model_fields.values()):
                yield from _parameters(inner, f"{indent}    ")


FILE = "plan.schema.json"
TITLE = "A plan of lm-memory-orchestrator"
_OPEN = {"$ref": "#/$defs/reference-or-default"}


def _loosened(schema: Any) -> Any:
    """In a plan, any value may be a `$name` or null, and `continue_from` or `--set` may supply a required one."""
    if isinstance(schema, list):
        return [_loosened(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {
        name: _loosened(value) for name, value in schema.items() if name in ("anyOf", "items", "additionalProperties")
    }
    for name in ("items", "additionalProperties"):
        if isinstance(result.get(name), dict):
            result[name] = {"anyOf": [result[name], _OPEN]}
    if "properties" in schema:
        result["properties"] = {name: _property(_loosened(each)) for name, each in schema["properties"].items()}
    return {name: value for name, value in schema.items() if name not in ("title", "required")} | result


def _property(schema: dict[str, Any]) -> dict[str, Any]:
    notes = {name: schema.pop(name) for name in ("description", "default") if name in schema}
    return notes | {"anyOf": [*(schema["anyOf"] if list(schema) == ["anyOf"] else [schema]), _OPEN]}


def plan_schema(registry: Registry) -> dict[str, Any]:
    tasks = {name: registry.find(name) for name in registry.names()}
    models: list[Any] = [*tasks.values(), Resources, Options, Sample]
    references, shared = models_json_schema([(model, "validation") for model in models])
    step = {
        "type": "object",
        "required": ["task"],
        "additionalProperties": False,
        "properties": {
            "task": {
                "description": "A built-in task, or one from `include`.",
                "anyOf": [{"enum": list(tasks)}, {"type": "string"}],
            },
            "params": {"description": "The task's parameters."},
            "resources": {"anyOf": [references[Resources, "validation"], _OPEN]},
            "gather": {"description": "The axes to collapse, or `all`.", "type": ["array", "string", "null"]},
            **_loosened(shared["$defs"].pop("Options"))["properties"],
        },
        "allOf": [
            {
                "if": {"properties": {"task": {"const": name}}},
                "then": {"properties": {"params": {"anyOf": [references[task, "validation"], _OPEN]}}},
            }
            for name, task in tasks.items()
        ],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": TITLE,
        "type": "object",
        "required": ["steps"],
        "additionalProperties": False,
        "properties": {
            "name": {"description": "The MLflow experiment. By default the file's name.", "type": "string"},
            "vars": {"description": "Values that `$name` stands for and `--set` changes.", "type": "object"},
            "matrix": {"description": "Axes: each a list of values, or a mapping of named values.", "type": "object"},
            "exclude": {
                "description": "Combinations of axis values to leave out.",
                "type": ["array", "object", "string"],
            },
            "sample": {"anyOf": [references[Sample, "validation"], _OPEN]},
            "include": {"description": "Python files with tasks of your own.", "type": ["array", "string"]},
            "steps": {"type": "object", "additionalProperties": step},
        },
        "$defs": {name: _loosened(each) for name, each in shared["$defs"].items()}
        | {"reference-or-default": {"type": ["string", "null"], "pattern": r"\$"}},
    }
