"""The layout of the folder in which one attempt at a job works."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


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

    def latest_checkpoint(self) -> Path | None:
        # A checkpoint gets its number by a rename, so one that has a number is whole.
        return max(self.checkpoints.glob("[0-9]*"), default=None)

    def saved(self) -> str:
        """The progress that would survive a crash, in words. Empty where there is none."""
        if checkpoint := self.latest_checkpoint():
            return f"a checkpoint at step {int(checkpoint.name)}"
        count = sum(1 for _ in self.shards.glob("[0-9]*"))
        return f"{count} saved shard{'s' * (count > 1)}" if count else ""

    def read_metrics(self, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The records from a byte offset on, and the offset after them. Lines torn by a crash are left out."""
        try:
            with self.metrics.open("rb") as file:
                file.seek(offset)
                data = file.read()
        except FileNotFoundError:
            return [], offset
        whole = data[: data.rfind(b"\n") + 1]
        records = []
        for line in whole.splitlines():
            try:
                records.append(json.loads(line))
            except ValueError:
                continue
        return records, offset + len(whole)
