"""The lane of sharded jobs, whose actors outlive a job and keep its model loaded."""

from __future__ import annotations

import heapq
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, cast

from orchestrator.plan.study import Job
from orchestrator.scheduler.board import MOST_LOSSES, Board, OpenJob
from orchestrator.scheduler.capacity import Capacity, Request, Slot
from orchestrator.scheduler.lanes import Lane, Rank
from orchestrator.scheduler.work import Done, Executor, Lost, Outcome
from orchestrator.task.base import ShardedTask
from orchestrator.task.progress import ProgressWriter
from orchestrator.task.shards import model_key_of
from orchestrator.workspace.records import Failure

# A job that has begun comes before all that have not: stopping halfway would throw away a loaded model.
BEGUN: Rank = (-(1 << 60), 0)


@dataclass(eq=False)
class Actor:
    slot: Slot
    handle: Any = None
    started: bool = False
    idle_since: float | None = None
    model: str | None = None


@dataclass(eq=False)
class _Sharded:
    """A begun job. Its pieces are a cut, then its unsaved shards, then a finish."""

    opened: OpenJob
    model: str
    progress: ProgressWriter
    waiting: deque[tuple[Any, ...]] = field(default_factory=lambda: deque([("cut",)]))
    running: int = 0
    names: list[str] = field(default_factory=list)
    unsaved: int = 0

    def could_use(self) -> int:
        """How many more actors it could keep busy."""
        most = self.opened.job.resources.workers
        return len(self.waiting) if most is None else min(len(self.waiting), most - self.running)


class ActorLane(Lane):
    def __init__(self, request: Request, board: Board, capacity: Capacity, executor: Executor) -> None:
        super().__init__(request, board, capacity, executor)
        self._actors: list[Actor] = []
        self._begun: list[_Sharded] = []
        self._queued: dict[str, str] = {}
        self._by_model: dict[str, dict[str, None]] = {}
        self._failed_starts = 0

    def add(self, job: Job) -> None:
        super().add(job)
        self._queued[job.key] = model = model_key_of(cast(ShardedTask, job.task))
        self._by_model.setdefault(model, {})[job.key] = None

    def rank(self) -> Rank | None:
        self._begun = [each for each in self._begun if self._board.is_open(each.opened)]
        while self._queue and self._queue[0][1] not in self._queued:
            heapq.heappop(self._queue)
        return BEGUN if any(each.could_use() for each in self._begun) else super().rank()

    def idle(self) -> list[Actor]:
        return [actor for actor in self._actors if actor.idle_since is not None]

    def use_idle(self) -> bool:
        if not (idle := self.idle()):
            return False
        usable = sorted((each for each in self._begun if each.could_use()), key=lambda each: each.running)
        for actor in idle:
            if warm := next((each for each in usable if each.model == actor.model), None):
                self._send(actor, warm)
                return True
            if keys := self._by_model.get(actor.model or ""):
                self._begin(actor, next(iter(keys)))
                return True
        # Some actor has to load a model. A job of its own is better than a second copy of another's model.
        actor = min(idle, key=lambda actor: actor.model is not None)
        if self._queue and all(each.running for each in usable):
            self._begin(actor, self._queue[0][1])
        else:
            self._send(actor, usable[0])
        return True

    def needs_room(self) -> bool:
        starting = sum(not actor.started for actor in self._actors)
        return starting < len(self._queued) + sum(each.could_use() for each in self._begun)

    def start(self, slot: Slot) -> None:
        actor = Actor(slot)

        def started(outcome: Outcome) -> None:
            if isinstance(outcome, Lost):
                self.release(actor)
                self._count_failed_start(outcome.cause)
            elif actor in self._actors:
                actor.started, actor.idle_since, self._failed_starts = True, time.monotonic(), 0

        self._actors.append(actor)
        actor.handle = self._executor.start_actor(self.request, self._capacity.node_of(slot), started)

    def release(self, actor: Actor) -> None:
        if actor in self._actors:
            self._actors.remove(actor)
            self._executor.kill(actor.handle)
            self._capacity.give_back(actor.slot)

    def withdraw_unneeded(self) -> None:
        """Actors that still wait for a node would keep the autoscaler adding nodes for work that is gone."""
        if self.rank() is None and not self._begun:
            for actor in [actor for actor in self._actors if not actor.started]:
                self.release(actor)

    def _count_failed_start(self, cause: str) -> None:
        if self._actors or self.rank() is None:
            return
        self._failed_starts += 1
        if self._failed_starts >= 2 * MOST_LOSSES:
            failure = Failure(message=f"its actors die as they start ({cause}); see Ray's logs on the nodes.")
            for each in self._begun:
                self._board.fail(each.opened, failure)
            for key in list(self._queued):
                self._board.refuse(self._dequeue(key)[0], failure)

    def _dequeue(self, key: str) -> tuple[Job, str]:
        model = self._queued.pop(key)
        del self._by_model[model][key]
        return self._board.study.jobs[key], model

    def _begin(self, actor: Actor, key: str) -> None:
        job, model = self._dequeue(key)
        if opened := self._board.begin(job):
            self._begun.append(_Sharded(opened, model, ProgressWriter(opened.work.folder)))
            self._send(actor, self._begun[-1])

    def _send(self, actor: Actor, job: _Sharded) -> None:
        piece, sent = job.waiting.popleft(), time.monotonic()
        job.running += 1
        actor.idle_since = None
        if piece[0] == "shard":
            actor.model = job.model

        def ended(outcome: Outcome) -> None:
            job.running -= 1
            if isinstance(outcome, Done):
                actor.idle_since = time.monotonic()
            else:
                self.release(actor)  # After an error, its model or its GPU may be in any state.
            if not self._goes_on(job.opened, outcome, sent):
                return
            if isinstance(outcome, Done):
                self._advance(job, piece[0], outcome)
            else:
                job.waiting.appendleft(piece)

        self._executor.call(actor.handle, piece[0], (job.opened.work, *piece[1:]), ended)

    def _advance(self, job: _Sharded, ended: str, outcome: Done) -> None:
        folder, shards = job.opened.work.folder, outcome.value
        if ended == "finish":
            self._board.commit(job.opened, outcome.checksums)
            return
        if ended == "cut":
            job.names = [shard.name for shard in shards]
            job.waiting.extend(("shard", shard) for shard in shards if not (folder.shards / shard.name).exists())
            job.unsaved = len(job.waiting)
        else:
            job.unsaved -= 1
        job.progress.write(len(job.names) - job.unsaved, len(job.names), "shards")
        if not job.unsaved:
            job.waiting.append(("finish", job.names))
