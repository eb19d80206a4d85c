"""The JSON records of a workspace. A change to what they mean needs a new format version and a migration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from orchestrator.checksums import Checksum
from orchestrator.storage import read_json, write_json

FORMAT = 1

Name = Annotated[str, PlainValidator(str)]
"""Text that may hold a file's name, which need not be UTF-8."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None where the file is missing or damaged."""
        try:
            return cls.model_validate(read_json(path))
        except ValidationError:
            return None

    def write(self, path: Path, *, durable: bool = True) -> None:
        write_json(path, self.model_dump(), durable=durable)


class Failure(Record):
    message: Name
    bad_input: bool = False


DISK_FULL = Failure(message="the disk is full; free some space (see `orchestrator gc`) and run again.")


class Attempt(Record):
    """Work on a job that has begun. Each resumption moves its folder to a new id, out of reach of stray workers."""

    id: str
    origin: str
    """The id under which the work began."""
    previous: str | None = None
    inputs: dict[str, str]
    """For each input's key, the edition of its result that is read."""
    assumptions: dict[str, str] = {}
    """What the job's key leaves out. With other answers, the same key would stand for another job."""
    forced: bool = False
    started: float
    resumed: float
    failure: Failure | None = None

    def is_at(self, inputs: Mapping[str, str] | None, assumptions: Mapping[str, str]) -> bool:
        """Whether it is an attempt at the job that has these."""
        agrees = all(assumptions.get(question, answer) == answer for question, answer in self.assumptions.items())
        return agrees and self.inputs == inputs


class Manifest(Record):
    """Written last: a job is done if and only if it has one, with its files whole and its inputs' editions in place."""

    format: int = FORMAT
    identity: dict[str, Any]
    attempt: Attempt
    files: list[Name]
    checksums: dict[Name, Checksum] = {}
    """Results of releases before 0.3 have none."""
    edition: str = Field(default_factory=lambda data: data["attempt"].id if "attempt" in data else "")
    """What later jobs know the result by. It stays if a job is redone with an equal result, unless by force."""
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
    path: Name
    text: str
    overrides: list[Name]
    where: list[str]
    time: float
    cells: list[LaunchedCell]
    earlier: list[str] = []
    """The other keys of its earlier launches."""
    folder: Name | None = None
    """Where the paths in its overrides start."""
    workspace: Name | None = None
    """Where the workspace was then."""
    forced_steps: list[str] = []
    forcing: dict[str, str | None] = {}
    """Until they and all that follows are redone: for each forced key, the attempt that it is to replace."""

    @property
    def keys(self) -> set[str]:
        return {*self.earlier, *(cell.key for cell in self.cells)}
