"""The `Executor` on Ray: finds the cluster's nodes, starts work, and turns what becomes of it into an outcome."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ruamel.yaml import YAML

from orchestrator.cluster import internals
from orchestrator.cluster.training import fit, own_placement
from orchestrator.errors import InputError
from orchestrator.launch.capacity import Node, OnOutcome, Request
from orchestrator.worker.run import ShardWorker, failed_check, run_alone
from orchestrator.worker.work import Done, Environment, Finding, Lost, Outcome, Work, examine, problem_with_node

UNBOUNDED = 64
"""How many nodes are counted on where a type has no limit."""


@dataclass(frozen=True)
class NodeType:
    resources: dict[str, float]
    most: int


def node_types(gcs_address: str) -> list[NodeType]:
    """Those that the autoscaler can add. Ray publishes them nowhere, so this runs on the head."""
    config = _launcher_config(gcs_address) or internals.kuberay_config() or {}
    limit = config.get("max_workers", UNBOUNDED)
    types = config.get("available_node_types", {})
    return [
        NodeType(each.get("resources", {}), min(each.get("max_workers", limit), limit, 16 * UNBOUNDED))
        for name, each in types.items()
        if name != config.get("head_node_type")
    ]


def _launcher_config(gcs_address: str) -> Any:
    """From `ray up` or `ray start --autoscaling-config`: the file that the autoscaler's process was given."""
    for process in psutil.process_iter(["cmdline"]):
        options = dict(each.split("=", 1) for each in process.info["cmdline"] or [] if "=" in each)
        if options.get("--gcs-address") == gcs_address and "--autoscaling-config" in options:
            with suppress(OSError):
                return YAML(typ="safe").load(Path(options["--autoscaling-config"]).expanduser())
    return None


_ACCELERATOR = "accelerator_type:"


def _node(node_id: str | None, resources: Mapping[str, float]) -> Node:
    types = frozenset(name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR))
    # The autoscaler knows a type's memory only if its configuration says so.
    memory = resources.get("memory", 0 if node_id else math.inf)
    return Node(node_id, resources.get("CPU", 0), resources.get("GPU", 0), memory, types)


def cluster_nodes(types: Sequence[NodeType]) -> list[Node]:
    """The nodes that are up, and those that the autoscaler can still add."""
    nodes = [_node(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]
    unclaimed = Counter((node.cpus, node.gpus) for node in nodes)
    for each in types:
        node = _node(None, each.resources)
        present = min(unclaimed[node.cpus, node.gpus], each.most)
        unclaimed[node.cpus, node.gpus] -= present
        nodes += [node] * (each.most - present)
    return nodes


def _run_plain(work: Work) -> Outcome:
    return run_alone(work, own_placement())


class ShardActor(ShardWorker):
    def __init__(self) -> None:
        super().__init__(own_placement())

    def ready(self) -> Outcome:
        return Done()


# The scheduler decides about retries. A process that has used a GPU ends with its job, which frees the GPU's memory.
_plain = ray.remote(max_retries=0)(_run_plain)
_plain_on_gpu = ray.remote(max_retries=0, max_calls=1)(_run_plain)
_fit = ray.remote(max_retries=0, num_cpus=0)(fit)
_check = ray.remote(max_retries=0, num_cpus=0)(problem_with_node)
_failed_check = ray.remote(max_retries=0, num_cpus=0, max_calls=1)(failed_check)
_node_types = ray.remote(max_retries=0, num_cpus=0, resources={internals.HEAD: 0.001})(node_types)
_actor: Any = ray.remote(max_restarts=0)(ShardActor)


def examine_nodes(environment: Environment) -> list[Finding]:
    function, calls, findings = ray.remote(max_retries=0, num_cpus=0, max_calls=1)(examine), {}, []
    for node in (node for node in ray.nodes() if node["Alive"]):
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        calls[function.options(scheduling_strategy=there).remote(environment, "GPU" in node["Resources"])] = node
    for call, node in calls.items():
        try:
            findings += ray.get(call)
        except RayError as error:
            findings.append(Finding(node["NodeManagerHostname"], "product", False, _last_line(error)))
    return findings


def _options(request: Request, node: str | None, labels: dict[str, str] | None) -> dict[str, Any]:
    options: dict[str, Any] = {"num_cpus": request.cpus, "num_gpus": request.gpus}
    if request.memory:
        options["memory"] = request.memory
    if request.accelerator:
        options["accelerator_type"] = request.accelerator
    if labels:
        options["label_selector"] = labels
    elif node:
        options["scheduling_strategy"] = internals.preferring(node)
    return options


class RayExecutor:
    def __init__(self, environment: Environment, *, is_remote: bool) -> None:
        self.is_remote = is_remote
        self._environment = environment
        self._checks: dict[str, Any] = {}
        """By node: the call that checks it, and None once that has been answered."""
        self._pending: dict[Any, OnOutcome] = {}
        self._tasks: dict[Any, tuple[Work, str | None]] = {}
        """Each with the node that it was meant for."""
        self._actors: set[Any] = set()
        self._types: list[NodeType] = []
        self._unfit: set[str] = set()
        self._lost_training = False
        if is_remote:
            self._find_node_types()
            if problems := self._admit_nodes(wait=True):
                raise InputError(problems[0])

    def nodes(self) -> list[Node]:
        return [node for node in cluster_nodes(self._types) if node.id not in self._unfit]

    def _labels(self) -> dict[str, str] | None:
        return {"ray.io/node-id": f"!in({','.join(sorted(self._unfit))})"} if self._unfit else None

    def _find_node_types(self) -> None:
        try:
            self._types = ray.get(_node_types.remote(ray.get_runtime_context().gcs_address))
        except RayError as error:
            print(
                "Counting only on the nodes that are up, since the autoscaler's settings cannot be read: "
                f"{_last_line(error)}"
            )

    def _admit_nodes(self, *, wait: bool) -> list[str]:
        """Ask each new node whether it can do this launch's work, and leave aside those that cannot."""
        for node in self.nodes():
            if node.id and node.cpus and node.id not in self._checks:
                there = NodeAffinitySchedulingStrategy(node.id, soft=False)
                self._checks[node.id] = _check.options(scheduling_strategy=there).remote(self._environment)
        problems = []
        for name, call in self._checks.items():
            if call is None or not ray.wait([call], timeout=None if wait else 0)[0]:
                continue
            self._checks[name] = None
            try:
                problem = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                problem = (
                    f"a node cannot run the product ({_last_line(error)}); install its dependencies on every node."
                )
            except RayError:  # The node has died.
                problem = None
            if problem:
                self._unfit.add(name)
                problems.append(problem)
        return problems

    def check_nodes(self, checks: bytes, *, with_gpus: bool) -> None:
        places = (
            NodeAffinitySchedulingStrategy(node.id, soft=False)
            for node in self.nodes()
            if node.id and (node.gpus if with_gpus else node.cpus)
        )
        for call in [
            _failed_check.options(scheduling_strategy=each).remote(self._environment, checks) for each in places
        ]:
            with suppress(RayError):  # The node has died, or the jobs will show the same error with its traceback.
                if problem := ray.get(call):
                    raise InputError(problem)

    def run(self, work: Work, request: Request, node: str | None, ended: OnOutcome) -> Any:
        function = _plain_on_gpu if request.gpus else _plain
        return self._track(function.options(**_options(request, node, self._labels())).remote(work), work, node, ended)

    def train(self, work: Work, request: Request, ended: OnOutcome) -> Any:
        def noting_loss(outcome: Outcome) -> None:
            self._lost_training |= isinstance(outcome, Lost)
            ended(outcome)

        # Ray Train's controller starts beside its caller: on the driver's node, it outlives the workers' nodes.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        return self._track(
            _fit.options(scheduling_strategy=here).remote(work, request, self._labels()), work, None, noting_loss
        )

    def _track(self, task: Any, work: Work, node: str | None, ended: OnOutcome) -> Any:
        self._tasks[task] = work, node
        self._pending[task] = ended
        return task

    def cancel(self, call: Any) -> None:
        ray.cancel(call, force=True)

    def start_actor(self, request: Request, node: str | None, started: OnOutcome) -> Any:
        actor = _actor.options(**_options(request, node, self._labels())).remote()
        self._actors.add(actor)
        self.call(actor, "ready", (), started)
        return actor

    def call(self, actor: Any, method: str, arguments: tuple[Any, ...], ended: OnOutcome) -> None:
        self._pending[getattr(actor, method).remote(*arguments)] = ended

    def kill(self, actor: Any) -> None:
        self._actors.discard(actor)
        ray.kill(actor)

    def wait(self, seconds: float) -> None:
        """Wait at most this long for some work to end, and report all that has."""
        if not self._pending:
            time.sleep(seconds)
            return
        ray.wait(list(self._pending), timeout=seconds)
        for call in ray.wait(list(self._pending), num_returns=len(self._pending), timeout=0)[0]:
            self._tasks.pop(call, None)
            if isinstance(outcome := _outcome(call), Lost) and outcome.unfit_node:
                self._unfit.add(outcome.unfit_node)
            self._pending.pop(call)(outcome)

    def _give_up_on_dead_nodes(self) -> None:
        """Where a node was cut off, and so closed no connection, Ray would wait for its tasks for many minutes."""
        dead = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
        for task, (work, node) in list(self._tasks.items()) if dead else ():
            with suppress(OSError):
                node = work.folder.started.read_text() or node
            if node in dead:
                self.cancel(task)
                del self._tasks[task]
                self._pending.pop(task)(Lost("its node died or was cut off"))

    def look_around(self) -> list[str]:
        if self.is_remote:
            self._give_up_on_dead_nodes()
        if self._lost_training:
            internals.free_abandoned_placement_groups()
        return self._admit_nodes(wait=False) if self.is_remote else []

    def cancel_all(self) -> None:
        for task in self._tasks:
            ray.cancel(task, force=True)
        for actor in list(self._actors):
            self.kill(actor)
        self._tasks.clear()
        self._pending.clear()


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1][:300]


def _outcome(call: Any) -> Outcome:
    try:
        outcome: Outcome = ray.get(call)
    except ray.exceptions.OutOfMemoryError:
        return Lost("its node ran out of memory")
    except ray.exceptions.RayTaskError as error:
        return Lost(_last_line(error))
    except RayError as error:
        return Lost(f"its worker or node died: {type(error).__name__}")
    return outcome
