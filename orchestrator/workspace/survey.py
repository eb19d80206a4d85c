"""The state of a study's jobs in a workspace."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.plan.study import Study
from orchestrator.task.folder import JobFolder
from orchestrator.workspace.jobs import JobStore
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

    @property
    def folder(self) -> JobFolder | None:
        """The result's folder, or else the unfinished attempt's."""
        attempt = self.result.attempt if self.result else self.attempt
        return self.store.folder(attempt) if attempt else None


def standing_of(store: JobStore, inputs: dict[str, str] | None) -> Standing:
    """`inputs` gives the attempts of the job's inputs, or is None where one of them is not done."""
    attempt = store.unfinished()
    running = attempt is not None and store.is_running()
    if attempt and not running:
        attempt = store.unfinished()  # It may have ended just now, and is then not to be taken for interrupted.
    result = store.manifest()
    attempt = attempt if attempt and attempt.inputs == inputs else None
    result = result if result and result.attempt.inputs == inputs else None
    state: State
    if running and attempt:
        state = "running"
    elif result:
        state = "done"
    elif attempt:
        state = "failed" if attempt.failure else "interrupted"
    else:
        state = "pending"
    return Standing(state, store, result, attempt)


def survey(study: Study, workspace: Workspace) -> dict[str, Standing]:
    standings: dict[str, Standing] = {}
    for key, job in study.jobs.items():
        inputs = {each: result.attempt.id for each in job.inputs if (result := standings[each].result)}
        standings[key] = standing_of(workspace.job(key), inputs if len(inputs) == len(job.inputs) else None)
    return standings


def missing(study: Study, standings: dict[str, Standing], wanted: set[str], forced: set[str]) -> list[str]:
    """The wanted jobs that have to run, inputs first."""
    todo: dict[str, None] = {}
    for key, job in study.jobs.items():
        if key in wanted and (key in forced or not standings[key].result or any(each in todo for each in job.inputs)):
            todo[key] = None
    return list(todo)
