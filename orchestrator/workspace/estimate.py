"""Estimates the work that remains."""

from dataclasses import dataclass
from statistics import median

from orchestrator.plan.study import Study
from orchestrator.task.progress import Progress
from orchestrator.workspace.survey import Standing


@dataclass
class Remaining:
    seconds: float = 0.0
    """Summed over jobs, as if they ran one at a time."""
    unknown: int = 0
    """Jobs that no finished one is like."""


def remaining(study: Study, standings: dict[str, Standing]) -> Remaining:
    """A job is taken to go on at its own pace, or else to last as long as the finished jobs of its step."""
    taken: dict[str, list[float]] = {}
    for key, job in study.jobs.items():
        # The time of a job that was resumed includes the pause.
        if (result := standings[key].result) and result.attempt.previous is None:
            taken.setdefault(job.cells[0].step, []).append(result.finished - result.attempt.started)
    usual, left = {step: median(seconds) for step, seconds in taken.items()}, Remaining()
    for key, job in study.jobs.items():
        standing, whole = standings[key], usual.get(job.cells[0].step)
        if standing.state == "done":
            continue
        progress = Progress.of(standing.store.folder(standing.attempt)) if standing.attempt else None
        if progress and progress.seconds_left is not None:
            left.seconds += progress.seconds_left
        elif whole is None:
            left.unknown += 1
        else:
            left.seconds += whole * (1 - progress.done / progress.total if progress and progress.total else 1)
    return left
