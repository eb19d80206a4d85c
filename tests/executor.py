"""Runs a launch's work in the test's own process, one piece at a time, for tests that are not about Ray."""

import os
import sys
from collections import deque
from contextlib import nullcontext

from orchestrator import InputError
from orchestrator.launch.capacity import Node
from orchestrator.worker.run import Placement, ShardWorker, failed_check, run_alone
from orchestrator.worker.work import Done


class InProcess:
    is_remote = False

    def __init__(self, environment):
        self._environment = environment
        self._queue = deque()

    def nodes(self):
        return [Node("here", 1, 0, 1e9)]

    def check_nodes(self, checks, *, with_gpus):
        if problem := failed_check(self._environment, checks):
            raise InputError(problem)

    def run(self, work, request, node, ended):
        self._queue.append((lambda: run_alone(work, Placement("here")), ended))

    def start_actor(self, request, node, started):
        self._queue.append((Done, started))
        return ShardWorker(Placement("here"))

    def call(self, actor, method, arguments, ended):
        self._queue.append((lambda: getattr(actor, method)(*arguments), ended))

    def cancel(self, call):
        pass

    def wait(self, seconds):
        if self._queue:
            work, ended = self._queue.popleft()
            environment, torch = dict(os.environ), sys.modules.get("torch")
            threads = torch and torch.get_num_threads()
            try:
                outcome = work()
            finally:
                os.environ.clear()
                os.environ.update(environment)
                if torch:
                    torch.set_num_threads(threads)
            ended(outcome)

    def look_around(self):
        return []

    def kill(self, actor):
        pass

    def cancel_all(self):
        self._queue.clear()


def connect(address, environment):
    return nullcontext(InProcess(environment))
