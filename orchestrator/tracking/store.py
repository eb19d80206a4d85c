"""Which MLflow store a launch writes to, and the workspace's notes of what is already there."""

import logging
import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from orchestrator.storage import read_json, staged_file, write_json
from orchestrator.task.keys import digest
from orchestrator.workspace.records import Record
from orchestrator.workspace.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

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


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _sqlite(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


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

    def client(self) -> "MlflowClient":
        os.environ.update(PRIVATE)
        for name, value in IMPATIENT.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.workspace.mlflow.mkdir(exist_ok=True)
        if not self.is_own:
            return MlflowClient(self.uri)
        with self.workspace.exclusively("mlflow"):
            if self.is_missing():
                shutil.rmtree(self._receipts, ignore_errors=True)
                # Its tables are made in many steps, and a store that a crash left half made would never open.
                with staged_file(self.database) as staging:
                    MlflowClient(_sqlite(staging))
            client = MlflowClient(self.uri)
            self._follow_move()
        return client

    def _follow_move(self) -> None:
        """MLflow stores where artifacts are as absolute paths, which a moved or copied workspace has to correct."""
        note, here = self.workspace.mlflow / "location.json", self.artifacts.as_uri()
        if (before := read_json(note)) == here:
            return
        if before:
            with closing(sqlite3.connect(self.database, timeout=30)) as database, database:
                database.execute(
                    "UPDATE experiments SET artifact_location = replace(artifact_location, ?, ?)", (before, here)
                )
                database.execute("UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?)", (before, here))
        write_json(note, here)
