"""Says why a cell is in its state, and what would make it run."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from orchestrator.plan.study import Cell, Job, Study
from orchestrator.tables import as_text
from orchestrator.task.progress import Progress
from orchestrator.workspace.survey import Standing
from orchestrator.workspace.workspace import Workspace


class Reasons:
    def __init__(self, study: Study, workspace: Workspace, standings: dict[str, Standing]) -> None:
        self._study = study
        self._workspace = workspace
        self._standings = standings

    def of(self, cell: Cell) -> str:
        standing = self._standings[cell.key]
        if standing.attempt is None:
            return "" if standing.result else self._why_pending(cell)
        folder = standing.store.folder(standing.attempt)
        if standing.state == "running":
            return str(Progress.of(folder) or "starting")
        if standing.result:
            ended = "failed" if standing.attempt.failure else "was interrupted"
            return f"a forced rerun {ended}; the earlier result stands"
        if standing.attempt.failure:
            return standing.attempt.failure.message
        # The progress is written only now and then, so it may lag behind what was saved.
        where = f"last seen at {progress}; " if (progress := Progress.of(folder)) else ""
        return where + (f"resumes from {saved}" if (saved := folder.saved()) else "nothing was saved")

    def _why_pending(self, cell: Cell) -> str:
        job = self._study.jobs[cell.key]
        standing = self._standings[cell.key]
        if standing.problem:
            return standing.problem
        if own := standing.store.manifest():
            for key in job.inputs:
                if not (now := self._standings[key].result):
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
        plan = self._study.plan
        launches = [launch for launch in self._workspace.launches().values() if launch.name == plan.name]
        keys: dict[str, list[str]] = {}
        for launch in sorted(launches, key=lambda launch: tuple(launch.overrides) != plan.overrides):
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
