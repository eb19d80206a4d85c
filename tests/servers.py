"""Real Ray clusters and MLflow servers on loopback. Each ends exactly the processes that it started."""

import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.project import Running, kill_all
from tests.scenarios.privacy import HOOK

BIN = Path(sys.executable).parent

# `ray start` refuses to add a node where Ray is kept to loopback, so this does what `ray.cluster_utils` does.
NODE = """
import signal
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0, no_monitor=True)
node = Node(RayParams(node_ip_address="127.0.0.1", object_store_memory=10**8, **ports, **{}), head=False)
print("will now block")
signal.pause()
"""


# Above Ray's workers' ports, and below those that the system hands to any connection while a server is still starting.
_ports = iter(range(random.SystemRandom().randrange(20000, 32000), 32768))


def free_port():
    """Never the same one twice."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


class Cluster:
    """A head without CPUs. Nodes are added to it, with logical GPUs."""

    def __init__(self, *, dashboard, port=None, head_options=(), **head_environment):
        from huggingface_hub.constants import HF_HUB_CACHE

        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))
        self.port, self.dashboard_port = port or free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.dashboard_port}"
        self.client_environment = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        # With this file in its home, Ray's API server does not ask cloud metadata services. Its one usage report
        # goes to a closed port, and the hook blocks whatever else would leave the machine.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        (self.folder / "sitecustomize.py").write_text(HOOK.format(log=str(self.folder / "outside.txt")))
        self._environment = (
            os.environ
            | self.client_environment
            | {
                "HOME": str(self.folder),
                "PYTHONPATH": str(self.folder),
                "PATH": f"{BIN}:{os.environ['PATH']}",
                "HF_HUB_CACHE": HF_HUB_CACHE,
                "HF_HUB_OFFLINE": "1",
                "ORCHESTRATOR_LOGICAL_GPUS": "1",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
                "RAY_health_check_initial_delay_ms": "0",
                "RAY_health_check_period_ms": "1000",
            }
        )
        self.nodes = []
        options = [
            "--head",
            f"--port={self.port}",
            f"--temp-dir={self.folder}",
            "--num-cpus=0",
            "--disable-usage-stats",
            *head_options,
        ]
        options += [
            f"--include-dashboard={dashboard}",
            f"--dashboard-port={self.dashboard_port}",
            f"--ray-client-server-port={free_port()}",
        ]
        options += ["--block", "--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        options += [f"--dashboard-agent-listen-port={free_port()}"]
        try:
            self.head = self._start([BIN / "ray", "start", *options], head_environment)
        except BaseException:
            self.close()
            raise

    def _start(self, command, environment):
        log = self.folder / f"node-{secrets.token_hex(3)}.log"
        node = Running(command, self.folder, self._environment | {"PYTHONUNBUFFERED": "1"} | environment, log)
        self.nodes.append(node)
        node.until(lambda: "will now block" in node.output)
        return node

    def add_node(self, cpus=1, gpus=1, resources=None, prefix=(), **environment):
        settings = {"gcs_address": self.address, "num_cpus": cpus, "num_gpus": gpus, "resources": resources}
        return self._start([*prefix, sys.executable, "-c", NODE.format(settings)], environment)

    def kill_node(self, node):
        kill_all(node.descendants())
        node.process.wait()
        self.nodes.remove(node)

    def ask(self, expression):
        """The printed value of an expression, in a driver of its own."""
        code = f"import ray; ray.init({self.address!r}, logging_level='ERROR'); print({expression})"
        return subprocess.check_output([sys.executable, "-c", code], env=self._environment, text=True).strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for node in reversed(list(self.nodes)):
            self.kill_node(node)
        shutil.rmtree(self.folder, ignore_errors=True)


class MlflowServer:
    def __init__(self, folder):
        self.folder, self.port, self._running = folder, free_port(), None
        self.uri = f"http://127.0.0.1:{self.port}"
        folder.mkdir()

    def start(self):
        command = [
            BIN / "mlflow",
            "server",
            "--port",
            str(self.port),
            "--workers",
            "1",
            "--backend-store-uri",
            "sqlite:///mlflow.db",
        ]
        quiet = {
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        self._running = Running(command, self.folder, os.environ | quiet, self.folder / "server.log")
        self._running.until(lambda: is_listening(self.port))

    def kill(self):
        if self._running:
            processes = self._running.descendants()
            kill_all(processes)
            self._running.process.wait()
            self._running = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
