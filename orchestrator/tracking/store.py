"""The MLflow store that a launch writes to, the workspace's receipts of what is there, and MLflow's UI on it."""

import logging
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from orchestrator.errors import InputError, JobError, without_password
from orchestrator.storage import read_json, refresh, staged_file, write_json
from orchestrator.task.keys import digest
from orchestrator.tracking.transaction import one_transaction
from orchestrator.workspace.jobs import Name, Record
from orchestrator.workspace.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from sqlalchemy import Connection, Engine


PRIVATE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# With MLflow's own settings, one call to a server that is down takes four minutes.
IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class Receipt(Record):
    """A job's run in one experiment, as it was last written."""

    run: str
    identity: str
    status: str
    workspace: Name | None = None
    """Where that was, since a training's run says where its weights are."""


def trouble_with_store(error: Exception) -> str:
    extra = {"psycopg2": "postgres", "psycopg": "postgres", "boto3": "s3", "botocore": "s3"}.get(
        getattr(error, "name", "")
    )
    fix = f"; install this product with its extra [{extra}]" if extra else ""
    return (without_password(" ".join(str(error).split()))[:300] or type(error).__name__) + fix


def _sqlite(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


_connected: set["Engine"] = set()


def _note_connection(connection: "Connection") -> None:
    _connected.add(connection.engine)


class Store:
    """A tracking URI, or by default SQLite in the workspace."""

    def __init__(self, workspace: Workspace, uri: str | None) -> None:
        self.workspace = workspace
        self.database = workspace.mlflow / "mlflow.db"
        self.is_own = not uri
        self.uri = uri or _sqlite(self.database)
        self.is_server = self.uri.startswith(("http:", "https:", "databricks"))
        self.shown = str(self.database) if self.is_own else without_password(self.uri)
        self._receipts = workspace.mlflow / "published" / ("own" if self.is_own else digest(self.shown))

    @property
    def artifacts(self) -> Path:
        return self.workspace.mlflow / "artifacts"

    def receipts(self, experiment: str) -> Path:
        return self._receipts / digest(experiment)

    def is_missing(self) -> bool:
        return self.is_own and not self.database.exists()

    @contextmanager
    def turn(self, name: str = "mlflow") -> Iterator[None]:
        """Keep other launches from a short piece of work. In the workspace's own store, from any work at all.

        SQLite over a network is safe only while one machine at a time has the file open. So launches take turns by the
        workspace's lock, and no connection outlasts a turn.
        """
        with self.workspace.exclusively("mlflow" if self.is_own else name):
            try:
                yield
            finally:
                self._disconnect()

    def _disconnect(self) -> None:
        while self.is_own and _connected:
            _connected.pop().dispose()

    @contextmanager
    def batch(self, saved: Callable[[], None]) -> Iterator[None]:
        """Within a turn. `saved` is called once the store has what the block wrote, even if that ended in an error."""
        self._disconnect()
        with ExitStack() as stack:
            if self.is_own:
                stack.enter_context(one_transaction(self.database, saved))
            else:
                stack.callback(saved)
            yield

    def set_aside_if_damaged(self) -> None:
        """The workspace holds all that its own store did, so a new one is written in its place."""
        if not self.is_own or self.is_missing():
            return
        with self.turn():
            try:
                with closing(sqlite3.connect(self.database, timeout=30)) as database:
                    (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
                    if verdict == "ok" and database.execute("PRAGMA schema_version").fetchone()[0]:
                        return
            except sqlite3.Error as error:
                if error.sqlite_errorcode & 0xFF not in (
                    sqlite3.SQLITE_CORRUPT,
                    sqlite3.SQLITE_NOTADB,
                    sqlite3.SQLITE_ERROR,
                ):
                    return  # The publisher will report it.
            self.database.replace(aside := self.database.with_suffix(".damaged"))
            self.database.with_name(f"{self.database.name}-journal").unlink(missing_ok=True)
        print(
            f"{self.database} was damaged, and is now {aside.name}. This plan's runs are written anew, "
            "and another's by its next `run` or `sync`.",
            flush=True,
        )

    def client(self) -> "MlflowClient":
        """Calls to it belong in a `turn`."""
        os.environ.update(PRIVATE)
        for name, value in IMPATIENT.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.workspace.mlflow.mkdir(exist_ok=True)
        if not self.is_own:
            return MlflowClient(self.uri)
        from sqlalchemy import Engine, event

        if not event.contains(Engine, "engine_connect", _note_connection):
            event.listen(Engine, "engine_connect", _note_connection)
        with self.turn():
            refresh(self.workspace.mlflow)
            if self.is_missing():
                shutil.rmtree(self._receipts, ignore_errors=True)
                # Its tables are made in many steps, and a store that a crash left half made would never open.
                with staged_file(self.database) as staging:
                    MlflowClient(_sqlite(staging))
            client = MlflowClient(self.uri)
            self._follow_move()
        return client

    def problem(self) -> str | None:
        """Why it cannot be read, if it cannot."""
        try:
            client = self.client()
            with self.turn():
                client.search_experiments(max_results=1)
        except Exception as error:
            return trouble_with_store(error)
        return None

    def _follow_move(self) -> None:
        """MLflow stores where artifacts are as absolute paths, which a moved or copied workspace has to correct."""
        note, here = self.workspace.mlflow / "location.json", self.artifacts.as_uri()
        if (before := read_json(note, str)) == here:
            return
        if before:
            with closing(sqlite3.connect(self.database, timeout=30)) as database, database:
                database.execute(
                    "UPDATE experiments SET artifact_location = replace(artifact_location, ?, ?)", (before, here)
                )
                database.execute("UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?)", (before, here))
        write_json(note, here)


HOST = "127.0.0.1"
USUAL_PORT = 5000
START_SECONDS = 180


def runs_link(address: str, experiment: str) -> str:
    """Without `workflowType`, an experiment opens on a page that lists no runs."""
    return f"{address.rstrip('/')}/#/experiments/{experiment}/runs?workflowType=machine_learning"


def experiments(store: Store) -> dict[str, str]:
    """The ids of the experiments that this workspace's plans have, by name, the latest launch first."""
    try:
        store.set_aside_if_damaged()
        client = store.client()
        names = dict.fromkeys(launch.name for launch in store.workspace.launches().values())
        with store.turn():
            found = {name: client.get_experiment_by_name(name) for name in names}
    except Exception as error:
        raise JobError(f"cannot read MLflow at {store.shown}: {trouble_with_store(error)}") from None
    return {name: each.experiment_id for name, each in found.items() if each and each.lifecycle_stage == "active"}


def _free_port(port: int | None) -> int:
    for candidate in [USUAL_PORT, 0] if port is None else [port]:
        with suppress(OSError), socket.create_server((HOST, candidate)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"port {port} is in use; choose another with --port.")


@contextmanager
def serving(store: Store, port: int | None) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Run a server on loopback during the block, and yield its address and process."""
    port = _free_port(port)
    log = store.workspace.mlflow / "ui.log"
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--default-artifact-root", store.artifacts.as_uri(), "--no-serve-artifacts"]
    environment = (
        os.environ | PRIVATE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": store.uri}
    )
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, env=environment, cwd=log.parent, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _is_up(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise JobError(f"MLflow's server did not start; see {log}.")
            time.sleep(0.2)
        yield f"http://{HOST}:{port}", server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _is_up(port: int) -> bool:
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False
