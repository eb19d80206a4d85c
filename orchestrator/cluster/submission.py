"""A launch as a Ray Job on the cluster's head, and the bundle of code, plan and small files that travels with it."""

import atexit
import json
import logging
import os
import re
import secrets
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

from cryptography.fernet import Fernet

from orchestrator.cluster.session import copy_code, prepare_environment, refusal, require_listening
from orchestrator.errors import InputError
from orchestrator.launch.driver import LONGEST_STOP_SECONDS, REQUEUE
from orchestrator.plan.study import Study
from orchestrator.task.files import Origin, copy_input, is_small, size_of
from orchestrator.task.inputs import files_of
from orchestrator.task.registry import ROOT
from orchestrator.version import VERSION
from orchestrator.worker.work import BUNDLE_KEY, WORKER_SECRETS, present
from orchestrator.workspace.provenance import launcher

MOST_BYTES = 95 << 20
"""With the code, within the 100 MiB that the Jobs API takes."""
_STORE_SETTINGS = ("MLFLOW_TRACKING_", "MLFLOW_S3_", "MLFLOW_BOTO_", "MLFLOW_HTTP_", "AWS_")
_STORE_FILES = ("MLFLOW_TRACKING_SERVER_CERT_PATH", "MLFLOW_TRACKING_CLIENT_CERT_PATH", "AWS_CA_BUNDLE")
_RECORD = "submitted.json"


def store_settings(tracking_uri: str | None) -> dict[str, str]:
    """How to reach the tracking store and its artifacts. Without a store of the user's, none has to leave here."""
    names = [name for name in os.environ if name.startswith(_STORE_SETTINGS)]
    return present(names) | {"MLFLOW_TRACKING_URI": tracking_uri} if tracking_uri else {}


def write_bundle(folder: Path, study: Study | None, tracking_uri: str | None) -> dict[str, str]:
    """Fill a folder for Ray to upload. Returns the environment that the launch needs beside it."""
    copy_code(folder)
    # With its entry points at hand, the product need not be installed on the cluster; only its dependencies.
    (information := folder / f"lm_memory_orchestrator-{VERSION}.dist-info").mkdir()
    for name in ("METADATA", "entry_points.txt"):
        text = (
            distribution("lm-memory-orchestrator").read_text(name)
            or f"Name: lm-memory-orchestrator\nVersion: {VERSION}\n"
        )
        (information / name).write_text(text, encoding="utf-8")

    inputs = {file.path for job in (study.jobs.values() if study else ()) for file in files_of(job.task)}
    paths = [study.plan.path, *(source.path for source in study.plan.registry.sources)] if study else []
    paths += sorted(path for path in inputs if path.exists() and is_small(path))
    if sum(map(size_of, paths)) > MOST_BYTES:
        raise InputError(
            f"the plan's small files add up to over {MOST_BYTES >> 20} MiB; "
            "put some on the cluster, at absolute paths that this machine lacks."
        )
    copies = {str(path): f"carried/{number}/{path.name}" for number, path in enumerate(paths)}
    for path, copy in copies.items():
        copy_input(Path(path), folder / copy)

    # Ray logs a job's environment and keeps its upload on the head. One gets the key and the other the
    # encrypted secrets, so that neither gives them away.
    given = present(WORKER_SECRETS) | store_settings(tracking_uri)
    files = {name: Path(given.pop(name)).read_text(encoding="utf-8") for name in _STORE_FILES if name in given}
    sealed = Fernet(key := Fernet.generate_key()).encrypt(json.dumps([given, files]).encode()).decode()
    here = Origin()
    record = {
        "folder": str(here.folder),
        "home": str(here.home),
        "copies": copies,
        "secrets": sealed,
        "launcher": study and launcher(study.plan),
    }
    (folder / _RECORD).write_text(json.dumps(record), encoding="utf-8")
    return {BUNDLE_KEY: key.decode()}


def open_bundle() -> Origin:
    """In a submitted launch: put the secrets into this process's environment, and say where the plan came from."""
    record = json.loads((ROOT / _RECORD).read_bytes())
    given, files = json.loads(Fernet(os.environ.pop(BUNDLE_KEY)).decrypt(record["secrets"]))
    for name, text in files.items():
        descriptor, given[name] = tempfile.mkstemp(".pem")  # Only its owner can read it.
        atexit.register(os.unlink, given[name])
        with os.fdopen(descriptor, "w") as file:
            file.write(text)
    os.environ.update(given)
    return Origin(
        Path(record["folder"]),
        Path(record["home"]),
        {Path(path): ROOT / copy for path, copy in record["copies"].items()},
        launcher=record["launcher"],
    )


POLL_SECONDS = 1.0


class HeadLost(InputError):
    """The head does not answer, or has lost the launch."""


class Submissions:
    def __init__(self, address: str) -> None:
        require_listening(address)
        prepare_environment()
        # Ray lets these variables overrule the address that it is given.
        os.environ.pop("RAY_API_SERVER_ADDRESS", None)
        os.environ["RAY_ADDRESS"] = self._address = address
        from ray.job_submission import JobSubmissionClient

        logging.disable(logging.WARNING)
        with self._talking():
            self._client = JobSubmissionClient(address)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if "status code 404" in str(error):
                raise HeadLost(
                    f"the Ray cluster at {self._address} has no such launch; give the id that `submit` printed."
                ) from None
            if isinstance(error, OSError) or "status code 5" in str(error):
                raise HeadLost(str(refusal(self._address, error))) from None
            raise refusal(self._address, error) from None

    def submit(self, name: str, arguments: list[str], bundle: Path, environment: dict[str, str]) -> str:
        """Start `orchestrator` with these arguments, and return the launch's id."""
        # Ray's own wait between SIGTERM and SIGKILL is three seconds, too short for a checkpoint.
        environment = environment | {
            "RAY_JOB_STOP_WAIT_TIME_S": str(int(LONGEST_STOP_SECONDS) + 15),
        }
        with self._talking():
            return self._client.submit_job(
                entrypoint=shlex.join(["exec", "python", "-m", "orchestrator.cluster.supervisor", *arguments]),
                submission_id=f"{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-')[:40] or 'plan'}-{secrets.token_hex(3)}",
                runtime_env={"working_dir": str(bundle), "env_vars": environment},
            )

    def has(self, launch: str) -> bool:
        """Whether it is running, or ended by itself."""
        with self._talking():
            found = [each for each in self._client.list_jobs() if each.submission_id == launch]
        return any(each.status.value != "FAILED" or each.driver_exit_code is not None for each in found)

    def exit_code(self, launch: str) -> int | None:
        """None while it runs."""
        with self._talking():
            details = self._client.get_job_info(launch)
        if not details.status.is_terminal():
            return None
        if details.status.value == "FAILED" and details.driver_exit_code is None:
            raise HeadLost(f"the cluster lost this launch ({(details.message or '')[:200]}); submit it again.")
        return {"SUCCEEDED": 0, "STOPPED": REQUEUE}.get(details.status.value, max(details.driver_exit_code or 1, 1))

    def lines(self, launch: str) -> Iterator[str]:
        """What the launch prints, from its beginning until it ends."""
        seen = 0
        while True:
            ended = self.exit_code(launch) is not None
            with self._talking():
                text = self._client.get_job_logs(launch)
            whole = text if ended else text[: text.rfind("\n") + 1]
            yield from (line for line in whole[seen:].splitlines() if not _is_rays(line))
            seen = max(seen, len(whole))
            if ended:
                return
            time.sleep(POLL_SECONDS)

    def stop(self, launch: str) -> None:
        with self._talking():
            self._client.stop_job(launch)


def _is_rays(line: str) -> bool:
    return "Runtime env is setting up" in line or line.startswith("Running entrypoint for job")
