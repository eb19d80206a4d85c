"""A step's table over its finished cells: for the commands, for notebooks, and in an exported folder."""

from __future__ import annotations

import json
import os
import re
import shutil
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
from orchestrator.storage import staged_file, staged_folder
from orchestrator.tables import as_table, read_table, stack, write_csv, write_jsonl, write_table
from orchestrator.task.base import TrainingTask
from orchestrator.task.context import SYSTEM, JobFolder
from orchestrator.workspace.index import index_page, is_shown, is_weights, path_of
from orchestrator.workspace.provenance import describe_jobs, describe_launch, hardware_of, launch_of
from orchestrator.workspace.status import JobStatus, OpenStudy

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
    unfinished: list[tuple[Cell, list[dict[str, Any]]]]
    """Trainings that have not ended, with their history so far."""

    def lacks(self) -> list[str]:
        """A sentence for each failed cell that these results were made without."""
        return [
            f"Without {name}: {why}"
            for name, why in dict.fromkeys(each for cell, _ in self.outputs for each in cell.missing)
        ]

    def table(self, name: str | None = None) -> pa.Table:
        if self.unfinished and name in (None, "history") and self.tables[:1] in ([], ["history"]):
            parts = [(cell, "done", read_table(folder, "history")) for cell, folder in self.outputs]
            parts += [(cell, "unfinished", as_table(rows)) for cell, rows in self.unfinished]
            return stack([(cell.axes | {"state": state}, table) for cell, state, table in parts])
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


def _logged_rows(folder: JobFolder) -> list[dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {}
    for (name, step), point in folder.read_metrics()[0].items():
        if not name.startswith(SYSTEM):
            rows.setdefault(step, {"step": step})[name] = point.value
    return [rows[step] for step in sorted(rows)]


def results_of(study: Study, statuses: Mapping[str, JobStatus], step: str, *, so_far: bool = False) -> StepResults:
    outputs: list[tuple[Cell, Path]] = []
    missing: dict[str, str | None] = {}
    saved: dict[str, None] = {}
    unfinished = []
    for cell in study.cells_of(step):
        status = statuses[cell.key]
        problem = status.store.damage(status.result, "tables") if status.result else status.problem
        if status.result is None or problem:
            missing[cell.name] = problem or (
                failure.message if (failure := status.attempt and status.attempt.failure) else None
            )
            if so_far and status.attempt and isinstance(task := study.jobs[cell.key].task, TrainingTask):
                rows = task.history_so_far(_logged_rows(status.store.folder(status.attempt)))
                unfinished += [(cell, rows)] * bool(rows)
            continue
        outputs.append((cell, status.store.folder(status.result.attempt).output))
        saved.update(
            (name.removesuffix(".parquet"), None)
            for name in status.result.files
            if name.endswith(".parquet") and "/" not in name
        )
    declared = study.jobs[study.steps[step][0].key].task.__task__.tables
    return StepResults(
        step, outputs, missing, list(dict.fromkeys([*(name for name in declared if name in saved), *saved])), unfinished
    )


def write_file(table: pa.Table, path: Path) -> None:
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


def export(loaded: OpenStudy, folder: Path, *, weights: bool) -> None:
    """Write a folder that stands alone. Nothing in it links outside."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty; name a new folder.")
    study, statuses, more = loaded.study, loaded.statuses, dict[str, list[Path]]()
    done = {key: each.result for key, each in statuses.items() if each.result}
    if not done:
        raise InputError("no job of this plan is done, so there is nothing to export; run it first.")
    if damage := next(
        filter(None, (statuses[key].store.damage(each, "all" if weights else "tables") for key, each in done.items())),
        None,
    ):
        raise InputError(f"{damage}; run the plan again to redo it.")
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with staged_folder(folder.resolve()) as staging:
        for step in study.steps:
            found = results_of(study, statuses, step)
            more[step] = [Path(step, f"{name}.{ending}") for name in found.tables for ending in ("csv", "parquet")]
            for path in more[step]:
                write_file(found.table(path.stem), staging / path)
            for cell, output in found.outputs:
                _copy_files(output, done[cell.key].files, staging / path_of(cell), weights=weights)
        launch = describe_launch(study.plan)
        texts = {re.sub(r"\.\.(?=/)", "_", name): text for name, text in launch["own_tasks"].items()}
        texts = {launch["plan"]["file"]: launch["plan"]["text"], **texts}
        more[""] = [Path("provenance.json"), *(Path("plan.files", name) for name in texts)]
        for name, text in texts.items():
            (staging / "plan.files" / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / "plan.files" / name).write_text(text, encoding="utf-8")
        records = dict.fromkeys(filter(None, (each.attempt.provenance for each in done.values())))
        launches = {record: launch_of(loaded.workspace, record) for record in records}
        latest = launches.get(max(done.values(), key=lambda each: each.finished).attempt.provenance or "", {})
        cells = [
            {"cell": cell.name, "state": statuses[cell.key].state, "key": cell.key}
            | (
                {
                    "launch": each.attempt.provenance,
                    "seconds": round(each.finished - each.attempt.resumed, 1),
                    "hardware": hardware_of(each),
                }
                if (each := done.get(cell.key))
                else {}
            )
            for cell in study.cells
        ]
        provenance = launch | {name: latest.get(name) for name in ("command", "git")} | describe_jobs(study, done, done)
        if provenance["git"] and (latest["plan"]["text"], latest["own_tasks"]) != (
            launch["plan"]["text"],
            launch["own_tasks"],
        ):
            provenance["git"] = provenance["git"] | {"dirty": True}
        text = json.dumps(provenance | {"cells": cells, "launches": launches}, indent=1)
        (staging / "provenance.json").write_text(text, encoding="utf-8")
        page = index_page(loaded.workspace, study, statuses, lambda name: not name.endswith(".parquet"), more)
        (staging / "index.html").write_text(page, "utf-8", "backslashreplace")


def _copy_files(output: Path, names: list[str], target: Path, *, weights: bool) -> None:
    """Tables are left to the step. A model is its whole folder, without the optimiser's state."""
    models = {Path(name).parts[0] for name in names if is_weights(name) and Path(name).name != "optimizer.safetensors"}
    for name in names:
        if (is_shown(name) and not name.endswith(".parquet")) or (weights and Path(name).parts[0] in models):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            is_inner = (output / name).is_symlink() and (output / name).resolve().is_relative_to(output)
            if is_inner and not is_shown(name):
                (target / name).symlink_to(os.path.relpath((output / name).resolve(), (output / name).parent))
            elif (output / name).is_file():
                shutil.copyfile(output / name, target / name)
