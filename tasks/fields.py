"""Types and checks of parameters that several tasks have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, GetJsonSchemaHandler

from orchestrator import InputError

Item = TypeVar("Item")


class _OrOne:
    """Shows editors that a list's one item may stand alone."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        as_list = handler(schema)
        return {"anyOf": [as_list, as_list["items"]]}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def kind_alone(given: Any) -> Any:
    """Lets `word` stand for `{kind: word}`."""
    return {"kind": given} if isinstance(given, str) else given


@contextmanager
def about(field: str) -> Iterator[None]:
    """Place the block's errors at this parameter."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error), field=error.field or field) from None


def check_heads(heads: int, width: int) -> None:
    if width % heads:
        raise InputError(f"{heads} heads do not divide the width {width}; change one of them.", field="heads")


def or_its_kind(model: Any) -> BeforeValidator:
    return BeforeValidator(kind_alone, json_schema_input_type=str | model)


Several = Annotated[list[Item], BeforeValidator(_listed), _OrOne()]
"""A list, which a plan may also give as one value."""

AtLeastOne = Annotated[list[Item], Field(min_length=1), BeforeValidator(_listed), _OrOne()]

Level = str | int | float | bool
"""A value of an axis or of a table's column."""

Where = dict[str, AtLeastOne[Level]]
"""Keeps the rows that have one of the given values in each named column."""

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Probability = Annotated[float, Field(ge=0, lt=1)]
