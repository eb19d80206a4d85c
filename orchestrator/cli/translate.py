"""The command that passes standard input through a finished job's model."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.output import say, some
from orchestrator.errors import InputError
from orchestrator.loading import load
from orchestrator.task.packing import located

LINES_AT_ONCE = 1000


def translate(
    plan: options.Plan,
    step: options.Step,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    memory: Annotated[bool, typer.Option("--memory", help="Show the memory's tokens in brackets.")] = False,
) -> None:
    """Translate standard input, a sentence a line, with the model of a training or an evaluation."""
    loaded = load(plan, workspace, overrides or (), where or ())
    jobs = [loaded.study.jobs[key] for key in dict.fromkeys(cell.key for cell in loaded.study.cells_of(step))]
    if len(jobs) > 1:
        raise InputError(f"the step has several cells ({some([job.name for job in jobs])}); choose one with --where.")
    (job,) = jobs

    def output_of(key: str) -> Path:
        standing = loaded.standings[key]
        if standing.result is None:
            raise InputError(f"{job.name} is not done; run the plan first.")
        if damage := standing.store.damage(standing.result, "all"):
            raise InputError(f"{damage}; run the plan again to redo it.")
        return standing.store.folder(standing.result.attempt).output

    task = located(job.task, output_of)
    if (translator := task.translator(output_of(job.key), show_memory=memory)) is None:
        raise InputError(
            f"the step runs {task.__task__.name}, which does not translate; name one that trains or evaluates."
        )
    lines = _input_lines()
    while batch := list(islice(lines, 1 if sys.stdin.isatty() else LINES_AT_ONCE)):
        say("\n".join(translator(batch)))


def _input_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise InputError(f"line {number} of the input is not UTF-8 text; save it as UTF-8.") from None
