"""Serves MLflow's UI on a store, and links to its table of runs."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.errors import InputError, JobError
from orchestrator.tracking.store import PRIVATE, Store, without_password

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
        raise JobError(f"cannot read MLflow at {store.shown}: {without_password(str(error))[:300]}") from None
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
