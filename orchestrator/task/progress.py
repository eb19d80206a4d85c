"""How far a job is, and how long the rest will take at its present pace."""

import time
from contextlib import suppress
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
        """None where it cannot be read: nothing depends on it."""
        try:
            written = read_json(folder.progress)
            left = written.get("seconds_left")
            return cls(int(written["done"]), int(written["total"]), str(written["unit"]), left and float(left))
        except (OSError, AttributeError, LookupError, TypeError, ValueError):
            return None

    def __str__(self) -> str:
        return f"{self.done:,} of {self.total:,} {self.unit}"


class ProgressWriter:
    """The pace counts from a phase's second report, and so leaves out loading and the work before a resumption."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._last: Progress | None = None
        self._since: tuple[float, int] | None = None

    def write(self, done: int, total: int, unit: str) -> None:
        now, left = time.monotonic(), None
        if self._last is None or self._last.unit != unit or self._last.done > done:
            self._since = None
        else:
            began, before = self._since = self._since or (now, done)
            left = (now - began) * max(0, total - done) / (done - before) if done > before else None
        self._last = Progress(done, total, unit, left)
        with suppress(OSError):
            write_json(self._folder.progress, asdict(self._last), durable=False)
