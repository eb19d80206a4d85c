"""One job's records in the workspace: beginning, resuming and committing attempts.

A change to what a record means needs a new format version and a migration.
"""

import os
import secrets
import shutil
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from orchestrator.storage import (
    STAGING,
    Checksum,
    hold_the_same,
    is_intact,
    is_locked,
    read_json,
    refresh,
    try_lock,
    write_json,
)
from orchestrator.task.context import JobFolder
from orchestrator.task.files import LARGE_BYTES
from orchestrator.task.keys import digest

FORMAT = 1

Name = Annotated[str, PlainValidator(str)]
"""Text that may hold a file's name, which need not be UTF-8."""


_alike: dict[str, Any] = {}
Shared = AfterValidator(lambda value: _alike.setdefault(repr(value), value))
"""For what most jobs have alike, and nothing changes. A large study would otherwise hold a copy for each."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def model_post_init(self, _: Any, /) -> None:
        self.model_fields_set.clear()  # It is never asked for, and larger than the values.

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None where the file is missing or damaged."""
        try:
            return cls.model_validate(read_json(path))
        except ValidationError:
            return None

    def write(self, path: Path, *, durable: bool = True) -> None:
        write_json(path, self.model_dump(), durable=durable)


class Failure(Record):
    message: Name
    bad_input: bool = False
    repeats: bool = False
    timeout: float | None = None

    def is_final(self, timeout: float | None) -> bool:
        """Whether another try under this timeout would only end alike."""
        return self.repeats or bool(self.timeout and timeout and timeout <= self.timeout)


DISK_FULL = Failure(message="the disk is full; free some space (see `orchestrator gc`) and run again.")


class Attempt(Record):
    """Work on a job that has begun. Each resumption moves its folder to a new id, out of reach of stray workers."""

    id: str
    origin: str
    """The id under which the work began."""
    previous: str | None = None
    inputs: dict[str, str]
    """For each input's key, the edition of its result that is read."""
    assumptions: Annotated[dict[str, str], Shared] = {}
    """What the job's key leaves out. With other answers, the same key would stand for another job."""
    forced: bool = False
    provenance: str | None = None
    """The id of the record of the launch that last worked on it."""
    started: float
    resumed: float
    failure: Failure | None = None

    def is_at(self, inputs: Mapping[str, str] | None, assumptions: Mapping[str, str]) -> bool:
        """Whether it is an attempt at the job that has these."""
        agrees = all(assumptions.get(question, answer) == answer for question, answer in self.assumptions.items())
        return agrees and self.inputs == inputs


class Manifest(Record):
    """Written last: a job is done if and only if it has one, with its files whole and its inputs' editions in place."""

    format: int = FORMAT
    identity: dict[str, Any]
    attempt: Attempt
    files: list[Name]
    checksums: dict[Name, Checksum] = {}
    """Results of releases before 0.3 have none."""
    edition: str = Field(default_factory=lambda data: data["attempt"].id if "attempt" in data else "")
    """What later jobs know the result by. It stays if a job is redone with an equal result, unless by force."""
    dropped: list[Name] = []
    """The files that `gc` deleted on request. The result stands without them."""
    finished: float
    resources: Annotated[dict[str, Any], Shared]
    hardware: Annotated[list[dict[str, Any]], Shared]
    """One entry for each distinct place where the work ran."""
    libraries: Annotated[dict[str, str], Shared]


Depth = Literal["quick", "tables", "all"]
"""Which of a result's files are read to find damage. Every depth compares their sizes.

`quick` reads the small files that were written to since; `tables` all small ones, all tables, and all that were written
to; `all` every file.
"""


@dataclass(frozen=True, slots=True)
class JobStore:
    """Only the holder of the job's lock may call the methods that write."""

    root: Path
    lock: Path

    def try_lock(self) -> IO[bytes] | None:
        self.lock.parent.mkdir(exist_ok=True)
        lock = try_lock(self.lock)
        for folder in (self.root.parent, self.root):  # Whoever held the lock may just have finished the job.
            refresh(folder)
        return lock

    def is_running(self) -> bool:
        return is_locked(self.lock)

    def folder(self, attempt: Attempt) -> JobFolder:
        return JobFolder(self.root / attempt.id)

    def manifest(self) -> Manifest | None:
        """The last result, whatever inputs it was made from and whatever became of its files."""
        return Manifest.read(self.root / "manifest.json")

    def last_attempt(self) -> Attempt | None:
        """That of the last result, or else the unfinished one."""
        return manifest.attempt if (manifest := self.manifest()) else self.unfinished()

    def damage(self, manifest: Manifest, depth: Depth = "quick") -> str | None:
        """What is wrong with a result's files, if anything is."""
        folder = self.folder(manifest.attempt)
        # For a file that was read: when it had been modified, and whether it was whole.
        known = read_json(record := folder.checksums / "output.json") or {}
        found, output = dict(known), str(folder.output)
        try:
            for name in manifest.files or [""]:
                try:
                    status, expected = os.lstat(f"{output}/{name}"), manifest.checksums.get(name)
                except (FileNotFoundError, NotADirectoryError):
                    return f"{output}/{name} was deleted"
                if expected and status.st_size != expected.size:
                    return f"{output}/{name} is damaged"
                seen = found.get(name, [expected.modified if expected else status.st_mtime_ns, True])
                touched, small = seen != [status.st_mtime_ns, True], status.st_size < LARGE_BYTES
                reads = {
                    "quick": (touched and small) or seen == [status.st_mtime_ns, False] or not status.st_size,
                    "tables": touched or small or name.endswith(".parquet"),
                    "all": True,
                }
                if reads[depth]:
                    whole = is_intact(folder.output / name, expected.sha256 if expected else None)
                    if touched or not whole:
                        found[name] = [status.st_mtime_ns, whole]
                    if not whole:
                        return f"{output}/{name} is damaged"
            return None
        finally:
            if found != known:
                with suppress(OSError):  # Only a shortcut for the next look, so anyone may write it, or fail to.
                    folder.checksums.mkdir(exist_ok=True)
                    write_json(record, found, durable=False)

    def unfinished(self) -> Attempt | None:
        attempt = Attempt.read(self.root / "attempt.json")
        if attempt is None:
            return None
        committed = self.manifest()
        for folder in (attempt.id, attempt.previous):  # A crash can fall between the record and the move.
            if folder and (self.root / folder).is_dir() and not (committed and committed.attempt.id == folder):
                return attempt.model_copy(update={"id": folder})
        return None

    def begin(
        self,
        inputs: Mapping[str, str],
        assumptions: Mapping[str, str],
        *,
        forced: bool = False,
        afresh: bool = False,
        keep_output: bool = False,
        provenance: str | None = None,
    ) -> tuple[Attempt, list[str]]:
        """Resume the unfinished attempt if it read the same inputs, or else start anew.

        A forced job resumes only an attempt that was itself forced. Also returns a sentence about any saved work that
        could not be used.
        """
        old, notes = self.unfinished(), []
        if old and (afresh or (forced and not old.forced)):
            self._discard(old)
            old = None
        if old and not old.is_at(inputs, assumptions) and (saved := self.folder(old).saved()):
            notes.append(f"It starts anew, as {saved} came from other inputs. `gc` deletes that.")
            old.write(self.folder(old).abandoned)
            old = None
        if old:
            notes += self.folder(old).pass_over_damage()
            # Whatever mends a failure may change the metrics.
            spoilt = old.failure and self.folder(old).metrics.exists() and not self.folder(old).saved()
            if spoilt or not old.is_at(inputs, assumptions):
                self._discard(old)
                old = None
        elif not notes and (record := self.root / "attempt.json").exists() and not Attempt.read(record):
            notes.append(f"It starts anew, as {record} is damaged.")
        fresh, now = secrets.token_hex(6), time.time()
        attempt = Attempt(
            id=fresh,
            origin=old.origin if old else fresh,
            previous=old.id if old else None,
            inputs=dict(inputs),
            assumptions=dict(assumptions),
            forced=old.forced if old else forced,
            started=old.started if old else now,
            resumed=now,
            provenance=provenance,
        )
        self.root.mkdir(parents=True, exist_ok=True)
        attempt.write(self.root / "attempt.json", durable=old is not None)
        folder = self.folder(attempt)
        if old:
            self.folder(old).root.rename(folder.root)
            _tidy(folder, keep_output=keep_output)
        folder.output.mkdir(parents=True, exist_ok=True)
        folder.scratch.mkdir(exist_ok=True)
        return attempt, notes

    def _discard(self, attempt: Attempt) -> None:
        (self.root / "attempt.json").unlink(missing_ok=True)
        shutil.rmtree(self.folder(attempt).root, ignore_errors=True)

    def fail(self, attempt: Attempt, failure: Failure) -> None:
        if failure == DISK_FULL:  # What it left half written would keep the disk full for all other jobs.
            _tidy(self.folder(attempt), keep_output=True)
        attempt.model_copy(update={"failure": failure}).write(self.root / "attempt.json")

    def edition_of(self, attempt: Attempt, checksums: Mapping[str, Checksum]) -> str:
        """A result that only restores the last one keeps its edition, and with it all the work that follows."""
        old = self.manifest()
        restores = old and not attempt.forced and old.attempt.is_at(attempt.inputs, attempt.assumptions)
        if old and restores and self._equals(old, attempt, checksums):
            return old.edition
        contents = {name: each.sha256 for name, each in checksums.items()}
        return digest([contents, attempt.inputs, attempt.origin if attempt.forced else None])

    def _equals(self, old: Manifest, attempt: Attempt, checksums: Mapping[str, Checksum]) -> bool:
        if {*old.files, *old.dropped} != checksums.keys():
            return False
        if old.checksums:
            return all(old.checksums.get(name, each).sha256 == each.sha256 for name, each in checksums.items())
        before, now = self.folder(old.attempt).output, self.folder(attempt).output
        left = [name for name in old.files if is_intact(before / name, None)]
        return bool(left) and all(hold_the_same(before / name, now / name) for name in left)

    def drop(self, manifest: Manifest, names: Collection[str]) -> None:
        files = [name for name in manifest.files if name not in names]
        manifest.model_copy(update={"files": files, "dropped": [*manifest.dropped, *names]}).write(
            self.root / "manifest.json"
        )
        for name in names:
            (self.folder(manifest.attempt).output / name).unlink(missing_ok=True)

    def commit(self, manifest: Manifest) -> None:
        """The result that this replaces stays until `gc`, since another launch may be reading it."""
        if (old := self.manifest()) and self.folder(old.attempt).root.is_dir():
            old.write(self.folder(old.attempt).replaced)
        manifest.write(self.root / "manifest.json")
        (self.root / "attempt.json").unlink(missing_ok=True)
        folder = self.folder(manifest.attempt)
        for spent in (folder.shards, folder.checkpoints, folder.checksums, folder.scratch):
            shutil.rmtree(spent, ignore_errors=True)


def _tidy(folder: JobFolder, *, keep_output: bool) -> None:
    """Remove what a crash left half written."""
    folder.stop.unlink(missing_ok=True)
    shutil.rmtree(folder.scratch, ignore_errors=True)
    if not (keep_output and folder.latest_checkpoint()):
        shutil.rmtree(folder.output, ignore_errors=True)
    for torn in list(folder.root.rglob(f"{STAGING}*")):
        if torn.is_dir():
            shutil.rmtree(torn, ignore_errors=True)
        else:
            torn.unlink(missing_ok=True)
    if folder.metrics.exists():
        with folder.metrics.open("ab") as file:
            file.write(b"\n")  # Ends a torn line, so that it does not swallow the next record.
