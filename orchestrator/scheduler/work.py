"""What travels between the driver and a worker."""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Protocol

from orchestrator.checksums import Checksum
from orchestrator.scheduler.capacity import Node, Request
from orchestrator.task.base import BaseTask
from orchestrator.task.files import File
from orchestrator.task.folder import JobFolder
from orchestrator.task.inputs import Input
from orchestrator.task.keys import cells_of
from orchestrator.task.sources import Source
from orchestrator.workspace.records import Failure

STARTED = "started"
"""The file in its scratch folder by which a training shows that its workers are up."""


@dataclass(frozen=True)
class Site:
    """What is the same for all work of a launch."""

    workspace_lock: Path
    libraries: dict[str, str]
    sources: tuple[Source, ...] = ()
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """Environment variables. They travel with the work, since Ray shows and logs runtime environments."""


@dataclass(frozen=True)
class Work:
    site: Site
    task: bytes
    """Left packed until the worker has loaded the plan's own files, whose classes it may hold."""
    folder: JobFolder
    threads: int


@dataclass(frozen=True)
class Done:
    value: Any = None
    hardware: tuple[dict[str, Any], ...] = ()
    checksums: dict[str, Checksum] = field(default_factory=dict)
    """Those of the result's files, after a job's last piece."""


@dataclass(frozen=True)
class Lost:
    """The worker or its node died, so the work is worth trying again."""

    cause: str
    unfit_node: str | None = None
    """A node that is alive but cannot do this launch's work."""


@dataclass(frozen=True)
class Interrupted:
    pass


Outcome = Done | Failure | Lost | Interrupted
OnOutcome = Callable[[Outcome], None]


class Executor(Protocol):
    """Runs work somewhere. Each call that starts work takes the function to call, from `wait`, once it has ended."""

    is_remote: bool
    """Whether workers may be on other machines, which cannot read the user's files."""

    def nodes(self) -> list[Node]:
        """Those that can be given work."""

    def run(self, work: Work, request: Request, node: str | None, ended: OnOutcome) -> None: ...

    def train(self, work: Work, request: Request, ended: OnOutcome) -> None: ...

    def start_actor(self, request: Request, node: str | None, started: OnOutcome) -> Any: ...

    def call(self, actor: Any, method: str, arguments: tuple[Any, ...], ended: OnOutcome) -> None: ...

    def kill(self, actor: Any) -> None: ...

    def wait(self, seconds: float) -> None:
        """Wait at most this long for some work to end, and report all that has."""

    def look_around(self) -> list[str]:
        """Attend to changes in the cluster. Returns a sentence about each node that turned out to be unfit."""

    def cancel_all(self) -> None: ...


def pack(task: BaseTask, locate: Callable[[str], Path], frozen: Mapping[File, File]) -> bytes:
    """A task for transport, with every input, however deep, pointing at its folder."""

    class Packer(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Input):
                value = replace(value, location=locate(value.key))
            elif isinstance(value, File):
                value = frozen.get(value, value)
            else:
                return NotImplemented
            return type(value), tuple(getattr(value, each.name) for each in fields(value))

    # Ancestors go first, so that pickling a long chain of steps never recurses through it.
    chain, seen, stack = [], set(), [(task, False)]
    while stack:
        each, inputs_done = stack.pop()
        if inputs_done:
            chain.append(each)
        elif id(each) not in seen:
            seen.add(id(each))
            stack += [(each, True), *((cell.params, False) for cell in cells_of(each))]
    buffer = io.BytesIO()
    Packer(buffer).dump(chain)
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    return pickle.loads(packed)[-1]
