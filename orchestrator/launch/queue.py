"""The jobs of a launch, from chosen to done: their order, their locks and their records."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from orchestrator.errors import InputError
from orchestrator.launch.capacity import Request
from orchestrator.plan.study import Job, Study
from orchestrator.storage import Checksum, refresh
from orchestrator.task.base import BaseTask, ShardedTask, TrainingTask
from orchestrator.task.files import File
from orchestrator.task.inputs import gathers, located, pack
from orchestrator.version import VERSION
from orchestrator.worker.run import crash_in, failure_of
from orchestrator.worker.shards import model_key_of
from orchestrator.worker.work import Environment, Work
from orchestrator.workspace.jobs import Attempt, Failure, JobStore, Manifest
from orchestrator.workspace.provenance import describe_jobs, launch_of
from orchestrator.workspace.status import GivesUp, JobStatus, OpenStudy, final_failure, status_of
from orchestrator.workspace.workspace import Workspace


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
    failures: dict[str, Failure]
    """Of the jobs that are not tried again."""
    waiting: list[str]
    """The jobs that follow one of those, or a choice that is yet to be made."""


def select(
    loaded: OpenStudy,
    statuses: dict[str, JobStatus],
    only: Sequence[str],
    force: Sequence[str],
    afresh: bool = False,
    gives_up: GivesUp = final_failure,
) -> Selection:
    """If an earlier launch forced the same steps and did not get through, what it has redone is not redone again."""
    if afresh and not force:
        raise InputError("--afresh goes with --force STEP; add that.")
    study, last, steps = loaded.study, loaded.workspace.last_launch(loaded.study.plan), sorted(set(force))
    current = {key: attempt_of(statuses[key].store) for key in study.keys_of(force)}
    earlier, earlier_steps = (last.forcing, last.forced_steps) if last else ({}, [])
    continues = bool(force and earlier) and not afresh and (steps == earlier_steps or earlier.keys() == current.keys())
    forcing = current | earlier if continues or not force else current
    forced = {key for key, attempt in current.items() if attempt == forcing[key]}
    choices = {key for step in only for cell in study.cells_of(step) for key in cell.choices}
    wanted = study.with_inputs(study.keys_of(only) | current.keys() | choices) if only else set(study.jobs)
    todo, failures, waiting = dict[str, None](), dict[str, Failure](), dict[str, None]()
    for key, job in study.jobs.items():
        is_stale = any(each in todo for each in job.inputs)
        if key not in wanted or (statuses[key].result and key not in forced and not is_stale):
            continue
        is_unmade = any(each in todo or not statuses[each].result for each in job.choices)
        if is_unmade or any(each in failures or each in waiting for each in job.inputs):
            waiting[key] = None
        elif not is_stale and (failure := gives_up(job, statuses[key])):
            failures[key] = failure
        else:
            todo[key] = None
    return Selection(list(todo), forced, afresh, steps or earlier_steps, forcing, continues, failures, list(waiting))


def attempt_of(store: JobStore) -> str | None:
    """The attempt that made the job's last result, even one that no longer holds."""
    manifest = store.manifest()
    return manifest.attempt.id if manifest else None


def node_checks(study: Study, keys: Sequence[str]) -> list[Callable[[], None]]:
    return list(dict.fromkeys(check for key in keys for check in study.jobs[key].task.node_checks()))


def check(study: Study, statuses: dict[str, JobStatus], keys: Sequence[str]) -> None:
    todo = set(keys)

    def output_of(key: str) -> Path | None:
        return folder.output if key not in todo and statuses[key].result and (folder := statuses[key].folder) else None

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


MOST_LOSSES = 3
RETRY_LOCK_SECONDS = 0.5

Change = Literal["started", "done", "failed", "retrying", "interrupted", "waiting", "stalled", "note"]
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
    working_since: float | None = None
    is_stalled: bool = False
    cancel: Callable[[], None] = lambda: None
    """Ends the work that is under way for it."""


@dataclass
class _Losses:
    count: int = 0
    saved: str = ""
    last: float = 0.0
    log_read: int = 0


class JobQueue:
    def __init__(
        self,
        study: Study,
        workspace: Workspace,
        statuses: dict[str, JobStatus],
        requests: dict[str, Request],
        selection: Selection,
        environment: Environment,
        frozen: Mapping[File, File],
        provenance: str | None = None,
    ) -> None:
        """`requests` names the jobs to do. `frozen` has the input files of which workers read a copy."""
        self.study = study
        self.requests = requests
        self.listeners: list[Listener] = []
        self.open: dict[str, OpenJob] = {}
        self.failures: dict[str, Failure] = {}
        self.blocked: set[str] = set()
        self.remaining = set(requests)
        self.results = {key: each.result for key, each in statuses.items() if each.result and key not in requests}
        self.committed = 0
        self.advanced = False
        self._began_with: dict[str, str] = {}
        self.workspace = workspace
        self._environment = environment
        self._frozen = frozen
        self._provenance = provenance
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
        """Lowest first: by priority, then the job that heads the longest chain, and among equals the plan's order."""
        chain: dict[str, int] = {}
        for key in reversed(self.requests):
            task = self.study.jobs[key].task
            cost = 100 if isinstance(task, TrainingTask) else 10 if isinstance(task, ShardedTask) else 1
            cost += self.study.jobs[key].options.priority * 10**9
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
        store, lock = self.workspace.job(job.key), None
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
        status = status_of(self.workspace, job, self.results)
        if status.result and status.result.attempt.id != self._replaced.get(job.key):
            self._done(job, status.result, "its result was there")
            return None
        attempt, notes = store.begin(
            {key: self.results[key].edition for key in job.inputs},
            job.identity.assumptions,
            forced=job.key in self._replaced,
            afresh=job.key in self._afresh,
            keep_output=isinstance(job.task, TrainingTask),
            provenance=self._provenance,
        )
        self._afresh.discard(job.key)
        folder = store.folder(attempt)
        provenance = {}
        if gathers(job.task) or isinstance(job.task, ShardedTask):  # Those that write pages.
            provenance = launch_of(self.workspace, self._provenance) | describe_jobs(
                self.study, [job.key], self.results
            )
        packed, threads = pack(job.task, self._output_of, self._frozen), max(1, int(self.requests[job.key].cpus))
        work = Work(self._environment, packed, folder, threads, attempt.started, provenance)
        self.open[job.key] = OpenJob(job, store, lock, attempt, work)
        saved = folder.saved() if attempt.previous else ""
        self._began_with.setdefault(job.key, saved)
        self._tell(job, "started", f"from {saved}" if saved else f"again, as {status.problem}" * bool(status.problem))
        for note in notes:
            self._tell(job, "note", note)
        return self.open[job.key]

    def _catch_up(self, keys: Iterable[str]) -> None:
        """Another launch may have redone these jobs. Work on their old results would replace good work with stale."""
        frontier = list(keys)
        while frontier:
            store = self.workspace.job(key := frontier.pop())
            if (result := store.manifest()) and result.attempt.id != self.results[key].attempt.id:
                self.results[key] = result
                frontier += self.study.jobs[key].inputs

    def _output_of(self, key: str) -> Path:
        return self.workspace.job(key).folder(self.results[key].attempt).output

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
                libraries={"orchestrator": VERSION, **self._environment.libraries},
            )
            opened.store.commit(manifest)
        except OSError as error:
            self.fail(opened, failure_of(error))
            return
        self._close(opened)
        self.committed, self.advanced = self.committed + 1, True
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

    def watch_clocks(self) -> None:
        """End the jobs that have outlasted their timeout, and point out those that have stalled."""
        for opened in list(self.open.values()):
            folder, timeout = opened.work.folder, opened.job.options.timeout
            if opened.working_since is None:
                refresh(folder.scratch)
                opened.working_since = time.monotonic() if folder.started.exists() else None
            elif timeout and time.monotonic() - opened.working_since > timeout:
                opened.cancel()
                saved = f" It goes on from {folder.saved()}." * bool(folder.saved())
                message = f"it was ended at its timeout of {timeout:g} s; raise `timeout` if it needs longer.{saved}"
                self.fail(opened, Failure(message=message, timeout=timeout))
            else:
                stalled = folder.seconds_stalled()
                if stalled and not opened.is_stalled:
                    self._tell(
                        opened.job, "stalled", f"no progress for {stalled / 60:.0f} min; a `timeout` would end it"
                    )
                opened.is_stalled = bool(stalled)

    def requeue(self, opened: OpenJob) -> None:
        self._close(opened)
        self._ready.append(opened.job.key)

    def interrupt(self, opened: OpenJob) -> None:
        self._close(opened)
        self.advanced |= (saved := opened.work.folder.saved()) != self._began_with[opened.job.key]
        self._tell(opened.job, "interrupted", f"with {saved}" if saved else "")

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
