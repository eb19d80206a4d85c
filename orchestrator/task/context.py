"""What a running task can see and do, and the folder in which it does so."""

from __future__ import annotations

import gc
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypeVar

from orchestrator.errors import Stopped
from orchestrator.storage import checksums_of, first_damaged, read_json, refresh, staged_file, staged_folder, write_json
from orchestrator.tables import write_table
from orchestrator.task.files import FileWatch
from orchestrator.task.gpu import gpus_are_logical, require_gpu

if TYPE_CHECKING:
    import pyarrow as pa


STALL_SECONDS = 300.0
CHOICE = "choice.json"
SYSTEM = "system/"
"""Begins the names of metrics that the worker logs, by seconds and not by steps."""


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
    def started(self) -> Path:
        """There once a worker has begun, since the attempt was last resumed. It names the worker's node."""
        return self.scratch / "started"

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

    def seconds_stalled(self) -> float | None:
        """How long it has shown no sign of work, if that is far longer than it ever did before."""
        with suppress(OSError, ValueError):
            signs = [path.stat().st_mtime for path in (self.started, self.log, self.progress) if path.exists()]
            quiet, progress = time.time() - max(signs), Progress.of(self)
            usual = max(STALL_SECONDS, 5 * progress.longest_gap) if progress else 3 * STALL_SECONDS
            return quiet if self.started.exists() and quiet > usual else None
        return None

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
                    points = {at: point for at, point in points.items() if at[1] <= step or at[0].startswith(SYSTEM)}
                points |= {(name, step): Point(float(value), time) for name, value in record["values"].items()}
        return points, offset + len(whole)


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    unit: str
    seconds_left: float | None = None
    longest_gap: float = 0.0
    """In seconds, between two reports."""

    @classmethod
    def of(cls, folder: JobFolder) -> Self | None:
        """None where it cannot be read: nothing depends on it."""
        try:
            written = read_json(folder.progress)
            left = written.get("seconds_left")
            counts = int(written["done"]), int(written["total"]), str(written["unit"])
            return cls(*counts, left and float(left), float(written.get("longest_gap", 0)))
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
        self._written = time.monotonic()

    def write(self, done: int, total: int, unit: str) -> None:
        now, left = time.monotonic(), None
        if self._last is None or self._last.unit != unit or self._last.done > done:
            self._since = None
        else:
            began, before = self._since = self._since or (now, done)
            left = (now - began) * max(0, total - done) / (done - before) if done > before else None
        gap, self._written = max(now - self._written, self._last.longest_gap if self._last else 0), now
        self._last = Progress(done, total, unit, left, gap)
        with suppress(OSError):
            write_json(self._folder.progress, asdict(self._last), durable=False)


PROGRESS_SECONDS = 0.5
Model = TypeVar("Model")


class ModelCache:
    """The one model that a worker keeps loaded, across shards and jobs."""

    def __init__(self) -> None:
        self._models: dict[str, Any] = {}

    def get(self, key: str, load: Callable[[], Model]) -> Model:
        if key not in self._models:
            had = bool(self._models)
            self._models.clear()  # First, since two may not fit on the device.
            if had:
                gc.collect()
            self._models = {key: load()}
        model: Model = self._models[key]
        return model


class Context:
    """A task's view of its job. Among several training workers, only rank 0's reports are kept."""

    def __init__(
        self,
        root: Path,
        *,
        gpus: Sequence[int] = (),
        rank: int = 0,
        workers: int = 1,
        watch: FileWatch | None = None,
        models: ModelCache | None = None,
        owns_process: bool = False,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        self._job = JobFolder(root)
        self._watch = watch or FileWatch()
        self._gpus = gpus
        self._progress = ProgressWriter(self._job)
        self._reported = 0.0
        self.folder = self._job.output
        """Where the result goes."""
        self.models = models or ModelCache()
        self.owns_process = owns_process
        """True in a launch's worker, where a task may change process-wide settings; false under `run_task`."""
        self.provenance = provenance or {}
        """In a sharded task, or one that takes `Gathered` cells: how its inputs were made, for a page to show."""
        self.rank = rank
        self.workers = workers

    @cached_property
    def devices(self) -> list[str]:
        """The torch devices that the job was given."""
        if not self._gpus or gpus_are_logical():
            return ["cpu"]
        import torch

        for gpu in self._gpus:
            require_gpu(gpu)
        torch.cuda.set_device(self._gpus[0])
        return [f"cuda:{gpu}" for gpu in self._gpus]

    @property
    def device(self) -> str:
        return self.devices[0]

    def save(self, name: str, rows: pa.Table | Mapping[str, Any] | list[dict[str, Any]], caption: str = "") -> None:
        """Save a table of the result. The caption stands above it where it is printed."""
        if self.rank == 0:
            with staged_file(self.folder / f"{name}.parquet", durable=False) as path:
                write_table(path, rows, caption)

    def log(self, metrics: Mapping[str, float | None], step: int = 0) -> None:
        """Record metrics, which appear in MLflow while the job runs."""
        self._record(step, values={name: float(value) for name, value in metrics.items() if value is not None})
        if not all(name.startswith(SYSTEM) for name in metrics):
            self._job.log.touch()  # A sign of work.

    def choose(self, key: str) -> None:
        """For a task with `candidates`: later steps get the one with this key in the task's place."""
        write_json(self.folder / CHOICE, key)

    def rewind(self, step: int) -> dict[tuple[str, int], float]:
        """Take back the metrics after this step, on resuming from it. Returns their values by name and step."""
        later = {at: point.value for at, point in self._job.read_metrics()[0].items() if at[1] > step}
        self._record(step, values={}, rewind=True)
        return later

    def _record(self, step: int, **fields: Any) -> None:
        if self.rank == 0:
            with self._job.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": int(step), "time": time.time(), **fields}) + "\n")

    def note(self, text: str) -> None:
        """Say something that the user should not miss. It goes to the log, and `run` shows it when the job ends."""
        if self.rank == 0:
            print(text)
            with self._job.notes.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(text, file=file)

    def progress(self, done: int, total: int, unit: str = "steps") -> None:
        """Say how far the job is. Cheap enough to call on every step."""
        if self.rank == 0 and time.monotonic() - self._reported > PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self._progress.write(int(done), int(total), unit)

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the latest whole checkpoint, if there is one."""
        return self._job.latest_checkpoint()

    @contextmanager
    def saving_checkpoint(self, step: int) -> Iterator[Path]:
        """Yield an empty folder, which becomes the latest checkpoint when the block ends. For rank 0."""
        folder = self._job.checkpoints / f"{step:012d}"
        with self._job.saving(folder) as staging:
            yield staging
            self._watch.require_untouched()
        # The one before stays, in case this one is damaged.
        others = sorted(set(self._job.checkpoints.glob("[0-9]*")) - {folder})
        for other in set(others) - set([each for each in others if each < folder][-1:]):
            self._job.remove(other)

    @property
    def stopping(self) -> bool:
        """Whether the launch is being stopped. A training then saves a checkpoint and calls `stop`."""
        refresh(self._job.root)
        return self._job.stop.exists()

    def stop(self) -> NoReturn:
        """End the job as interrupted, to be resumed by the next launch."""
        raise Stopped
