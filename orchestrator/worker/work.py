"""What travels between the driver and a worker, and whether a node is fit to receive it."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.storage import Checksum, try_lock
from orchestrator.task.context import JobFolder
from orchestrator.task.gpu import DRIVER, gpus_are_logical, require_gpu
from orchestrator.task.registry import Source
from orchestrator.workspace.jobs import Failure


@dataclass(frozen=True)
class Environment:
    """What is the same for all work of a launch."""

    workspace_lock: Path
    libraries: dict[str, str]
    sources: tuple[Source, ...] = ()
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """Environment variables. They travel with the work, since Ray shows and logs runtime environments."""


@dataclass(frozen=True)
class Work:
    environment: Environment
    task: bytes
    """Left packed until the worker has loaded the plan's own files, whose classes it may hold."""
    folder: JobFolder
    threads: int
    started: float = 0.0
    """When its attempt began."""
    provenance: dict[str, Any] = field(default_factory=dict)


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


LIBRARIES = ("torch", "safetensors", "numpy", "pyarrow", "pydantic", "ray")
"""Those whose versions must agree on all nodes. Packages of tasks add theirs by entry point."""


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in [*LIBRARIES, *sorted(metadata.entry_points(group="orchestrator.libraries").names)]:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _problem_with_versions(environment: Environment) -> str | None:
    for name, wanted in environment.libraries.items():
        found = library_versions().get(name, "none")
        # A CPU build on the head and a CUDA build on the workers are one version. Ray checks Python's itself.
        if name != "python" and found.partition("+")[0] != wanted.partition("+")[0]:
            return f"has {name} {found}, and the driver {wanted}; install the same versions on both."
    return None


def _problem_with_workspace(environment: Environment) -> str | None:
    workspace = environment.workspace_lock.parents[1]
    if not environment.workspace_lock.exists():
        return f"cannot see the workspace {workspace}; put it on a file system that all nodes mount at that path."
    try:
        if (lock := try_lock(environment.workspace_lock)) is None:
            return None
        lock.close()
        reason = "the driver's lock is not visible there"
    except OSError as error:
        reason = str(error.strerror)
    return f"cannot share locks in the workspace {workspace} ({reason}); mount it writable and with flock support."


def problem_with_node(environment: Environment) -> str | None:
    """What keeps this machine from working for a launch, if anything does."""
    problem = _problem_with_versions(environment) or _problem_with_workspace(environment)
    return problem and f"the node {platform.node()} {problem}"


class Finding(NamedTuple):
    host: str
    subject: str
    is_fine: bool
    text: str


LEAST_FREE_BYTES = 1e9


def examine(environment: Environment, has_gpus: bool | None) -> list[Finding]:
    """All that `doctor` says of this machine. It is taken to have GPUs, if nobody knows, where it has their driver."""
    versions = ", ".join(f"{name} {library_versions().get(name)}" for name in ("python", "torch", "ray"))
    checks = [
        ("versions", _problem_with_versions(environment), versions),
        ("workspace", _problem_with_workspace(environment), "visible, with working locks"),
    ]
    try:
        if has_gpus := DRIVER.exists() if has_gpus is None else has_gpus:
            require_gpu()
        checks.append(("GPU", None, "torch can use it" if has_gpus and not gpus_are_logical() else "none"))
    except InputError as error:
        checks.append(("GPU", str(error), ""))
    for folder in filter(Path.exists, (environment.workspace_lock.parents[1], Path(tempfile.gettempdir()))):
        text = f"{(free := shutil.disk_usage(folder).free) / 1e9:,.1f} GB free in {folder}"
        checks.append(("disk", f"only {text}; free some." if free < LEAST_FREE_BYTES else None, text))
    return [Finding(platform.node(), subject, not problem, problem or text) for subject, problem, text in checks]


BUNDLE_KEY = "ORCHESTRATOR_SUBMITTED"
"""The variable that is set for a submitted launch. Its value decrypts the bundle's secrets."""
WORKER_SECRETS = ("HF_TOKEN",)


def present(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}
