"""What travels between the driver and a worker."""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from orchestrator.task.base import BaseTask
from orchestrator.task.files import File
from orchestrator.task.folder import JobFolder
from orchestrator.task.inputs import Input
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

    buffer = io.BytesIO()
    Packer(buffer).dump(task)
    return buffer.getvalue()
