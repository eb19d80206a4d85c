"""A plan of every kind of job, and the check that a disturbed run of it lost nothing and did nothing twice."""

import json
import sys

from tests.project import Project
from tests.trainings import MODELS, weights, write_text

PLAN = """
matrix:
  count: {counts}
steps:
  numbers: {{task: toy.numbers, params: {{count: $count}}}}
  powers: {{task: toy.powers, params: {{numbers: $numbers, exponent: $count}}}}
  total: {{task: toy.total, params: {{parts: $powers}}, gather: all}}
  text: {{task: lm.corpus, params: {{train: text.txt, tokenizer: word}}}}
  train:
    task: slow.train
    params: {{corpus: $text, model: {model}, epochs: {epochs}, checkpoint_seconds: 0.5, batch_size: 5}}
    resources: {{workers: 2, cpus: 1}}
  stimuli: {{task: vignettes.build, params: {{set_sizes: [2, 3], lengths: [4, 99], rotations: 4}}}}
  recall: {{task: vignettes.score, params: {{model: $train, vignettes: $stimuli}}, resources: {{cpus: 1}}}}
"""
SLOW_TRAINING = """
import time
from pathlib import Path

from tasks.lm.train import Train


class Slow(Train, name="slow.train", version=1):
    def run(self, context):
        report = context.progress
        context.progress = lambda *given: time.sleep(0.3 * Path({slow!r}).exists()) or report(*given)
        super().run(context)
"""
STATUSES = """
import json, sys, mlflow
client = mlflow.MlflowClient(sys.argv[1])
runs = client.search_runs([client.get_experiment_by_name("plan").experiment_id])
print(json.dumps(sorted([run.data.tags["orchestrator.key"], run.info.status] for run in runs)))
"""


class Trial:
    def __init__(self, project, counts=(3, 4, 5), epochs=8):
        self.project, self._promises, self._sizes = project, [], (list(counts), epochs)
        write_text(project.folder / "text.txt", "train", 200)
        project.write("slow_training.py", SLOW_TRAINING.format(slow=str(project.folder / "slow")))
        plan = project.plan(PLAN.format(counts=list(counts), epochs=epochs, model=MODELS["awd-lstm"]))
        plan.write_text(plan.read_text().replace("[toys.py]", "[toys.py, slow_training.py]"))

    def results(self):
        steps = [("numbers", None), ("powers", None), ("total", None), ("train", None), ("recall", "words")]
        return [self.project.table(*each) for each in steps], weights(self.project.result("train"))

    def undisturbed(self, folder):
        """The results of the same plan on one machine."""
        folder.mkdir(exist_ok=True)
        with Project(folder) as project:
            trial = Trial(project, *self._sizes)
            project.cli("run", "plan.yaml")
            return trial.results()

    def checkpoint(self):
        return max((int(path.name) for path in self.project.workspace.glob("jobs/*/*/checkpoints/[0-9]*")), default=0)

    def hosts(self, step):
        loaded = self.project.load()
        return {place["host"] for key in loaded.study.keys_of([step]) for place in loaded.statuses[key].result.hardware}

    def _saved(self):
        """What the journal must never show again, and the attempts that are committed."""
        loaded, saved = self.project.load(), set()
        for key, job in loaded.study.jobs.items():
            status, task = loaded.statuses[key], job.task
            if job.cells[0].step == "numbers" and status.result:
                saved.add(f"numbers {task.count}")
            elif job.cells[0].step == "powers" and status.folder:
                numbers = [int(path.name[:6]) - 1 for path in status.folder.shards.glob("[0-9]*")]
                saved |= {f"shard {n}^{task.exponent}" for n in (range(task.exponent) if status.result else numbers)}
        return saved, {key: each.result.attempt.id for key, each in loaded.statuses.items() if each.result}

    def before_a_fault(self):
        self._promises.append((*self._saved(), len(self.project.journal())))

    def verify(self, expected, host, uri=None):
        assert self.results() == expected
        journal, attempts = [what for what, _ in self.project.journal()], self._saved()[1]
        for saved, committed, written in self._promises:
            assert not saved & set(journal[written:])
            assert committed.items() <= attempts.items()
        uri = uri or f"sqlite:///{self.project.workspace}/mlflow/mlflow.db"
        assert json.loads(host.run(sys.executable, "-c", STATUSES, uri)) == [
            [key, "FINISHED"] for key in sorted(attempts)
        ]
