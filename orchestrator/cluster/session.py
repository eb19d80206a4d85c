"""Starts a private Ray instance, or joins a cluster. Ray is imported only after its environment is set."""

import json
import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from orchestrator.bundle import copy_code
from orchestrator.cluster.address import refusal, require_listening
from orchestrator.errors import InputError, JobError
from orchestrator.scheduler.work import Executor, Site
from orchestrator.task.origin import origin
from orchestrator.task.sources import ROOT

OBJECT_STORE_BYTES = 256 << 20
"""Results go through the workspace, so Ray's store holds only parameters."""

WORKER_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "PYTHONUNBUFFERED": "1",
}
QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


def prepare_environment() -> None:
    """Must run before `import ray`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"


def _silence_cluster_errors() -> None:
    """Ray prints a paragraph for every worker that dies, whatever `log_to_driver` says.

    The scheduler gives one line.
    """
    from ray._private import worker

    worker.print_to_stdstream = lambda *_, **__: None


def _allocation() -> dict[str, Any]:
    """The share of this machine that the process was given. Ray itself heeds cgroups and CUDA_VISIBLE_DEVICES."""
    from ray._private.utils import get_num_cpus

    limits = [int(get_num_cpus())]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    limits += [int(os.environ[name]) for name in ("SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK") if name in os.environ]
    share: dict[str, Any] = {"num_cpus": min(limits)}
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * min(
        limits
    )
    if megabytes:
        share["_memory"] = max((megabytes << 20) - OBJECT_STORE_BYTES, 1 << 20)
    if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ:
        share["num_gpus"] = 0
    return share


def _start(folder: Path) -> None:
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            _temp_dir=str(folder),
            job_config=_job_config(),
            **_allocation(),
            **QUIET,
        )
    except Exception as error:  # Ray raises a bare Exception when its processes do not come up in time.
        raise JobError(
            f"Ray did not start ({' '.join(str(error).split())[:300]}); "
            "check the RAY_ variables and that the machine is not overloaded, and run again."
        ) from None


@contextmanager
def embedded() -> Iterator[None]:
    """Ray on this machine alone: on loopback, behind a token of its own, and without the process that reports usage."""
    prepare_environment()
    os.environ.update(
        WORKER_ENVIRONMENT,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, this is what keeps every port on loopback.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_DISABLE_DOCKER_CPU_WARNING="1",
    )
    import ray
    from ray._private.node import Node

    _silence_cluster_errors()
    # Ray's sockets live here, and a socket's path has at most 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir=None if len(tempfile.gettempdir()) < 24 else "/tmp"))
    others = set(psutil.Process().children(recursive=True))
    try:
        # The API server asks cloud metadata services who we are even with usage stats off, and no setting stops it.
        Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
        # Workers get the driver's folder first on their path, so it must not be one of the user's.
        with chdir(folder):
            _start(folder)
        yield
    finally:
        # Left to itself, Ray takes seconds to stop and its agents linger for a minute. Nothing in them is worth saving.
        ours = set(psutil.Process().children(recursive=True)) - others
        ray.shutdown()
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(ours, timeout=2)
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def joined(address: str) -> Iterator[None]:
    """A running cluster, whose workers get the product's code as it is at this moment."""
    if "://" in address:
        raise InputError(
            "`run` joins a cluster from one of its nodes, by HOST:PORT; "
            f"for {address}, use `submit` with the dashboard's address."
        )
    require_listening(address)
    prepare_environment()
    import ray

    _silence_cluster_errors()
    if origin().copies:
        _keep_bundle_on_head()
    with tempfile.TemporaryDirectory() as folder:
        code = [str(package) for package in copy_code(Path(folder))]
        try:
            with chdir(folder):
                ray.init(address, runtime_env={"py_modules": code, "env_vars": WORKER_ENVIRONMENT}, **QUIET)
        except Exception as error:
            raise refusal(address, error) from None
    try:
        yield
    finally:
        ray.shutdown()


def _keep_bundle_on_head() -> None:
    """Ray would hand a submitted launch's files and environment to every worker, and they need neither.

    Where nodes share a disk, each would also unpack them anew over the folder that the driver is running from.
    """
    name = "RAY_JOB_CONFIG_JSON_ENV_VAR"
    os.environ[name] = json.dumps(json.loads(os.environ[name]) | {"runtime_env": {}})


def _job_config() -> Any:
    """Lets workers find the product where the driver did, unless they find it there anyway."""
    from ray.job_config import JobConfig

    installed = any(Path(entry) == ROOT and Path(entry).name == "site-packages" for entry in sys.path)
    return JobConfig(_py_driver_sys_path=[] if installed else [str(ROOT)])


@contextmanager
def connect(address: str | None, site: Site) -> Iterator[Executor]:
    """An executor on the cluster at this address, or else on a private Ray instance."""
    address = None if address == "local" else address
    with joined(address) if address else embedded():
        from orchestrator.cluster.executor import RayExecutor

        yield RayExecutor(site, is_remote=bool(address))
