"""Chooses the jobs that a launch has to do, and checks them before any starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import InputError
from orchestrator.loading import Loaded
from orchestrator.plan.study import Study
from orchestrator.task.base import ShardedTask
from orchestrator.task.shards import model_key_of
from orchestrator.workspace.survey import Standing, missing


@dataclass(frozen=True)
class Selection:
    todo: list[str]
    forced: set[str]
    """The forced jobs that have yet to be redone."""
    forcing: dict[str, str | None]
    """For every forced job, the attempt that it replaces."""


def select(loaded: Loaded, standings: dict[str, Standing], only: Sequence[str], force: Sequence[str]) -> Selection:
    """If the last launch was interrupted while it forced the same jobs, what it has redone is not redone again."""
    study, last = loaded.study, loaded.workspace.last_launch(loaded.study.plan)
    current = {key: result.attempt.id if (result := standings[key].result) else None for key in study.keys_of(force)}
    forcing = last.forcing if last and last.forcing.keys() == current.keys() else current
    forced = {key for key, attempt in current.items() if attempt == forcing[key]}
    wanted = study.with_inputs(study.keys_of(only) | current.keys()) if only else set(study.jobs)
    return Selection(missing(study, standings, wanted, forced), forced, forcing)


def check(study: Study, keys: Sequence[str]) -> None:
    for key in keys:
        try:
            (task := study.jobs[key].task).check()
            if isinstance(task, ShardedTask):
                model_key_of(task)
        except InputError as error:
            raise study.jobs[key].error_in("params", error) from None
        except Exception as error:
            problem = InputError(f"its task raised {type(error).__name__} while it was checked: {error}")
            raise study.jobs[key].error_in("params", problem) from None
