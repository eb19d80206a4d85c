"""A job's key: the hash of what decides its result."""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from orchestrator.task.base import BaseTask, Unkeyed
from orchestrator.task.files import File
from orchestrator.task.inputs import Gathered, Input
from orchestrator.task.registry import version_of

_ALWAYS = object()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


@cache
def _keyed_defaults(model: type[BaseModel]) -> dict[str, Any]:
    defaults = {}
    for name, field in model.model_fields.items():
        if Unkeyed in field.metadata:
            continue
        # A `kind` that has one possible value is all that tells two members of a union apart.
        is_tag = get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1
        has_default = not (field.is_required() or is_tag or field.default_factory_takes_validated_data)
        defaults[name] = canonical(field.get_default(call_default_factory=True)) if has_default else _ALWAYS
    return defaults


def canonical(value: Any) -> Any:
    """Parameters as JSON, without paths or defaults."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseModel):
        pairs = (
            (name, canonical(getattr(value, name)), default) for name, default in _keyed_defaults(type(value)).items()
        )
        return {name: given for name, given, default in pairs if given != default}
    if isinstance(value, Input):
        return {"$job": value.key}
    if isinstance(value, Gathered):
        cells = ([cell.key, cell.label, dict(cell.axes)] for cell in value)
        return {"$jobs": sorted(cells, key=lambda cell: json.dumps(cell, sort_keys=True))}
    if isinstance(value, File):
        return {"$file": value.digest}
    if isinstance(value, dict):
        return {str(name): canonical(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, value), key=digest)
    return to_jsonable_python(value)


def fingerprint(value: Any) -> str:
    """Equal for parameters that a key cannot tell apart."""
    return digest(canonical(value))


def identity_of(task: BaseTask) -> dict[str, Any]:
    """All that the key holds. The manifest keeps it, so that `status` can say what changed."""
    return {"task": task.__task__.name, "version": version_of(type(task)), "params": canonical(task)}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in some parameters, by dotted name. Lists of plain values stay whole."""
    if isinstance(value, BaseModel):
        value = dict(value)
    elif isinstance(value, list | tuple) and any(
        isinstance(v, BaseModel | File | Input | Gathered | dict | list) for v in value
    ):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{path}.{name}" if path else str(name))
    else:
        yield path, value


def inputs_of(task: BaseTask) -> list[str]:
    """The keys of the jobs that a task reads."""
    keys: list[str] = []
    for _, value in leaves(task):
        if isinstance(value, Input):
            keys.append(value.key)
        elif isinstance(value, Gathered):
            keys += (cell.key for cell in value)
    return list(dict.fromkeys(keys))


def files_of(task: BaseTask) -> list[File]:
    return [value for _, value in leaves(task) if isinstance(value, File)]
