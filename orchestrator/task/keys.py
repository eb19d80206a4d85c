"""A job's key: the hash of what decides its result."""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from orchestrator.task.base import BaseTask, Unkeyed
from orchestrator.task.files import File
from orchestrator.task.inputs import Gathered, Input
from orchestrator.task.registry import version_of

_ALWAYS = object()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _is_tag(field: FieldInfo) -> bool:
    """A `kind` with one possible value tells the members of a union apart, so it counts even as a default."""
    return get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1


@cache
def _keyed_defaults(model: type[BaseModel]) -> dict[str, Any]:
    defaults = {}
    for name, field in model.model_fields.items():
        if Unkeyed in field.metadata:
            continue
        has_default = not (field.is_required() or _is_tag(field) or field.default_factory_takes_validated_data)
        defaults[name] = (
            canonical(field.get_default(call_default_factory=True), with_class=name in _unions(model))
            if has_default
            else _ALWAYS
        )
    return defaults


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)


@cache
def _unions(model: type[BaseModel]) -> set[str]:
    """The fields that take several classes of parameters, which would look alike once their defaults are left out."""
    return {name for name, field in model.model_fields.items() if len(set(models_in(field.annotation))) > 1}


def canonical(value: Any, *, with_class: bool = False) -> Any:
    """Parameters as JSON, without paths or defaults."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseModel):
        pairs = (
            (name, canonical(getattr(value, name), with_class=name in _unions(type(value))), default)
            for name, default in _keyed_defaults(type(value)).items()
        )
        named = with_class and not any(map(_is_tag, type(value).model_fields.values()))
        return {name: given for name, given, default in pairs if given != default} | (
            {"$class": type(value).__name__} if named else {}
        )
    if isinstance(value, Input):
        return {"$job": value.key}
    if isinstance(value, Gathered):
        cells = ([cell.key, cell.label, dict(cell.axes)] for cell in value)
        return {"$jobs": sorted(cells, key=lambda cell: json.dumps(cell, sort_keys=True))}
    if isinstance(value, File):
        return {"$file": value.digest}
    if isinstance(value, dict):
        return {str(name): canonical(item, with_class=with_class) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(item, with_class=with_class) for item in value]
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
        value = {name: getattr(value, name) for name in type(value).model_fields}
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
