"""One launch: has the missing work done and published."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from orchestrator.scheduler.work import Executor, Site
from orchestrator.selection import Selection, attempt_of, check, node_checks, select
from orchestrator.signals import StopRequest
from orchestrator.task.base import BaseTask
from orchestrator.task.files import is_small
from orchestrator.task.gpu import require_gpu
from orchestrator.task.keys import files_of
from orchestrator.tracking.publisher import Publisher, unpublished
from orchestrator.tracking.store import Store
from orchestrator.workspace.jobs import Depth
from orchestrator.workspace.records import Failure, Manifest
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


Connect = Callable[[Site], AbstractContextManager[Executor]]
"""Gives an executor for the block."""


class Launch:
    def __init__(self, loaded: Loaded, store: Store | None, stop: StopRequest) -> None:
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
        with self._opened("tables") as standings:
            selection = select(self._loaded, standings, only, force, afresh)
            verified: set[str] = set()
            while self._finds_damaged_input(standings, selection.todo, verified):
                standings = self._survey("quick")
                selection = select(self._loaded, standings, only, force, afresh)
            check(self._study, standings, selection.todo)
            if selection.continues:
                print("Going on with an earlier launch's --force. To start it over, add --afresh.", flush=True)
            behind = unpublished(self._study, standings, self._store) if self._store else []
            if selection.todo:
                self._work(standings, selection, behind, connect, watch)
            elif behind:
                with self._publishing(behind):
                    pass
            self._record(selection, standings, forces=bool(force))
        return self._ending

    def sync(self) -> Ending:
        """Compare every job with the store itself, whatever the receipts say."""
        with self._opened("quick") as standings:
            begun = [job for key, job in self._study.jobs.items() if standings[key].state != "pending"]
            self._ending.ran = len(begun)
            if self._store:
                self._store.set_aside_if_damaged()
            with self._publishing(begun):
                pass
        return self._ending

    @contextmanager
    def _opened(self, depth: Depth) -> Iterator[dict[str, Standing]]:
        with self._workspace.in_use():
            self._workspace.extend_memo(self._loaded.memo)
            yield self._survey(depth)

    def _survey(self, depth: Depth) -> dict[str, Standing]:
        standings = survey(self._study, self._workspace, depth)
        self._results = {key: each.result for key, each in standings.items() if each.result}
        return standings

    def _finds_damaged_input(self, standings: dict[str, Standing], todo: list[str], verified: set[str]) -> bool:
        """Read every file of the results that these jobs will use, large weights included."""
        inputs = {each for key in todo for each in self._study.jobs[key].inputs} - verified - set(todo)
        verified |= inputs
        with ThreadPoolExecutor(4) as threads:
            return any(list(threads.map(lambda key: standings[key].store.damage(self._results[key], "all"), inputs)))

    def _record(self, selection: Selection, before: dict[str, Standing], *, forces: bool) -> None:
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
        publisher = Publisher(
            self._store, self._study.plan, lambda job: standing_of(self._workspace, job, self._results)
        )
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
        self, standings: dict[str, Standing], selection: Selection, behind: list[Job], connect: Connect, watch: Watcher
    ) -> None:
        self._stop.listen(to_keyboard=False)
        site = Site(
            self._workspace.lock, library_versions(), self._study.plan.registry.sources, present(WORKER_SECRETS)
        )
        with connect(site) as executor:
            capacity = Capacity(executor.nodes())
            requests, frozen = self._requests(selection.todo, capacity), {}
            if checks := node_checks(self._study, selection.todo):
                executor.check_nodes(pickle.dumps(checks), with_gpus=False)
            if any(each.gpus and self._study.jobs[key].task.__task__.holds_model for key, each in requests.items()):
                executor.check_nodes(pickle.dumps([require_gpu]), with_gpus=True)
            if executor.is_remote:
                files = {file for key in selection.todo for file in files_of(self._study.jobs[key].task)}
                frozen = {file: self._workspace.freeze(file) for file in files if is_small(file.path)}
            board = Board(self._study, self._workspace, standings, requests, selection, site, frozen)
            self._results = board.results
            self._workspace.record_launch(self._study, selection.forced_steps, selection.forcing)
            self._stop.listen(to_keyboard=True)
            with self._publishing(behind) as publish, watch(board) as refresh:
                board.listeners.append(lambda job, *_: publish([job]))
                Scheduler(board, capacity, executor).run(self._stop.work_deadline, refresh)
        self._ending.failures = board.failures
        self._ending.blocked, self._ending.unfinished = len(board.blocked), len(board.remaining)
        self._ending.ran = board.committed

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
