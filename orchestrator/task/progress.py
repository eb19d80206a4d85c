"""How far a job is, and how long the rest will take at its present pace."""

import time
from dataclasses import asdict, dataclass
from typing import Self

from orchestrator.storage import read_json, write_json
from orchestrator.task.folder import JobFolder


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    unit: str
    seconds_left: float | None = None

    @classmethod
    def of(cls, folder: JobFolder) -> Self | None:
        written = read_json(folder.progress)
        return cls(**written) if written else None

    def __str__(self) -> str:
        return f"{self.done:,} of {self.total:,} {self.unit}"


class ProgressWriter:
    """The pace counts from the first report, and so leaves out start-up and the work before a resumption."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._first: tuple[float, int] | None = None

    def write(self, done: int, total: int, unit: str) -> None:
        now = time.monotonic()
        began, before = self._first = self._first or (now, done)
        left = (now - began) * (total - done) / (done - before) if done > before else None
        write_json(self._folder.progress, asdict(Progress(done, total, unit, left)), durable=False)
