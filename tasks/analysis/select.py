"""`select`: ranks gathered cells, and then stands for the best of them."""

import math
from statistics import fmean
from typing import Self

from pydantic import model_validator

from orchestrator import Context, Gathered, Input, InputError, Task, suggest
from tasks.analysis.rows import coordinate_names, describe, grouped, matches, require_columns, uniform
from tasks.fields import Several, Where


class Select(Task, name="select", version=1, tables=["ranking"]):
    """Choose the best of some cells. Later steps get that cell in this step's place."""

    among: Gathered
    """A step, or several as {label: $step}."""
    min: str | None = None
    """The column or metric that should be lowest. Over a training's steps, its best value counts."""
    max: str | None = None
    """Or the one that should be highest."""
    over: Several[str] = []
    """The axes that are replicates. They are averaged first, and the winner is the best group's best cell."""
    table: str | None = None
    """The table with that column, by default the main one."""
    where: Where = {}
    """The rows of it that count, as in {condition: repeat}. Several are averaged."""

    @model_validator(mode="after")
    def _one_direction(self) -> Self:
        if bool(self.min) == bool(self.max):
            raise InputError("give either `min` or `max`.")
        if axis := next((axis for axis in self.over if axis not in coordinate_names(self.among)), None):
            fix = suggest(axis, coordinate_names(self.among))
            raise InputError(f"'{axis}' is not an axis that this step gathers; {fix}", field="over")
        return self

    def candidates(self) -> list[Input]:
        return list(self.among)

    def _cost(self, cell: Input) -> float:
        """Lower is better. A value that is no number comes last."""
        name, sign = str(self.min or self.max), 1 if self.min else -1
        saved = [path.stem for path in cell.folder.glob("*.parquet")]
        table = self.table or next(iter(cell.params.__task__.tables or saved * (len(saved) == 1)), None)
        rows, metrics = cell.table(table).to_pylist() if table else [], cell.metrics()
        if not (rows and name in rows[0]):
            require_columns([name], [*(rows[0] if rows else ()), *metrics], "min" if self.min else "max")
            rows = [{"step": step, name: value} for step, value in metrics[name].items()]
        require_columns(self.where, rows[0], "where")
        rows = [row for row in rows if matches(row, self.where) and row[name] is not None]
        if not rows or not isinstance(rows[0][name], int | float):
            raise InputError(f"a cell has no number as its {name}; check the name and `where`.")
        costs = (sign * fmean(row[name] for row in part) for _, part in grouped(rows, ["step"]))
        return min((cost for cost in costs if not math.isnan(cost)), default=math.inf)

    def run(self, context: Context) -> None:
        name, sign = str(self.min or self.max), 1 if self.min else -1
        cells = [
            where | {"$cell": cell, "$cost": self._cost(cell)}
            for cell, where in zip(self.among, self.among.coordinates(), strict=True)
        ]
        groups = grouped(cells, [axis for axis in coordinate_names(self.among) if axis not in self.over])
        costs = [sum(row["$cost"] for row in members) / len(members) for _, members in groups]
        # A setting whose other seeds have diverged must not win on the one that is left.
        lacks = [-len(members) * bool(self.among.missing) for _, members in groups]
        order = sorted(range(len(groups)), key=lambda at: (lacks[at], costs[at]))
        winner = min(groups[order[0]][1], key=lambda row: row["$cost"])
        own = ("rank", name, "replicates")
        ranking = [
            {"rank": rank}
            | {axis + "_axis" * (axis in own): level for axis, level in groups[at][0].items()}
            | {name: sign * costs[at], "replicates": len(groups[at][1])}
            for rank, at in enumerate(order, 1)
        ]
        chosen = describe({axis: winner.get(axis) for axis in coordinate_names(self.among)}) or "the only cell"
        context.save("ranking", uniform(ranking), f"Chose {chosen}.")
        context.log({name: sign * costs[order[0]]})
        context.choose(winner["$cell"].key)
