"""The cluster as the driver sees it: its nodes, what jobs ask of them, and the `Executor` that starts work there."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from orchestrator.errors import InputError, suggest
from orchestrator.plan.study import Resources
from orchestrator.task.base import BaseTask, ShardedTask, TrainingTask
from orchestrator.worker.work import Outcome, Work

_SLACK = 1e-9

Amounts = tuple[float, float, float]
"""CPUs, GPUs, and bytes of memory."""


@dataclass(frozen=True)
class Node:
    id: str | None
    """None for a node that the autoscaler can add."""
    cpus: float
    gpus: float
    memory: float
    accelerators: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Request:
    """What each of `workers` processes reserves, all at once."""

    cpus: float
    gpus: float = 0
    memory: int = 0
    accelerator: str | None = None
    workers: int = 1

    @property
    def amounts(self) -> Amounts:
        return self.cpus, self.gpus, self.memory

    def suits(self, node: Node) -> bool:
        return self.accelerator is None or self.accelerator in node.accelerators


@dataclass(eq=False)
class Slot:
    """A request that has been granted."""

    request: Request
    places: list[int] = field(default_factory=list)


class Capacity:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._slots: set[Slot] = set()
        self._holds: list[Slot] = []
        self.reset(nodes)

    def reset(self, nodes: Sequence[Node]) -> None:
        """Take over a changed set of nodes. What is running stays where it is, or is counted where it would go."""
        before = {slot: [self.nodes[place].id for place in slot.places] for slot in self._slots}
        # Present nodes come first, so that the autoscaler sees demand only once they are full.
        self.nodes: list[Node] = sorted(nodes, key=lambda node: (node.id is None, node.gpus))
        self._free = [[node.cpus, node.gpus, node.memory] for node in self.nodes]
        index = {node.id: place for place, node in enumerate(self.nodes) if node.id}
        for slot in sorted(self._slots, key=lambda slot: not all(node in index for node in before[slot])):
            stayed = [index[node] for node in before[slot] if node in index]
            slot.places = stayed if len(stayed) == slot.request.workers else self._find(slot.request, self._free)
            self._count(slot, -1)

    def could_meet(self, request: Request) -> bool:
        return bool(self._find(request, [[node.cpus, node.gpus, node.memory] for node in self.nodes]))

    def take(self, request: Request) -> Slot | None:
        slot = Slot(request, self._find(request, self._free))
        if not slot.places:
            return None
        self._slots.add(slot)
        self._count(slot, -1)
        return slot

    def give_back(self, slot: Slot) -> None:
        self._slots.remove(slot)
        self._count(slot, +1)

    def node_of(self, slot: Slot) -> str | None:
        return self.nodes[slot.places[0]].id

    def hold(self, request: Request) -> None:
        """Keep room for a request that has to wait, on the nodes that are nearest to meeting it."""
        totals = [[node.cpus, node.gpus, node.memory] for node in self.nodes]
        order = sorted(range(len(totals)), key=lambda place: (-self._free[place][bool(request.gpus)], place))
        self._holds.append(Slot(request, self._find(request, totals, order)))
        self._count(self._holds[-1], -1)

    def drop_holds(self) -> None:
        while self._holds:
            self._count(self._holds.pop(), +1)

    def blocks(self, slot: Slot, request: Request) -> bool:
        """Whether a slot has something that the request is short of, on a node that could serve it."""
        return any(
            request.suits(node := self.nodes[place])
            and request.gpus <= node.gpus
            and any(
                held and wanted * request.workers > free + _SLACK
                for held, wanted, free in zip(slot.request.amounts, request.amounts, self._free[place], strict=True)
                if wanted
            )
            for place in slot.places
        )

    def _count(self, slot: Slot, sign: int) -> None:
        for place in slot.places:
            for kind, amount in enumerate(slot.request.amounts):
                self._free[place][kind] += sign * amount

    def _find(self, request: Request, free: list[list[float]], order: Sequence[int] | None = None) -> list[int]:
        """A node for every worker, on as few nodes as the first fit gives; or nothing."""
        places: list[int] = []
        for place in order or range(len(free)):
            if request.suits(self.nodes[place]):
                room = min(
                    int(min(left / wanted + _SLACK, request.workers))
                    for left, wanted in zip(free[place], request.amounts, strict=True)
                    if wanted
                )
                places += [place] * min(room, request.workers - len(places))
                if len(places) == request.workers:
                    return places
        return []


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
            f"asks for {_describe_request(request)}, but the cluster has {_describe_nodes(capacity.nodes)}; "
            "ask for less."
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


def _describe_request(request: Request) -> str:
    each = _amounts(*request.amounts)
    return each if request.workers == 1 else f"{request.workers} workers of {each} each"


def _describe_nodes(nodes: Sequence[Node]) -> str:
    shapes = Counter(_amounts(node.cpus, node.gpus, node.memory) for node in nodes)
    return " and ".join(f"{count} node{'s' * (count > 1)} of {shape}" for shape, count in shapes.items())


OnOutcome = Callable[[Outcome], None]


class Executor(Protocol):
    """Runs work somewhere. Each call that starts work takes the function to call, from `wait`, once it has ended."""

    is_remote: bool
    """Whether workers may be on other machines, which cannot read the user's files."""

    def nodes(self) -> list[Node]:
        """Those that can be given work."""

    def check_nodes(self, checks: bytes, *, with_gpus: bool) -> None:
        """Have every node, or every one with GPUs, make the pickled checks. Raises `InputError` if one fails."""

    def run(self, work: Work, request: Request, node: str | None, ended: OnOutcome) -> Any: ...

    def train(self, work: Work, request: Request, ended: OnOutcome) -> Any:
        """For a training on several workers."""

    def cancel(self, call: Any) -> None:
        """End what `run` or `train` returned. It then ends as lost."""

    def start_actor(self, request: Request, node: str | None, started: OnOutcome) -> Any: ...

    def call(self, actor: Any, method: str, arguments: tuple[Any, ...], ended: OnOutcome) -> None: ...

    def kill(self, actor: Any) -> None: ...

    def wait(self, seconds: float) -> None:
        """Wait at most this long for some work to end, and report all that has."""

    def look_around(self) -> list[str]:
        """Attend to changes in the cluster. Returns a sentence about each node that turned out to be unfit."""

    def cancel_all(self) -> None: ...
