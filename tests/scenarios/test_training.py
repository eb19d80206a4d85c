"""Trainings on Ray Train, killed at their worst moments."""

import pytest
import torch

from orchestrator import run_task
from tests.project import kill_all, wait_until
from tests.trainings import MODELS, weights

PLAN = """
matrix:
  kind: {{gpt2: {gpt2}, lstm: {lstm}}}
steps:
  text: {{task: lm.corpus, params: {{train: {folder}/train, valid: {folder}/valid, tokenizer: word}}}}
  train:
    task: lm.train
    params: {{corpus: $text, model: $kind, batch_size: 2, epochs: 99, max_steps: 240, checkpoint_seconds: 1e-9}}
    resources: {{cpus: 1}}
"""


def step_of(job):
    return max((int(path.name) for path in job.glob("*/checkpoints/[0-9]*")), default=0)


def freeze_in_a_checkpoint(running, jobs, after):
    """Stop each job's worker while it is half way through writing a checkpoint."""
    frozen = {}

    def try_each():
        for job in jobs - frozen.keys():
            if step_of(job) > after[job] and (workers := running.workers_of(job)):
                workers[0].suspend()
                wait_until(lambda worker=workers[0]: worker.status() == "stopped")
                if list(job.glob("*/checkpoints/.staging*/model.safetensors")):
                    frozen[job] = workers[0]
                else:
                    workers[0].resume()
        return len(frozen) == len(jobs)

    running.until(try_each)
    return frozen.values()


@pytest.mark.long
def test_killed_workers_and_a_killed_driver_leave_the_weights_of_an_undisturbed_run(project, trainings):
    project.write("plan.yaml", PLAN.format(gpt2=MODELS["gpt2"], lstm=MODELS["awd-lstm"], folder=trainings.folder))
    study = project.load().study
    jobs = {project.workspace / "jobs" / cell.key for cell in study.steps["train"]}
    running = project.start("run", "plan.yaml")
    kill_all(freeze_in_a_checkpoint(running, jobs, dict.fromkeys(jobs, 12)))
    workers = freeze_in_a_checkpoint(running, jobs, {job: step_of(job) + 10 for job in jobs})

    def has_a_live_curve():
        run = project.runs().get("train kind=gpt2")
        return run and run.info.status == "RUNNING" and "loss" in run.data.metrics

    running.until(has_a_live_curve)
    running.kill()
    kill_all(workers)
    assert [cell["state"] for cell in project.status()] == ["done", "interrupted", "interrupted"]
    assert project.cli("run", "plan.yaml").count("from a checkpoint at step") == 2

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for cell in study.steps["train"]:
        task = study.jobs[cell.key].task
        expected = run_task(
            task.model_copy(update={"corpus": trainings.text, "checkpoint_seconds": 300}), project.folder / "alone"
        )
        assert weights(project.load().statuses[cell.key].folder.output) == weights(expected.folder)
        run, last = project.runs()[cell.name], expected.table("history")["step"][-1].as_py()
        assert run.info.status == "FINISHED"
        assert sorted(point.step for point in project.client().get_metric_history(run.info.run_id, "loss")) == list(
            range(10, last + 1, 10)
        )
    torch.set_num_threads(threads)
