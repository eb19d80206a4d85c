"""Seeded histories of edits, launches, faults and `gc`, without Ray.

What is served equals a fresh run's result, and nothing that the plan needs is done twice.
"""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from orchestrator import InputError
from orchestrator.results import results_of
from tests.orchestrator.test_damage import flip
from tests.project import Project

# Each piece of work notes all that it depends on, so that equal lines in the journal are the same work.
TASKS = """
from orchestrator import File, Input, ShardedTask, Task, TrainingTask
from toys import note, work

class First(Task, name="first", version=1):
    source: File
    scale: int = {default}

    def run(self, context):
        work("first")
        value = int(self.source.path.read_text()) * self.scale + 100 * (self.source.path.suffix == ".csv")
        note(f"first/{{value}}")
        context.save("t", {{"x": [value]}})
        (context.folder / "unread.txt").write_text("unread")

class Train(TrainingTask, name="train", version=1):
    first: Input

    def run(self, context):
        value = self.first.table("t")["x"][0].as_py()
        step, total = map(int, (context.checkpoint / "state").read_text().split()) if context.checkpoint else (0, 0)
        while (step := step + 1) <= 3:
            work(f"train {{step}}")
            note(f"train/{{value}}/{{step}}")
            with context.saving_checkpoint(step) as folder:
                (folder / "state").write_text(f"{{step}} {{(total := total + value)}}")
        context.save("t", {{"x": [total]}})

class Score(ShardedTask, name="score", version=1):
    train: Input

    def shards(self):
        return [1, 2]

    def run_shard(self, model, shard, context):
        work(f"score {{shard}}")
        total = self.train.table("t")["x"][0].as_py()
        note(f"score/{{total // 3}}/{{shard}}")
        return {{"t": {{"x": [total + shard]}}}}
"""
PLAN = """
include: [toys.py, own.py]
steps:
  first: {{task: first, params: {{source: source{ending}, scale: {scale}}}}}
  train: {{task: train, params: {{first: $first}}}}
  score: {{task: score, params: {{train: $train}}}}
"""
STEPS = ["first", "train", "score"]
EDITS = {"content": [1, 7], "ending": [".txt", ".csv"], "default": [2, 3], "scale": ["null", 2, 3]}
places = st.sampled_from(["first", "train 1", "train 2", "train 3", "score 1", "score 2"])
faults = st.sampled_from(["raise KeyboardInterrupt", "1 / 0", "Path('/dev/full').write_text('x')"])


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.project = Project(Path(tempfile.mkdtemp()))
        self.project.plan("")
        self.versions = [{name: values[0] for name, values in EDITS.items()}]
        self.saved = set()
        """The work that must not be done again."""
        self.unfinished_force = None
        self.last_run = None
        self.write()

    def teardown(self):
        shutil.rmtree(self.project.folder)

    def write(self):
        now = self.versions[-1]
        self.project.write("own.py", TASKS.format(**now))
        self.project.write("plan.yaml", PLAN.format(**now))
        self.project.write(f"source{now['ending']}", str(now["content"]))
        scale = now["default"] if now["scale"] == "null" else now["scale"]
        self.value = now["content"] * scale + 100 * (now["ending"] == ".csv")

    def forget(self, *prefixes):
        self.saved = {each for each in self.saved if not f"{each}/".startswith(tuple(f"{one}/" for one in prefixes))}

    @rule(edit=st.sampled_from([(name, value) for name, values in EDITS.items() for value in values]))
    def edit(self, edit):
        self.versions.append(self.versions[-1] | dict([edit]))
        self.write()

    @precondition(lambda self: len(self.versions) > 1)
    @rule()
    def revert(self):
        self.versions.pop()
        self.write()

    @rule(force=st.none() | st.sampled_from(STEPS), fault=st.none() | st.tuples(places, faults))
    def run(self, force, fault):
        if force and (force, self.value) != self.unfinished_force:
            self.forget(*(f"{step}/{self.value}" for step in STEPS[STEPS.index(force) :]))
        hook = self.project.at(*fault) if fault else None
        options = ["--force", force, *["--afresh"] * ((force, self.value) != self.unfinished_force)] if force else []
        before = len(self.project.done())
        self.project.run(*options, code=None if fault else 0)
        struck = hook and not hook.exists()
        if hook:
            hook.unlink(missing_ok=True)
        for work in (each for each in self.project.done()[before:] if "/" in each):
            assert work not in self.saved
            self.saved.add(work)
        self.unfinished_force = (force, self.value) if force and struck else None
        self.last_run = self.value
        assert struck or self.project.states() == ["done"] * 3

    @rule(step=st.sampled_from(STEPS), how=st.sampled_from(["flip", "truncate", "delete"]), which=st.integers(0, 1))
    def damage_a_result(self, step, how, which):
        cell = self.project.status()[STEPS.index(step)]
        if cell["state"] == "done":
            files = sorted(Path(cell["folder"]).iterdir())
            damage(files[which % len(files)], how)
            self.forget(f"{step}/{self.value}")

    @rule(how=st.sampled_from(["flip", "truncate", "delete"]))
    def damage_saved_work(self, how):
        for step, cell in zip(STEPS, self.project.status(), strict=True):
            job = self.project.workspace / "jobs" / cell["key"]
            if files := sorted([*job.glob("*/checkpoints/*/state"), *job.glob("*/shards/*/t.parquet")]):
                damage(files[-1], how)
                self.forget(f"{step}/{self.value}")

    @rule(records=st.sampled_from(["kept", "launches", "memo.json"]))
    def gc(self, records):
        if self.last_run is not None:
            if records == "launches":
                shutil.rmtree(self.project.workspace / "launches", ignore_errors=True)
                self.unfinished_force = None
            elif records == "memo.json":
                (self.project.workspace / records).unlink(missing_ok=True)
            self.project.call("gc", "--yes")
            self.saved = {each for each in self.saved if int(each.split("/")[1]) in (self.value, self.last_run)}

    @invariant()
    def what_is_served_is_fresh(self):
        loaded = self.project.load()
        fresh = {"first": [self.value], "train": [3 * self.value], "score": [3 * self.value + 1, 3 * self.value + 2]}
        for step, values in fresh.items():
            try:
                served = results_of(loaded.study, loaded.statuses, step).table()
            except InputError:
                continue
            assert served["x"].to_pylist() == values


def damage(path, how):
    if how == "delete":
        path.unlink()
    elif how == "flip" and path.stat().st_size:
        flip(path, 8 * (path.stat().st_size // 2))
    else:
        path.write_bytes(b"")


@pytest.mark.parametrize("histories", [15, pytest.param(300, marks=pytest.mark.long)])
def test_histories(histories):
    seeded = settings(derandomize=True, deadline=None, database=None, max_examples=histories, stateful_step_count=25)
    run_state_machine_as_test(Histories, settings=seeded)
