"""The state of a study's jobs in a workspace."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from orchestrator.plan.study import Job, Study
from orchestrator.task.base import BaseTask
from orchestrator.task.folder import JobFolder
from orchestrator.task.packing import located
from orchestrator.workspace.jobs import Depth, JobStore
from orchestrator.workspace.records import Attempt, Manifest
from orchestrator.workspace.workspace import Workspace

State = Literal["done", "pending", "running", "interrupted", "failed"]


@dataclass(frozen=True)
class Standing:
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


def standing_of(workspace: Workspace, job: Job, results: Mapping[str, Manifest], depth: Depth = "quick") -> Standing:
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
    return Standing(state, store, result, attempt, problem)


def _flaw(workspace: Workspace, job: Job, result: Manifest, results: Mapping[str, Manifest]) -> str | None:
    release = result.libraries.get("orchestrator", "")
    if not release.startswith(("0.1.", "0.2.")) or type(job.task).flaw_in is BaseTask.flaw_in:
        return None
    task = located(job.task, lambda key: workspace.job(key).folder(results[key].attempt).output)
    flaw = task.flaw_in(workspace.job(job.key).folder(result.attempt).output)
    return flaw and f"release {release} {flaw}"


def survey(study: Study, workspace: Workspace, depth: Depth = "quick") -> dict[str, Standing]:
    standings: dict[str, Standing] = {}
    results: dict[str, Manifest] = {}
    for key, job in study.jobs.items():
        standing = standings[key] = standing_of(workspace, job, results, depth)
        if standing.result:
            results[key] = standing.result
    return standings


def missing(study: Study, standings: dict[str, Standing], wanted: set[str], forced: set[str]) -> list[str]:
    """The wanted jobs that have to run, inputs first."""
    todo: dict[str, None] = {}
    for key, job in study.jobs.items():
        if key in wanted and (key in forced or not standings[key].result or any(each in todo for each in job.inputs)):
            todo[key] = None
    return list(todo)
