"""Starts a private Ray instance, or joins a cluster. Ray is imported only after its environment is set."""

import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from orchestrator.cluster import internals, slurm
from orchestrator.errors import InputError, JobError
from orchestrator.launch.capacity import Executor
from orchestrator.task.files import origin
from orchestrator.task.registry import PACKAGES, ROOT
from orchestrator.worker.work import Environment

CONNECT_SECONDS = 5
_PORTS = {"http": 80, "https": 443}


def require_listening(address: str) -> None:
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or _PORTS.get(parts.scheme)
        if not parts.hostname or not port:
            raise ValueError
        with socket.create_connection((parts.hostname, port), CONNECT_SECONDS) as connection:
            is_web = not parts.scheme and _answers_http(connection)
    except ValueError:
        raise InputError(f"'{address}' is not a cluster's address; give HOST:PORT as `ray start` printed it.") from None
    except OSError as error:
        raise InputError(
            f"no Ray cluster answers at {address} ({error.strerror or 'timed out'}); "
            "check the address and that its head is up."
        ) from None
    if is_web:
        raise InputError(
            f"{address} is a web server, such as Ray's dashboard; "
            f"`run` takes the head's own port (usually 6379), and `submit` takes http://{address}."
        )


def _answers_http(connection: socket.socket) -> bool:
    with suppress(OSError):
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return connection.recv(5) == b"HTTP/"
    return False


def refusal(address: str, error: Exception) -> InputError:
    text = " ".join(str(error).split())
    if any(
        sign in f"{type(error).__name__} {text}".lower()
        for sign in ("authenticat", "unauthorized", "forbidden", "token")
    ):
        return InputError(
            f"the Ray cluster at {address} does not accept this token; "
            "set RAY_AUTH_TOKEN and RAY_AUTH_MODE as they are on its head."
        )
    return InputError(f"cannot use the Ray cluster at {address}: {text[:300]}")


def copy_code(folder: Path) -> list[Path]:
    ignore = shutil.ignore_patterns("__pycache__")
    return [Path(shutil.copytree(ROOT / name, folder / name, ignore=ignore)) for name in PACKAGES]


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


def _allocation() -> tuple[int, int | None, int | None]:
    """The CPUs, GPUs and bytes that this process was given. Ray itself heeds cgroups and CUDA_VISIBLE_DEVICES."""
    limits = [internals.detected_cpus()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    limits += [int(os.environ[name]) for name in ("SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK") if name in os.environ]
    cpus, gpus = min(limits), 0 if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ else None
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * cpus
    return cpus, gpus, max((megabytes << 20) - OBJECT_STORE_BYTES, 1 << 20) if megabytes else None


def _start(folder: Path, address: str | None) -> None:
    import ray

    cpus, gpus, memory = _allocation()
    # Workers have to find the product where the driver did.
    installed = any(Path(entry) == ROOT and Path(entry).name == "site-packages" for entry in sys.path)
    try:
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            **internals.init_options(folder, memory, [] if installed else [str(ROOT)], address),
            **QUIET,
        )
    except Exception as error:  # Ray raises a bare Exception when its processes do not come up in time.
        raise JobError(
            f"Ray did not start ({' '.join(str(error).split())[:300]}); "
            "check the RAY_ variables and that the machine is not overloaded, and run again."
        ) from None


@contextmanager
def embedded(others: Sequence[str] = ()) -> Iterator[None]:
    """A private Ray, with a token of its own and without the process that reports usage.

    It is on loopback, unless `others` names nodes of a Slurm allocation.
    """
    prepare_environment()
    os.environ.update(
        WORKER_ENVIRONMENT | ({} if others else internals.LOOPBACK_ONLY),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_DISABLE_DOCKER_CPU_WARNING="1",
    )
    import ray

    internals.silence_cluster_errors()
    # Ray's sockets live here, and a socket's path has at most 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp" if others or len(tempfile.gettempdir()) >= 24 else None))
    before = set(psutil.Process().children(recursive=True))
    try:
        internals.leave_out_services()
        # Workers get the driver's folder first on their path, so it must not be one of the user's.
        with chdir(folder):
            _start(folder, slurm.address_towards(others[0]) if others else None)
        with slurm.joining(others, *_allocation(), folder) if others else nullcontext():
            yield
    finally:
        # Left to itself, Ray takes seconds to stop and its agents linger for a minute. Nothing in them is worth saving.
        ours = set(psutil.Process().children(recursive=True)) - before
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

    internals.silence_cluster_errors()
    if origin().copies:
        internals.keep_bundle_on_head()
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


@contextmanager
def connect(address: str | None, environment: Environment) -> Iterator[Executor]:
    """An executor on the cluster at this address, or else on a private Ray instance."""
    others = slurm.other_nodes() if address == slurm.ADDRESS else []
    address = None if address in ("local", slurm.ADDRESS) else address
    with joined(address) if address else embedded(others):
        from orchestrator.cluster.executor import RayExecutor

        yield RayExecutor(environment, is_remote=bool(address or others))
