"""A step's table over its finished cells: for the commands, for files and for notebooks."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, JobError, suggest
from orchestrator.plan.study import Cell, Study
from orchestrator.storage import staged_file
from orchestrator.tables import read_table, stack, write_csv, write_jsonl, write_table
from orchestrator.workspace.status import JobStatus

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class StepResults:
    step: str
    outputs: list[tuple[Cell, Path]]
    missing: dict[str, str | None]
    """By a cell's name: what became of its result, if it had one."""
    tables: list[str]
    """The task's main table first."""

    def table(self, name: str | None = None) -> pa.Table:
        if not self.outputs:
            why = next(filter(None, self.missing.values()), "`status` says why")
            raise InputError(f"no cell of the step '{self.step}' is done as the plan now stands; {why}.")
        if not self.tables:
            raise InputError(f"this step has no tables; its files are in {self.outputs[0][1]}.")
        name = name or self.tables[0]
        if name not in self.tables:
            raise InputError(f"this step has no table '{name}'; {suggest(name, self.tables)}")
        having = [(cell, folder) for cell, folder in self.outputs if (folder / f"{name}.parquet").exists()]
        return stack([(cell.axes, read_table(folder, name)) for cell, folder in having])


def results_of(study: Study, statuses: dict[str, JobStatus], step: str) -> StepResults:
    outputs: list[tuple[Cell, Path]] = []
    missing: dict[str, str | None] = {}
    saved: dict[str, None] = {}
    for cell in study.cells_of(step):
        status = statuses[cell.key]
        problem = status.store.damage(status.result, "tables") if status.result else status.problem
        if status.result is None or problem:
            missing[cell.name] = problem
            continue
        outputs.append((cell, status.store.folder(status.result.attempt).output))
        saved.update(
            (name.removesuffix(".parquet"), None)
            for name in status.result.files
            if name.endswith(".parquet") and "/" not in name
        )
    declared = study.jobs[study.steps[step][0].key].task.__task__.tables
    return StepResults(
        step, outputs, missing, list(dict.fromkeys([*(name for name in declared if name in saved), *saved]))
    )


def export(table: pa.Table, path: Path) -> None:
    writers = {".parquet": lambda table, path: write_table(path, table), ".jsonl": write_jsonl, ".csv": write_csv}
    if path.suffix.lower() not in writers:
        raise InputError(f"cannot tell the format of {path}; end its name with .parquet, .jsonl or .csv.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged_file(path) as staging:
            writers[path.suffix.lower()](table, staging)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}.") from None


def results(
    plan: str | Path,
    step: str,
    table: str | None = None,
    *,
    workspace: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    where: Mapping[str, Any] | None = None,
) -> pa.Table:
    """What `orchestrator results` shows: a step's table over its finished cells. Missing cells give a warning."""
    options = [f"--{name}={value}" for name, value in {"table": table, "workspace": workspace}.items() if value]
    for flag, given in {"set": set, "where": where}.items():
        options += [
            f"--{flag}={name}={json.dumps(value, default=str, ensure_ascii=False)}"
            for name, value in (given or {}).items()
        ]
    # In a process of its own, since the caller may have modules of its own that are called `tasks` or `models`.
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "orchestrator",
            "results",
            *options,
            f"--output={folder}/table.parquet",
            "--",
            str(plan),
            step,
        ]
        ended = subprocess.run(command, capture_output=True, text=True)
        if ended.returncode:
            raise (InputError if ended.returncode == 2 else JobError)(ended.stderr.strip().removeprefix("Error: "))
        if ended.stderr.strip():
            warnings.warn(ended.stderr.strip(), stacklevel=2)
        return read_table(Path(folder), "table")
