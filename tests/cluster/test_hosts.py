"""Launches across hosts: by the commands of the docs, and with a dying driver, head, network and tracking server."""

import re
import shlex
from pathlib import Path

import pytest

from tests.cluster.faults import run_with_faults
from tests.cluster.hosts import HostCluster
from tests.project import kill_all, wait_until

pytestmark = pytest.mark.cluster
DOCS = (Path(__file__).parents[2] / "docs/clusters.md").read_text()


def commands_under(heading, project):
    block = re.search(rf"## {heading}\n.*?```sh\n(.*?)```", DOCS, re.DOTALL)[1]
    return [shlex.split(line.replace("/shared/study", str(project.workspace)), True) for line in block.splitlines()]


def test_the_cluster_of_the_docs_works_on_three_hosts_for_a_fourth(project, network, trial, expected):
    _, head, node, doctor, run = commands_under("By hand", project)
    submit, follow, _ = commands_under("Submitting", project)
    network["head"].run(*head, "--num-cpus=1")
    for name in ("one", "two"):
        network[name].run(*node, "--num-cpus=1")
    for findings in (network["one"].run(*doctor), network["laptop"].run(*[*doctor[:3], HostCluster.url, *doctor[4:]])):
        assert len(re.findall(r"^(head|one|two) +workspace +ok", findings, re.MULTILINE)) == 3

    slow = project.write("slow", "")
    (launch,) = re.findall(r"Submitted as (\S+)\.", network["laptop"].run(*submit, folder=project.folder))
    wait_until(lambda: trial.checkpoint() > 10)
    trial.before_a_fault()
    kill_all([each for each in network["head"].processes() if each.cmdline()[1:4] == ["-m", "orchestrator", "run"]])
    slow.unlink()
    output = network["laptop"].run(*follow[:2], launch, *follow[3:])
    assert "The driver died of SIGKILL" in output and "train: from a checkpoint" in output
    trial.verify(expected, network["two"])
    assert len(trial.hosts("train")) == 2 and trial.hosts("recall") == {"head", "one", "two"}
    assert "Nothing to do" in network["one"].run(*run, folder=project.folder)


def test_a_launch_that_is_followed_outlives_the_head(project, network, trial, expected):
    cluster, slow = HostCluster(network, dashboard=True), project.write("slow", "")
    for name in ("one", "two"):
        cluster.start_node(name)
    project.prefix = network["laptop"].prefix(project.folder)
    running = project.start(
        "submit", "plan.yaml", "--address", cluster.url, "--workspace", project.workspace, "--follow"
    )
    running.until(lambda: trial.checkpoint() > 10)
    trial.before_a_fault()
    network["head"].crash()
    slow.unlink()
    cluster.start_head()  # It has no nodes at first.
    for name in ("one", "two"):
        cluster.start_node(name)
    assert "Submitted again" in running.finish()
    trial.verify(expected, network["laptop"])


def test_the_late_writes_of_a_worker_that_was_cut_off_change_nothing(project, network):
    project.plan("""
        steps:
          numbers: {task: toy.numbers}
          plain: {task: toy.numbers, params: {count: 1}}
          sum: {task: toy.sum, params: {numbers: $numbers}, resources: {cpus: 1}}
          powers: {task: toy.powers, params: {numbers: $numbers}, resources: {cpus: 1, workers: 1}}
    """)
    late, release = ["numbers 1", "step 3", "shard 2^2"], project.folder / "release"
    for what in late:
        project.at(what, f"import time\nwhile not Path({str(release)!r}).exists(): time.sleep(0.05)")
    (cluster := HostCluster(network)).start_node("one", cpus=3)
    project.prefix = network["head"].prefix(project.folder)
    running = project.start("run", "plan.yaml", "--address", cluster.address)
    running.until(lambda: not list(project.folder.glob("at *")))
    cluster.start_node("two", cpus=3)
    network["one"].connect(False)
    assert running.finish().count("retrying") == 3

    def files():
        paths = (path for path in project.workspace.glob("jobs/**/*") if path.name != "log.txt")
        return {path: path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}

    before = files()
    release.touch()
    wait_until(lambda: all(project.done().count(what) == 2 for what in late))
    network["one"].connect(True)
    wait_until(lambda: cluster.nodes["one"].process.poll() is not None)
    assert files() == before and "Nothing to do" in project.cli("run", "plan.yaml", "--address", cluster.address)
    assert project.table("sum")["total"].to_pylist() == [12] and project.table("powers")["power"].to_pylist() == [
        0,
        1,
        4,
    ]
    assert [run.info.status for run in project.runs().values()] == ["FINISHED"] * 4


def test_a_tracking_server_on_postgres_is_restarted_during_a_launch(project, network, trial, expected):
    server, uri = network["three"], "http://three:5000"
    programs, user = max(Path("/usr/lib/postgresql").glob("*/bin")), ["runuser", "-u", "postgres", "--"]
    server.run(*user, programs / "initdb", "--pgdata=/tmp/data", "--no-sync")

    def start():
        server.run("rm", "-f", "/tmp/data/postmaster.pid", "/tmp/.s.PGSQL.5432.lock")
        server.run(*user, programs / "pg_ctl", "start", "--pgdata=/tmp/data", "--log=/tmp/log", "-o", "-k /tmp")
        quiet = ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", "MLFLOW_MODEL_CATALOG_URI="]
        options = ["--backend-store-uri=postgresql+psycopg2://postgres@127.0.0.1/postgres", "--workers=1"]
        options += ["--artifacts-destination=/tmp/artifacts", f"--host={server.address}", "--allowed-hosts=three:5000"]
        mlflow = server.start("env", *quiet, "mlflow", "server", *options)
        mlflow.until(lambda: "Uvicorn running" in mlflow.output)

    start()
    project.prefix, slow = network["one"].prefix(project.folder), project.write("slow", "")
    running = project.start("run", "plan.yaml", "--tracking-uri", uri)
    running.until(lambda: trial.checkpoint() > 20)
    trial.before_a_fault()
    server.crash()
    start()
    slow.unlink()
    assert "Unpublished" not in running.finish()
    trial.verify(expected, network["one"], uri)
    assert len(list(server.folder.glob("tmp/artifacts/**/powers.parquet"))) == 3


def test_a_fault_of_every_kind_changes_nothing(tmp_path):
    assert len(run_with_faults(tmp_path, faults=7, seed=1)) >= 6
