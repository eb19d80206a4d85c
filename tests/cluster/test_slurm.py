"""`orchestrator slurm` on Debian's Slurm, with two nodes."""

import re

import pytest

from tests.cluster.hosts import ADDRESSES
from tests.cluster.test_hosts import commands_under
from tests.project import wait_until

pytestmark = pytest.mark.cluster
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head({head})
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
StateSaveLocation=/tmp/state
SlurmdSpoolDir=/tmp/spool
SlurmctldPidFile=/tmp/controller.pid
SlurmdPidFile=/tmp/node.pid
NodeName=one NodeAddr={one} CPUs=1 RealMemory=8000
NodeName=two NodeAddr={two} CPUs=1 RealMemory=8000
PartitionName=work Nodes=one,two Default=YES
"""


@pytest.fixture
def login(project, network, monkeypatch):
    folder, head = network.folder, network["head"]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, **ADDRESSES))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # It is not used, but slurmd would look for one.
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    head.run("mungekey", "--keyfile=/tmp/key")
    files = [f"--{name}-file=/tmp/{name}" for name in ("key", "pid", "log", "seed")]
    head.run("munged", "--force", f"--socket={folder}/munge", *files)
    head.start("slurmctld", "-D")
    for name in ("one", "two"):
        network[name].run("mkdir", "/tmp/spool")
        network[name].start("slurmd", "-D")
    wait_until(lambda: head.run("sinfo", "--noheader", "--format=%D %t").strip() == "2 idle")
    return head


def queue(login, project, limit):
    (command, *_) = commands_under("Slurm", project)
    smaller = ["--nodes=2", "--cpus=1", "--gpus=0", "--memory=4G", "--partition=work", f"--time={limit}"]
    (job,) = re.findall(r"Queued as job (\d+)", login.run(*command, *smaller, folder=project.folder))
    return job, project.workspace / f"slurm/{job}.log"


def state_of(login, job):
    return re.search(r"JobState=(\w+).*Restarts=(\d+)", login.run("scontrol", "-o", "show", "job", job)).groups()


def test_a_training_on_two_nodes_outlasts_the_time_limit(project, network, login, trial, expected):
    slow = project.write("slow", "")
    job, log = queue(login, project, "3m")
    wait_until(lambda: state_of(login, job)[1] == "1" or state_of(login, job)[0] == "FAILED")
    trial.before_a_fault()
    (saved,) = re.findall(r"interrupted train: with a checkpoint at step (\d+)", log.read_text())
    slow.unlink()
    wait_until(lambda: state_of(login, job)[0] in ("COMPLETED", "FAILED"))
    assert state_of(login, job)[0] == "COMPLETED", log.read_text()
    assert f"train: from a checkpoint at step {saved}\n" in log.read_text()
    trial.verify(expected, login)
    assert trial.hosts("train") == {"one", "two"} and not list(network.folder.glob("*/tmp/ray-*"))


def test_scancel_ends_it_for_good_and_the_same_command_goes_on(project, network, login, trial, expected):
    slow = project.write("slow", "")
    job, _ = queue(login, project, "1h")
    wait_until(lambda: trial.checkpoint() > 10)
    trial.before_a_fault()
    login.run("scancel", job)
    wait_until(lambda: state_of(login, job)[0] not in ("RUNNING", "COMPLETING"))
    assert state_of(login, job) == ("CANCELLED", "0") and "running" not in project.states()
    slow.unlink()
    job, log = queue(login, project, "1h")
    wait_until(lambda: state_of(login, job)[0] in ("COMPLETED", "FAILED"))
    assert "train: from a checkpoint" in log.read_text()
    trial.verify(expected, login)
