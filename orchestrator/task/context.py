"""What a running task can see and do."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from orchestrator.errors import Stopped
from orchestrator.storage import refresh, staged_file
from orchestrator.tables import write_table
from orchestrator.task.files import FileWatch
from orchestrator.task.folder import JobFolder
from orchestrator.task.gpu import gpus_are_logical, require_gpu
from orchestrator.task.progress import ProgressWriter

if TYPE_CHECKING:
    import pyarrow as pa

PROGRESS_SECONDS = 0.5


class Context:
    """A task's view of its job. Among several training workers, only rank 0's reports are kept."""

    def __init__(
        self, root: Path, *, gpu: int | None = None, rank: int = 0, workers: int = 1, watch: FileWatch | None = None
    ) -> None:
        self._job = JobFolder(root)
        self._watch = watch or FileWatch()
        self._gpu = gpu
        self._progress = ProgressWriter(self._job)
        self._reported = 0.0
        self.folder = self._job.output
        """Where the result goes."""
        self.rank = rank
        self.workers = workers

    @cached_property
    def device(self) -> str:
        """The torch device that the job was given."""
        if self._gpu is None or gpus_are_logical():
            return "cpu"
        import torch

        require_gpu(self._gpu)
        torch.cuda.set_device(self._gpu)
        return f"cuda:{self._gpu}"

    def save(self, name: str, rows: pa.Table | Mapping[str, Any] | list[dict[str, Any]], caption: str = "") -> None:
        """Save a table of the result. The caption stands above it where it is printed."""
        if self.rank == 0:
            with staged_file(self.folder / f"{name}.parquet", durable=False) as path:
                write_table(path, rows, caption)

    def log(self, metrics: Mapping[str, float | None], step: int = 0) -> None:
        """Record metrics, which appear in MLflow while the job runs."""
        self._record(step, values={name: float(value) for name, value in metrics.items() if value is not None})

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
