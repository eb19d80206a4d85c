"""One job's place in the workspace: beginning, resuming and committing attempts."""

import os
import secrets
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from orchestrator.storage import STAGING, is_locked, try_lock
from orchestrator.task.folder import JobFolder
from orchestrator.workspace.records import DISK_FULL, Attempt, Failure, Manifest


@dataclass(frozen=True)
class JobStore:
    """Only the holder of the job's lock may call the methods that write."""

    root: Path
    lock: Path

    def try_lock(self) -> IO[bytes] | None:
        self.lock.parent.mkdir(exist_ok=True)
        return try_lock(self.lock)

    def is_running(self) -> bool:
        return is_locked(self.lock)

    def folder(self, attempt: Attempt) -> JobFolder:
        return JobFolder(self.root / attempt.id)

    def manifest(self) -> Manifest | None:
        """The last result, whatever inputs it was made from. None if some of its files are gone."""
        manifest = Manifest.read(self.root / "manifest.json")
        if manifest is None:
            return None
        output = os.path.join(self.root, manifest.attempt.id, "output")  # noqa: PTH118 (runs for every job of a plan)
        return manifest if all(os.path.exists(f"{output}/{name}") for name in ("", *manifest.files)) else None  # noqa: PTH110

    def unfinished(self) -> Attempt | None:
        attempt = Attempt.read(self.root / "attempt.json")
        if attempt is None:
            return None
        committed = Manifest.read(self.root / "manifest.json")
        for folder in (attempt.id, attempt.previous):  # A crash can fall between the record and the move.
            if folder and (self.root / folder).is_dir() and not (committed and committed.attempt.id == folder):
                return attempt.model_copy(update={"id": folder})
        return None

    def begin(self, inputs: Mapping[str, str], *, forced: bool, keep_output: bool) -> Attempt:
        """Resume the unfinished attempt if it read the same inputs, or else start afresh.

        A forced job resumes only an attempt that was itself forced and then interrupted.
        """
        old = self.unfinished()
        # Whatever mends a failure may change the metrics, and MLflow would keep those that it already has.
        spoilt = old and old.failure and self.folder(old).metrics.exists() and not self.folder(old).saved()
        if old and (old.inputs != inputs or spoilt or (forced and (old.failure or not old.forced))):
            self.discard(old)
            old = None
        fresh, now = secrets.token_hex(6), time.time()
        if old:
            attempt = old.model_copy(update={"id": fresh, "previous": old.id, "resumed": now, "failure": None})
        else:
            attempt = Attempt(id=fresh, origin=fresh, inputs=dict(inputs), forced=forced, started=now, resumed=now)
        self.root.mkdir(parents=True, exist_ok=True)
        attempt.write(self.root / "attempt.json", durable=old is not None)
        folder = self.folder(attempt)
        if old:
            self.folder(old).root.rename(folder.root)
            _tidy(folder, keep_output=keep_output)
        folder.output.mkdir(parents=True, exist_ok=True)
        return attempt

    def discard(self, attempt: Attempt) -> None:
        (self.root / "attempt.json").unlink(missing_ok=True)
        shutil.rmtree(self.folder(attempt).root, ignore_errors=True)

    def fail(self, attempt: Attempt, failure: Failure) -> None:
        if failure == DISK_FULL:  # What it left half written would keep the disk full for all other jobs.
            _tidy(self.folder(attempt), keep_output=True)
        attempt.model_copy(update={"failure": failure}).write(self.root / "attempt.json")

    def commit(self, manifest: Manifest) -> None:
        """The result that this replaces stays until `gc`, since another launch may be reading it."""
        if (old := Manifest.read(self.root / "manifest.json")) and self.folder(old.attempt).root.is_dir():
            old.write(self.folder(old.attempt).replaced)
        manifest.write(self.root / "manifest.json")
        (self.root / "attempt.json").unlink(missing_ok=True)
        folder = self.folder(manifest.attempt)
        for spent in (folder.shards, folder.checkpoints, folder.scratch):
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
