"""Queues of ready jobs, one for each kind of task and request, and the lane of jobs that run whole."""

from __future__ import annotations

import heapq
import time

from orchestrator.plan.study import Job
from orchestrator.scheduler.board import Board, OpenJob
from orchestrator.scheduler.capacity import Capacity, Request, Slot
from orchestrator.scheduler.work import Done, Executor, Lost, Outcome
from orchestrator.task.base import TrainingTask
from orchestrator.workspace.records import Failure

Rank = tuple[int, int]


class Lane:
    """Plain or training jobs: each takes a slot, runs in it, and gives it back."""

    def __init__(self, request: Request, board: Board, capacity: Capacity, executor: Executor) -> None:
        self.request = request
        self._board = board
        self._capacity = capacity
        self._executor = executor
        self._queue: list[tuple[Rank, str]] = []

    def add(self, job: Job) -> None:
        heapq.heappush(self._queue, (self._board.ranks[job.key], job.key))

    def rank(self) -> Rank | None:
        """That of the most urgent work which waits here, if any does."""
        return self._queue[0][0] if self._queue else None

    def use_idle(self) -> bool:
        """Move some work on without taking more of the cluster, if that is possible."""
        return False

    def needs_room(self) -> bool:
        return True

    def start(self, slot: Slot) -> None:
        job = self._board.study.jobs[heapq.heappop(self._queue)[1]]
        if (opened := self._board.begin(job)) is None:
            self._capacity.give_back(slot)
            return
        sent = time.monotonic()

        def ended(outcome: Outcome) -> None:
            self._capacity.give_back(slot)
            if not self._goes_on(opened, outcome, sent):
                return
            if isinstance(outcome, Done):
                self._board.commit(opened, outcome.checksums)
            else:
                self._board.requeue(opened)

        if isinstance(job.task, TrainingTask):
            self._executor.train(opened.work, self.request, ended)
        else:
            self._executor.run(opened.work, self.request, self._capacity.node_of(slot), ended)

    def _goes_on(self, opened: OpenJob, outcome: Outcome, sent: float) -> bool:
        """Record what ends a job. True after a piece that succeeded, or one that is to be tried again."""
        if not self._board.is_open(opened):
            return False
        if isinstance(outcome, Done):
            opened.hardware += [place for place in outcome.hardware if place not in opened.hardware]
            return True
        if isinstance(outcome, Lost):
            return self._board.survives_loss(opened, outcome.cause, sent)
        if isinstance(outcome, Failure):
            self._board.fail(opened, outcome)
        elif opened.work.folder.stop.exists():
            self._board.interrupt(opened)
        else:
            self._board.fail(
                opened, Failure(message="it called `context.stop()` while the launch went on; to end early, return.")
            )
        return False
