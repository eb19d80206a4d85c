"""Runs one task in this process, with neither Ray, MLflow nor a workspace."""

import shutil
from pathlib import Path

from orchestrator.task.base import ShardedTask, Task, TrainingTask
from orchestrator.task.context import Context
from orchestrator.task.folder import JobFolder
from orchestrator.task.inputs import Input
from orchestrator.task.keys import digest, identity_of
from orchestrator.task.shards import ShardRunner, cut, finish


def run_task(task: Task | ShardedTask | TrainingTask, folder: Path, *, gpu: int | None = None) -> Input:
    """Run a task under `folder`, resuming from what it saved there. The result can be another task's parameter."""
    key = digest(identity_of(task))
    job = JobFolder(folder.resolve() / key)
    if not job.latest_checkpoint():
        shutil.rmtree(job.output, ignore_errors=True)
    job.output.mkdir(parents=True, exist_ok=True)
    context = Context(job.root, gpu=gpu)
    task.check()
    if isinstance(task, ShardedTask):
        shards, runner = cut(task), ShardRunner()
        for shard in shards:
            runner.run(task, shard, job, context)
        finish(task, [shard.name for shard in shards], job, context)
    else:
        task.run(context)
    return Input(key, task, location=job.output)
