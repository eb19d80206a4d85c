"""Packs a task for another process, with its inputs pointing at their folders."""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.task.base import BaseTask
from orchestrator.task.files import File
from orchestrator.task.inputs import Input
from orchestrator.task.keys import cells_of

AnyTask = TypeVar("AnyTask", bound=BaseTask)


def pack(task: BaseTask, locate: Callable[[str], Path | None], frozen: Mapping[File, File]) -> bytes:
    """A task for transport, with every input, however deep, pointing at its folder."""

    class Packer(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Input):
                value = replace(value, location=locate(value.key))
            elif isinstance(value, File):
                value = frozen.get(value, value)
            else:
                return NotImplemented
            return type(value), tuple(getattr(value, each.name) for each in fields(value))

    # Ancestors go first, so that pickling a long chain of steps never recurses through it.
    chain, seen, stack = [], set(), [(task, False)]
    while stack:
        each, inputs_done = stack.pop()
        if inputs_done:
            chain.append(each)
        elif id(each) not in seen:
            seen.add(id(each))
            stack += [(each, True), *((cell.params, False) for cell in cells_of(each))]
    buffer = io.BytesIO()
    Packer(buffer).dump(chain)
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    return pickle.loads(packed)[-1]


def located(task: AnyTask, locate: Callable[[str], Path | None]) -> AnyTask:
    """A copy whose inputs can be read."""
    copy: AnyTask = unpack(pack(task, locate, {})) if any(cells_of(task)) else task
    return copy
