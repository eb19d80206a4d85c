"""Completes a step's resources from the shape of the cluster, and refuses what can never be met."""

import math
from collections import Counter
from collections.abc import Sequence

from orchestrator.errors import InputError, suggest
from orchestrator.plan.resources import Resources
from orchestrator.scheduler.capacity import Capacity, Node, Request
from orchestrator.task.base import BaseTask, ShardedTask, TrainingTask

# Beyond these, a second worker or job makes better use of CPUs than more threads do.
MOST_THREADS = 8
MOST_THREADS_BESIDE_A_GPU = 4


def request_for(task: type[BaseTask], asked: Resources, capacity: Capacity) -> Request:
    training = issubclass(task, TrainingTask)
    workers = (asked.workers or 1) if training else 1
    if (asked.workers or 1) > 1 and not issubclass(task, TrainingTask | ShardedTask):
        raise InputError(f"{task.__task__.name} runs in one process; remove this.", field="workers")
    nodes = [node for node in capacity.nodes if node.cpus]
    if asked.accelerator:
        if asked.gpus == 0:
            raise InputError("a type of GPU makes no sense with `gpus: 0`; remove one of them.", field="accelerator")
        types = sorted({name for node in nodes for name in node.accelerators})
        if asked.accelerator not in types:
            raise InputError(
                f"no node has the accelerator '{asked.accelerator}'; {suggest(asked.accelerator, types)}",
                field="accelerator",
            )
        nodes = [node for node in nodes if asked.accelerator in node.accelerators]
    gpus = asked.gpus
    if gpus is None:
        gpus = 1 if asked.accelerator or (task.__task__.holds_model and any(node.gpus for node in nodes)) else 0
    if workers > 1 and 0 < gpus < 1:
        raise InputError(
            "several workers cannot share a GPU, since NCCL needs one each; use `gpus: 1` or one worker.", field="gpus"
        )
    cpus = asked.cpus or (_default_cpus(nodes, gpus, workers) if task.__task__.holds_model else 1)
    request = Request(cpus, gpus, asked.memory or 0, asked.accelerator, workers)
    if not capacity.could_meet(request):
        raise InputError(
            f"asks for {_describe(request)}, but the cluster has {_describe_nodes(capacity.nodes)}; ask for less."
        )
    return request


def _default_cpus(nodes: Sequence[Node], gpus: float, workers: int) -> float:
    if gpus:
        share = min((node.cpus / node.gpus * gpus for node in nodes if node.gpus), default=1)
        return min(math.floor(share), MOST_THREADS_BESIDE_A_GPU) or math.floor(share * 1000) / 1000
    # An even division of the commonest node, and few enough that all workers fit.
    sizes = Counter(node.cpus for node in nodes)
    size = max(sizes, key=lambda size: (size * sizes[size], size), default=1)
    cpus = size // math.ceil(size / MOST_THREADS)
    while cpus > 1 and sum(node.cpus // cpus for node in nodes) < workers:
        cpus -= 1
    return max(cpus, 1)


def _amounts(cpus: float, gpus: float, memory: float) -> str:
    parts = [f"{cpus:g} CPU{'s' * (cpus != 1)}", f"{gpus:g} GPU{'s' * (gpus != 1)}"]
    return ", ".join(parts + [f"{memory / 1e9:.1f} GB"] * (0 < memory < math.inf))


def _describe(request: Request) -> str:
    each = _amounts(*request.amounts)
    return each if request.workers == 1 else f"{request.workers} workers of {each} each"


def _describe_nodes(nodes: Sequence[Node]) -> str:
    shapes = Counter(_amounts(node.cpus, node.gpus, node.memory) for node in nodes)
    return " and ".join(f"{count} node{'s' * (count > 1)} of {shape}" for shape, count in shapes.items())
