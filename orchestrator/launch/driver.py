"""One launch from plan to end: it has the missing work done and published, until a signal stops it."""

import pickle
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import InputError
from orchestrator.launch.capacity import Capacity, Executor, Request, request_for
from orchestrator.launch.queue import JobQueue, Selection, attempt_of, check, node_checks, select
from orchestrator.launch.scheduler import Scheduler
from orchestrator.plan.study import Job, Resources
from orchestrator.task.base import BaseTask
from orchestrator.task.files import is_small
from orchestrator.task.gpu import require_gpu
from orchestrator.task.inputs import files_of
from orchestrator.tracking.publisher import Publisher, unpublished
from orchestrator.tracking.store import Store
from orchestrator.worker.work import WORKER_SECRETS, Environment, library_versions, present
from orchestrator.workspace.jobs import Depth, Failure, Manifest
from orchestrator.workspace.status import JobStatus, OpenStudy, status_of, survey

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


class StopRequest:
    def __init__(self) -> None:
        self.exit_code: int | None = None
        self._deadline: float | None = None

    def listen(self, *, to_keyboard: bool) -> None:
        """Until work begins Ctrl-C can simply raise. Call this again then, as Ray has installed handlers of its own."""
        for number in _SIGNALS.keys() - ([] if to_keyboard else [signal.SIGINT]):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # `nohup` means to go on.
                signal.signal(number, self._receive)

    def _receive(self, number: int, _: Any) -> None:
        seconds, code = _SIGNALS[signal.Signals(number)]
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
    blocked: int = 0
    unfinished: int = 0
    unpublished: list[Job] = field(default_factory=list)
    store_problem: str | None = None


Connect = Callable[[Environment], AbstractContextManager[Executor]]
"""Gives an executor for the block."""


class Launch:
    def __init__(self, loaded: OpenStudy, store: Store | None, stop: StopRequest) -> None:
        """Without a `store`, nothing is published."""
        self._loaded = loaded
        self._study = loaded.study
        self._workspace = loaded.workspace
        self._store = store
        self._stop = stop
        self._results: dict[str, Manifest] = {}
        self._ending = Ending()

    def run(
        self,
        connect: Connect,
        watch: Watcher,
        only: Sequence[str] = (),
        force: Sequence[str] = (),
        afresh: bool = False,
    ) -> Ending:
        with self._opened("tables") as statuses:
            selection = select(self._loaded, statuses, only, force, afresh)
            verified: set[str] = set()
            while self._finds_damaged_input(statuses, selection.todo, verified):
                statuses = self._survey("quick")
                selection = select(self._loaded, statuses, only, force, afresh)
            check(self._study, statuses, selection.todo)
            if selection.continues:
                print("Going on with an earlier launch's --force. To start it over, add --afresh.", flush=True)
            behind = unpublished(self._study, statuses, self._store) if self._store else []
            if selection.todo:
                self._work(statuses, selection, behind, connect, watch)
            elif behind:
                with self._publishing(behind):
                    pass
            self._record(selection, statuses, forces=bool(force))
        return self._ending

    def sync(self) -> Ending:
        """Compare every job with the store itself, whatever the receipts say."""
        with self._opened("quick") as statuses:
            begun = [job for key, job in self._study.jobs.items() if statuses[key].state != "pending"]
            self._ending.ran = len(begun)
            if self._store:
                self._store.set_aside_if_damaged()
            with self._publishing(begun):
                pass
        return self._ending

    @contextmanager
    def _opened(self, depth: Depth) -> Iterator[dict[str, JobStatus]]:
        with self._workspace.in_use():
            self._workspace.extend_memo(self._loaded.memo)
            yield self._survey(depth)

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
        if owed or self._ending.failures or self._ending.unfinished:
            self._workspace.record_launch(self._study, selection.forced_steps, selection.forcing)
        else:
            self._workspace.record_launch(self._study)

    @contextmanager
    def _publishing(self, jobs: list[Job]) -> Iterator[Callable[[list[Job]], None]]:
        """Yield the function that is told of jobs whose runs are to be written."""
        if self._store is None:
            yield lambda _: None
            return
        publisher = Publisher(self._store, self._study.plan, lambda job: status_of(self._workspace, job, self._results))
        publisher.update(jobs)
        publisher.start()
        try:
            yield publisher.update
        finally:
            if (waiting := len(publisher.behind())) > QUIETLY_PUBLISHED and not publisher.problem:
                print(f"Writing {waiting:,} runs to MLflow. If this is interrupted, `sync` does the rest.", flush=True)
            publisher.close(self._stop.final_deadline)
            self._ending.unpublished, self._ending.store_problem = publisher.behind(), publisher.problem

    def _work(
        self, statuses: dict[str, JobStatus], selection: Selection, behind: list[Job], connect: Connect, watch: Watcher
    ) -> None:
        self._stop.listen(to_keyboard=False)
        environment = Environment(
            self._workspace.lock, library_versions(), self._study.plan.registry.sources, present(WORKER_SECRETS)
        )
        with connect(environment) as executor:
            capacity = Capacity(executor.nodes())
            requests, frozen = self._requests(selection.todo, capacity), {}
            if checks := node_checks(self._study, selection.todo):
                executor.check_nodes(pickle.dumps(checks), with_gpus=False)
            if any(each.gpus and self._study.jobs[key].task.__task__.holds_model for key, each in requests.items()):
                executor.check_nodes(pickle.dumps([require_gpu]), with_gpus=True)
            if executor.is_remote:
                files = {file for key in selection.todo for file in files_of(self._study.jobs[key].task)}
                frozen = {file: self._workspace.freeze(file) for file in files if is_small(file.path)}
            queue = JobQueue(self._study, self._workspace, statuses, requests, selection, environment, frozen)
            self._results = queue.results
            self._workspace.record_launch(self._study, selection.forced_steps, selection.forcing)
            self._stop.listen(to_keyboard=True)
            with self._publishing(behind) as publish, watch(queue) as refresh:
                queue.listeners.append(lambda job, *_: publish([job]))
                Scheduler(queue, capacity, executor).run(self._stop.work_deadline, refresh)
        self._ending.failures = queue.failures
        self._ending.blocked, self._ending.unfinished = len(queue.blocked), len(queue.remaining)
        self._ending.ran = queue.committed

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
