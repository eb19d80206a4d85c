"""Runs one task in this process, with neither Ray, MLflow nor a workspace."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from orchestrator.task.base import ShardedTask, Task, TrainingTask
from orchestrator.task.context import Context
from orchestrator.task.files import FileWatch
from orchestrator.task.folder import JobFolder
from orchestrator.task.inputs import Input
from orchestrator.task.keys import digest, files_of, fingerprint
from orchestrator.task.registry import version_of
from orchestrator.task.shards import ShardRunner, cut, finish


def run_task(task: Task | ShardedTask | TrainingTask, folder: Path, *, gpu: int | None = None) -> Input:
    """Run a task under `folder`, resuming from what it saved there. The result can be another task's parameter."""
    key = digest([task.__task__.name, version_of(type(task)), fingerprint(task)])
    job = JobFolder(folder.resolve() / key)
    damage = job.pass_over_damage()
    if not job.latest_checkpoint():
        shutil.rmtree(job.output, ignore_errors=True)
    job.output.mkdir(parents=True, exist_ok=True)
    watch = FileWatch(files_of(task))
    context = Context(job.root, gpu=gpu, watch=watch)
    for sentence in damage:
        context.note(sentence)
    for check in (task.check, *task.node_checks()):
        check()
    if isinstance(task, ShardedTask):
        shards, runner = cut(task), ShardRunner()
        for shard in shards:
            runner.run(task, shard, job, context, watch)
        finish(task, [shard.name for shard in shards], job, context)
    else:
        with _process_group() if isinstance(task, TrainingTask) else nullcontext():
            task.run(context)
    watch.require_untouched()
    return Input(key, task, location=job.output)


@contextmanager
def _process_group() -> Iterator[None]:
    """A group of one on loopback, so that a training can call `torch.distributed` as it does under Ray."""
    import torch.distributed as dist

    if dist.is_initialized():
        yield
        return
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    os.environ["GLOO_SOCKET_IFNAME"] = interface or ("lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    if interface is None:
        del os.environ["GLOO_SOCKET_IFNAME"]
    try:
        yield
    finally:
        dist.destroy_process_group()
