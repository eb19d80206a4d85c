"""Collects a step's table over its finished cells."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.errors import InputError, suggest
from orchestrator.plan.study import Cell, Study
from orchestrator.tables import read_table, stack
from orchestrator.workspace.survey import Standing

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


def results_of(study: Study, standings: dict[str, Standing], step: str) -> StepResults:
    outputs: list[tuple[Cell, Path]] = []
    missing: dict[str, str | None] = {}
    saved: dict[str, None] = {}
    for cell in study.cells_of(step):
        standing = standings[cell.key]
        problem = standing.store.damage(standing.result, "tables") if standing.result else standing.problem
        if standing.result is None or problem:
            missing[cell.name] = problem
            continue
        outputs.append((cell, standing.store.folder(standing.result.attempt).output))
        saved.update(
            (name.removesuffix(".parquet"), None)
            for name in standing.result.files
            if name.endswith(".parquet") and "/" not in name
        )
    declared = study.jobs[study.steps[step][0].key].task.__task__.tables
    return StepResults(
        step, outputs, missing, list(dict.fromkeys([*(name for name in declared if name in saved), *saved]))
    )
