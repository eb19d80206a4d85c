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
    outputs: list[tuple[Cell, Path]]
    missing: list[Cell]
    tables: list[str]
    """The task's main table first."""

    def table(self, name: str | None = None) -> pa.Table:
        if not self.outputs:
            raise InputError(
                f"no cell of the step '{self.missing[0].step}' is done as the plan now stands; `status` says why."
            )
        if not self.tables:
            raise InputError(f"this step has no tables; its files are in {self.outputs[0][1]}.")
        name = name or self.tables[0]
        if name not in self.tables:
            raise InputError(f"this step has no table '{name}'; {suggest(name, self.tables)}")
        having = [(cell, folder) for cell, folder in self.outputs if (folder / f"{name}.parquet").exists()]
        return stack([(cell.axes, read_table(folder, name)) for cell, folder in having])


def results_of(study: Study, standings: dict[str, Standing], step: str) -> StepResults:
    outputs, missing = [], []
    saved: dict[str, None] = {}
    for cell in study.cells_of(step):
        standing = standings[cell.key]
        if standing.result is None:
            missing.append(cell)
            continue
        outputs.append((cell, standing.store.folder(standing.result.attempt).output))
        saved.update(
            (name.removesuffix(".parquet"), None)
            for name in standing.result.files
            if name.endswith(".parquet") and "/" not in name
        )
    declared = study.jobs[study.steps[step][0].key].task.__task__.tables
    return StepResults(outputs, missing, list(dict.fromkeys([*(name for name in declared if name in saved), *saved])))
