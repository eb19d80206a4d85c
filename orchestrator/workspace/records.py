"""The JSON records of a workspace. A change to what they mean needs a new format version and a migration."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.storage import write_json

FORMAT = 1


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None where the file is missing or damaged, which means that it was never written."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return None

    def write(self, path: Path, *, durable: bool = True) -> None:
        write_json(path, self.model_dump(mode="json"), durable=durable)


class Failure(Record):
    message: str
    bad_input: bool = False


DISK_FULL = Failure(message="the disk is full; free some space (see `orchestrator gc`) and run again.")


class Attempt(Record):
    """Work on a job that has begun. Each resumption moves its folder to a new id, out of reach of stray workers."""

    id: str
    origin: str
    """The id under which the work began."""
    previous: str | None = None
    inputs: dict[str, str]
    """For each input's key, the attempt that is read."""
    forced: bool = False
    started: float
    resumed: float
    failure: Failure | None = None


class Manifest(Record):
    """Written last: a job is done if and only if it has one, with its files and its inputs' attempts in place."""

    format: int = FORMAT
    identity: dict[str, Any]
    attempt: Attempt
    files: list[str]
    finished: float
    resources: dict[str, Any]
    hardware: list[dict[str, Any]]
    """One entry for each distinct place where the work ran."""
    libraries: dict[str, str]


class LaunchedCell(Record):
    step: str
    axes: dict[str, Any]
    key: str


class Launch(Record):
    """The latest launch of one plan with one set of overrides."""

    name: str
    path: str
    text: str
    overrides: list[str]
    where: list[str]
    time: float
    cells: list[LaunchedCell]
    forcing: dict[str, str | None] = {}
    """Until the launch has ended: for each forced key, the attempt that it is to replace."""
