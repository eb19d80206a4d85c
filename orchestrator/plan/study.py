"""Expands each step into cells over the axes that it reads, and merges cells with equal keys into jobs."""

import graphlib
import operator
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from orchestrator.plan.matrix import MAX_CELLS, Point
from orchestrator.plan.reader import Plan
from orchestrator.plan.references import Reference, references, substitute, within_limits
from orchestrator.plan.syntax import PlanNode
from orchestrator.plan.validation import place_error, validate
from orchestrator.tables import as_text
from orchestrator.task.base import BaseTask, Params
from orchestrator.task.inputs import Gathered, Input, Missing, cells_of, gathers, inputs_of, missing_from
from orchestrator.task.keys import FORMER_DEFAULTS, Identity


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


_NO_OPTIONS = Options.model_construct()


class Outcomes:
    """What a workspace knows that decides a plan's jobs. By itself: that nothing has run."""

    all_partial = False

    def has_former_defaults(self, key: str) -> bool:
        """Whether this job was run under the defaults of an earlier release."""
        return False

    def failures(self, jobs: Mapping[str, "Job"]) -> Mapping[str, str]:
        """Of the jobs so far, those that are given up, or that follow one that is; and why."""
        return {}

    def choice(self, key: str, jobs: Mapping[str, "Job"]) -> str | None:
        """The key that a job chose, once it is done."""
        return None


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


@dataclass
class _Step:
    axes: list[str]
    results: dict[tuple[int, ...], Input]
    cells: list[Cell]

    def index(self, point: Point) -> tuple[int, ...]:
        return tuple(point[axis] for axis in self.axes)


def expand(plan: Plan, outcomes: Outcomes | None = None) -> Study:
    expansion = _Expansion(plan, outcomes := outcomes or Outcomes())
    for name in _in_order(plan):
        expansion.add(name)
    cells = {name: expansion.steps[name].cells for name in plan.steps}
    return Study(plan, cells, expansion.jobs, expansion.former_defaults, outcomes.all_partial)


def _changed(params: Any, values: Mapping[str, Any]) -> Any:
    """A copy with these values, by dotted name."""
    for path, value in values.items():
        name, _, rest = path.partition(".")
        params = params.model_copy(update={name: _changed(getattr(params, name), {rest: value}) if rest else value})
    return params


def _names(plan: Plan) -> list[str]:
    return [*plan.variables, *plan.matrix.axes, *plan.steps]


def _references(plan: Plan, step: str) -> list[Reference]:
    found = list(references(plan.steps[step], f"steps.{step}"))
    names = _names(plan)
    for reference in found:
        if reference.name not in names:
            raise reference.fail(
                f"unknown name ${reference.name}; {suggest(reference.name, names)} (A literal $ is written $$.)"
            )
        if reference.name in plan.steps and (reference.in_text or reference.path != reference.name):
            raise reference.fail(
                f"${reference.name} is a step, which can only be a whole value; write ${reference.name}."
            )
    return found


def _in_order(plan: Plan) -> list[str]:
    """The steps in the plan's order, except that each follows its inputs."""
    inputs = {step: [r.name for r in _references(plan, step) if r.name in plan.steps] for step in plan.steps}
    sorter = graphlib.TopologicalSorter(inputs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise plan.steps[cycle[0]].place.error(
            f"steps.{cycle[0]}", f"steps form a cycle ({' → '.join(cycle)}); break it."
        ) from None
    order: list[str] = []
    ready: set[str] = set()
    while sorter.is_active():
        ready.update(sorter.get_ready())
        order.append(next(step for step in plan.steps if step in ready))
        ready.remove(order[-1])
        sorter.done(order[-1])
    return order


class _Expansion:
    def __init__(self, plan: Plan, outcomes: Outcomes) -> None:
        self._plan = plan
        self._outcomes = outcomes
        self.former_defaults: dict[str, dict[str, Any]] = {}
        self._matrix = plan.matrix
        self._cells = 0
        self.steps: dict[str, _Step] = {}
        self.jobs: dict[str, Job] = {}

    def add(self, name: str) -> None:
        node, field = self._plan.steps[name], f"steps.{name}"
        found = _references(self._plan, name)
        inherited = {
            axis for reference in found if reference.name in self.steps for axis in self.steps[reference.name].axes
        }
        gathered = self._gathered(node.child("gather"), inherited, f"{field}.gather")
        for reference in found:
            if reference.name in gathered:
                raise reference.fail(
                    f"the step gathers {reference.name}, so it has no single value here; gather fewer axes."
                )
        read = inherited | {reference.name for reference in found if reference.name in self._matrix.axes}
        step = self.steps[name] = _Step([axis for axis in self._matrix.axes if axis in read - gathered], {}, [])

        groups: dict[tuple[int, ...], list[Point]] = {}
        try:
            for point in self._matrix.points(read):
                groups.setdefault(step.index(point), []).append(point)
        except InputError as error:
            raise node.place.error(field, str(error)) from None
        self._cells += len(groups)
        if self._cells > MAX_CELLS:
            raise node.place.error(field, f"the plan has more than {MAX_CELLS:,} cells; split it.")
        jobs = [self._job(node, field, points, gathered) for points in groups.values()]
        for index, made in zip(groups, self._as_run_before(name, jobs), strict=True):
            job = self.jobs.setdefault(made.key, made)
            cell = Cell(
                name,
                self._matrix.labels(dict(zip(step.axes, index, strict=True))),
                job.key,
                missing_from(made.task),
                made.choices,
            )
            job.cells.append(cell)
            step.cells.append(cell)
            step.results[index] = self._standing_for(job, cell)

    def _standing_for(self, job: Job, cell: Cell) -> Input:
        """A job's own result, or the one that it chose. Until it has, later steps are checked with a candidate."""
        if not (candidates := job.task.candidates()):
            return Input(job.key, job.task, missing=cell.missing, choices=cell.choices)
        chosen = self._outcomes.choice(job.key, self.jobs)
        found = [(each.key, each.params) for each in candidates if each.key == chosen]
        key, task = found[0] if found else (job.key, candidates[0].params)
        return Input(key, task, missing=cell.missing, choices=(*cell.choices, job.key))

    def _without_failed(self, value: Any) -> Any:
        """Parameters whose gathered cells are only those that have not failed, as long as any is left."""
        if isinstance(value, Gathered):
            failures = self._outcomes.failures(self.jobs)
            left = tuple(cell for cell in value if cell.key not in failures)
            omitted = {self.jobs[cell.key].name: failures[cell.key] for cell in value if cell.key in failures}
            return Gathered(left, tuple(omitted.items())) if left and omitted else value
        if isinstance(value, Params):
            changed = {name: new for name, old in value if (new := self._without_failed(old)) is not old}
            return value.model_copy(update=changed) if changed else value
        if isinstance(value, list) and any(isinstance(each, Gathered | Params) for each in value):
            items = list(map(self._without_failed, value))
            return items if any(map(operator.is_not, items, value)) else value
        return value

    def _gathered(self, node: PlanNode | None, inherited: set[str], field: str) -> set[str]:
        if node is None:
            return set()
        if node.value == "all":
            return inherited
        return {self._matrix.axis(str(item.plain()), item, field).name for item in node.items()}

    def _job(self, node: PlanNode, field: str, points: list[Point], gathered: set[str]) -> Job:
        def look_up(reference: Reference) -> PlanNode:
            if reference.name in self.steps:
                return PlanNode(self._result(self.steps[reference.name], points, gathered), reference.node.place)
            if reference.name in self._plan.variables:
                return reference.within(self._plan.variables[reference.name])
            axis, index = self._matrix.axes[reference.name], points[0][reference.name]
            value = reference.within(axis.values[index])
            if reference.in_text and reference.path == axis.name and isinstance(value.value, dict | list):
                return PlanNode(axis.labels[index], value.place)
            return value

        written, nothing = within_limits(substitute(node, field, look_up), field), PlanNode(None, node.place)
        task = validate(
            self._task(written.child("task") or nothing, field),
            written.child("params") or nothing,
            f"{field}.params",
            _names(self._plan),
        )
        resources = validate(Resources, written.child("resources") or nothing, f"{field}.resources")
        given = {name: child for name in Options.model_fields if (child := written.child(name))}
        options = validate(Options, PlanNode(given, node.place), field) if given else _NO_OPTIONS
        if options.partial and not gathers(task):
            raise given["partial"].place.error(f"{field}.partial", "this is for steps that gather cells; remove it.")
        if options.partial or self._outcomes.all_partial:
            task = self._without_failed(task)
        identity, choices = (
            Identity.of(task),
            tuple(dict.fromkeys(key for cell in cells_of(task) for key in cell.choices)),
        )
        return Job(identity.key, task, identity, inputs_of(task), resources, options, choices, written)

    def _as_run_before(self, step: str, jobs: list[Job]) -> list[Job]:
        """If one cell was run under former defaults, all keep them, so that new cells compare with the old."""
        former, kept = {}, dict[str, Any]()
        for job in jobs:
            if values := job.task.former_defaults():
                identity = Identity.of(task := _changed(job.task, values))
                identity.assumptions[FORMER_DEFAULTS] = "yes"
                former[job], kept = replace(job, key=identity.key, task=task, identity=identity), kept | values
        if not any(self._outcomes.has_former_defaults(job.key) for job in former.values()):
            return jobs
        self.former_defaults[step] = kept
        return [former.get(job, job) for job in jobs]

    def _task(self, node: PlanNode, field: str) -> type[BaseTask]:
        try:
            if not isinstance(node.value, str):
                raise InputError(f"a step needs a task; {suggest('', self._plan.registry.names())}")
            return self._plan.registry.find(node.value)
        except InputError as error:
            raise node.place.error(f"{field}.task", str(error)) from None

    def _result(self, source: _Step, points: list[Point], gathered: set[str]) -> Input | Gathered:
        axes = [axis for axis in source.axes if axis in gathered]
        if not axes:
            return source.results[source.index(points[0])]
        distinct = {source.index(point): {axis: point[axis] for axis in axes} for point in points}
        return Gathered(
            tuple(replace(source.results[index], axes=self._matrix.labels(at)) for index, at in distinct.items())
        )
