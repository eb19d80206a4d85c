"""What a plan expands into: cells, the jobs that they share, and what those ask for."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from orchestrator.errors import InputError, suggest
from orchestrator.plan.reader import Plan
from orchestrator.plan.syntax import PlanNode
from orchestrator.plan.validation import place_error
from orchestrator.tables import as_text
from orchestrator.task.base import BaseTask, Params
from orchestrator.task.inputs import Missing
from orchestrator.task.keys import Identity


def _bytes(value: Any) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        size = 0
    if size < 1 << 20:
        raise InputError("expected a size with its unit, such as 8GB or 512MiB.")
    return size


class Resources(Params):
    """What each worker of a job reserves. What is left out follows from the shape of the cluster."""

    cpus: PositiveFloat | None = None
    """CPUs per worker, which is also its number of threads."""
    gpus: Annotated[float, Field(ge=0)] | None = None
    """GPUs per worker. Below 1, jobs share a GPU; 0 keeps the job on CPUs."""
    memory: Annotated[int, BeforeValidator(_bytes, json_schema_input_type=int | str)] | None = None
    """Main memory per worker, such as 8GB."""
    accelerator: str | None = None
    """The type of GPU, as Ray names it: A100, H100, …"""
    workers: PositiveInt | None = None
    """A training's number of workers, or the most actors that a sharded job uses at once."""

    @field_validator("cpus", "gpus")
    @classmethod
    def _whole_above_one(cls, amount: float) -> float:
        if amount > 1 and not amount.is_integer():
            raise InputError("an amount above 1 must be whole; round it.")
        if 0 < amount < 0.001:
            raise InputError("the smallest share is 0.001; raise it.")
        return amount


def seconds_of(value: Any) -> float:
    parts = re.fullmatch(r"(?:([\d.]+)d)? ?(?:([\d.]+)h)? ?(?:([\d.]+)m(?:in)?)? ?(?:([\d.]+)s)?", str(value))
    with suppress(ValueError):
        if parts and (
            seconds := sum(float(n or 0) * unit for n, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
        ):
            return seconds
    raise InputError("expected a time with its unit, such as 90s, 30m, 2h or 1h30m.")


class Options(Params):
    """A step's other keys. Like its resources, they are no part of a job's key."""

    partial: bool = False
    """Go on without the gathered cells that have failed, and name them."""
    timeout: Annotated[float, BeforeValidator(seconds_of, json_schema_input_type=str)] | None = None
    """End a job that has run this long in one launch, such as 2h. Its checkpoints stay."""
    priority: int = 0
    """Higher ones start first, and so do the jobs that they need."""


@dataclass(frozen=True)
class Cell:
    step: str
    axes: dict[str, Any]
    key: str
    missing: Missing = ()
    choices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return " ".join([self.step, *(f"{axis}={as_text(value)}" for axis, value in self.axes.items())])


@dataclass(eq=False)
class Job:
    key: str
    task: BaseTask
    identity: Identity
    inputs: list[str]
    resources: Resources
    options: Options
    choices: tuple[str, ...]
    """The choices that it follows from. It can run only once they are made."""
    written: PlanNode
    """Its first cell's step as the plan wrote it, with `$names` filled in; for the places of errors."""
    cells: list[Cell] = field(default_factory=list)

    @property
    def name(self) -> str:
        others = len(self.cells) - 1
        return self.cells[0].name + (f" (+{others})" if others else "")

    def error_in(self, section: str, error: InputError) -> InputError:
        return place_error(error, self.written.child(section) or self.written, f"steps.{self.cells[0].step}.{section}")


@dataclass(frozen=True)
class Study:
    plan: Plan
    steps: dict[str, list[Cell]]
    jobs: dict[str, Job]
    """By key. Every job comes after its inputs."""
    former_defaults: dict[str, dict[str, Any]]
    """For the steps that keep defaults of an earlier release, those values."""
    all_partial: bool

    @property
    def may_grow(self) -> bool:
        """Whether what becomes of some jobs decides which others there are."""
        return self.all_partial or any(job.options.partial or job.task.candidates() for job in self.jobs.values())

    @cached_property
    def last_steps(self) -> list[str]:
        """Those that no other reads."""
        read = {key for job in self.jobs.values() for key in job.inputs}
        return [step for step, cells in self.steps.items() if all(cell.key not in read for cell in cells)]

    @property
    def cells(self) -> list[Cell]:
        return [cell for cells in self.steps.values() for cell in cells]

    def ends_of(self, key: str) -> list[str]:
        """The last steps that a job leads to."""
        return [step for step, keys in self._leading_to.items() if key in keys]

    @cached_property
    def _leading_to(self) -> dict[str, set[str]]:
        return {step: self.with_inputs(own := self.keys_of([step])) - own for step in self.last_steps}

    def cells_of(self, step: str) -> list[Cell]:
        if step not in self.steps:
            raise InputError(f"the plan has no step '{step}'; {suggest(step, self.steps)}")
        return self.steps[step]

    def keys_of(self, steps: Iterable[str]) -> set[str]:
        return {cell.key for step in steps for cell in self.cells_of(step)}

    def with_inputs(self, keys: Iterable[str]) -> set[str]:
        """These jobs and all that they need."""
        needed, frontier = set[str](), list(keys)
        while frontier:
            if (key := frontier.pop()) not in needed:
                needed.add(key)
                frontier += [*self.jobs[key].inputs, *self.jobs[key].choices]
        return needed
