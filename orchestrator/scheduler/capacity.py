"""What the cluster's nodes have, and how much of it this launch has taken."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
