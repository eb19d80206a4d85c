"""One launch from plan to end: it has the missing work done and published, until a signal stops it."""

import itertools
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import InputError
from orchestrator.launch.capacity import Capacity, Executor, Request, request_for
from orchestrator.launch.queue import Change, JobQueue, Selection, attempt_of, check, node_checks, select
from orchestrator.launch.scheduler import Scheduler
from orchestrator.plan.reader import Plan
from orchestrator.plan.study import Job, Resources, Study
from orchestrator.task.base import BaseTask
from orchestrator.task.files import is_small
from orchestrator.task.gpu import require_gpu
from orchestrator.task.inputs import files_of
from orchestrator.tracking.publisher import Publisher, unpublished
from orchestrator.tracking.store import Store
from orchestrator.worker.work import WORKER_SECRETS, Environment, library_versions, present
from orchestrator.workspace.index import link, refresh_folder
from orchestrator.workspace.jobs import Depth, Failure, Manifest
from orchestrator.workspace.provenance import record_launch_provenance
from orchestrator.workspace.status import JobStatus, OpenStudy, final_failure, open_study, survey
from orchestrator.workspace.workspace import Workspace

INTERRUPTED, REQUEUE = 130, 75
LONGEST_STOP_SECONDS = 100.0
# Seconds that trainings get to save a checkpoint, and the exit code.
_SIGNALS = {
    signal.SIGINT: (4.0, INTERRUPTED),
    signal.SIGHUP: (4.0, INTERRUPTED),
    signal.SIGTERM: (LONGEST_STOP_SECONDS, REQUEUE),
    signal.SIGUSR1: (LONGEST_STOP_SECONDS, REQUEUE),
}
LAST_WORDS_SECONDS = 3.0
SLURM_GRACE_SECONDS = 20.0
"""After SIGTERM, within the 30 that Slurm gives by default."""


class StopRequest:
    def __init__(self) -> None:
        self.exit_code: int | None = None
        self.is_warning = False
        """Whether it is the signal that Slurm sends before the time limit, and no other came."""
        self._deadline: float | None = None

    def listen(self, *, to_keyboard: bool) -> None:
        """Until work begins Ctrl-C can simply raise. Call this again then, as Ray has installed handlers of its own."""
        for number in _SIGNALS.keys() - ([] if to_keyboard else [signal.SIGINT]):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # `nohup` means to go on.
                signal.signal(number, self._receive)

    def _receive(self, number: int, _: Any) -> None:
        seconds, code = _SIGNALS[signal.Signals(number)]
        self.is_warning = number == signal.SIGUSR1 and (self.is_warning or self._deadline is None)
        if number == signal.SIGTERM and "SLURM_JOB_ID" in os.environ:
            seconds = SLURM_GRACE_SECONDS
        if self._deadline is None:
            self._deadline, self.exit_code = time.monotonic() + seconds, code
        elif number == signal.SIGINT:
            self._deadline = time.monotonic()

    def work_deadline(self) -> float | None:
        return self._deadline

    def final_deadline(self) -> float | None:
        """Leaves a moment to tell MLflow what was interrupted."""
        return None if self._deadline is None else self._deadline + LAST_WORDS_SECONDS


QUIETLY_PUBLISHED = 100
"""More runs than this take long enough to look like a hang."""

Watcher = Callable[[JobQueue], AbstractContextManager[Callable[[], None]]]
"""Shows the jobs' progress during its block, and yields the function that refreshes the display."""


@dataclass
class Ending:
    """How a launch ended."""

    ran: int = 0
    failures: dict[str, Failure] = field(default_factory=dict)
    """Of this launch, and of earlier ones that it did not try again."""
    blocked: list[str] = field(default_factory=list)
    unfinished: int = 0
    advanced: bool = False
    """Whether a job ended, or saved more than it began with."""
    unpublished: list[Job] = field(default_factory=list)
    store_problem: str | None = None


Connect = Callable[[Environment], AbstractContextManager[Executor]]
"""Gives an executor for the block."""


@dataclass(frozen=True)
class Requested:
    """What the command line asks of a launch."""

    only: Sequence[str] = ()
    force: Sequence[str] = ()
    afresh: bool = False
    partial: bool = False
    retry: bool = False


class Launch:
    """It works in rounds, since a choice or a failure can decide which jobs there are. Most plans need one."""

    def __init__(
        self, plan: Plan, workspace: Workspace, asked: Requested, store: Store | None, stop: StopRequest
    ) -> None:
        """Without a `store`, nothing is published."""
        self._plan, self._workspace, self._asked, self._store, self._stop = plan, workspace, asked, store, stop
        self._results: dict[str, Manifest] = {}
        self._failed: dict[str, Failure] = {}
        self._ending = Ending()
        self._executor: Executor | None = None
        self.loaded = self._expand()

    @property
    def _study(self) -> Study:
        return self.loaded.study

    def _expand(self) -> OpenStudy:
        return open_study(self._plan, self._workspace, self._asked.partial, self._gives_up)

    def _gives_up(self, job: Job, status: JobStatus) -> Failure | None:
        again = self._asked.retry or any(cell.step in self._asked.force for cell in job.cells)
        return self._failed.get(job.key) or (None if again else final_failure(job, status))

    def select(self, statuses: dict[str, JobStatus], *, first: bool = True) -> Selection:
        asked = self._asked
        return select(self.loaded, statuses, asked.only, asked.force, asked.afresh and first, self._gives_up)

    def run(self, connect: Connect, watch: Watcher) -> Ending:
        with self._workspace.in_use():
            self._work_in_rounds(connect, watch)
            self._results = {}  # They are read anew now, and a large study has no room for both.
            refresh_folder(self._workspace, self._study, self.loaded.statuses)
        return self._ending

    def _work_in_rounds(self, connect: Connect, watch: Watcher) -> None:
        with ExitStack() as session:
            for round_ in itertools.count():
                selection, statuses = self._prepare(first=not round_)
                behind = unpublished(self._study, statuses, self._store) if self._store else []
                self._ending.failures, self._ending.blocked = dict(selection.failures), list(selection.waiting)
                if selection.todo:
                    self._work(statuses, selection, behind, lambda each: session.enter_context(connect(each)), watch)
                elif behind:
                    with self._publishing(behind):
                        pass
                if self._ending.unfinished or not (selection.todo and self._study.may_grow):
                    break
                self.loaded = self._expand()
            self._record(selection, statuses, forces=bool(self._asked.force))

    def _prepare(self, *, first: bool) -> tuple[Selection, dict[str, JobStatus]]:
        self._workspace.extend_memo(self.loaded.memo)
        statuses, verified = self._survey("tables" if first else "quick"), set[str]()
        while self._finds_damaged_input(statuses, (selection := self.select(statuses, first=first)).todo, verified):
            statuses = self._survey("quick")
        check(self._study, statuses, [*selection.todo, *selection.waiting])
        if selection.continues and first:
            print("Going on with an earlier launch's --force. To start it over, add --afresh.", flush=True)
        return selection, statuses

    def _survey(self, depth: Depth) -> dict[str, JobStatus]:
        statuses = survey(self._study, self._workspace, depth)
        self._results = {key: each.result for key, each in statuses.items() if each.result}
        return statuses

    def _finds_damaged_input(self, statuses: dict[str, JobStatus], todo: list[str], verified: set[str]) -> bool:
        """Read every file of the results that these jobs will use, large weights included."""
        inputs = {each for key in todo for each in self._study.jobs[key].inputs} - verified - set(todo)
        verified |= inputs
        with ThreadPoolExecutor(4) as threads:
            return any(list(threads.map(lambda key: statuses[key].store.damage(self._results[key], "all"), inputs)))

    def _record(self, selection: Selection, before: dict[str, JobStatus], *, forces: bool) -> None:
        """A `--force` stays on record until its jobs are redone and nothing is left of the launch."""
        owed = any(
            attempt_of(before[key].store) == attempt for key, attempt in selection.forcing.items() if key in before
        )
        # A launch of other steps says nothing of the jobs that the `--force` left unfinished.
        owed |= not forces and any(each.attempt and key not in self._results for key, each in before.items())
        if owed or self._failed or self._ending.unfinished:
            self._workspace.record_launch(self._study, selection.forced_steps, selection.forcing)
        else:
            self._workspace.record_launch(self._study)

    @contextmanager
    def _publishing(self, jobs: list[Job]) -> Iterator[Callable[[list[Job]], None]]:
        """Yield the function that is told of jobs whose runs are to be written."""
        if self._store is None:
            yield lambda _: None
            return
        with publishing(self._store, self._study, self._results, self._stop, self._ending) as publish:
            publish(jobs)
            yield publish

    def _work(
        self,
        statuses: dict[str, JobStatus],
        selection: Selection,
        behind: list[Job],
        connect: Callable[[Environment], Executor],
        watch: Watcher,
    ) -> None:
        study, workspace, later = self._study, self._workspace, [*selection.todo, *selection.waiting]
        environment = Environment(
            workspace.lock, library_versions(), self._plan.registry.sources, present(WORKER_SECRETS)
        )
        if is_first := self._executor is None:
            self._stop.listen(to_keyboard=False)
        executor = self._executor = self._executor or connect(environment)
        requests, frozen = self._requests(later, capacity := Capacity(executor.nodes())), {}
        if is_first and (checks := node_checks(study, later)):
            executor.check_nodes(pickle.dumps(checks), with_gpus=False)
        if is_first and any(each.gpus and study.jobs[key].task.__task__.holds_model for key, each in requests.items()):
            executor.check_nodes(pickle.dumps([require_gpu]), with_gpus=True)
        if executor.is_remote:
            files = {file for key in selection.todo for file in files_of(study.jobs[key].task)}
            frozen = {file: workspace.freeze(file) for file in files if is_small(file.path)}
        requests, record = (
            {key: requests[key] for key in selection.todo},
            record_launch_provenance(workspace, self._plan),
        )
        queue = JobQueue(study, workspace, statuses, requests, selection, environment, frozen, record)
        self._results = queue.results
        workspace.record_launch(study, selection.forced_steps, selection.forcing)
        refresh_folder(workspace, study, statuses)
        queue.listeners.append(self._link)
        self._stop.listen(to_keyboard=True)
        with self._publishing(behind) as publish, watch(queue) as refresh:
            queue.listeners.append(lambda job, *_: publish([job]))
            Scheduler(queue, capacity, executor).run(self._stop.work_deadline, refresh)
        queue.listeners.clear()  # They refer to it, and would keep it in memory.
        self._failed |= queue.failures
        self._ending.failures |= queue.failures
        self._ending.blocked += queue.blocked
        self._ending.ran += queue.committed
        self._ending.advanced |= queue.advanced
        if queue.remaining or self._stop.exit_code:
            self._ending.unfinished = len(queue.remaining) + len(selection.waiting)

    def _link(self, job: Job, change: Change, _: str) -> None:
        for cell in job.cells if change == "done" else ():
            output = self._workspace.job(job.key).folder(self._results[job.key].attempt).output
            link(self._workspace, self._study, cell, output)

    def _requests(self, keys: list[str], capacity: Capacity) -> dict[str, Request]:
        known: dict[tuple[type[BaseTask], Resources], Request] = {}
        requests = {}
        for key in keys:
            job = self._study.jobs[key]
            if (asked := (type(job.task), job.resources)) not in known:
                try:
                    known[asked] = request_for(*asked, capacity)
                except InputError as error:
                    raise job.error_in("resources", error) from None
            requests[key] = known[asked]
        return requests


@contextmanager
def publishing(
    store: Store, study: Study, results: Mapping[str, Manifest], stop: StopRequest, ending: Ending
) -> Iterator[Callable[[list[Job]], None]]:
    publisher = Publisher(store, study, results)
    publisher.start()
    try:
        yield publisher.update
    finally:
        if (waiting := len(publisher.behind())) > QUIETLY_PUBLISHED and not publisher.problem:
            print(f"Writing {waiting:,} runs to MLflow. If this is interrupted, `sync` does the rest.", flush=True)
        publisher.close(stop.final_deadline)
        ending.unpublished, ending.store_problem = publisher.behind(), publisher.problem


def sync(loaded: OpenStudy, store: Store) -> Ending:
    """Compare every job with the store itself, whatever the receipts say."""
    with loaded.workspace.in_use():
        begun = [job for key, job in loaded.study.jobs.items() if loaded.statuses[key].state != "pending"]
        results, ending = {key: each.result for key, each in loaded.statuses.items() if each.result}, Ending(len(begun))
        store.set_aside_if_damaged()
        with publishing(store, loaded.study, results, StopRequest(), ending) as publish:
            publish(begun)
    return ending
