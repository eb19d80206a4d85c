"""Brings the runs of one MLflow experiment in line with what the workspace holds."""

import shutil
import tempfile
import time
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.export import write_csv
from orchestrator.tracking.store import Receipt, Store
from orchestrator.tracking.view import RunView, safe_key

if TYPE_CHECKING:
    from mlflow.entities import Metric, Run

KEY, IDENTITY, WORKSPACE, ERROR = (f"orchestrator.{name}" for name in ("key", "identity", "workspace", "error"))
PREVIEW_ROWS = 200


@dataclass
class _Known:
    """A run in the store."""

    id: str
    identity: str
    status: str
    described: bool
    failed_before: bool = False
    metrics: list[str] = field(default_factory=list)
    """Those that it held when it was found."""
    logged: set[tuple[str, int]] | None = None
    offset: int = 0


class Experiment:
    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._workspace = store.workspace
        self._owner = store.workspace.id
        self._client = store.client()
        self._receipts = store.receipts(name)
        self._receipts.mkdir(parents=True, exist_ok=True)
        self._lock = f"experiment-{self._receipts.name}"
        self._runs: dict[str, _Known] = {}
        with self._workspace.exclusively(self._lock):
            self.id = self._open(name)
            self._index()

    def _open(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        if found is None:
            # Without a location, artifacts would go under whatever folder the command was run in.
            location = None if self._store.is_server else (self._store.artifacts / self._receipts.name).as_uri()
            return str(
                self._client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
            )
        if found.lifecycle_stage != "active":
            self._client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def _index(self) -> None:
        """Find this workspace's runs, drop duplicates, and end those whose launch died."""
        runs: list[Run] = []
        token = None
        while True:
            page = self._client.search_runs(
                [self.id], f"tags.`{WORKSPACE}` = '{self._owner}'", max_results=5000, page_token=token
            )
            runs += page
            if not (token := page.token):
                break
        for run in runs:  # Newest first.
            key = run.data.tags[KEY]
            if key in self._runs:
                self._client.delete_run(run.info.run_id)
                continue
            self._runs[key] = _known(run)
            self.abandon(key)

    def abandon(self, key: str) -> None:
        """End a job's run if it shows as running while no launch has the job."""
        run = self._runs.get(key)
        if run and run.status == "RUNNING" and not self._workspace.job(key).is_running():
            self._client.set_terminated(run.id, "KILLED")
            run.status = "KILLED"

    def publish(self, view: RunView) -> None:
        """Safe to repeat after any interruption: the run's status is written last."""
        key = view.job.key
        with self._workspace.exclusively(self._lock):
            receipt = Receipt.read(self._receipts / key)
            run = self._current(view, receipt)
            if run.status != view.status or run.status == "RUNNING" or not run.described:
                self._write(run, view)
            if receipt != (written := Receipt(run=run.id, identity=run.identity, status=run.status)):
                written.write(self._receipts / key, durable=False)

    def _current(self, view: RunView, receipt: Receipt | None) -> _Known:
        """The job's one live run, created if need be."""
        from mlflow.exceptions import MlflowException

        key, run = view.job.key, self._runs.get(view.job.key)
        if receipt and (run is None or (receipt.run, receipt.status) != (run.id, run.status)):
            try:  # Another launch may have written it since the index was read.
                found = self._client.get_run(receipt.run)
                if found.info.lifecycle_stage == "active" and found.info.experiment_id == self.id:
                    run = _known(found)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        if run and not view.accepts(run.identity):
            self._client.delete_run(run.id)
            run = None
        if run is None:
            tags = {KEY: key, IDENTITY: view.identity, WORKSPACE: self._owner}
            created = self._client.create_run(self.id, int(view.attempt.started * 1000), tags, view.name)
            run = _Known(created.info.run_id, view.identity, "RUNNING", described=False)
            Receipt(run=run.id, identity=run.identity, status=run.status).write(self._receipts / key, durable=False)
        self._runs[key] = run
        return run

    def _write(self, run: _Known, view: RunView) -> None:
        from mlflow.entities import Param, RunTag

        ended = view.status != "RUNNING"
        metrics, offset = self._new_metrics(run, view)
        params = [] if run.described else [Param(*pair) for pair in view.params().items()]
        tags = [RunTag(*pair) for pair in view.tags().items()] if ended or not run.described else []
        if metrics or params or tags:
            self._client.log_batch(run.id, metrics, params, tags)
        run.described, run.offset = True, offset
        if run.failed_before and view.status != "FAILED":
            self._client.delete_tag(run.id, ERROR)
        run.failed_before = view.status == "FAILED"
        if ended:
            self._log_files(run, view)
            self._client.set_terminated(
                run.id, view.status, int((view.result.finished if view.result else time.time()) * 1000)
            )
            run.logged, run.offset = None, 0
        elif run.status != "RUNNING":
            self._client.update_run(run.id, status="RUNNING")
        run.status = view.status

    def _new_metrics(self, run: _Known, view: RunView) -> tuple[list["Metric"], int]:
        """A resumed job repeats the steps since its checkpoint, and each keeps the value that it first had."""
        from mlflow.entities import Metric

        if run.logged is None:
            run.logged = {
                (name, each.step) for name in run.metrics for each in self._client.get_metric_history(run.id, name)
            }
        records, offset = view.folder.read_metrics(run.offset)
        metrics = []
        for record in records:
            for name, value in record["values"].items():
                if (point := (safe_key(name), record["step"])) not in run.logged:
                    run.logged.add(point)
                    metrics.append(Metric(point[0], value, int(record["time"] * 1000), record["step"]))
        run.metrics = list({*run.metrics, *(metric.key for metric in metrics)})
        return metrics, offset

    def _log_files(self, run: _Known, view: RunView) -> None:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if view.folder.log.exists() and view.folder.log.stat().st_size:
                shutil.copyfile(view.folder.log, folder / "log.txt")
            for path in view.artifacts():
                link = folder / path.relative_to(view.folder.output)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(path)
                if path.suffix == ".parquet":
                    _write_preview(path, link.with_suffix(".preview.csv"))
            if any(folder.iterdir()):
                self._client.log_artifacts(run.id, temporary)


def _known(run: "Run") -> _Known:
    tags = run.data.tags
    return _Known(
        run.info.run_id, tags[IDENTITY], run.info.status, "task" in tags, ERROR in tags, list(run.data.metrics)
    )


def _write_preview(table: Path, preview: Path) -> None:
    """MLflow's UI cannot show Parquet."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetFile(table) as file:
        write_csv(pa.Table.from_batches(islice(file.iter_batches(PREVIEW_ROWS), 1), file.schema_arrow), preview)
