"""Chooses the jobs that a launch has to do, and checks them before any starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.loading import Loaded
from orchestrator.plan.study import Study
from orchestrator.task.base import BaseTask, ShardedTask
from orchestrator.task.packing import located
from orchestrator.task.shards import model_key_of
from orchestrator.workspace.jobs import JobStore
from orchestrator.workspace.survey import Standing, missing


@dataclass(frozen=True)
class Selection:
    todo: list[str]
    forced: set[str]
    """The forced jobs that have yet to be redone."""
    afresh: bool
    forced_steps: list[str]
    forcing: dict[str, str | None]
    """For every job of an unfinished `--force`, this launch's or an earlier one's, the attempt that it replaces."""
    continues: bool
    """Whether it goes on with an earlier launch's `--force`."""


def select(
    loaded: Loaded, standings: dict[str, Standing], only: Sequence[str], force: Sequence[str], afresh: bool = False
) -> Selection:
    """If an earlier launch forced the same steps and did not get through, what it has redone is not redone again."""
    if afresh and not force:
        raise InputError("--afresh goes with --force STEP; add that.")
    study, last, steps = loaded.study, loaded.workspace.last_launch(loaded.study.plan), sorted(set(force))
    current = {key: attempt_of(standings[key].store) for key in study.keys_of(force)}
    earlier, earlier_steps = (last.forcing, last.forced_steps) if last else ({}, [])
    continues = bool(force and earlier) and not afresh and (steps == earlier_steps or earlier.keys() == current.keys())
    forcing = current | earlier if continues or not force else current
    forced = {key for key, attempt in current.items() if attempt == forcing[key]}
    wanted = study.with_inputs(study.keys_of(only) | current.keys()) if only else set(study.jobs)
    todo = missing(study, standings, wanted, forced)
    return Selection(todo, forced, afresh, steps or earlier_steps, forcing, continues)


def attempt_of(store: JobStore) -> str | None:
    """The attempt that made the job's last result, even one that no longer holds."""
    manifest = store.manifest()
    return manifest.attempt.id if manifest else None


def node_checks(study: Study, keys: Sequence[str]) -> list[Callable[[], None]]:
    return list(dict.fromkeys(check for key in keys for check in study.jobs[key].task.node_checks()))


def check(study: Study, standings: dict[str, Standing], keys: Sequence[str]) -> None:
    todo = set(keys)

    def output_of(key: str) -> Path | None:
        return folder.output if key not in todo and (folder := standings[key].folder) else None

    for key in keys:
        try:
            if type(task := study.jobs[key].task).check is not BaseTask.check:
                located(task, output_of).check()
            if isinstance(task, ShardedTask):
                model_key_of(task)
        except InputError as error:
            raise study.jobs[key].error_in("params", error) from None
        except Exception as error:
            problem = InputError(f"its task raised {type(error).__name__} while it was checked: {error}")
            raise study.jobs[key].error_in("params", problem) from None
