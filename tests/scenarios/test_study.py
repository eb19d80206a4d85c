"""A sweep on Ray with a cell that diverges and jobs that hang."""

import pytest

from tests.trainings import MODELS, write_text

HANGING = """
import time
from pathlib import Path

from tasks.lm.train import Train


class Hanging(Train, name="hanging.train", version=1, tables=["history"]):
    def run(self, context):
        if (self.learning_rate, self.seed) == (0.002, 2):
            time.sleep(1e6)
        super().run(context)
"""
SWEEP = f"""
include: [hanging.py]
matrix: {{rate: [0.002, 0.02, 1000], seed: [1, 2]}}
exclude: [{{rate: 1000, seed: 2}}]
steps:
  text: {{task: lm.corpus, params: {{train: text.txt, valid: 20, tokenizer: word}}}}
  lm:
    task: hanging.train
    params: {{corpus: $text, model: {MODELS["gpt2"]}, learning_rate: $rate, seed: $seed, epochs: 2}}
    resources: {{cpus: 1}}
    timeout: 25s
  best: {{task: select, gather: all, partial: true, params: {{among: $lm, min: valid_loss, over: seed}}}}
  longer: {{task: hanging.train, params: {{continue_from: $best, epochs: 3}}}}
  stimuli: {{task: vignettes.build, params: {{set_sizes: 2, lengths: 4}}}}
  recall: {{task: vignettes.score, params: {{model: $longer, vignettes: $stimuli}}}}
  report: {{task: vignettes.report, params: {{scores: $recall}}}}
"""


@pytest.mark.long
def test_a_sweep_ends_with_its_best_model_scored_and_names_its_bad_cells(project):
    write_text(project.folder / "text.txt", "train", 600)
    project.write("hanging.py", HANGING)
    project.write("plan.yaml", SWEEP)
    project.cli("run", "plan.yaml", code=1)
    assert project.table("best")["rate"].to_pylist() == [0.02, 0.002]
    page = (project.workspace / "results/plan/report/report.html").read_text()
    assert "lm rate=0.002 seed=2:</dt> <dd>it was ended at its timeout" in page and "lm rate=1000 seed=1" in page
    output = project.cli("run", "plan.yaml", "--set", "rate=[0.0001, 0.002, 0.02, 1000]", code=1)
    started = sorted(line.partition("started ")[2].strip() for line in output.splitlines() if "] started" in line)
    assert started == ["best", "lm rate=0.0001 seed=1", "lm rate=0.0001 seed=2"]


def test_a_timeout_ends_every_kind_of_job_keeps_what_it_saved_and_frees_its_room(project):
    project.plan("""
        vars: {timeout: 3s}
        steps:
          numbers: {task: toy.numbers}
          plain: {task: toy.numbers, params: {count: 1}, timeout: $timeout}
          sum: {task: toy.sum, timeout: $timeout}
          powers: {task: toy.powers, params: {numbers: $numbers}, timeout: $timeout}
    """)
    for step, what in {"sum": "step 3", "powers": "shard 2^2"}.items():  # A busy machine may not get so far in time.
        project.interrupt(what, "--only", step, "--set", "timeout=1h")
    gates = [project.write(f"gate {what}", "") for what in ("numbers 1", "step 3", "shard 2^2")]
    assert "3 jobs failed" in project.cli("run", "plan.yaml", code=1)
    for gate in gates:
        gate.unlink()
    before = project.done()
    assert "unless you add --retry" in project.run(code=1) and project.done() == before
    project.run("--set", "timeout=1h")
    assert sorted(project.done()[len(before) :]) == ["load 2", "numbers 1", "shard 2^2", "step 3", "step 4"]
