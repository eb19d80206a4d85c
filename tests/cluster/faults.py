"""Runs a plan on four hosts while faults of every kind strike at random."""

import random
import subprocess
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil

from tests.cluster.hosts import HostCluster, Network
from tests.cluster.trial import Trial
from tests.project import Project, kill_all

KINDS = ["actor", "worker", "node", "driver", "partition", "frozen", "full disk"]
NODES = ["one", "two", "three"]
TITLES = {
    "actor": "ray::ShardActor",
    "worker": ("ray::_run_plain", "ray::RayTrainWorker", "ray::TrainController", "ray::fit"),
    "frozen": "ray::",
}


def _processes(network, title):
    found = []
    for process in (process for name in ("head", *NODES) for process in network[name].processes()):
        with suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(title)
    return sorted(found, key=lambda process: process.pid)


@contextmanager
def _small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300m", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def _strike(kind, targets, generator, cluster, project):
    """Partitions and freezes are now and then long enough for Ray to give a node up."""
    name, seconds = generator.choice(NODES), 18 if generator.random() < 0.1 else generator.uniform(0.2, 2)
    host = cluster.network[name]
    if kind == "node":
        cluster.start_node(name)
    elif kind == "partition":
        host.connect(False)
        time.sleep(seconds)
        host.connect(True)
    elif kind == "frozen":
        frozen = generator.choice([host.processes(), generator.sample(targets, 1)])
        for action in (psutil.Process.suspend, psutil.Process.resume):
            for process in frozen:
                with suppress(psutil.NoSuchProcess):
                    action(process)
            time.sleep(seconds * (action is psutil.Process.suspend))
    elif kind == "full disk":
        with suppress(OSError):
            (project.workspace / "ballast").write_bytes(bytes(300 << 20))
        time.sleep(min(seconds, 2))
        (project.workspace / "ballast").unlink()
    else:
        kill_all([generator.choice(targets)])


def run_with_faults(folder, faults, seed, minutes=float("inf")):
    """Returns how many faults of each kind struck. The plan has more work than the faults leave time for."""
    generator, struck, due = random.Random(seed), Counter(), []
    project = Project(folder)
    trial = Trial(project, range(2, 14 + int(5 * faults**0.5)), epochs=2 + faults // 10)
    expected = trial.undisturbed(folder / "undisturbed")
    with _small_disk(project.workspace), Network(folder) as network, project:
        cluster, project.prefix = HostCluster(network), network["head"].prefix(folder)
        for name in NODES:
            cluster.start_node(name)
        command = ["run", "plan.yaml", "--address", cluster.address]
        slow, running = project.write("slow", ""), project.start(*command)

        def wait(condition):
            """Meanwhile do as an administrator would: restart the nodes that Ray has given up."""
            deadline = time.monotonic() + 600
            while not condition() and running.process.poll() is None:
                assert time.monotonic() < deadline, running.output
                for name in [name for name, node in cluster.nodes.items() if node.process.poll() is not None]:
                    cluster.start_node(name)
                time.sleep(0.05)

        end = time.monotonic() + 60 * minutes
        while struck.total() < faults and time.monotonic() < end:
            before = len(project.journal()), trial.checkpoint()
            wait(lambda before=before: (len(project.journal()), trial.checkpoint()) != before)
            assert running.process.poll() != 0, f"the plan ended after only {struck.total()} faults"
            if running.process.poll() is not None:  # A job has failed, and a user would run again.
                running = project.start(*command)
                continue
            time.sleep(generator.uniform(0, 0.5))
            targets = {kind: _processes(network, title) for kind, title in TITLES.items()}
            due = [kind for kind in due if targets.get(kind, True)] or generator.sample(KINDS, len(KINDS))
            if not targets.get(kind := due.pop(), True):
                continue
            trial.before_a_fault()
            struck[kind] += 1
            print(f"{time.strftime('%X')} fault {struck.total()}: {kind}; saved step {before[1]}", flush=True)
            if kind == "driver":
                running.kill()
                running = project.start(*command)
            else:
                _strike(kind, targets.get(kind), generator, cluster, project)
        slow.unlink()
        wait(lambda: False)
        for name in NODES:
            cluster.start_node(name)
        project.cli(*command)
        trial.verify(expected, network["head"])
    return struck
