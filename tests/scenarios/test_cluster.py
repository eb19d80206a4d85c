"""Launches on a real cluster of two nodes, each with one CPU and one logical GPU."""

import os
import re
import signal

import pytest
import torch

from tests.project import wait_until
from tests.servers import Cluster, free_port
from tests.trainings import MODELS, write_text

WORKLOADS = f"""
steps:
  text: {{task: lm.corpus, params: {{train: text.txt, tokenizer: word}}}}
  lm: {{task: lm.train, params: {{corpus: $text, model: {MODELS["awd-lstm"]}, epochs: 1}}, resources: {{gpus: 0.5}}}}
  stimuli: {{task: vignettes.build, params: {{set_sizes: 2, lengths: 4, sets: 2}}}}
  recall: {{task: vignettes.score, params: {{model: $lm, vignettes: $stimuli}}, resources: {{accelerator: T4}}}}
  pairs: {{task: mt.corpus, params: {{source: generated, max_pairs: 40}}}}
  mt:
    task: mt.train
    params: {{corpus: $pairs, model: {MODELS["translator"]}, epochs: 1}}
    resources: {{workers: 2}}
  evaluate: {{task: mt.evaluate, params: {{model: $mt}}}}
  secret: {{task: toy.secret}}
  late: {{task: toy.numbers, params: {{source: start.txt}}}}
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(dashboard=True) as started:
        started.add_node(resources={"accelerator_type:T4": 1})
        started.add_node()
        yield started
        assert not (started.folder / "outside.txt").exists()


@pytest.fixture(autouse=True)
def with_token(project, cluster):
    project.environment |= cluster.client_environment


@pytest.fixture
def add_unfit_node(project, cluster):
    """Such a node never outlives its test."""
    project.write("other/sacrebleu-0.1.dist-info/METADATA", "Name: sacrebleu\nVersion: 0.1\n")
    before = list(cluster.nodes)
    yield lambda: cluster.add_node(PYTHONPATH=f"{cluster.folder}:{project.folder / 'other'}")
    for node in [node for node in cluster.nodes if node not in before]:
        cluster.kill_node(node)


def test_a_submitted_plan_finishes_on_both_nodes_without_its_submitter(project, cluster):
    secrets = {"HF_TOKEN": "hf_sesame", "MLFLOW_TRACKING_PASSWORD": "open_sesame"}
    project.environment |= secrets
    write_text(project.folder / "text.txt", "train", 600)
    start, gate = project.write("start.txt", "5"), project.write("gate numbers 3", "")
    project.plan(WORKLOADS)
    project.write("toys.py", "import tasks.kit\n" + (project.folder / "toys.py").read_text())
    output = project.cli("submit", "plan.yaml", "--address", cluster.url, "--workspace", project.workspace)
    (launch,) = re.findall(r"Submitted as (\S+)\.", output)
    # What it reads was frozen when it was submitted.
    originals = {path: path.read_text() for path in (start, project.folder / "toys.py", project.folder / "plan.yaml")}
    for path in [*originals, gate]:
        path.unlink()
    assert "Finished 9 jobs" in project.cli("follow", launch, "--address", cluster.address)
    for path, text in originals.items():
        path.write_text(text)

    assert project.table("late")["n"].to_pylist() == [5, 6, 7]
    assert project.table("secret").to_pydict() == {"reversed": ["emases_fh"], "others": [0]}
    loaded = project.load()
    places = {cell.step: loaded.statuses[cell.key].result.hardware for cell in loaded.study.cells}
    assert len({place["node"] for place in places["mt"]}) == 2
    for step, hardware in places.items():
        expected = ["0"] * (step in ("lm", "recall", "mt", "evaluate"))
        assert all((place["gpu_ids"], place["visible_gpus"]) == (expected, "".join(expected)) for place in hardware)
    assert {run.info.status for run in project.runs().values()} == {"FINISHED"}
    for path in [
        *project.workspace.rglob("*"),
        *cluster.folder.glob("session_2*/logs/**/*"),
        *cluster.folder.glob("session_2*/**/submitted.json"),
    ]:
        assert not path.is_file() or not re.search(
            f"sesame|{cluster.client_environment['RAY_AUTH_TOKEN']}".encode(), path.read_bytes()
        ), path


@pytest.mark.long
def test_a_stopped_training_goes_on_from_the_step_that_it_reached(project, cluster):
    project.plan(f"""
        steps:
          text: {{task: lm.corpus, params: {{source: generated, tokenizer: word}}}}
          lm: {{task: lm.train, params: {{corpus: $text, model: {MODELS["awd-lstm"]}, batch_size: 1}}}}
    """)

    def wait_for_step(step):
        return wait_until(
            lambda: (
                (folder := list(project.load().statuses.values())[1].folder)
                and sorted(at for _, at in folder.read_metrics()[0] if at >= step)
            )
        )

    output = project.cli("submit", "plan.yaml", "--address", cluster.url, "--workspace", project.workspace)
    wait_for_step(20)
    output = project.cli("stop", re.findall(r"Submitted as (\S+)\.", output)[0], "--address", cluster.url)
    (saved,) = map(int, re.findall(r"interrupted lm: with a checkpoint at step (\d+)", output))
    assert wait_for_step(20)[-1] == saved // 10 * 10

    running = project.start("run", "plan.yaml", "--address", cluster.address)
    wait_for_step(saved + 10)
    os.kill(running.process.pid, signal.SIGUSR1)
    assert "with a checkpoint" in running.finish(75)
    assert f"Resuming after step {saved} " in project.cli("logs", "plan.yaml", "lm")
    assert project.runs()["lm"].info.status == "KILLED"
    wait_until(lambda: cluster.ask("[ray.available_resources().get(name) for name in ('CPU', 'GPU')]") == "[2.0, 2.0]")


def test_what_cannot_work_is_refused_before_any_work(project, cluster, add_unfit_node):
    project.plan("steps: {numbers: {task: toy.numbers}}")

    def refusal(command, address, *arguments):
        return project.cli(
            command, "plan.yaml", "--address", address, "--workspace", project.workspace, *arguments, code=2
        ).splitlines()[-1]

    assert "no Ray cluster answers" in refusal("run", f"127.0.0.1:{free_port()}")
    assert "is a web server" in refusal("run", f"127.0.0.1:{cluster.dashboard_port}")
    assert "but the cluster has" in refusal("submit", cluster.url, "--set", "numbers.resources.gpus=2")
    assert "absolute path" in refusal("submit", cluster.url, "--workspace", "here")

    node = add_unfit_node()
    assert "has sacrebleu 0.1, and the driver" in refusal("run", cluster.address)
    cluster.kill_node(node)
    assert project.journal() == []

    project.environment["RAY_AUTH_TOKEN"] = "wrong"
    assert "does not accept this token" in refusal("run", cluster.address)
    assert "does not accept this token" in refusal("submit", cluster.url)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_node_whose_gpu_torch_cannot_use_or_that_lacks_wordnet_is_found_before_any_work(project, cluster):
    project.plan("""
        steps:
          numbers: {task: toy.numbers}
          powers: {task: toy.powers, params: {numbers: $numbers}}
          pairs: {task: mt.corpus, params: {source: generated}}
          model: {task: mt.train, params: {corpus: $pairs}}
          meteor: {task: mt.evaluate, params: {model: $model, metrics: meteor}}
    """)
    node = cluster.add_node(ORCHESTRATOR_LOGICAL_GPUS="", NLTK_DATA="")
    try:
        for step, message in {"powers": "cannot use the GPU", "meteor": "METEOR needs WordNet"}.items():
            assert message in project.cli("run", "plan.yaml", "--address", cluster.address, "--only", step, code=2)
    finally:
        cluster.kill_node(node)
    assert set(project.states()) == {"pending"}


def test_an_unfit_node_that_joins_late_is_named_even_if_no_job_goes_to_it(project, cluster, add_unfit_node):
    gate = project.write("gate numbers 3", "")
    project.plan("steps: {numbers: {task: toy.numbers}, powers: {task: toy.powers, params: {numbers: $numbers}}}")
    running = project.start("run", "plan.yaml", "--address", cluster.address)
    running.until(project.journal)
    add_unfit_node()
    running.until(lambda: "has sacrebleu 0.1" in running.output)
    gate.unlink()
    assert "Finished 2 jobs" in running.finish()


def test_two_launches_share_their_jobs_and_a_full_disk_damages_nothing(project, cluster):
    project.plan("matrix: {count: [1, 2, 3]}\nsteps: {numbers: {task: toy.numbers, params: {count: $count}}}")
    gate, full = project.write("gate numbers 1", ""), project.write("fill numbers 4", "")
    one = project.start("run", "plan.yaml", "--address", cluster.address)
    one.until(lambda: any(what == "waiting numbers 1" for what, _ in project.journal()))
    other = project.start("run", "plan.yaml", "--address", cluster.address, "--set", "count=[1, 2, 3, 4]")
    other.until(lambda: "another launch is running it" in other.output)
    gate.unlink()
    one.finish()
    assert "numbers count=4: the disk is full" in other.finish(1)
    assert sorted(project.done()) == ["numbers 1", "numbers 2", "numbers 3"]
    assert sorted(run.info.status for run in project.runs().values()) == ["FAILED", "FINISHED", "FINISHED", "FINISHED"]
    full.unlink()
    assert project.table("numbers").num_rows == 6
