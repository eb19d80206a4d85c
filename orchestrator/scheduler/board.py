"""The jobs of a launch, from waiting to done: their order, their locks and their records."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from orchestrator.checksums import Checksum
from orchestrator.plan.study import Job, Study
from orchestrator.scheduler.capacity import Request
from orchestrator.scheduler.work import Site, Work
from orchestrator.scheduler.worker import crash_in, failure_of
from orchestrator.selection import Selection
from orchestrator.task.base import ShardedTask, TrainingTask
from orchestrator.task.files import File
from orchestrator.task.packing import pack
from orchestrator.version import VERSION
from orchestrator.workspace.jobs import JobStore
from orchestrator.workspace.records import Attempt, Failure, Manifest
from orchestrator.workspace.survey import Standing, standing_of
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
    log_read: int = 0


class Board:
    def __init__(
        self,
        study: Study,
        workspace: Workspace,
        standings: dict[str, Standing],
        requests: dict[str, Request],
        selection: Selection,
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
        self.results = {key: each.result for key, each in standings.items() if each.result and key not in requests}
        self.committed = 0
        self._workspace = workspace
        self._site = site
        self._frozen = frozen
        self._replaced = {key: selection.forcing[key] for key in selection.forced}
        self._afresh = set(selection.forced if selection.afresh else ())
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
        standing = standing_of(self._workspace, job, self.results)
        if standing.result and standing.result.attempt.id != self._replaced.get(job.key):
            self._done(job, standing.result, "its result was there")
            return None
        attempt, notes = store.begin(
            {key: self.results[key].edition for key in job.inputs},
            job.identity.assumptions,
            forced=job.key in self._replaced,
            afresh=job.key in self._afresh,
            keep_output=isinstance(job.task, TrainingTask),
        )
        self._afresh.discard(job.key)
        folder = store.folder(attempt)
        work = Work(
            self._site, pack(job.task, self._output_of, self._frozen), folder, max(1, int(self.requests[job.key].cpus))
        )
        self.open[job.key] = OpenJob(job, store, lock, attempt, work)
        saved = attempt.previous and folder.saved()
        self._tell(
            job, "started", f"from {saved}" if saved else f"again, as {standing.problem}" * bool(standing.problem)
        )
        for note in notes:
            self._tell(job, "note", note)
        return self.open[job.key]

    def _catch_up(self, keys: Iterable[str]) -> None:
        """Another launch may have redone these jobs. Work on their old results would replace good work with stale."""
        frontier = list(keys)
        while frontier:
            store = self._workspace.job(key := frontier.pop())
            if (result := store.manifest()) and result.attempt.id != self.results[key].attempt.id:
                self.results[key] = result
                frontier += self.study.jobs[key].inputs

    def _output_of(self, key: str) -> Path:
        return self._workspace.job(key).folder(self.results[key].attempt).output

    def commit(self, opened: OpenJob, checksums: dict[str, Checksum]) -> None:
        try:
            manifest = Manifest(
                identity=opened.job.identity.parts,
                attempt=opened.attempt,
                files=sorted(checksums),
                checksums=checksums,
                edition=opened.store.edition_of(opened.attempt, checksums),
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
        self.committed += 1
        self._done(opened.job, manifest, "")
        with suppress(OSError):  # A resumed job may have said a thing twice.
            for note in dict.fromkeys(opened.work.folder.notes.read_text("utf-8", "replace").splitlines()):
                self._tell(opened.job, "note", note)

    def fail(self, opened: OpenJob, failure: Failure) -> None:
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
        crash, losses.log_read = crash_in(opened.work.folder.log, losses.log_read)
        if crash:
            cause = f"its process crashed: {crash}"
        if losses.count >= MOST_LOSSES:
            fix = "`logs` shows what it last printed"
            if crash:
                fix = "`logs` shows where, which is a fault in compiled code"
            elif "memory" in cause or "died" in cause:
                fix += ", and if memory ran out, ask for more under `resources` or make the job smaller"
            self.fail(
                opened, Failure(message=f"lost its worker {MOST_LOSSES} times without progress ({cause}); {fix}.")
            )
            return False
        self._tell(opened.job, "retrying", cause)
        return True

    def requeue(self, opened: OpenJob) -> None:
        self._close(opened)
        self._ready.append(opened.job.key)

    def interrupt(self, opened: OpenJob) -> None:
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

    def _done(self, job: Job, result: Manifest, note: str) -> None:
        self.results[job.key] = result
        self.remaining.remove(job.key)
        for key in self._dependents[job.key]:
            self._needs[key] -= 1
            if not self._needs[key]:
                self._ready.append(key)
        self._tell(job, "done", note)

    def _tell(self, job: Job, change: Change, note: str = "") -> None:
        for listener in self.listeners:
            listener(job, change, note)
