"""Brings the runs of one MLflow experiment in line with what the workspace holds."""

import json
import math
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from orchestrator.tables import write_csv
from orchestrator.tracking.store import Receipt, Store
from orchestrator.tracking.view import RunView, safe_key
from orchestrator.workspace.provenance import launch_of

if TYPE_CHECKING:
    from mlflow.entities import Metric, Run


KEY, IDENTITY, WORKSPACE, ERROR = (f"orchestrator.{name}" for name in ("key", "identity", "workspace", "error"))
INCOMPLETE = "orchestrator.incomplete"
"""The tag of a run that has its job's status, but may lack some of its metrics and files."""
PREVIEW_ROWS = 200
RUNS_IN_A_PAGE = 5000


@dataclass
class _Known:
    """A run in the store."""

    id: str
    identity: str
    status: str
    described: bool
    """Whether it has its params."""
    tags: dict[str, str]
    incomplete: bool = False
    latest: dict[str, float] = field(default_factory=dict)
    """The value that the store shows for each metric."""
    logged: dict[tuple[str, int], list[str]] | None = None
    """The values that it holds for each metric and step, oldest first."""
    offset: int = 0


class Experiment:
    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._workspace = store.workspace
        self._owner = store.workspace.id
        self._launch_of = cache(partial(launch_of, store.workspace))
        self._client = store.client()
        self._receipts = store.receipts(name)
        self._receipts.mkdir(parents=True, exist_ok=True)
        self._runs: dict[str, _Known] = {}
        self._unsaved: dict[str, Receipt] = {}
        self._lock = f"experiment-{self._receipts.name}"
        with store.turn(self._lock):
            self.id = self._open(name)
            self._index()

    @contextmanager
    def turn(self, saved: Callable[[], None]) -> Iterator[None]:
        """Calls to `publish` and `abandon` belong in one. Their receipts, and `saved`, wait until the store has it."""

        def save_receipts() -> None:
            while self._unsaved:
                key, receipt = self._unsaved.popitem()
                receipt.write(self._receipts / key, durable=False)
            saved()

        with self._store.turn(self._lock), self._store.batch(save_receipts):
            yield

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
        duplicates, token = set[str](), None
        while True:  # A page at a time, since MLflow's runs are large. Nothing is deleted yet: pages go by offset.
            page = self._client.search_runs(
                [self.id], f"tags.`{WORKSPACE}` = '{self._owner}'", max_results=RUNS_IN_A_PAGE, page_token=token
            )
            for run in page:  # Newest first.
                if self._runs.setdefault(run.data.tags[KEY], _known(run)).id != run.info.run_id:
                    duplicates.add(run.info.run_id)
            if not (token := page.token):
                break
        for duplicate in duplicates:
            self._client.delete_run(duplicate)
        for key in self._runs:
            self.abandon(key)

    def abandon(self, key: str) -> None:
        """End a job's run, as the job ended, if it shows as running while no launch has the job."""
        run, job = self._runs.get(key), self._workspace.job(key)
        if run and run.status == "RUNNING" and not job.is_running():
            origin, result, attempt = run.identity.partition("/")[0], job.manifest(), job.unfinished()
            if result and result.attempt.origin == origin:
                self._end_incomplete(run, "FINISHED")
            else:
                self._end_incomplete(run, "FAILED" if attempt and attempt.failure else "KILLED")

    def _end_incomplete(self, run: _Known, status: str) -> None:
        self._client.set_tag(run.id, INCOMPLETE, "`sync` writes the rest")
        self._client.set_terminated(run.id, status)
        run.status, run.incomplete = status, True

    def publish(self, view: RunView) -> None:
        """Safe to repeat after any interruption: the run's status is written last, and then its receipt."""
        key = view.job.key
        receipt = self._unsaved.get(key) or Receipt.read(self._receipts / key)
        tags = view.tags(self._launch_of(view.attempt.provenance), self._address)
        run = self._current(view, receipt, tags)
        is_behind = run.status != view.status or run.status == "RUNNING" or run.incomplete or not run.described
        if is_behind or (receipt and view.has_moved(receipt)):
            self._write(run, view, tags)
        written = Receipt(run=run.id, identity=run.identity, status=run.status, workspace=str(view.root))
        if self._unsaved.get(key, receipt) != written:
            self._unsaved[key] = written

    def _current(self, view: RunView, receipt: Receipt | None, tags: dict[str, str]) -> _Known:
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
        if run and not (view.accepts(run.identity) and self._can_agree(run, view)):
            self._client.delete_run(run.id)
            run = None
        if run is None:
            tags = {KEY: key, IDENTITY: view.identity, WORKSPACE: self._owner} | tags
            created = self._client.create_run(self.id, int(view.attempt.started * 1000), tags, view.name)
            run = _Known(created.info.run_id, view.identity, "RUNNING", described=False, tags=tags)
            self._unsaved[key] = Receipt(run=run.id, identity=run.identity, status=run.status)
        self._runs[key] = run
        return run

    def _write(self, run: _Known, view: RunView, wanted: dict[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        ended = view.status != "RUNNING"
        metrics, offset = self._new_metrics(run, view)
        params = [] if run.described else [Param(*pair) for pair in view.params().items()]
        tags = [RunTag(name, value) for name, value in wanted.items() if run.tags.get(name) != value]
        if metrics or params or tags:
            self._client.log_batch(run.id, metrics, params, tags)
        run.described, run.offset, run.tags = True, offset, run.tags | wanted
        if view.status != "FAILED" and run.tags.pop(ERROR, ""):
            self._client.delete_tag(run.id, ERROR)
        if ended:
            try:
                self._log_files(run, view)
            except Exception:
                self._end_incomplete(run, view.status)
                raise
            if run.incomplete:
                self._client.delete_tag(run.id, INCOMPLETE)
            self._client.set_terminated(
                run.id, view.status, int((view.result.finished if view.result else time.time()) * 1000)
            )
            run.logged, run.offset, run.incomplete, run.tags = None, 0, False, _marks(run.tags)
        elif run.status != "RUNNING":
            self._client.update_run(run.id, status="RUNNING")
        run.status = view.status

    def _address(self, tag: str, value: str) -> str:
        """A search, which still finds a run that is written later, or anew."""
        search = quote(f"tags.`{tag}` = '{value}'", safe="")
        return f"#/experiments/{self.id}/runs?workflowType=machine_learning&searchFilter={search}"

    def _logged(self, run: _Known) -> dict[tuple[str, int], list[str]]:
        if run.logged is None:
            run.logged = {}
            for name in run.latest:
                for each in sorted(self._client.get_metric_history(run.id, name), key=lambda each: each.timestamp):
                    run.logged.setdefault((name, each.step), []).append(_as_stored(each.value))
        return run.logged

    def _can_agree(self, run: _Known, view: RunView) -> bool:
        """MLflow cannot take a metric back, so a finished job's run must hold no value that the job has replaced."""
        if view.status != "FINISHED" or not run.latest:
            return True
        points = {
            (safe_key(name), step): _as_stored(value)
            for (name, step), (value, _) in view.folder.read_metrics()[0].items()
        }
        if run.status == "FINISHED" and not run.incomplete:  # Reading every curve back would take long.
            latest = {name: value for (name, _), value in sorted(points.items())}
            return all(latest.get(name) == _as_stored(value) for name, value in run.latest.items())
        return all(set(values) == {points.get(at)} for at, values in self._logged(run).items())

    def _new_metrics(self, run: _Known, view: RunView) -> tuple[list["Metric"], int]:
        """A resumed job repeats the steps since its checkpoint, usually with the values that they had."""
        from mlflow.entities import Metric

        logged, (points, offset), metrics = self._logged(run), view.folder.read_metrics(run.offset), []
        for (name, step), (value, when) in sorted(points.items()):
            if (values := logged.setdefault((key := safe_key(name), step), []))[-1:] != [_as_stored(value)]:
                values.append(_as_stored(value))
                run.latest[key] = value
                metrics.append(Metric(key, value, int(when * 1000), step))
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
            for name, content in view.notes(self._launch_of(view.attempt.provenance)).items():
                if not (folder / name).exists():  # A task's own file of that name comes first.
                    (folder / name).parent.mkdir(exist_ok=True)
                    (folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
            if any(folder.iterdir()):
                self._client.log_artifacts(run.id, temporary)


def _known(run: "Run") -> _Known:
    tags, info = run.data.tags, run.info
    described = "task" in tags and bool(run.data.params)
    return _Known(
        info.run_id, tags[IDENTITY], info.status, described, _marks(tags), INCOMPLETE in tags, dict(run.data.metrics)
    )


def _marks(tags: dict[str, str]) -> dict[str, str]:
    """Those that must be remembered of every run. All tags of a large study would fill the driver's memory."""
    return {ERROR: tags[ERROR]} if ERROR in tags else {}


def _as_stored(value: float) -> str:
    """As text, so that NaN equals itself. SQL stores have no infinity, and no negative zero."""
    return repr(math.copysign(sys.float_info.max, value) if math.isinf(value) else value + 0.0)


def _write_preview(table: Path, preview: Path) -> None:
    """MLflow's UI cannot show Parquet."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with suppress(pa.ArrowInvalid), pq.ParquetFile(table) as file:  # A task's own file may only be called so.
        write_csv(pa.Table.from_batches(islice(file.iter_batches(PREVIEW_ROWS), 1), file.schema_arrow), preview)
