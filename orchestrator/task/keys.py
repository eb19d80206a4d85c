"""A job's key: the hash of what decides its result.

A key leaves out whatever is as the workspace first saw it: a parameter's default, a file's ending, the order of
gathered cells. So a task can gain a parameter without rerunning anything, while a changed default makes a new key.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from orchestrator.task.base import BaseTask, Formerly, Unkeyed, types_in
from orchestrator.task.files import File, remember
from orchestrator.task.inputs import Gathered, Input
from orchestrator.task.registry import version_of

FORMER_DEFAULTS = "keeps former defaults"
"""Among a job's assumptions where its step does."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    return (each for each in types_in(annotation) if isinstance(each, type) and issubclass(each, BaseModel))


def first_default(field: FieldInfo) -> Any:
    former = [each.value for each in field.metadata if isinstance(each, Formerly)]
    return former[0] if former else field.get_default(call_default_factory=True)


def _is_tag(field: FieldInfo) -> bool:
    """A `kind` with one possible value tells the members of a union apart, so it counts even as a default."""
    return get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1


@dataclass(frozen=True)
class _KeyedField:
    name: str
    info: FieldInfo
    has_default: bool
    is_union: bool
    """It takes several classes of parameters, which would look alike once their defaults are left out."""
    only_floats: bool
    """Its default may be written as 1, while a given 1 arrives as 1.0."""

    def spell(self, value: Any) -> str:
        """As text, in which `true`, `1` and `1.0` differ."""
        text = json.dumps(value, sort_keys=True)
        return json.dumps(json.loads(text, parse_int=float), sort_keys=True) if self.only_floats else text


@cache
def _keyed_fields(model: type[BaseModel]) -> list[_KeyedField]:
    fields = []
    for name, info in model.model_fields.items():
        types = list(types_in(info.annotation))
        if Unkeyed not in info.metadata:
            has_default = not (info.is_required() or _is_tag(info) or info.default_factory_takes_validated_data)
            is_union, only_floats = len(set(models_in(info.annotation))) > 1, float in types and int not in types
            fields.append(_KeyedField(name, info, has_default, is_union, only_floats))
    return fields


class _Encoder:
    """Turns parameters into JSON without paths. With a task's name and version as `scope`, it leaves out the usual."""

    def __init__(self, scope: str | None = None) -> None:
        self._scope = scope
        self.assumptions: dict[str, str] = {}

    def _is_usual(self, question: str, value: str, first: Callable[[], str] | None = None) -> bool:
        usual = self._scope is not None and remember(question, first or (lambda: value)) == value
        if usual:
            self.assumptions[question] = value
        return usual

    def encode(self, value: Any, path: str = "", with_class: bool = False) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, BaseModel):
            return self._model(value, path, with_class)
        if isinstance(value, Input):
            return {"$job": value.key}
        if isinstance(value, Gathered):
            cells = [[cell.key, cell.label, dict(cell.axes)] for cell in value]
            order = digest([[cell.key, cell.label, list(cell.axes.items())] for cell in value])
            cells.sort(key=lambda cell: json.dumps(cell, sort_keys=True))
            encoded: dict[str, Any] = {"$jobs": cells, **({"$missing": sorted(value.missing)} if value.missing else {})}
            return encoded | ({} if self._is_usual(f"order of {digest(cells)}", order) else {"$order": order})
        if isinstance(value, File):
            usual = self._is_usual(f"ending of {value.digest[:24]}", value.ending)
            return {"$file": value.digest} | ({} if usual else {"$ending": value.ending})
        if isinstance(value, dict):
            return {str(name): self.encode(item, path, with_class) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.encode(item, path, with_class) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((self.encode(item, path) for item in value), key=digest)
        return to_jsonable_python(value)

    def _model(self, value: BaseModel, path: str, with_class: bool) -> dict[str, Any]:
        model, encoded = type(value), {}
        tags = [str(getattr(value, name)) for name, info in model.model_fields.items() if _is_tag(info)]
        if with_class:
            path += f"{'.'.join(tags) or model.__name__}."
        for field in _keyed_fields(model):
            inner = f"{path}{field.name}"
            given = self.encode(getattr(value, field.name), f"{inner}.", field.is_union)
            text, question = field.spell(given), f"default of {self._scope} {inner}"
            can_go = field.has_default and '"$file"' not in text  # A file counts even where it is the default.
            if not (can_go and self._is_usual(question, text, partial(self._default, field, inner))):
                encoded[field.name] = given
        return encoded | ({"$class": model.__name__} if with_class and not tags else {})

    def _default(self, field: _KeyedField, path: str) -> str:
        return field.spell(_Encoder(self._scope).encode(first_default(field.info), f"{path}.", field.is_union))


def fingerprint(value: Any) -> str:
    """Equal for parameters that a key cannot tell apart."""
    return digest(_Encoder().encode(value))


@dataclass(frozen=True)
class Identity:
    parts: dict[str, Any]
    """All that the key holds. The manifest keeps it, so that `status` can say what changed."""
    assumptions: dict[str, str]
    """What the key leaves out, as questions and answers of the workspace's memo."""

    @classmethod
    def of(cls, task: BaseTask) -> Self:
        name, version = task.__task__.name, version_of(type(task))
        encoder = _Encoder(f"{name} {version}")
        return cls({"task": name, "version": version, "params": encoder.encode(task)}, encoder.assumptions)

    @property
    def key(self) -> str:
        return digest(self.parts)
