"""Validates parameters, and turns pydantic's findings into one sentence with a place and a fix."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.errors import InputError, suggest
from orchestrator.plan.syntax import PlanNode
from orchestrator.tables import as_text
from orchestrator.task.inputs import Gathered, Input
from orchestrator.task.keys import models_in

Model = TypeVar("Model", bound=BaseModel)

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "bool_type": "true or false",
    "list_type": "a list, as in [a, b]",
    "dict_type": "a mapping, as in {name: value}",
    "model_type": "a mapping, as in {name: value}",
    "model_attributes_type": "a mapping, as in {name: value}",
}


def validate(model: type[Model], node: PlanNode, field: str, names: Sequence[str] = ()) -> Model:
    """`names` are those that the plan defines, whose `$` may have been forgotten."""
    try:
        return model.model_validate({name: child.plain() for name, child in node.mapping(field).items()})
    except ValidationError as error:
        errors = error.errors()
        problem, given = _explain(errors, model, node, field), errors[0]["input"]
        if given in names and all(each["input"] == given and each["type"] != "extra_forbidden" for each in errors):
            problem = InputError(f"{problem} For the plan's own {given}, write ${given}.")
        raise problem from None


def place_error(error: InputError, node: PlanNode, field: str) -> InputError:
    """Put the error of a task's `check` at the parameter that it names."""
    names = error.field.split(".") if error.field else []
    return _follow(node, names)[0].place.error(".".join([field, *names]), str(error))


def _follow(node: PlanNode, location: Sequence[str | int]) -> tuple[PlanNode, list[str]]:
    """The node that a location reaches and the path to it. Locations also hold the names of union members."""
    path = []
    for part in location:
        if (child := node.child(part)) is not None:
            node = child
            path.append(str(part))
    return node, path


def _explain(errors: list[ErrorDetails], model: type[BaseModel], root: PlanNode, field: str) -> InputError:
    # A misspelt key also makes the right one missing, and of a union's members the one that got deepest was meant.
    def rank(error: ErrorDetails) -> tuple[int, bool, bool]:
        depth = len(_follow(root, error["loc"])[1]) + (error["type"] == "missing")
        return depth, error["type"] == "extra_forbidden", error["type"] not in (*_EXPECTED, "literal_error")

    error = max(errors, key=rank)
    node, path = _follow(root, error["loc"])
    details = error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden":
            fix = suggest(path[-1], _keys_at(model, path[:-1], error["loc"]))
            return (node.key or node.place).error(".".join([field, *path]), f"unknown key; {fix}")
        case "missing":
            path.append(str(error["loc"][-1]))
            problem = "this is required; add it."
        case "value_error" if isinstance(details["error"], InputError):
            return place_error(details["error"], node, ".".join([field, *path]))
        case "value_error":
            problem = str(details["error"])
        case "union_tag_invalid":
            node = node.child(tag := details["discriminator"].strip("'")) or node
            path.append(tag)
            problem = f"expected one of {details['expected_tags']}, got '{details['tag']}'."
        case _:
            rivals = [
                other for other in errors if _follow(root, other["loc"])[1] == path and rank(other) == rank(error)
            ]
            problem = _mismatch(rivals, node.plain())
    return node.place.error(".".join([field, *path]), problem)


def _mismatch(errors: list[ErrorDetails], given: Any) -> str:
    wanted = []
    for error in errors:
        if error["type"] == "literal_error":
            wanted.append(error["ctx"]["expected"])
        else:
            wanted.append(_EXPECTED.get(error["type"]) or error["msg"].removeprefix("Input should be "))
    if isinstance(given, dict | list | Input | Gathered):
        shown = "a mapping" if isinstance(given, dict) else "a list" if isinstance(given, list) else "a step"
    else:
        shown = f"'{given[:80]}'" if isinstance(given, str) else as_text(given)
    if errors[0]["type"] in ("too_short", "too_long", "string_too_short", "string_too_long"):
        return f"{wanted[0][0].lower()}{wanted[0][1:].replace(' after validation', '')}."
    quote = "; put it in quotes" if "text" in wanted and (given is None or isinstance(given, int | float)) else ""
    return f"expected {' or '.join(dict.fromkeys(wanted))}, got {shown}{quote}."


def _keys_at(model: type[BaseModel], path: list[str], location: Sequence[str | int]) -> list[str]:
    models = [model]
    for name in path:
        fields = [each.model_fields[name] for each in models if name in each.model_fields]
        models = [inner for field in fields for inner in models_in(field.annotation)] or models
    tagged = [each for each in models if "kind" in each.model_fields and each.model_fields["kind"].default in location]
    return list(dict.fromkeys(name for each in tagged or models for name in each.model_fields))
