"""Finds tasks: through entry points, built-in ones included, and in a plan's own files."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from orchestrator.errors import InputError, did_you_mean, suggest
from orchestrator.task.base import BaseTask
from orchestrator.task.sources import ROOT, Source, code_digest, load


@cache
def claim_packages() -> None:
    """Import the packages installed beside this one, before a user's `tasks.py` or `models/` can take their names."""
    sys.path.insert(0, str(ROOT))
    try:
        for name in ("tasks", "models"):
            importlib.import_module(name)
    finally:
        del sys.path[0]


@cache
def _installed() -> dict[str, EntryPoint]:
    claim_packages()
    return {entry.name: entry for entry in entry_points(group="orchestrator.tasks")}


@cache
def version_of(task: type[BaseTask]) -> int | str:
    if task.__task__.version is not None:
        return task.__task__.version
    module = sys.modules[task.__module__]
    return getattr(module, "__code_digest__", None) or code_digest(inspect.getsource(module))


class Registry:
    """The tasks that one plan can use."""

    def __init__(self, sources: Sequence[Source] = ()) -> None:
        self.sources = tuple(sources)
        self._own: dict[str, type[BaseTask]] = {}
        taken = set(_installed())
        for source in sources:
            for task in _tasks_in(source, sources):
                if task.__task__.name in taken:
                    raise InputError(f"{source.path}: there already is a task '{task.__task__.name}'; rename this one.")
                taken.add(task.__task__.name)
                self._own[task.__task__.name] = task

    def names(self) -> list[str]:
        return sorted([*_installed(), *self._own])

    def find(self, name: str) -> type[BaseTask]:
        if name not in self._own and name not in _installed():
            otherwise = f"{suggest(name, self.names())} One of your own needs its file under a plan's `include`."
            raise InputError(f"unknown task '{name}'; {did_you_mean(name, self.names()) or otherwise}")
        task: type[BaseTask] = self._own.get(name) or _installed()[name].load()
        if missing := sorted(task.__abstractmethods__):
            raise InputError(f"the task '{name}' lacks a method; add {' and '.join(missing)} to {task.__name__}.")
        return task


def _tasks_in(source: Source, sources: Sequence[Source]) -> list[type[BaseTask]]:
    try:
        for each in sources:
            compile(each.text, each.path, "exec")
        module = load(source, sources)
        classes = [value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, BaseTask)]
        tasks = [
            task for task in dict.fromkeys(classes) if task.__module__ == module.__name__ and "__task__" in vars(task)
        ]
        for task in tasks:
            task.model_rebuild()
    except SyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: {error.msg}.") from None
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source.path)
        ]
        hint = " A file of your own must be listed before this one under `include`." * isinstance(error, ImportError)
        place = f"{source.path}:{lines[-1]}" if lines else source.path
        problem = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}.{hint}"
        raise InputError(str(error) if str(error).startswith(f"{place} ") else f"{place}: {problem}") from None
    return tasks
