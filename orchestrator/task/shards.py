"""Runs a sharded task piece by piece, saving each shard as it ends."""

from dataclasses import dataclass
from typing import Any

from orchestrator.errors import JobError
from orchestrator.storage import staged_folder
from orchestrator.tables import read_table, stack, write_table
from orchestrator.task.base import ShardedTask
from orchestrator.task.context import Context
from orchestrator.task.folder import JobFolder
from orchestrator.task.keys import canonical, digest
from orchestrator.task.registry import version_of


@dataclass(frozen=True)
class Shard:
    number: int
    content: Any
    name: str
    """Holds the content's hash, so that a shard saved under another cut is never mistaken for this one."""


def cut(task: ShardedTask) -> list[Shard]:
    return [
        Shard(number, content, f"{number:06d}-{_digest(content)}") for number, content in enumerate(task.shards(), 1)
    ]


def _digest(content: Any) -> str:
    try:
        return digest(content)
    except TypeError as error:
        raise JobError(f"a shard must be made of lists, dicts, text and numbers ({error}); convert it.") from None


def model_key_of(task: ShardedTask) -> str:
    return digest([task.__task__.name, version_of(type(task)), canonical(task.model_key())])


class ShardRunner:
    """Holds the last model that it loaded, across shards and jobs."""

    def __init__(self) -> None:
        self._key: str | None = None
        self._model: Any = None

    def run(self, task: ShardedTask, shard: Shard, job: JobFolder, context: Context) -> None:
        if (job.shards / shard.name).exists():
            return
        if (key := model_key_of(task)) != self._key:
            self._key = self._model = None  # Free the old model's memory before the new one needs it.
            self._model, self._key = task.load(context), key
        tables = task.run_shard(self._model, shard.content, context)
        with staged_folder(job.shards / shard.name) as folder:
            for name, rows in tables.items():
                write_table(folder / f"{name}.parquet", rows)
        print(f"Saved shard {shard.number}.")


def finish(task: ShardedTask, names: list[str], job: JobFolder, context: Context) -> None:
    parts: dict[str, list[Any]] = {}
    for name in names:
        for file in sorted((job.shards / name).iterdir()):
            parts.setdefault(file.stem, []).append(({}, read_table(file.parent, file.stem)))
    task.finish({name: stack(tables) for name, tables in parts.items()}, context)
