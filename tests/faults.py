"""Runs a plan on a cluster while killing its parts at random, and checks that nothing was lost or done twice."""

import random
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.project import kill_all
from tests.trainings import MODELS, weights, write_text

TOYS = """
matrix:
  count: {counts}
steps:
  numbers: {{task: toy.numbers, params: {{count: $count}}}}
  powers: {{task: toy.powers, params: {{numbers: $numbers, exponent: $count}}}}
  total: {{task: toy.total, params: {{parts: $powers}}, gather: all}}
"""
TRAINING = """\
  text: {{task: lm.corpus, params: {{train: text.txt, tokenizer: word}}}}
  train:
    task: lm.train
    params: {{corpus: $text, model: {model}, epochs: {epochs}, checkpoint_seconds: 0.5, batch_size: 5}}
    resources: {{workers: 2}}
"""
TITLES = {
    "actor": "ray::ShardActor",
    "worker": ("ray::_run_plain", "ray::RayTrainWorker", "ray::TrainController", "ray::fit"),
}


def _processes(cluster, title):
    found = []
    for process in (process for node in cluster.nodes for process in node.descendants()):
        with suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(title)
    return sorted(found, key=lambda process: process.pid)


def _saved(project):
    """What the journal must never show again."""
    loaded, saved = project.load(), set()
    for key, job in loaded.study.jobs.items():
        status, task = loaded.statuses[key], job.task
        if job.cells[0].step == "numbers" and status.result:
            saved.add(f"numbers {task.count}")
        elif job.cells[0].step == "powers" and status.folder:
            numbers = (
                range(task.exponent)
                if status.result
                else [int(path.name[:6]) - 1 for path in status.folder.shards.glob("[0-9]*")]
            )
            saved |= {f"shard {number}^{task.exponent}" for number in numbers}
    return saved, {key: each.result.attempt.id for key, each in loaded.statuses.items() if each.result}


def _results(project):
    tables = [project.table(step) for step in ("numbers", "powers", "total")]
    loaded = project.load()
    return tables, [weights(loaded.statuses[cell.key].folder.output) for cell in loaded.study.steps.get("train", [])]


def run_with_faults(project, cluster, faults, seed, counts, epochs=0):
    """Returns how many faults of each kind struck. Every kind strikes before any strikes again."""
    write_text(project.folder / "text.txt", "train", 200)
    project.plan(TOYS.format(counts=counts) + TRAINING.format(model=MODELS["awd-lstm"], epochs=epochs) * bool(epochs))
    project.environment |= cluster.client_environment
    command = ["run", "plan.yaml", "--address", cluster.address]
    project.cli(*command)
    expected = _results(project)
    project.workspace.rename(project.folder / "undisturbed")
    (project.folder / "journal.txt").unlink()

    generator, struck, promises, due = random.Random(seed), Counter(), [], []
    slow, running = project.write("slow", ""), project.start(*command)

    def progress():
        return len(project.journal()), max(project.workspace.glob("jobs/*/*/checkpoints/[0-9]*"), default=None)

    while struck.total() < faults:
        before = progress()
        while progress() == before and running.process.poll() is None:
            time.sleep(0.05)
        assert running.process.poll() != 0, f"the plan ended after only {struck.total()} faults"
        if running.process.poll() is not None:  # Three losses without progress fail a job, and a user would run again.
            running = project.start(*command)
            continue
        time.sleep(generator.uniform(0, 1))
        due = due or generator.sample(["actor", "worker", "node", "driver"], 4)
        targets = {kind: _processes(cluster, title) for kind, title in TITLES.items()}
        kind = next((kind for kind in due if targets.get(kind, True)), None) or next(
            (kind for kind in targets if targets[kind]), "driver"
        )
        due = [other for other in due if other != kind] if kind in due else []
        promises.append((*_saved(project), len(project.journal())))
        struck[kind] += 1
        if kind == "driver":
            running.kill()
            running = project.start(*command)
        elif kind == "node":
            cluster.kill_node(generator.choice(cluster.nodes[1:]))
            cluster.add_node()
        else:
            kill_all([generator.choice(targets[kind])])
    slow.unlink()
    if running.process.wait():
        project.cli(*command)

    assert _results(project) == expected
    journal, attempts = [what for what, _ in project.journal()], _saved(project)[1]
    for saved, committed, written in promises:
        assert not saved & set(journal[written:])
        assert committed.items() <= attempts.items()
    assert [run.info.status for run in project.runs().values()] == ["FINISHED"] * len(attempts)
    return struck
