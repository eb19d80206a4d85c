"""One launch: has the missing work done and published."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from orchestrator.bundle import WORKER_SECRETS, present
from orchestrator.errors import InputError
from orchestrator.loading import Loaded
from orchestrator.plan.resources import Resources
from orchestrator.plan.study import Job
from orchestrator.scheduler.board import Board
from orchestrator.scheduler.capacity import Capacity, Request
from orchestrator.scheduler.fitness import library_versions
from orchestrator.scheduler.requests import request_for
from orchestrator.scheduler.scheduler import Scheduler
from orchestrator.scheduler.work import Site
from orchestrator.selection import Selection, check, select
from orchestrator.signals import StopRequest
from orchestrator.task.base import BaseTask
from orchestrator.task.files import is_small
from orchestrator.task.keys import files_of
from orchestrator.tracking.publisher import Publisher, unpublished
from orchestrator.tracking.store import Store
from orchestrator.workspace.records import Attempt, Failure
from orchestrator.workspace.survey import Standing, standing_of, survey

QUIETLY_PUBLISHED = 100
"""More runs than this take long enough to look like a hang."""

Watcher = Callable[[Board], AbstractContextManager[Callable[[], None]]]
"""Shows a board during its block, and yields the function that refreshes the display."""


@dataclass
class Ending:
    """How a launch ended."""

    ran: int = 0
    failures: dict[str, Failure] = field(default_factory=dict)
    blocked: int = 0
    unfinished: int = 0
    unpublished: list[Job] = field(default_factory=list)
    store_problem: str | None = None


class Launch:
    def __init__(self, loaded: Loaded, store: Store, stop: StopRequest) -> None:
        self._loaded = loaded
        self._study = loaded.study
        self._workspace = loaded.workspace
        self._store = store
        self._stop = stop
        self._results: dict[str, Attempt] = {}
        self._ending = Ending()

    def run(self, only: Sequence[str], force: Sequence[str], address: str | None, watch: Watcher) -> Ending:
        with self._opened() as standings:
            selection = select(self._loaded, standings, only, force)
            check(self._study, selection.todo)
            behind = unpublished(self._study, standings, self._store)
            if selection.todo:
                self._work(standings, selection, behind, address, watch)
                return self._ending
            self._workspace.record_launch(self._study)
            if behind:
                with self._publishing(behind):
                    pass
        return self._ending

    def sync(self) -> Ending:
        """Compare every job with the store itself, whatever the receipts say."""
        with self._opened() as standings:
            begun = [job for key, job in self._study.jobs.items() if standings[key].state != "pending"]
            self._ending.ran = len(begun)
            with self._publishing(begun):
                pass
        return self._ending

    @contextmanager
    def _opened(self) -> Iterator[dict[str, Standing]]:
        with self._workspace.in_use():
            self._workspace.extend_memo(self._loaded.memo)
            standings = survey(self._study, self._workspace)
            self._results = {key: each.result.attempt for key, each in standings.items() if each.result}
            yield standings

    def _look(self, job: Job) -> Standing:
        inputs = {key: attempt.id for key in job.inputs if (attempt := self._results.get(key))}
        return standing_of(self._workspace.job(job.key), inputs if len(inputs) == len(job.inputs) else None)

    @contextmanager
    def _publishing(self, jobs: list[Job]) -> Iterator[Publisher]:
        publisher = Publisher(self._store, self._study.plan, self._look)
        publisher.update(jobs)
        publisher.start()
        try:
            yield publisher
        finally:
            if (waiting := len(publisher.behind())) > QUIETLY_PUBLISHED and not publisher.problem:
                print(f"Writing {waiting:,} runs to MLflow. If this is interrupted, `sync` does the rest.", flush=True)
            publisher.close(self._stop.final_deadline)
            self._ending.unpublished, self._ending.store_problem = publisher.behind(), publisher.problem

    def _work(
        self,
        standings: dict[str, Standing],
        selection: Selection,
        behind: list[Job],
        address: str | None,
        watch: Watcher,
    ) -> None:
        from orchestrator.cluster.session import embedded, joined

        todo, address = selection.todo, None if address == "local" else address
        self._stop.listen(to_keyboard=False)
        site = Site(
            self._workspace.lock, library_versions(), self._study.plan.registry.sources, present(WORKER_SECRETS)
        )
        with joined(address) if address else embedded():
            from orchestrator.cluster.executor import Executor

            executor = Executor()
            if address:
                executor.find_node_types()
            capacity = Capacity(executor.nodes())
            requests, frozen = self._requests(todo, capacity), {}
            if address:
                executor.check_nodes(site)
                files = {file for key in todo for file in files_of(self._study.jobs[key].task)}
                frozen = {file: self._workspace.freeze(file) for file in files if is_small(file.path)}
            board = Board(self._study, self._workspace, standings, requests, selection.forced, site, frozen)
            self._results = board.results
            self._workspace.record_launch(self._study, selection.forcing)
            self._stop.listen(to_keyboard=True)
            with self._publishing(behind) as publisher, watch(board) as refresh:
                board.listeners.append(lambda job, *_: publisher.update([job]))
                Scheduler(board, capacity, executor).run(self._stop.work_deadline, refresh)
        if selection.forcing and not board.remaining:
            self._workspace.record_launch(self._study)
        self._ending.failures = board.failures
        self._ending.blocked, self._ending.unfinished = len(board.blocked), len(board.remaining)
        self._ending.ran = sum(key in board.results for key in todo)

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
