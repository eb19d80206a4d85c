"""Other steps' results as parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import AfterValidator
from pydantic_core import core_schema

from orchestrator.errors import InputError
from orchestrator.tables import read_table, stack

if TYPE_CHECKING:
    import pyarrow as pa

    from orchestrator.task.base import BaseTask

_REFERENCE = core_schema.str_schema(pattern=r"^\$")


@dataclass(frozen=True, eq=False)
class Input:
    """The result of one cell of another step."""

    key: str
    params: BaseTask = field(repr=False)
    """The parameters that made it, with its own inputs among them."""
    axes: Mapping[str, Any] = field(default_factory=dict)
    """Where it is gathered: its values on the gathered axes."""
    label: str | None = None
    """Where several steps are gathered: the label of its step."""
    location: Path | None = None

    @property
    def is_done(self) -> bool:
        """Always while the job runs. In `check`, only if an earlier launch made the result."""
        return self.location is not None

    @property
    def folder(self) -> Path:
        """Its files. They exist while the job runs, not while the plan is checked."""
        if self.location is None:
            raise RuntimeError("An input has no files while the plan is checked; read them in the task's work.")
        return self.location

    def table(self, name: str) -> pa.Table:
        return read_table(self.folder, name)

    @classmethod
    def _validate(cls, value: Any) -> Input:
        if isinstance(value, Gathered):
            raise InputError("this takes one cell, but the step gathers several; gather fewer axes.")
        if not isinstance(value, Input):
            raise InputError("expected a step, written as $name.")
        return value

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls._validate, json_schema_input_schema=_REFERENCE)


@dataclass(frozen=True, eq=False)
class Gathered:
    """The cells of one step, or of several given as `{label: $step}`, in the plan's order."""

    inputs: tuple[Input, ...]

    def __iter__(self) -> Iterator[Input]:
        return iter(self.inputs)

    def __len__(self) -> int:
        return len(self.inputs)

    def coordinates(self) -> list[dict[str, Any]]:
        """What tells the cells apart: `label` where there is one, then the gathered axes."""
        return [{**({} if cell.label is None else {"label": cell.label}), **cell.axes} for cell in self]

    def table(self, name: str) -> pa.Table:
        """That table of every cell, stacked, with a column for each of the `coordinates`."""
        return stack([(where, cell.table(name)) for where, cell in zip(self.coordinates(), self, strict=True)])

    @classmethod
    def _validate(cls, value: Any) -> Gathered:
        if isinstance(value, Gathered):
            return value
        if isinstance(value, Input):
            return cls((value,))
        if not (isinstance(value, dict) and value and all(isinstance(v, Input | Gathered) for v in value.values())):
            raise InputError("expected a step, written as $name, or several as {label: $name, …}.")
        cells = tuple(replace(cell, label=label) for label, step in value.items() for cell in cls._validate(step))
        if any("label" in cell.axes for cell in cells):
            raise InputError("an axis called 'label' would hide these labels; rename the axis.")
        return cls(cells)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        written = core_schema.union_schema([_REFERENCE, core_schema.dict_schema(values_schema=_REFERENCE)])
        return core_schema.no_info_plain_validator_function(cls._validate, json_schema_input_schema=written)


def _cells(value: Input | Gathered) -> Iterator[Input]:
    return iter(value) if isinstance(value, Gathered) else iter([value])


def made_by(task: str) -> AfterValidator:
    """Accept only results of one task: `Annotated[Input, made_by("lm.corpus")]`."""

    def check(value: Input | Gathered) -> Input | Gathered:
        for cell in _cells(value):
            if cell.params.__task__.name != task:
                raise InputError(f"expected a step that runs {task}, but this one runs {cell.params.__task__.name}.")
        return value

    return AfterValidator(check)


def with_table(name: str) -> AfterValidator:
    """Refuse results of a task that declares its tables and lacks this one."""

    def check(value: Input | Gathered) -> Input | Gathered:
        for cell in _cells(value):
            info = cell.params.__task__
            if info.tables and name not in info.tables:
                raise InputError(f"expected a step with a table '{name}', but this one runs {info.name}.")
        return value

    return AfterValidator(check)
