"""A JSON Schema of plans, for editors. It checks names and types; `run --dry-run` checks the rest."""

from typing import Any

from pydantic.json_schema import models_json_schema

from orchestrator.plan.resources import Resources
from orchestrator.task.registry import Registry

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
    models: list[Any] = [*tasks.values(), Resources]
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
            "include": {"description": "Python files with tasks of your own.", "type": ["array", "string"]},
            "steps": {"type": "object", "additionalProperties": step},
        },
        "$defs": {name: _loosened(each) for name, each in shared["$defs"].items()}
        | {"reference-or-default": {"type": ["string", "null"], "pattern": r"\$"}},
    }
