"""What travels with a submitted launch: the product's code, the plan, its own tasks and its small input files."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.plan.study import Study
from orchestrator.task.files import copy_input, is_small, size_of
from orchestrator.task.keys import files_of
from orchestrator.task.origin import Origin
from orchestrator.task.sources import PACKAGES, ROOT
from orchestrator.version import VERSION

MOST_BYTES = 400 << 20
"""Below Ray's limit on an upload."""
WORKER_SECRETS = ("HF_TOKEN",)
DRIVER_SECRETS = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
)
PAD = "ORCHESTRATOR_SUBMITTED"
"""Set for a submitted launch. Its value unlocks the bundle's secrets."""
_RECORD = "submitted.json"


def copy_code(folder: Path) -> list[Path]:
    ignore = shutil.ignore_patterns("__pycache__")
    return [Path(shutil.copytree(ROOT / name, folder / name, ignore=ignore)) for name in PACKAGES]


def present(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def _xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=True))


def write_bundle(folder: Path, study: Study, tracking_uri: str | None) -> dict[str, str]:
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

    inputs = {file.path for job in study.jobs.values() for file in files_of(job.task)}
    paths = [study.plan.path, *(source.path for source in study.plan.registry.sources)]
    paths += sorted(path for path in inputs if path.exists() and is_small(path))
    if sum(map(size_of, paths)) > MOST_BYTES:
        raise InputError(
            f"the plan's small files add up to over {MOST_BYTES >> 20} MiB; "
            "put some on the cluster, at absolute paths that this machine lacks."
        )
    copies = {str(path): f"carried/{number}/{path.name}" for number, path in enumerate(paths)}
    for path, copy in copies.items():
        copy_input(Path(path), folder / copy)

    # Ray logs a job's environment and keeps its upload on the head. Each gets one half of a one-time pad, so
    # that neither gives a secret away.
    given = present([*WORKER_SECRETS, *DRIVER_SECRETS]) | (
        {"MLFLOW_TRACKING_URI": tracking_uri} if tracking_uri else {}
    )
    pad = secrets.token_bytes(len(plain := json.dumps(given).encode()))
    here = Origin()
    record = {"folder": str(here.folder), "home": str(here.home), "copies": copies, "secrets": _xor(plain, pad).hex()}
    (folder / _RECORD).write_text(json.dumps(record), encoding="utf-8")
    return {PAD: pad.hex()}


def open_bundle() -> Origin:
    """In a submitted launch: put the secrets into this process's environment, and say where the plan came from."""
    record = json.loads((ROOT / _RECORD).read_bytes())
    os.environ.update(json.loads(_xor(bytes.fromhex(record["secrets"]), bytes.fromhex(os.environ.pop(PAD)))))
    return Origin(
        Path(record["folder"]),
        Path(record["home"]),
        {Path(path): ROOT / copy for path, copy in record["copies"].items()},
    )
