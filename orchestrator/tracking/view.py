"""What a job's MLflow run should hold, worked out from the workspace without MLflow."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_jsonable_python

from orchestrator.plan.study import Job
from orchestrator.tables import as_text
from orchestrator.task.files import File
from orchestrator.task.folder import JobFolder
from orchestrator.task.inputs import Gathered, Input
from orchestrator.task.keys import digest, leaves
from orchestrator.workspace.records import Attempt, Manifest
from orchestrator.workspace.survey import Standing

STATUS = {"done": "FINISHED", "running": "RUNNING", "failed": "FAILED", "interrupted": "KILLED"}
LONGEST_KEY, LONGEST_VALUE = 240, 5000


def safe_key(name: str) -> str:
    """A name as MLflow allows it. Where that changes it, a short hash keeps distinct names apart."""
    parts = re.sub(r"[^\w\-./ ]", "_", name).split("/")
    safe = "/".join(part if part.strip(".") else "_" for part in parts)[:LONGEST_KEY]
    safe = re.sub(r"^\.\.", "_", safe)
    return safe if safe == name else f"{safe}-{digest(name)[:4]}"


def _shown(value: Any) -> str:
    if isinstance(value, File):
        return f"{value.path.name} (sha256 {value.digest[:12]})"
    if isinstance(value, Input):
        return f"job {value.key}"
    if isinstance(value, Gathered):
        return f"{len(value)} jobs"
    return as_text(to_jsonable_python(value, fallback=str))[:LONGEST_VALUE]


@dataclass(frozen=True)
class RunView:
    job: Job
    status: str
    attempt: Attempt
    folder: JobFolder
    result: Manifest | None
    partial: bool

    @classmethod
    def of(cls, job: Job, standing: Standing, *, partial: bool) -> Self | None:
        """None for a job that has not begun."""
        result = standing.result if standing.state == "done" else None
        attempt = result.attempt if result else standing.attempt
        return (
            cls(job, STATUS[standing.state], attempt, standing.store.folder(attempt), result, partial)
            if attempt
            else None
        )

    def labels(self) -> dict[str, str]:
        """The step and the axis values. Where cells share the job, all of theirs."""
        values: dict[str, set[str]] = {}
        for cell in self.job.cells:
            for name, value in [("step", cell.step), *((f"axis.{axis}", value) for axis, value in cell.axes.items())]:
                values.setdefault(name, set()).add(as_text(value))
        return {name: ", ".join(sorted(each))[:LONGEST_VALUE] for name, each in values.items()}

    @property
    def identity(self) -> str:
        return f"{self.attempt.origin}/{digest(self.labels())}"

    def accepts(self, identity: str) -> bool:
        """Params cannot be changed in MLflow, so a run that is not accepted is written anew.

        A launch that sees only some of a job's cells leaves the labels as they are.
        """
        return identity.startswith(f"{self.attempt.origin}/") if self.partial else identity == self.identity

    @property
    def name(self) -> str:
        labels = self.labels()
        step = labels.pop("step")
        return " ".join([step, *(f"{name.removeprefix('axis.')}={value}" for name, value in labels.items())])[
            :LONGEST_KEY
        ]

    def params(self) -> dict[str, str]:
        """Axis values go by their axis's name, and so displace a parameter of that name unless the two agree."""
        params = {name: _shown(value) for name, value in leaves(self.job.task) if value is not None}
        labels = {name.removeprefix("axis."): value for name, value in self.labels().items() if name != "step"}
        for name, value in labels.items():
            if params.get(name, value) != value:
                params[f"param.{name}"] = params[name]
        return {safe_key(name): value for name, value in (params | labels).items()}

    def tags(self) -> dict[str, str]:
        tags = {"step": self.labels()["step"], "task": self.job.task.__task__.name}
        tags["orchestrator.error"] = self.attempt.failure.message[:LONGEST_VALUE] if self.attempt.failure else ""
        if self.result:
            hardware = (
                f"{place['host']} ({place.get('gpu') or str(place['threads']) + ' threads'})"
                for place in self.result.hardware
            )
            tags["orchestrator.hardware"] = ", ".join(dict.fromkeys(hardware))[:LONGEST_VALUE]
            tags["orchestrator.libraries"] = ", ".join(
                f"{name} {version}" for name, version in self.result.libraries.items()
            )
        return {name: value.encode(errors="backslashreplace").decode() for name, value in tags.items() if value}

    def artifacts(self) -> list[Path]:
        """The result's loose files and figures. Other folders hold weights and tokens, which stay in the workspace."""
        names = self.result.files if self.result else []
        paths = (self.folder.output / name for name in names if "/" not in name or name.startswith("figures/"))
        return [path for path in paths if path.is_file() and path.name.isprintable()]
