"""The layout of the folder in which one attempt at a job works."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.checksums import checksums_of, first_damaged
from orchestrator.storage import read_json, staged_folder, write_json


class Point(NamedTuple):
    value: float
    time: float


Points = dict[tuple[str, int], Point]
"""By a metric's name and the step."""


@dataclass(frozen=True)
class JobFolder:
    root: Path

    @property
    def output(self) -> Path:
        return self.root / "output"

    @property
    def shards(self) -> Path:
        return self.root / "shards"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def log(self) -> Path:
        return self.root / "log.txt"

    @property
    def notes(self) -> Path:
        return self.root / "notes.txt"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def progress(self) -> Path:
        return self.root / "progress.json"

    @property
    def stop(self) -> Path:
        return self.root / "stop"

    @property
    def replaced(self) -> Path:
        """Its manifest, once a newer result has taken its place."""
        return self.root / "replaced.json"

    @property
    def abandoned(self) -> Path:
        """Its record, once it can no longer be resumed. Its saved work stays until `gc`."""
        return self.root / "abandoned.json"

    @property
    def checksums(self) -> Path:
        """Those of each shard and checkpoint, and what the last reading of the result's files found."""
        return self.root / "checksums"

    def _checksums_of(self, saved: Path) -> Path:
        return self.checksums / f"{saved.parent.name}-{saved.name}.json"

    @contextmanager
    def saving(self, path: Path) -> Iterator[Path]:
        """Yield an empty folder, which appears at `path`, with its checksums, when the block ends."""
        with staged_folder(path) as staging:
            yield staging
            self.checksums.mkdir(exist_ok=True)
            write_json(self._checksums_of(path), {name: each.sha256 for name, each in checksums_of(staging).items()})

    def remove(self, saved: Path) -> None:
        shutil.rmtree(saved, ignore_errors=True)
        self._checksums_of(saved).unlink(missing_ok=True)

    def pass_over_damage(self) -> list[str]:
        """Remove damaged shards, and damaged checkpoints back to a whole one. Returns a sentence about each."""
        found = []
        for parent in (self.shards, self.checkpoints):
            for saved in sorted(parent.glob("[0-9]*"), reverse=True):
                if damaged := first_damaged(saved, read_json(self._checksums_of(saved))):
                    found.append(f"{damaged.relative_to(self.root)} was damaged, so that work is done again.")
                    self.remove(saved)
                elif parent == self.checkpoints:
                    break
        return found

    def latest_checkpoint(self) -> Path | None:
        # A checkpoint gets its number by a rename, so one that has a number was written whole.
        return max(self.checkpoints.glob("[0-9]*"), default=None)

    def saved(self) -> str:
        """The progress that would survive a crash, in words. Empty where there is none."""
        if checkpoint := self.latest_checkpoint():
            return f"a checkpoint at step {int(checkpoint.name)}"
        count = sum(1 for _ in self.shards.glob("[0-9]*"))
        return f"{count} saved shard{'s' * (count > 1)}" if count else ""

    def read_metrics(self, offset: int = 0) -> tuple[Points, int]:
        """The points logged from a byte offset on, and the offset after them. The last value for a step counts."""
        try:
            with self.metrics.open("rb") as file:
                file.seek(offset)
                data = file.read()
        except FileNotFoundError:
            return {}, offset
        whole = data[: data.rfind(b"\n") + 1]
        points: Points = {}
        for line in whole.splitlines():
            with suppress(ValueError, LookupError, TypeError, AttributeError):  # A line that a crash has torn.
                record = json.loads(line)
                step, time = int(record["step"]), float(record["time"])
                if record.get("rewind"):
                    points = {at: point for at, point in points.items() if at[1] <= step}
                points |= {(name, step): Point(float(value), time) for name, value in record["values"].items()}
        return points, offset + len(whole)
