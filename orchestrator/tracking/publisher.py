"""Writes to MLflow from a thread of its own, so that a slow or absent store never holds up the work."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

from orchestrator.plan.study import Job, Study
from orchestrator.tracking.experiment import Experiment
from orchestrator.tracking.store import Receipt, Store, trouble_with_store
from orchestrator.tracking.view import RunView
from orchestrator.workspace.jobs import Manifest
from orchestrator.workspace.status import JobStatus, status_of

LIVE_SECONDS = 3.0
RETRY_SECONDS = 10.0
TURN_SECONDS = 0.5


def unpublished(study: Study, statuses: dict[str, JobStatus], store: Store) -> list[Job]:
    """The jobs whose runs are missing or behind, going by the workspace's receipts. This does not load MLflow."""
    store.set_aside_if_damaged()
    receipts, missing = store.receipts(study.plan.name), store.is_missing()
    jobs = []
    for key, job in study.jobs.items():
        if view := RunView.of(job, statuses[key], study):
            receipt = None if missing else Receipt.read(receipts / key)
            if (
                receipt is None
                or receipt.status != view.status
                or not view.accepts(receipt.identity)
                or view.has_moved(receipt)
            ):
                jobs.append(job)
    return jobs


class Publisher:
    def __init__(self, store: Store, study: Study, results: Mapping[str, Manifest]) -> None:
        """`results` are those of the jobs that are done, and may grow."""
        self.problem: str | None = None
        """Why the last try failed, if it did."""
        self._store = store
        self._study = study
        self._results = results
        self._experiment: Experiment | None = None
        self._due = OrderedDict[Job, None]()  # A plain dict finds its first key by passing all that were deleted.
        self._live: set[Job] = set()
        self._busy: Job | None = None
        self._unsaved: list[Job] = []
        """Those of this turn, which count only once the store has saved them."""
        self._changed = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def update(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            self._due.update(dict.fromkeys(jobs))
            self._changed.notify()

    def behind(self) -> list[Job]:
        with self._changed:
            return list(dict.fromkeys([*self._unsaved, *self._due]))

    def close(self, deadline: Callable[[], float | None]) -> None:
        """Wait until all is written, the store has failed once more, or the deadline has passed."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        while self._thread.is_alive() and time.monotonic() < (deadline() or float("inf")):
            self._thread.join(0.1)

    def _work(self) -> None:
        while True:
            closing = self._closing
            self._write_due()
            with self._changed:
                if closing:
                    return
                if self.problem:
                    self._changed.wait_for(lambda: self._closing, RETRY_SECONDS)
                elif not self._changed.wait_for(lambda: self._closing or bool(self._due), LIVE_SECONDS):
                    self._due.update(dict.fromkeys(self._live))

    def _write_due(self) -> None:
        """One job that the store refuses must not keep out the others, so it goes to the back of the queue."""
        refused: list[Job] = []
        problem, refreshed = None, time.monotonic()
        while True:
            try:
                self._experiment = self._experiment or Experiment(self._store, self._study.plan.name)
                if not self._due:
                    break
                self._take_turn(self._experiment)
            except Exception as error:  # Whatever is wrong with the store, the work goes on.
                problem = trouble_with_store(error)
                failed, self._experiment = self._busy, None  # What it knew of the store may no longer hold.
                with self._changed:
                    self.update([job for job in self._unsaved if job is not failed])
                    self._unsaved, self._busy = [], None
                if failed is None or failed in refused:
                    break
                refused.append(failed)
            if time.monotonic() - refreshed > LIVE_SECONDS and not self._closing:
                refreshed = time.monotonic()
                self.update(self._live.difference(refused))
        self.problem = problem
        self.update(refused)

    def _take_turn(self, experiment: Experiment) -> None:
        """Write several runs in one transaction."""
        with experiment.turn(self._mark_saved):
            ends = time.monotonic() + TURN_SECONDS
            while time.monotonic() < ends and (job := self._next()):
                self._publish(experiment, job)
                self._busy = None

    def _next(self) -> Job | None:
        with self._changed:
            if self._due:
                self._busy = self._due.popitem(last=False)[0]
                self._unsaved.append(self._busy)
            return self._busy

    def _mark_saved(self) -> None:
        """Also after an error, which leaves only the job that met it."""
        with self._changed:
            self._unsaved = [self._busy] if self._busy else []

    def _publish(self, experiment: Experiment, job: Job) -> None:
        self._live.discard(job)
        if view := RunView.of(job, status_of(self._store.workspace, job, self._results), self._study, self._results):
            experiment.publish(view)
            if view.status == "RUNNING":
                self._live.add(job)
        else:
            experiment.abandon(job.key)
