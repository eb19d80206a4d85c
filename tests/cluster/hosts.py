"""Hosts in network namespaces, each with its own address, name, /tmp and home. No route leads out of their bridge."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.project import Running, kill_all, wait_until
from tests.servers import BIN

NAMES = ["head", "one", "two", "three", "laptop"]
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(NAMES, 2)}
RAY = {
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_worker_niceness": "0",
    "PYTHONUNBUFFERED": "1",
}


def ip(line):
    return subprocess.check_output(["ip", *line.split()], text=True)


class Host:
    def __init__(self, network, name):
        self.name, self.address, self.folder = name, ADDRESSES[name], network.folder / name
        self._switch, self._space = network.switch, f"{network.switch}-{name}"
        for part in ("tmp", "home"):
            (self.folder / part).mkdir(parents=True)
        (self.folder / "tmp").chmod(0o1777)
        (self.folder / "home/ray_bootstrap_config.yaml").write_text("{}")  # Or Ray would look for cloud metadata.
        # As Debian writes it: a host's own name leads to loopback.
        names = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}
        (self.folder / "hosts").write_text("".join(f"{address} {each}\n" for each, address in names.items()))
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        ip(f"netns add {self._space}")
        ip(f"-n {self._switch} link add {name} type veth peer name eth0 netns {self._space}")
        ip(f"-n {self._switch} link set {name} master bridge0 up")
        for line in (f"addr add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {self._space} {line}")
        ip(f"-n {self._space} route add default dev eth0")
        mounts = [["--bind", self.folder / file, f"/etc/{file}"] for file in ("hosts", "nsswitch.conf")]
        for path in (path for path in network.shared if path.is_relative_to("/tmp")):
            (inside := self.folder / path.relative_to("/")).mkdir(parents=True, exist_ok=True)
            mounts.append(["--rbind", path, inside])
        mounts.append(["--rbind", self.folder / "tmp", "/tmp"])
        script = [f"hostname {name}", *(shlex.join(["mount", *map(str, each)]) for each in mounts), "exec sleep inf"]
        self._holder = subprocess.Popen(
            ["ip", "netns", "exec", self._space, "unshare", "-um", "sh", "-ec", ";".join(script)]
        )
        wait_until(lambda: psutil.Process(self._holder.pid).name() == "sleep")

    def prefix(self, folder="/tmp"):
        settings = RAY | {"HOME": self.folder / "home", "PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": "/tmp"}
        enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--uts", "--mount", "env", f"--chdir={folder}"]
        return [*enter, *(f"{name}={value}" for name, value in settings.items())]

    def run(self, *command, folder="/tmp"):
        ended = subprocess.run([*self.prefix(folder), *map(str, command)], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    def start(self, *command):
        log = self.folder / f"{secrets.token_hex(3)}.log"
        return Running([*self.prefix(), *map(str, command)], self.folder, os.environ, log)

    def connect(self, is_up):
        ip(f"-n {self._switch} link set {self.name} {'master bridge0' if is_up else 'nomaster'}")

    def processes(self):
        """All that was started on it."""
        found = []
        for pid in {*map(int, ip(f"netns pids {self._space}").split())} - {self._holder.pid}:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def crash(self):
        wait_until(lambda: kill_all(self.processes()) or not self.processes())

    def close(self):
        self.crash()
        self._holder.kill()
        self._holder.wait()
        ip(f"netns delete {self._space}")


class Network:
    def __init__(self, *shared):
        """`shared` are folders that all hosts see, beside the code."""
        self.folder, self.switch = Path(tempfile.mkdtemp(dir="/var/tmp")), f"lm{secrets.token_hex(3)}"
        self.folder.chmod(0o755)
        self.shared, self._hosts = [Path(__file__).parents[2], Path(sys.prefix), *shared], {}
        ip(f"netns add {self.switch}")
        ip(f"-n {self.switch} link add bridge0 up type bridge")

    def __getitem__(self, name):
        if name not in self._hosts:
            self._hosts[name] = Host(self, name)
        return self._hosts[name]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self._hosts.values():
            host.close()
        ip(f"netns delete {self.switch}")
        shutil.rmtree(self.folder)


class HostCluster:
    """Ray on these hosts, with a head that does no work."""

    address, url = f"{ADDRESSES['head']}:6379", "http://head:8265"

    def __init__(self, network, *, dashboard=False):
        self.network, self._dashboard, self.nodes = network, dashboard, {}
        self.start_head()

    def _start(self, name, *options):
        node = self.network[name].start("ray", "start", "--block", "--object-store-memory=100000000", *options)
        node.until(lambda: "will now block" in node.output)
        return node

    def start_head(self):
        dashboard = [f"--include-dashboard={self._dashboard}", "--dashboard-host=0.0.0.0"]
        self._start("head", "--head", "--num-cpus=0", "--disable-usage-stats", *dashboard)

    def start_node(self, name, cpus=1):
        self.network[name].crash()
        self.nodes[name] = self._start(name, "--address=head:6379", f"--num-cpus={cpus}")
