"""Results as Arrow tables, for notebooks and scripts."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, JobError
from orchestrator.tables import read_table

if TYPE_CHECKING:
    import pyarrow as pa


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
