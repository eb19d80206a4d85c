"""An expanded plan: its cells, and the jobs that they share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import InputError, suggest
from orchestrator.plan.nodes import Node
from orchestrator.plan.problems import place_error
from orchestrator.plan.reader import Plan
from orchestrator.plan.resources import Resources
from orchestrator.tables import as_text
from orchestrator.task.base import BaseTask
from orchestrator.task.keys import Identity


@dataclass(frozen=True)
class Cell:
    step: str
    axes: dict[str, Any]
    key: str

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
    written: Node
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

    @property
    def cells(self) -> list[Cell]:
        return [cell for cells in self.steps.values() for cell in cells]

    def cells_of(self, step: str) -> list[Cell]:
        if step not in self.steps:
            raise InputError(f"the plan has no step '{step}'; {suggest(step, self.steps)}")
        return self.steps[step]

    def keys_of(self, steps: Iterable[str]) -> set[str]:
        return {cell.key for step in steps for cell in self.cells_of(step)}

    def with_inputs(self, keys: Iterable[str]) -> set[str]:
        """These jobs and all that they need."""
        needed = set(keys)
        for job in reversed(self.jobs.values()):
            if job.key in needed:
                needed.update(job.inputs)
        return needed
