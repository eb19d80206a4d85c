"""What travels between the driver and a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from orchestrator.checksums import Checksum
from orchestrator.scheduler.capacity import Node, Request
from orchestrator.task.folder import JobFolder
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

    def check_nodes(self, checks: bytes, *, with_gpus: bool) -> None:
        """Have every node, or every one with GPUs, make the pickled checks. Raises `InputError` if one fails."""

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
