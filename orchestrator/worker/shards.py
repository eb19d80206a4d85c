"""Runs a sharded task piece by piece, saving each shard as it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import JobError
from orchestrator.storage import refresh
from orchestrator.tables import read_table, stack, write_table
from orchestrator.task.base import Params, ShardedTask, Unkeyed
from orchestrator.task.context import Context, JobFolder
from orchestrator.task.files import FileWatch
from orchestrator.task.keys import digest, fingerprint
from orchestrator.task.registry import version_of


@dataclass(frozen=True)
class Shard:
    number: int
    content: Any
    name: str
    """Holds the content's hash, so that a shard saved under another cut is never mistaken for this one."""


def cut_shards(task: ShardedTask) -> list[Shard]:
    """An offset or an index means other rows under another shard size, so `Unkeyed` values that were read count too."""
    with _noting_unkeyed() as read:
        contents = list(task.shards())
    settings = fingerprint(read)
    return [
        Shard(number, content, f"{number:06d}-{_digest([content, settings] if read else content)}")
        for number, content in enumerate(contents, 1)
    ]


@contextmanager
def _noting_unkeyed() -> Iterator[dict[str, Any]]:
    """Yield the `Unkeyed` parameters that the block reads, by name."""
    read: dict[str, Any] = {}

    def noting(params: Params, name: str) -> Any:
        value = object.__getattribute__(params, name)
        fields = type(params).__pydantic_fields__
        for each in fields if name == "__dict__" else fields.keys() & {name}:
            if Unkeyed in fields[each].metadata:
                read[f"{type(params).__name__}.{each}"] = object.__getattribute__(params, "__dict__").get(each)
        return value

    Params.__getattribute__ = noting  # type: ignore[method-assign, assignment]
    try:
        yield read
    finally:
        del Params.__getattribute__


def _digest(content: Any) -> str:
    try:
        return digest(content)
    except TypeError as error:
        raise JobError(f"a shard must be made of lists, dicts, text and numbers ({error}); convert it.") from None


def model_key_of(task: ShardedTask) -> str:
    """Jobs that agree on this go to the same actor. Without a `load` of their own, they may be of different tasks."""
    loader = [task.__task__.name, version_of(type(task))] if _loads(task) else []
    return digest([*loader, fingerprint(task.model_key())])


def _loads(task: ShardedTask) -> bool:
    return type(task).load is not ShardedTask.load


def run_shard(task: ShardedTask, shard: Shard, job: JobFolder, context: Context, watch: FileWatch) -> None:
    if (job.shards / shard.name).exists():
        return
    model = context.models.get(model_key_of(task), lambda: task.load(context)) if _loads(task) else None
    tables = task.run_shard(model, shard.content, context)

    def stop_if_late() -> None:
        if (job.shards / shard.name).exists() or not job.scratch.exists():
            context.stop()  # This worker was given up for lost, and another has done its work.

    stop_if_late()
    with job.saving(job.shards / shard.name) as folder:
        for name, rows in tables.items():
            write_table(folder / f"{name}.parquet", rows)
        watch.require_untouched()
        stop_if_late()
    print(f"Saved shard {shard.number}.")


def finish_shards(task: ShardedTask, names: list[str], job: JobFolder, context: Context) -> None:
    parts: dict[str, list[Any]] = {}
    refresh(job.shards)
    for name in names:
        for file in sorted((job.shards / name).iterdir()):
            parts.setdefault(file.stem, []).append(({}, read_table(file.parent, file.stem)))
    task.finish({name: stack(tables) for name, tables in parts.items()}, context)
