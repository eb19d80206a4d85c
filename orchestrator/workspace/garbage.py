"""Finds what no plan needs. Only files that the product wrote are ever named."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError, JobError
from orchestrator.plan.reader import read_plan
from orchestrator.storage import STAGING, files_under
from orchestrator.task.context import JobFolder
from orchestrator.task.files import Origin, coming_from, digest_of
from orchestrator.workspace.jobs import Attempt, JobStore, Manifest
from orchestrator.workspace.status import any_failure, open_study
from orchestrator.workspace.workspace import LaunchRecord, Workspace


@dataclass(frozen=True)
class Garbage:
    folder: Path
    what: str
    files: list[Path]

    def size(self) -> int:
        return sum(file.lstat().st_size for file in self.files)

    def delete(self) -> None:
        """The files go in order, manifest first. A folder stays if it holds something of the user's."""
        for file in self.files:
            file.unlink(missing_ok=True)
        for folder, _, _ in os.walk(self.folder, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()


def _folders(parent: Path, digits: int) -> Iterator[Path]:
    found = (path for path in sorted(parent.glob("*")) if re.fullmatch(f"[0-9a-f]{{{digits}}}", path.name))
    return (path for path in found if path.is_dir() and not path.is_symlink())


def _attempt_files(folder: JobFolder, current: Manifest | None, unfinished: Attempt | None) -> list[Path]:
    manifest = current if current and current.attempt.id == folder.root.name else Manifest.read(folder.replaced)
    if manifest is None and not (unfinished and unfinished.id == folder.root.name) and not folder.abandoned.exists():
        return []  # Collected before, so that only a user's files can be left.
    output = [folder.output] if manifest is None else [folder.output / name for name in manifest.files]
    own = [
        folder.shards,
        folder.checkpoints,
        folder.checksums,
        folder.scratch,
        folder.log,
        folder.notes,
        folder.metrics,
        folder.progress,
        folder.stop,
    ]
    files = [
        file
        for path in [*output, *own, *folder.root.glob(f"{STAGING}*"), folder.replaced, folder.abandoned]
        for file in files_under(path)
    ]
    return [file for file in files if file.parent.resolve().is_relative_to(folder.root)]


def _of_job(store: JobStore, needed: bool) -> Iterator[Garbage]:
    manifest, unfinished = Manifest.read(store.root / "manifest.json"), store.unfinished()
    attempts = {folder: _attempt_files(JobFolder(folder), manifest, unfinished) for folder in _folders(store.root, 12)}
    if needed:
        live = {attempt.id for attempt in (manifest and manifest.attempt, unfinished) if attempt}
        yield from (
            Garbage(folder, "work that was redone", files)
            for folder, files in attempts.items()
            if folder.name not in live and files
        )
        return
    records = [
        file for path in (store.root / "manifest.json", store.root / "attempt.json") for file in files_under(path)
    ]
    if files := records + [file for each in attempts.values() for file in each]:
        yield Garbage(
            store.root, manifest.identity["task"] if manifest else "an unfinished job", files + files_under(store.lock)
        )


def find_garbage(workspace: Workspace, needed: Collection[str]) -> list[Garbage]:
    garbage = [each for key in stored_keys(workspace) for each in _of_job(workspace.job(key), key in needed)]
    for folder in _folders(workspace.files, 64):  # A launch on a cluster copies these anew.
        copies = [file for copy in folder.iterdir() if digest_of(copy) == folder.name for file in files_under(copy)]
        garbage += [Garbage(folder, "a copy of an input file", copies)] * bool(copies)
    return garbage


def stored_keys(workspace: Workspace) -> list[str]:
    return [folder.name for folder in _folders(workspace.root / "jobs", 24)]


class Needs(NamedTuple):
    keys: set[str]
    awaited: set[str]
    """Those that a job which is not done is going to read."""
    doubt: str | None = None
    """Why `keys` are all that the launch ever had."""


def needs_of(launch: LaunchRecord, workspace: Workspace) -> Needs:
    """Of a launch, and of its plan as that now stands."""
    if launch.workspace not in (None, str(workspace.root)):
        return Needs(launch.keys, set(), "its plan cannot be read: the workspace has moved since")
    try:
        with coming_from(Origin(Path(launch.folder or Path.cwd()))):
            plan = read_plan(Path(launch.path), launch.overrides, launch.where)
            loaded = open_study(plan, workspace, launch.partial, any_failure)
    except (InputError, JobError) as error:
        return Needs(launch.keys, set(), f"its plan cannot be read: {str(error).removesuffix('.')}")
    undone = [job for key, job in loaded.study.jobs.items() if not loaded.statuses[key].result]
    keys = {*loaded.study.jobs, *(cell.key for cell in launch.cells)}
    awaited = {key for job in undone for key in job.inputs}
    if choice := next((job for job in undone if job.task.candidates()), None):
        return Needs(keys | launch.keys, awaited, f"{choice.name} may yet choose an earlier winner")
    return Needs(keys, awaited)


def optimizer_states(workspace: Workspace, keys: Collection[str]) -> Iterator[tuple[JobStore, Manifest, list[str]]]:
    """Those of finished jobs, but for any that an unfinished one has begun from."""
    attempts = (workspace.job(key).unfinished() for key in stored_keys(workspace))
    in_use = {key for attempt in attempts if attempt for key in attempt.inputs}
    for store in map(workspace.job, sorted({*keys} - in_use)):
        manifest = store.manifest()
        if manifest and (names := [name for name in manifest.files if Path(name).name == "optimizer.safetensors"]):
            yield store, manifest, names
