"""The status of a study's jobs in a workspace: which are done, why the others are not, and how long they will take."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, Literal

from orchestrator.plan.expansion import Outcomes, expand
from orchestrator.plan.reader import Plan, find_plan, read_plan
from orchestrator.plan.study import Cell, Job, Study
from orchestrator.storage import SHARED_BYTES, files_under, read_json
from orchestrator.tables import as_text
from orchestrator.task.base import BaseTask
from orchestrator.task.context import CHOICE, JobFolder, Progress
from orchestrator.task.files import coming_from, origin, remembering
from orchestrator.task.inputs import located
from orchestrator.task.keys import FORMER_DEFAULTS
from orchestrator.workspace.jobs import Attempt, Depth, Failure, JobStore, Manifest
from orchestrator.workspace.workspace import Workspace

State = Literal["done", "pending", "running", "interrupted", "failed"]


@dataclass(frozen=True)
class JobStatus:
    state: State
    store: JobStore
    result: Manifest | None = None
    """The manifest, if it holds."""
    attempt: Attempt | None = None
    """The unfinished attempt, if it can be resumed."""
    problem: str | None = None
    """Why its last result no longer holds, where that is not the plan's doing."""

    @property
    def folder(self) -> JobFolder | None:
        """The result's folder, or else the unfinished attempt's."""
        attempt = self.result.attempt if self.result else self.attempt
        return self.store.folder(attempt) if attempt else None


def status_of(workspace: Workspace, job: Job, results: Mapping[str, Manifest], depth: Depth = "quick") -> JobStatus:
    """`results` has those of the jobs before it that are done."""
    store = workspace.job(job.key)
    attempt = store.unfinished()
    running = attempt is not None and store.is_running()
    if attempt and not running:
        attempt = store.unfinished()  # It may have ended just now, and is then not to be taken for interrupted.
    inputs = {key: results[key].edition for key in job.inputs} if all(key in results for key in job.inputs) else None
    attempt = attempt if attempt and attempt.is_at(inputs, job.identity.assumptions) else None
    result, problem = store.manifest(), None
    if result is None:
        problem = f"{record} is damaged" if (record := store.root / "manifest.json").exists() else None
    elif result.attempt.inputs != inputs:
        result = None
    elif not result.attempt.is_at(inputs, job.identity.assumptions):
        problem = "a default, a file's ending or the order of its inputs changed"
    else:
        problem = store.damage(result, depth) or _flaw(workspace, job, result, results)
    result = None if problem else result
    state: State
    if running and attempt:
        state = "running"
    elif result:
        state = "done"
    elif attempt:
        state = "failed" if attempt.failure else "interrupted"
    else:
        state = "pending"
    return JobStatus(state, store, result, attempt, problem)


def _flaw(workspace: Workspace, job: Job, result: Manifest, results: Mapping[str, Manifest]) -> str | None:
    release = result.libraries.get("orchestrator", "")
    if not release.startswith(("0.1.", "0.2.")) or type(job.task).flaw_in is BaseTask.flaw_in:
        return None
    task = located(job.task, lambda key: workspace.job(key).folder(results[key].attempt).output)
    flaw = task.flaw_in(workspace.job(job.key).folder(result.attempt).output)
    return flaw and f"release {release} {flaw}"


def survey(study: Study, workspace: Workspace, depth: Depth = "quick") -> dict[str, JobStatus]:
    statuses: dict[str, JobStatus] = {}
    results: dict[str, Manifest] = {}
    for key, job in study.jobs.items():
        status = statuses[key] = status_of(workspace, job, results, depth)
        if status.result:
            results[key] = status.result
    return statuses


class Known(Outcomes):
    """The outcomes in a workspace, surveyed as far as a plan's expansion asks."""

    def __init__(self, workspace: Workspace, all_partial: bool, gives_up: "GivesUp") -> None:
        self.all_partial, self._workspace, self._gives_up = all_partial, workspace, gives_up
        self._results: dict[str, Manifest] = {}
        self._failures: dict[str, str] = {}
        self._surveyed = 0

    def has_former_defaults(self, key: str) -> bool:
        attempt = self._workspace.job(key).last_attempt()
        return attempt is not None and (not attempt.assumptions or FORMER_DEFAULTS in attempt.assumptions)

    def failures(self, jobs: Mapping[str, Job]) -> Mapping[str, str]:
        for key, job in islice(jobs.items(), self._surveyed, None) if self._surveyed < len(jobs) else ():
            status = status_of(self._workspace, job, self._results)
            if status.result:
                self._results[key] = status.result
            elif cause := next((each for each in job.inputs if each in self._failures), None):
                own = self._failures[cause]
                self._failures[key] = own if own.startswith("it needs ") else f"it needs {jobs[cause].name}: {own}"
            elif failure := self._gives_up(job, status):
                self._failures[key] = failure.message
        self._surveyed = len(jobs)
        return self._failures

    def choice(self, key: str, jobs: Mapping[str, Job]) -> str | None:
        self.failures(jobs)
        if (result := self._results.get(key)) is None:
            return None
        chosen: str | None = read_json(self._workspace.job(key).folder(result.attempt).output / CHOICE, str)
        return chosen


GivesUp = Callable[[Job, JobStatus], Failure | None]
"""Gives a job's failure, if that is not going to be tried again."""


def any_failure(job: Job, status: JobStatus) -> Failure | None:
    return status.attempt.failure if status.attempt and status.state == "failed" else None


def final_failure(job: Job, status: JobStatus) -> Failure | None:
    failure = any_failure(job, status)
    return failure if failure and failure.is_final(job.options.timeout) else None


@dataclass(frozen=True)
class OpenStudy:
    """A plan expanded against a workspace, which remembers the answers that its keys depend on."""

    study: Study
    workspace: Workspace
    memo: dict[str, str]
    depth: Depth = "quick"

    @cached_property
    def statuses(self) -> dict[str, JobStatus]:
        """As they were when first asked for."""
        return survey(self.study, self.workspace, self.depth)


def open_study(plan: Plan, workspace: Workspace, partial: bool, gives_up: GivesUp, depth: Depth = "quick") -> OpenStudy:
    with remembering(memo := workspace.memo()):
        return OpenStudy(expand(plan, Known(workspace, partial, gives_up)), workspace, memo, depth)


def load(plan: str, workspace: Path, overrides: Sequence[str] = (), where: Sequence[str] = ()) -> OpenStudy:
    """For looking: the study as its last launch left it, even if its input files are no longer there."""
    opened, read = Workspace(workspace), read_plan(find_plan(plan), overrides, where)
    launches = opened.launches_of(read)
    known = {
        Path(os.path.normpath(read.path.parent / name)): each
        for launch in launches[::-1]
        for name, each in launch.files.items()
    }
    with coming_from(replace(origin(), known=known)):
        return open_study(read, opened, bool(launches) and launches[0].partial, any_failure)


class Reasons:
    def __init__(self, study: Study, workspace: Workspace, statuses: dict[str, JobStatus]) -> None:
        self._study = study
        self._workspace = workspace
        self._statuses = statuses

    def of(self, cell: Cell) -> str:
        status = self._statuses[cell.key]
        if status.attempt is None:
            return (
                f"without {'; '.join(name for name, _ in cell.missing)}" * bool(cell.missing)
                if status.result
                else self._why_pending(cell)
            )
        folder = status.store.folder(status.attempt)
        if status.state == "running":
            stalled = folder.seconds_stalled()
            return str(Progress.of(folder) or "starting") + (
                f"; no progress for {stalled / 60:.0f} min" if stalled else ""
            )
        if status.result:
            ended = "failed" if status.attempt.failure else "was interrupted"
            return f"a forced rerun {ended}; the earlier result stands"
        if status.attempt.failure:
            is_final = final_failure(self._study.jobs[cell.key], status)
            return status.attempt.failure.message + " Only `run --retry` tries it again." * bool(is_final)
        # The progress is written only now and then, so it may lag behind what was saved.
        where = f"last seen at {progress}; " if (progress := Progress.of(folder)) else ""
        return where + (f"resumes from {saved}" if (saved := folder.saved()) else "nothing was saved")

    def _why_pending(self, cell: Cell) -> str:
        job = self._study.jobs[cell.key]
        status = self._statuses[cell.key]
        if choice := next((key for key in job.choices if not self._statuses[key].result), None):
            return f"waits for the choice of {self._study.jobs[choice].name}"
        if status.problem:
            return status.problem
        if own := status.store.manifest():
            for key in job.inputs:
                if not (now := self._statuses[key].result):
                    return f"its input {self._study.jobs[key].name} has to run"
                if now.edition != own.attempt.inputs.get(key):
                    return f"its input {self._study.jobs[key].name} is newer"
        for key in self._earlier_keys.get(_spot(cell.step, cell.axes), []):
            if key != cell.key and (earlier := self._workspace.job(key).manifest()):
                return _difference(earlier.identity, job)
        return "new"

    @cached_property
    def _earlier_keys(self) -> dict[str, list[str]]:
        """The keys that each cell had in launches of this plan: those with the same overrides first, then by age."""
        keys: dict[str, list[str]] = {}
        for launch in self._workspace.launches_of(self._study.plan):
            for cell in launch.cells:
                keys.setdefault(_spot(cell.step, cell.axes), []).append(cell.key)
        return keys


def _spot(step: str, axes: dict[str, Any]) -> str:
    return json.dumps([step, axes], sort_keys=True)


def _difference(earlier: dict[str, Any], job: Job) -> str:
    if earlier["task"] != job.identity.parts["task"]:
        return f"its task changed from {earlier['task']}"
    changes = list(_changes(earlier["params"], job.identity.parts["params"], ""))
    if earlier["version"] != job.identity.parts["version"]:
        changes.insert(0, "the task's code changed")
    return "; ".join(changes)


def _changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if as_text([old]) == as_text([new]):
        return
    sides = [side for side in (old, new) if side is not None]
    if all(isinstance(side, dict) for side in sides):
        names = dict.fromkeys(inner for side in sides for inner in side)
        if "$file" in names:
            same = len(sides) == 2 and old.get("$file") == new.get("$file")
            yield f"the file given as {name} " + ("has another ending" if same else "changed")
        elif "$job" in names or "$jobs" in names:
            same = len(sides) == 2 and "$jobs" in old and old["$jobs"] == new.get("$jobs")
            yield f"input {name} " + ("has another order" if same else "changed")
        else:
            for inner in names:
                yield from _changes((old or {}).get(inner), (new or {}).get(inner), f"{name}.{inner}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and isinstance(new[0], dict):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(*pair, f"{name}.{index}")
    else:
        before, after = ("the default" if side is None else as_text(side) for side in (old, new))
        yield f"{name} changed" + (f" from {before} to {after}" if len(before + after) < 100 else "")


@dataclass
class Remaining:
    seconds: float = 0.0
    """Summed over jobs, as if they ran one at a time."""
    unknown: int = 0
    """Jobs that no finished one is like."""


def remaining(study: Study, statuses: dict[str, JobStatus]) -> Remaining:
    """A job is taken to go on at its own pace, or else to last as long as the finished jobs of its step."""
    taken: dict[str, list[float]] = {}
    for key, job in study.jobs.items():
        # The time of a job that was resumed includes the pause.
        if (result := statuses[key].result) and result.attempt.previous is None:
            taken.setdefault(job.cells[0].step, []).append(result.finished - result.attempt.started)
    usual, left = {step: median(seconds) for step, seconds in taken.items()}, Remaining()
    for key, job in study.jobs.items():
        status, whole = statuses[key], usual.get(job.cells[0].step)
        if status.state == "done":
            continue
        progress = Progress.of(status.store.folder(status.attempt)) if status.attempt else None
        if progress and progress.seconds_left is not None:
            left.seconds += progress.seconds_left
        elif whole is None:
            left.unknown += 1
        else:
            left.seconds += whole * (1 - progress.done / progress.total if progress and progress.total else 1)
    return left


def size_of(status: JobStatus, counted: set[tuple[int, int]]) -> int:
    """The bytes of a job's result, or of its unfinished work, less those of files that were `counted` before."""
    if status.result and status.result.checksums:
        sizes = {name: status.result.checksums[name].size for name in status.result.files}
        output = status.store.folder(status.result.attempt).output
        small = sum(size for size in sizes.values() if size < SHARED_BYTES)
        files = [output / name for name, size in sizes.items() if size >= SHARED_BYTES]
    else:
        small, files = 0, files_under(status.folder.root) if status.folder else []
    for file in files:
        with suppress(OSError):
            if (inode := ((found := file.lstat()).st_dev, found.st_ino)) not in counted:
                counted.add(inode)
                small += found.st_size
    return small
