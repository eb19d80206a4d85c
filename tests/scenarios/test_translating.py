"""Two workers train a translator in private, and the command then translates with it."""

import subprocess
import sys

from tests.scenarios.privacy import run_watched

PLAN = """
steps:
  pairs: {task: mt.corpus, params: {source: generated}}
  train:
    task: mt.train
    params:
      corpus: $pairs
      model: {layers: 1, heads: 4, width: 48, feed_forward: 64, dropout: 0}
      memory: {size: 1, schedule: {after: 1}}
      epochs: 4
      learning_rate: 0.01
      schedule: {kind: cosine, warmup: 20}
    resources: {workers: 2}
  evaluate: {task: mt.evaluate, params: {model: $train}}
"""


def test_training_evaluating_and_translating(project):
    project.write("plan.yaml", PLAN)
    project.environment["NLTK_DATA"] = project.environment["HOME"] = str(project.folder)
    assert "METEOR needs WordNet" in project.cli("run", "plan.yaml", "--set", "evaluate.metrics=meteor", code=2)
    assert not list(project.workspace.glob("jobs/*"))

    run_watched(project, "run", "plan.yaml")
    assert project.table("evaluate")["bleu"][0].as_py() > 90
    command = [sys.executable, "-m", "orchestrator", "translate", "plan.yaml", "train", "--memory"]
    first, blank, last = subprocess.check_output(
        command, input="el gato rojo mira mi perro\r\n\nmi oso oye el pato", text=True
    ).splitlines()
    assert first.startswith("the [") and first.endswith("] red cat watches my dog")
    assert (blank, last.endswith("] bear hears the duck")) == ("", True)
