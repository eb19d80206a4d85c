"""The jobs of a launch, from waiting to done: their order, their locks and their records."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from orchestrator.plan.study import Job, Study
from orchestrator.scheduler.capacity import Request
from orchestrator.scheduler.work import Site, Work, pack
from orchestrator.scheduler.worker import failure_of
from orchestrator.task.base import ShardedTask, TrainingTask
from orchestrator.task.files import File
from orchestrator.task.keys import files_of
from orchestrator.version import VERSION
from orchestrator.workspace.jobs import JobStore
from orchestrator.workspace.records import Attempt, Failure, Manifest
from orchestrator.workspace.survey import Standing
from orchestrator.workspace.workspace import Workspace

MOST_LOSSES = 3
RETRY_LOCK_SECONDS = 0.5

Change = Literal["started", "done", "failed", "retrying", "interrupted", "waiting", "note"]
Listener = Callable[[Job, Change, str], None]


@dataclass(eq=False)
class OpenJob:
    """A job whose lock this launch holds."""

    job: Job
    store: JobStore
    lock: IO[bytes]
    attempt: Attempt
    work: Work
    hardware: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class _Losses:
    count: int = 0
    saved: str = ""
    last: float = 0.0


class Board:
    def __init__(
        self,
        study: Study,
        workspace: Workspace,
        standings: dict[str, Standing],
        requests: dict[str, Request],
        forced: Collection[str],
        site: Site,
        frozen: Mapping[File, File],
    ) -> None:
        """`requests` names the jobs to do. `frozen` has the input files of which workers read a copy."""
        self.study = study
        self.requests = requests
        self.listeners: list[Listener] = []
        self.open: dict[str, OpenJob] = {}
        self.failures: dict[str, Failure] = {}
        self.blocked: set[str] = set()
        self.remaining = set(requests)
        self.results = {
            key: each.result.attempt for key, each in standings.items() if each.result and key not in requests
        }
        self._workspace = workspace
        self._site = site
        self._frozen = frozen
        self._replaced = {key: result.attempt.id if (result := standings[key].result) else None for key in forced}
        self._losses: dict[str, _Losses] = {}
        self._stranded: set[str] = set()
        self._elsewhere: dict[str, float] = {}
        self._dependents: dict[str, list[str]] = {key: [] for key in requests}
        self._needs: Counter[str] = Counter()
        for key in requests:
            for each in study.jobs[key].inputs:
                if each in requests:
                    self._dependents[each].append(key)
                    self._needs[key] += 1
        self._ready = deque(key for key in requests if not self._needs[key])
        self.ranks = self._rank()

    def _rank(self) -> dict[str, tuple[int, int]]:
        """Lowest first: the job that heads the longest chain, and among equals the plan's order."""
        chain: dict[str, int] = {}
        for key in reversed(self.requests):
            task = self.study.jobs[key].task
            cost = 100 if isinstance(task, TrainingTask) else 10 if isinstance(task, ShardedTask) else 1
            chain[key] = cost + max((chain[each] for each in self._dependents[key]), default=0)
        return {key: (-chain[key], position) for position, key in enumerate(self.requests)}

    def take_ready(self) -> list[Job]:
        """The jobs that have become ready since the last call, and those worth another try at their lock."""
        now = time.monotonic()
        for key, due in self._elsewhere.items():
            if due <= now:
                self._elsewhere[key] = float("inf")
                self._ready.append(key)
        jobs = [self.study.jobs[key] for key in self._ready]
        self._ready.clear()
        return jobs

    def begin(self, job: Job) -> OpenJob | None:
        """None where there turns out to be nothing to start: another launch has the job or did it, or it failed."""
        store, lock = self._workspace.job(job.key), None
        try:
            if (lock := store.try_lock()) is None:
                if job.key not in self._elsewhere:
                    self._tell(job, "waiting", "another launch is running it")
                self._elsewhere[job.key] = time.monotonic() + RETRY_LOCK_SECONDS
                return None
            self._elsewhere.pop(job.key, None)
            return self._begin_locked(job, store, lock)
        except OSError as error:
            self.refuse(job, failure_of(error))
            return None
        finally:
            if lock and job.key not in self.open:
                lock.close()

    def _begin_locked(self, job: Job, store: JobStore, lock: IO[bytes]) -> OpenJob | None:
        self._catch_up(job.inputs)
        inputs = {key: self.results[key].id for key in job.inputs}
        result = store.manifest()
        if result and result.attempt.inputs == inputs and result.attempt.id != self._replaced.get(job.key):
            self._done(job, result.attempt, "by another launch")
            return None
        if changed := self._changed_file(job):
            self.refuse(job, _file_changed(changed))
            return None
        attempt = store.begin(inputs, forced=job.key in self._replaced, keep_output=isinstance(job.task, TrainingTask))
        folder = store.folder(attempt)
        work = Work(
            self._site, pack(job.task, self._output_of, self._frozen), folder, max(1, int(self.requests[job.key].cpus))
        )
        self.open[job.key] = OpenJob(job, store, lock, attempt, work)
        self._tell(job, "started", f"from {saved}" if attempt.previous and (saved := folder.saved()) else "")
        return self.open[job.key]

    def _changed_file(self, job: Job) -> File | None:
        return next((file for file in files_of(job.task) if file not in self._frozen and file.changed()), None)

    def _catch_up(self, keys: Iterable[str]) -> None:
        """Another launch may have redone these jobs. Work on their old results would replace good work with stale."""
        for key in keys:
            if (result := self._workspace.job(key).manifest()) and result.attempt.id != self.results[key].id:
                self.results[key] = result.attempt
                self._catch_up(self.study.jobs[key].inputs)

    def _output_of(self, key: str) -> Path:
        return self._workspace.job(key).folder(self.results[key]).output

    def commit(self, opened: OpenJob) -> None:
        if self._spoilt(opened):
            return
        output = opened.work.folder.output
        try:
            manifest = Manifest(
                identity=opened.job.identity,
                attempt=opened.attempt,
                files=sorted(
                    str(path.relative_to(output)) for path in output.rglob("*") if path.is_file() or path.is_symlink()
                ),
                finished=time.time(),
                resources=asdict(self.requests[opened.job.key]),
                hardware=opened.hardware,
                libraries={"orchestrator": VERSION, **self._site.libraries},
            )
            opened.store.commit(manifest)
        except OSError as error:
            self.fail(opened, failure_of(error))
            return
        self._close(opened)
        self._done(opened.job, opened.attempt, "")
        with suppress(FileNotFoundError):  # A resumed job may have said a thing twice.
            for note in dict.fromkeys(opened.work.folder.notes.read_text(encoding="utf-8").splitlines()):
                self._tell(opened.job, "note", note)

    def _spoilt(self, opened: OpenJob) -> bool:
        """Fail a job whose input file has changed, and drop its progress, which may hold the other content."""
        if changed := self._changed_file(opened.job):
            opened.store.discard(opened.attempt)
            self._close(opened)
            self.refuse(opened.job, _file_changed(changed))
        return changed is not None

    def fail(self, opened: OpenJob, failure: Failure) -> None:
        if self._spoilt(opened):
            return
        with suppress(OSError):  # On a full disk the job stays on record as interrupted.
            opened.store.fail(opened.attempt, failure)
        self._close(opened)
        self.refuse(opened.job, failure)

    def refuse(self, job: Job, failure: Failure) -> None:
        """Count a job as failed, and all that depends on it as blocked."""
        self.failures[job.key] = failure
        self.remaining.discard(job.key)
        frontier = list(self._dependents[job.key])
        while frontier:
            if (key := frontier.pop()) in self.remaining:
                self.remaining.remove(key)
                self.blocked.add(key)
                frontier += self._dependents[key]
        self._tell(job, "failed", failure.message)

    def survives_loss(self, opened: OpenJob, cause: str, sent: float) -> bool:
        """Count the loss of a worker that got its work at `sent`. Repeated losses without progress fail the job."""
        losses, saved = self._losses.setdefault(opened.job.key, _Losses()), opened.work.folder.saved()
        if sent < losses.last:  # One dead node takes several actors at once, and that is one loss.
            return True
        losses.count = losses.count + 1 if saved == losses.saved else 1
        losses.saved, losses.last = saved, time.monotonic()
        if losses.count >= MOST_LOSSES:
            fix = "if memory ran out, ask for more under `resources` or make the job smaller"
            self.fail(
                opened, Failure(message=f"lost its worker {MOST_LOSSES} times without progress ({cause}); {fix}.")
            )
            return False
        self._tell(opened.job, "retrying", cause)
        return True

    def requeue(self, opened: OpenJob) -> None:
        if not self._spoilt(opened):
            self._close(opened)
            self._ready.append(opened.job.key)

    def interrupt(self, opened: OpenJob) -> None:
        if not self._spoilt(opened):
            self._close(opened)
            self._tell(opened.job, "interrupted", f"with {saved}" if (saved := opened.work.folder.saved()) else "")

    def note_stranded(self, request: Request) -> None:
        """Say once that work waits for a kind of node which the cluster has lost."""
        key = next((key for key in self.requests if key in self.remaining and self.requests[key] == request), None)
        if key and key not in self._stranded:
            self._stranded.add(key)
            self._tell(self.study.jobs[key], "waiting", "no node that is up can run it")

    def is_open(self, opened: OpenJob) -> bool:
        return self.open.get(opened.job.key) is opened

    def _close(self, opened: OpenJob) -> None:
        del self.open[opened.job.key]
        opened.lock.close()

    def _done(self, job: Job, attempt: Attempt, note: str) -> None:
        self.results[job.key] = attempt
        self.remaining.remove(job.key)
        for key in self._dependents[job.key]:
            self._needs[key] -= 1
            if not self._needs[key]:
                self._ready.append(key)
        self._tell(job, "done", note)

    def _tell(self, job: Job, change: Change, note: str = "") -> None:
        for listener in self.listeners:
            listener(job, change, note)


def _file_changed(file: File) -> Failure:
    return Failure(message=f"{file.path} changed while the plan was running; run again to use its new content.")
