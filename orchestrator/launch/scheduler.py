"""Gives the cluster's room to the most urgent work, from one lane of ready jobs for each kind of request."""

from __future__ import annotations

import heapq
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from orchestrator.launch.capacity import Capacity, Executor, Request, Slot
from orchestrator.launch.queue import MOST_LOSSES, JobQueue, OpenJob
from orchestrator.plan.study import Job
from orchestrator.task.base import ShardedTask, TrainingTask
from orchestrator.task.context import ProgressWriter
from orchestrator.worker.shards import model_key_of
from orchestrator.worker.work import Done, Interrupted, Lost, Outcome
from orchestrator.workspace.jobs import Failure

Rank = tuple[int, int]


class Lane:
    """Plain or training jobs: each takes a slot, runs in it, and gives it back."""

    def __init__(self, request: Request, queue: JobQueue, capacity: Capacity, executor: Executor) -> None:
        self.request = request
        self._queue = queue
        self._capacity = capacity
        self._executor = executor
        self._heap: list[tuple[Rank, str]] = []

    def add(self, job: Job) -> None:
        heapq.heappush(self._heap, (self._queue.ranks[job.key], job.key))

    def rank(self) -> Rank | None:
        """That of the most urgent work which waits here, if any does."""
        return self._heap[0][0] if self._heap else None

    def use_idle(self) -> bool:
        """Move some work on without taking more of the cluster, if that is possible."""
        return False

    def needs_room(self) -> bool:
        return True

    def start(self, slot: Slot) -> None:
        job = self._queue.study.jobs[heapq.heappop(self._heap)[1]]
        if (opened := self._queue.begin(job)) is None:
            self._capacity.give_back(slot)
            return
        sent = time.monotonic()

        def ended(outcome: Outcome) -> None:
            self._capacity.give_back(slot)
            if not self._goes_on(opened, outcome, sent):
                return
            if isinstance(outcome, Done):
                self._queue.commit(opened, outcome.checksums)
            else:
                self._queue.requeue(opened)

        if self.request.workers > 1:
            call = self._executor.train(opened.work, self.request, ended)
        else:
            call = self._executor.run(opened.work, self.request, self._capacity.node_of(slot), ended)
        opened.cancel = lambda: self._executor.cancel(call)

    def _goes_on(self, opened: OpenJob, outcome: Outcome, sent: float) -> bool:
        """Record what ends a job. True after a piece that succeeded, or one that is to be tried again."""
        if not self._queue.is_open(opened):
            return False
        if isinstance(outcome, Done):
            opened.hardware += [place for place in outcome.hardware if place not in opened.hardware]
            return True
        if isinstance(outcome, Lost):
            return self._queue.survives_loss(opened, outcome.cause, sent)
        if isinstance(outcome, Failure):
            self._queue.fail(opened, outcome)
        elif opened.work.folder.stop.exists():
            self._queue.interrupt(opened)
        else:
            self._queue.fail(
                opened, Failure(message="it called `context.stop()` while the launch went on; to end early, return.")
            )
        return False


# A job that has begun comes before all that have not: stopping halfway would throw away a loaded model.
BEGUN: Rank = (-(1 << 60), 0)


@dataclass(eq=False)
class Actor:
    slot: Slot
    handle: Any = None
    started: bool = False
    idle_since: float | None = None
    model: str | None = None
    job: OpenJob | None = None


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
    def __init__(self, request: Request, queue: JobQueue, capacity: Capacity, executor: Executor) -> None:
        super().__init__(request, queue, capacity, executor)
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
        self._begun = [each for each in self._begun if self._queue.is_open(each.opened)]
        while self._heap and self._heap[0][1] not in self._queued:
            heapq.heappop(self._heap)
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
        if self._heap and all(each.running for each in usable):
            self._begin(actor, self._heap[0][1])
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
                self._queue.fail(each.opened, failure)
            for key in list(self._queued):
                self._queue.refuse(self._dequeue(key)[0], failure)

    def _dequeue(self, key: str) -> tuple[Job, str]:
        model = self._queued.pop(key)
        del self._by_model[model][key]
        return self._queue.study.jobs[key], model

    def _begin(self, actor: Actor, key: str) -> None:
        job, model = self._dequeue(key)
        if opened := self._queue.begin(job):
            self._begun.append(_Sharded(opened, model, ProgressWriter(opened.work.folder)))
            opened.cancel = partial(self._release_busy, opened)
            self._send(actor, self._begun[-1])

    def _release_busy(self, opened: OpenJob) -> None:
        for actor in [actor for actor in self._actors if actor.job is opened and actor.idle_since is None]:
            self.release(actor)

    def _send(self, actor: Actor, job: _Sharded) -> None:
        piece, sent, shards = job.waiting.popleft(), time.monotonic(), job.opened.work.folder.shards
        job.running += 1
        actor.idle_since, actor.job = None, job.opened
        if piece[0] == "shard":
            actor.model = job.model

        def ended(outcome: Outcome) -> None:
            job.running -= 1
            if isinstance(outcome, Done):
                actor.idle_since = time.monotonic()
            else:
                self.release(actor)  # After an error, its model or its GPU may be in any state.
            if isinstance(outcome, Interrupted) and piece[0] == "shard" and (shards / piece[1].name).exists():
                outcome = Done()  # A worker that was given up for lost has saved it after all.
            if not self._goes_on(job.opened, outcome, sent):
                return
            if isinstance(outcome, Done):
                self._advance(job, piece[0], outcome)
            elif piece[0] == "finish":  # Its worker may still be writing, so the attempt moves out of its reach.
                self._queue.requeue(job.opened)
            else:
                job.waiting.appendleft(piece)

        self._executor.call(actor.handle, piece[0], (job.opened.work, *piece[1:]), ended)

    def _advance(self, job: _Sharded, ended: str, outcome: Done) -> None:
        folder, shards = job.opened.work.folder, outcome.value
        if ended == "finish":
            self._queue.commit(job.opened, outcome.checksums)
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


TICK_SECONDS = 0.2
LOOK_AROUND_SECONDS = 2.0
IDLE_SECONDS = 20.0
"""How long an actor is kept without work. Others on a shared cluster may be waiting for what it holds."""


class Scheduler:
    def __init__(self, queue: JobQueue, capacity: Capacity, executor: Executor) -> None:
        self._queue = queue
        self._capacity = capacity
        self._executor = executor
        self._lanes: dict[tuple[bool, Request], Lane] = {}
        self._looked = time.monotonic()

    def run(self, deadline: Callable[[], float | None], tick: Callable[[], None]) -> None:
        """Work until nothing remains, or until `deadline` gives the time by which to have stopped."""
        try:
            while self._queue.remaining and deadline() is None:
                self._dispatch()
                self._executor.wait(TICK_SECONDS)
                if deadline() is None:  # The same signal may be ending Ray's head, and asking a dead one aborts.
                    self._look_around()
                tick()
            self._let_trainings_save(deadline)
        finally:
            self._executor.cancel_all()
            for opened in list(self._queue.open.values()):
                self._queue.interrupt(opened)

    def _let_trainings_save(self, deadline: Callable[[], float | None]) -> None:
        trainings = [opened for opened in self._queue.open.values() if isinstance(opened.job.task, TrainingTask)]
        for opened in trainings:
            with suppress(OSError):
                opened.work.folder.stop.touch()
        # One whose workers have yet to start has nothing to save.
        trainings = [opened for opened in trainings if opened.work.folder.started.exists()]
        while any(map(self._queue.is_open, trainings)) and time.monotonic() < (deadline() or 0):
            self._executor.wait(TICK_SECONDS)

    def _dispatch(self) -> None:
        for job in self._queue.take_ready():
            sharded, request = isinstance(job.task, ShardedTask), self._queue.requests[job.key]
            kind = (sharded, request)
            if kind not in self._lanes:
                self._lanes[kind] = (ActorLane if sharded else Lane)(
                    request, self._queue, self._capacity, self._executor
                )
            self._lanes[kind].add(job)
        lanes = list(self._lanes.values())
        while ranks := {lane: rank for lane in lanes if (rank := lane.rank()) is not None}:
            lane = min(ranks, key=ranks.__getitem__)
            if lane.use_idle():
                continue
            if not lane.needs_room():
                lanes.remove(lane)
            elif slot := self._make_room(lane.request):
                lane.start(slot)
            else:
                # What is free now is kept for it, so that a stream of small jobs cannot starve a large one.
                self._capacity.hold(lane.request)
                lanes.remove(lane)
        self._capacity.drop_holds()

    def _actor_lanes(self) -> list[ActorLane]:
        return [lane for lane in self._lanes.values() if isinstance(lane, ActorLane)]

    def _make_room(self, request: Request) -> Slot | None:
        """Take a slot, releasing the idle actors that stand in its way."""
        idle = iter([(lane, actor) for lane in self._actor_lanes() for actor in lane.idle()])
        while (slot := self._capacity.take(request)) is None:
            found = next((pair for pair in idle if self._capacity.blocks(pair[1].slot, request)), None)
            if found is None:
                break
            found[0].release(found[1])
        return slot

    def _look_around(self) -> None:
        now = time.monotonic()
        if now - self._looked < LOOK_AROUND_SECONDS:
            return
        self._looked = now
        self._queue.watch_clocks()
        for problem in self._executor.look_around():
            print(f"Going on without a node: {problem}", flush=True)
        if set(nodes := self._executor.nodes()) != set(self._capacity.nodes) or len(nodes) != len(self._capacity.nodes):
            self._capacity.reset(nodes)
            for lane in self._lanes.values():
                if not self._capacity.could_meet(lane.request):
                    self._queue.note_stranded(lane.request)
        for lane in self._actor_lanes():
            lane.withdraw_unneeded()
            for actor in lane.idle():
                if now - (actor.idle_since or now) > IDLE_SECONDS:
                    lane.release(actor)
