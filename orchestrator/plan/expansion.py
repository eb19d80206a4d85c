"""Expands each step into cells over the axes that it reads, and merges cells with equal keys into jobs."""

import graphlib
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.errors import InputError, suggest
from orchestrator.plan.matrix import MAX_CELLS, Point
from orchestrator.plan.reader import Plan
from orchestrator.plan.references import Reference, references, substitute, within_limits
from orchestrator.plan.study import Cell, Job, Options, Resources, Study
from orchestrator.plan.syntax import PlanNode
from orchestrator.plan.validation import validate
from orchestrator.task.base import BaseTask, Params
from orchestrator.task.inputs import Gathered, Input, cells_of, gathers, inputs_of, missing_from
from orchestrator.task.keys import FORMER_DEFAULTS, Identity

_NO_OPTIONS, _NO_RESOURCES = Options.model_construct(), Resources.model_construct()


class Outcomes:
    """What a workspace knows that decides a plan's jobs. By itself: that nothing has run."""

    all_partial = False

    def has_former_defaults(self, key: str) -> bool:
        """Whether this job was run under the defaults of an earlier release."""
        return False

    def failures(self, jobs: Mapping[str, Job]) -> Mapping[str, str]:
        """Of the jobs so far, those that are given up, or that follow one that is; and why."""
        return {}

    def choice(self, key: str, jobs: Mapping[str, Job]) -> str | None:
        """The key that a job chose, once it is done."""
        return None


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
        asked = written.child("resources")
        resources = validate(Resources, asked, f"{field}.resources") if asked else _NO_RESOURCES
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
