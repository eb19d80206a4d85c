"""Other steps' results as parameters, and how a task is packed with their folders for another process."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import AfterValidator, BaseModel
from pydantic_core import core_schema

from orchestrator.errors import InputError
from orchestrator.tables import read_table, stack
from orchestrator.task.base import BaseTask
from orchestrator.task.context import JobFolder
from orchestrator.task.files import File

if TYPE_CHECKING:
    import pyarrow as pa


Missing = tuple[tuple[str, str], ...]
"""Cells by name, each with why it failed."""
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
    missing: Missing = ()
    """The failed cells that it, or a step before it, went on without."""
    choices: tuple[str, ...] = ()
    """The keys of the jobs that chose it, or something that it was made from."""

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

    def metrics(self) -> dict[str, dict[int, float]]:
        """What it logged, by name and step."""
        found: dict[str, dict[int, float]] = {}
        for (name, step), point in sorted(JobFolder(self.folder.parent).read_metrics()[0].items()):
            found.setdefault(name, {})[step] = point.value
        return found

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
    omitted: Missing = ()
    """Under `partial`, those of its own cells that failed."""

    @property
    def missing(self) -> Missing:
        """With those that the steps before it went on without."""
        return tuple(dict.fromkeys([*self.omitted, *(each for cell in self for each in cell.missing)]))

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


def made_by(*tasks: str) -> AfterValidator:
    """Accept only results of these tasks: `Annotated[Input, made_by("lm.corpus")]`."""

    def check(value: Input | Gathered) -> Input | Gathered:
        for cell in _cells(value):
            if (name := cell.params.__task__.name) not in tasks:
                raise InputError(f"expected a step that runs {' or '.join(tasks)}, but this one runs {name}.")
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


def cells_of(task: BaseTask) -> Iterator[Input]:
    for _, value in leaves(task):
        yield from value if isinstance(value, Gathered) else [value] if isinstance(value, Input) else []


def gathers(task: BaseTask) -> bool:
    return any(isinstance(value, Gathered) for _, value in leaves(task))


def missing_from(task: BaseTask) -> Missing:
    found = (each for _, value in leaves(task) if isinstance(value, Input | Gathered) for each in value.missing)
    return tuple(dict.fromkeys(found))


def inputs_of(task: BaseTask) -> list[str]:
    """The keys of the jobs that a task reads."""
    return list(dict.fromkeys(cell.key for cell in cells_of(task)))


def files_of(task: BaseTask) -> list[File]:
    return [value for _, value in leaves(task) if isinstance(value, File)]


AnyTask = TypeVar("AnyTask", bound=BaseTask)


def pack(task: BaseTask, locate: Callable[[str], Path | None], frozen: Mapping[File, File]) -> bytes:
    """A task for transport, with every input, however deep, pointing at its folder."""

    class Packer(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Input):
                value = replace(value, location=locate(value.key))
            elif isinstance(value, File):
                value = frozen.get(value, value)
            else:
                return NotImplemented
            return type(value), tuple(getattr(value, each.name) for each in fields(value))

    # Ancestors go first, so that pickling a long chain of steps never recurses through it.
    chain, seen, stack = [], set(), [(task, False)]
    while stack:
        each, inputs_done = stack.pop()
        if inputs_done:
            chain.append(each)
        elif id(each) not in seen:
            seen.add(id(each))
            stack += [(each, True), *((cell.params, False) for cell in cells_of(each))]
    buffer = io.BytesIO()
    Packer(buffer).dump(chain)
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    return pickle.loads(packed)[-1]


def located(task: AnyTask, locate: Callable[[str], Path | None]) -> AnyTask:
    """A copy whose inputs can be read."""
    copy: AnyTask = unpack(pack(task, locate, {})) if any(cells_of(task)) else task
    return copy
