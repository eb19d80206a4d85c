"""A workspace's folders, its format, and what it remembers between launches."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.plan.reader import Plan
from orchestrator.plan.study import Study
from orchestrator.storage import locked, read_json, staged_file, staged_folder, write_json
from orchestrator.task.files import File, copy_input, digest_of, origin
from orchestrator.task.inputs import files_of
from orchestrator.task.keys import digest
from orchestrator.workspace.jobs import FORMAT, JobStore, Name, Record


@dataclass(frozen=True, slots=True)
class LaunchedCell:
    step: str
    axes: dict[str, Any]
    key: str


class LaunchRecord(Record):
    """The latest launch of one plan with one set of overrides."""

    name: str
    path: Name
    text: str
    overrides: list[Name]
    where: list[str]
    time: float
    cells: list[LaunchedCell]
    earlier: list[str] = []
    """The other keys of its earlier launches."""
    folder: Name | None = None
    """Where the paths in its overrides start."""
    workspace: Name | None = None
    """Where the workspace was then."""
    partial: bool = False
    files: dict[Name, str] = {}
    """The digests of its input files, by their absolute paths and by those from the plan's folder."""
    forced_steps: list[str] = []
    forcing: dict[str, str | None] = {}
    """Until they and all that follows are redone: for each forced key, the attempt that it is to replace."""

    @property
    def keys(self) -> set[str]:
        return {*self.earlier, *(cell.key for cell in self.cells)}


class Workspace:
    """Opening one writes nothing; `in_use` creates it."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.marker = self.root / "workspace.json"
        self.lock = self.root / "locks" / "workspace"
        self.files = self.root / "files"
        self.mlflow = self.root / "mlflow"
        self._jobs, self._locks = self.root / "jobs", self.root / "locks"
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"the workspace {self.root} is a file; give --workspace a folder.")
        found = (read_json(self.marker) or {}).get("format", FORMAT)
        if found != FORMAT:
            raise InputError(
                f"the workspace {self.root} has format {found}, and this release reads format {FORMAT}; upgrade."
            )

    @property
    def id(self) -> str:
        """Tells this workspace's MLflow runs from those of others on the same server."""
        return str(read_json(self.marker)["id"])

    def require(self) -> None:
        if not self.marker.is_file():
            raise InputError(f"there is no workspace at {self.root}; run a plan first, or give --workspace.")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Create what is missing, and keep `gc` out during the block."""
        try:
            for name in ("jobs", "locks", "launches"):
                (self.root / name).mkdir(parents=True, exist_ok=True)
            with self.exclusively("records"):
                if "id" not in (read_json(self.marker) or {}):
                    write_json(self.marker, {"format": FORMAT, "id": secrets.token_hex(8)})
        except OSError as error:
            raise InputError(
                f"cannot use {self.root} as a workspace: {error.strerror}; it must be writable and support locks."
            ) from None
        with locked(self.lock, shared=True):
            yield

    @contextmanager
    def exclusively(self, name: str) -> Iterator[None]:
        """Keep other launches from the same short piece of work."""
        self._locks.mkdir(exist_ok=True)
        with locked(self._locks / name):
            yield

    def job(self, key: str) -> JobStore:
        return JobStore(self._jobs / key, self._locks / key)

    def freeze(self, file: File) -> File:
        """A copy of an input that every node can read, and that later edits do not reach."""
        copy = self.files / file.digest / file.path.name
        if not copy.exists() or digest_of(copy) != file.digest:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with (staged_folder if file.path.is_dir() else staged_file)(copy) as staging:
                copy_input(file.path, staging)
                if digest_of(staging) != file.digest:
                    raise InputError(f"{file.path} changed while the launch was starting; run again.")
        return replace(file, path=copy)

    def memo(self) -> dict[str, str]:
        """Where its file is lost, the jobs' own records tell what their keys assumed."""
        if (memo := self._saved_memo()) is not None:
            return memo
        attempts = [self.job(path.name).last_attempt() for path in self._jobs.glob("*")]
        return {question: answer for each in attempts if each for question, answer in each.assumptions.items()}

    def _saved_memo(self) -> dict[str, str] | None:
        saved: dict[str, str] | None = read_json(self.root / "memo.json")
        return saved

    def extend_memo(self, memo: dict[str, str]) -> None:
        if memo.keys() - (self._saved_memo() or {}).keys():
            with self.exclusively("records"):
                write_json(self.root / "memo.json", memo | (self._saved_memo() or {}))

    def record_launch(
        self, study: Study, forced_steps: Sequence[str] = (), forcing: Mapping[str, str | None] | None = None
    ) -> None:
        plan, last = study.plan, self.last_launch(study.plan)
        originals = {copy: path for path, copy in origin().copies.items()}
        launch = LaunchRecord(
            name=plan.name,
            path=str(plan.path),
            text=plan.text,
            overrides=list(plan.overrides),
            where=list(plan.where),
            time=time.time(),
            cells=[LaunchedCell(step=cell.step, axes=cell.axes, key=cell.key) for cell in study.cells],
            earlier=sorted(key for key in last.keys - study.jobs.keys() if (self._jobs / key).exists()) if last else [],
            folder=str(origin().folder),
            workspace=str(self.root),
            partial=study.all_partial,
            files={
                name: file.digest
                for job in study.jobs.values()
                for file in files_of(job.task)
                for path in [originals.get(file.path, file.path)]
                for name in (str(path), os.path.relpath(path, plan.path.parent))
            },
            forced_steps=list(forced_steps),
            forcing=dict(forcing or {}),
        )
        launch.write(self._launch_file(plan))

    def launches_of(self, plan: Plan) -> list[LaunchRecord]:
        """Those with its name, wherever its file was then: first those with its overrides, then by age."""
        found = [launch for launch in self.launches().values() if launch.name == plan.name]
        return sorted(
            found, key=lambda launch: (tuple(launch.overrides), tuple(launch.where)) != (plan.overrides, plan.where)
        )

    def last_launch(self, plan: Plan) -> LaunchRecord | None:
        return LaunchRecord.read(self._launch_file(plan))

    def _launch_file(self, plan: Plan) -> Path:
        # Plans of one name may differ by their files, and equal overrides by the folder in which their paths start.
        start = str(origin().folder) if plan.overrides else None
        name = digest([plan.name, str(plan.path), plan.overrides, sorted(plan.where), start])
        return self.root / "launches" / f"{name}.json"

    def launches(self) -> dict[Path, LaunchRecord]:
        """By file, newest first."""
        found = {
            path: launch for path in (self.root / "launches").glob("[!.]*.json") if (launch := LaunchRecord.read(path))
        }
        return dict(sorted(found.items(), key=lambda item: -item[1].time))
