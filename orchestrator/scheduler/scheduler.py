"""The loop that gives the cluster's room to the most urgent work."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.scheduler.actors import ActorLane
from orchestrator.scheduler.board import Board
from orchestrator.scheduler.capacity import Capacity, Request, Slot
from orchestrator.scheduler.lanes import Lane
from orchestrator.scheduler.work import STARTED, Executor
from orchestrator.task.base import ShardedTask, TrainingTask

TICK_SECONDS = 0.2
LOOK_AROUND_SECONDS = 2.0
IDLE_SECONDS = 20.0
"""How long an actor is kept without work. Others on a shared cluster may be waiting for what it holds."""


class Scheduler:
    def __init__(self, board: Board, capacity: Capacity, executor: Executor) -> None:
        self._board = board
        self._capacity = capacity
        self._executor = executor
        self._lanes: dict[tuple[bool, bool, Request], Lane] = {}
        self._looked = time.monotonic()

    def run(self, deadline: Callable[[], float | None], tick: Callable[[], None]) -> None:
        """Work until nothing remains, or until `deadline` gives the time by which to have stopped."""
        try:
            while self._board.remaining and deadline() is None:
                self._dispatch()
                self._executor.wait(TICK_SECONDS)
                self._look_around()
                tick()
            self._let_trainings_save(deadline)
        finally:
            self._executor.cancel_all()
            for opened in list(self._board.open.values()):
                self._board.interrupt(opened)

    def _let_trainings_save(self, deadline: Callable[[], float | None]) -> None:
        trainings = [opened for opened in self._board.open.values() if isinstance(opened.job.task, TrainingTask)]
        for opened in trainings:
            with suppress(OSError):
                opened.work.folder.stop.touch()
        # One whose workers have yet to start has nothing to save.
        trainings = [opened for opened in trainings if (opened.work.folder.scratch / STARTED).exists()]
        while any(map(self._board.is_open, trainings)) and time.monotonic() < (deadline() or 0):
            self._executor.wait(TICK_SECONDS)

    def _dispatch(self) -> None:
        for job in self._board.take_ready():
            sharded, request = isinstance(job.task, ShardedTask), self._board.requests[job.key]
            kind = (sharded, isinstance(job.task, TrainingTask), request)
            if kind not in self._lanes:
                self._lanes[kind] = (ActorLane if sharded else Lane)(
                    request, self._board, self._capacity, self._executor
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
        for problem in self._executor.look_around():
            print(f"Going on without a node: {problem}", flush=True)
        if set(nodes := self._executor.nodes()) != set(self._capacity.nodes) or len(nodes) != len(self._capacity.nodes):
            self._capacity.reset(nodes)
            for lane in self._lanes.values():
                if not self._capacity.could_meet(lane.request):
                    self._board.note_stranded(lane.request)
        for lane in self._actor_lanes():
            lane.withdraw_unneeded()
            for actor in lane.idle():
                if now - (actor.idle_since or now) > IDLE_SECONDS:
                    lane.release(actor)
