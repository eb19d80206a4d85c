"""What a job's MLflow run should hold, worked out from the workspace without MLflow."""

import platform
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_jsonable_python

from orchestrator.plan.study import Job, Study
from orchestrator.tables import as_text
from orchestrator.task.base import Params, TrainingTask
from orchestrator.task.context import JobFolder
from orchestrator.task.files import File
from orchestrator.task.inputs import Gathered, Input, leaves
from orchestrator.task.keys import digest
from orchestrator.tracking.store import Receipt
from orchestrator.workspace.index import file_name, is_shown, path_of
from orchestrator.workspace.jobs import Attempt, Manifest
from orchestrator.workspace.provenance import describe_jobs, hardware_of, shown_value
from orchestrator.workspace.status import JobStatus

STATUS = {"done": "FINISHED", "running": "RUNNING", "failed": "FAILED", "interrupted": "KILLED"}
MOST_LINKS = 20
LONGEST_KEY, LONGEST_VALUE = 240, 5000


def safe_key(name: str) -> str:
    """A name as MLflow allows it. Where that changes it, a short hash keeps distinct names apart."""
    parts = re.sub(r"[^\w\-./ ]", "_", name).split("/")
    safe = "/".join(part if part.strip(".") else "_" for part in parts)[:LONGEST_KEY]
    safe = re.sub(r"^\.\.", "_", safe)
    return safe if safe == name else f"{safe}-{digest(name)[:4]}"


def _applicable(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The parameters that have a value and an effect, by dotted name."""
    if isinstance(value, Params):
        for name, item in value:
            if name not in value.inapplicable():
                yield from _applicable(item, f"{path}.{name}" if path else name)
    else:
        yield from ((name, item) for name, item in leaves(value, path) if item not in (None, [], ""))


def _as_markdown(text: str) -> str:
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text)


@dataclass(frozen=True)
class RunView:
    job: Job
    status: str
    attempt: Attempt
    folder: JobFolder
    result: Manifest | None
    study: Study
    results: Mapping[str, Manifest]

    @classmethod
    def of(
        cls, job: Job, status: JobStatus, study: Study, results: Mapping[str, Manifest] | None = None
    ) -> Self | None:
        """None for a job that has not begun."""
        result = status.result if status.state == "done" else None
        if (attempt := result.attempt if result else status.attempt) is None:
            return None
        return cls(job, STATUS[status.state], attempt, status.store.folder(attempt), result, study, results or {})

    @property
    def root(self) -> Path:
        """The workspace's."""
        return self.folder.root.parents[2]

    def has_moved(self, receipt: Receipt) -> bool:
        return isinstance(self.job.task, TrainingTask) and receipt.workspace != str(self.root)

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
        return (
            identity.startswith(f"{self.attempt.origin}/") if self.study.plan.is_narrowed else identity == self.identity
        )

    @property
    def cell(self) -> str:
        """Its step and its axis values, in full."""
        labels = self.labels()
        return " ".join(
            [labels.pop("step"), *(f"{name.removeprefix('axis.')}={value}" for name, value in labels.items())]
        )

    @property
    def name(self) -> str:
        """The table of runs cuts long names, so this has only the values, and of a path only its end."""
        return " ".join(value.rstrip("/").rpartition("/")[2] or value for value in self.labels().values())[:LONGEST_KEY]

    def _shown(self, value: Any) -> str:
        if isinstance(value, File):
            return f"{value.path.name} (sha256 {value.digest[:12]})"
        if isinstance(value, Input):
            return self.study.jobs[value.key].cells[0].name
        if isinstance(value, Gathered):
            steps = Counter(self.study.jobs[cell.key].cells[0].step for cell in value)
            return ", ".join(f"{step} ({count} cells)" if count > 1 else step for step, count in steps.items())
        return as_text(to_jsonable_python(value, fallback=str))

    def params(self) -> dict[str, str]:
        """Axis values go by their axis's name, and so displace a parameter of that name unless the two agree."""
        params = {
            name: shown_value(name, self._shown(value))[:LONGEST_VALUE] for name, value in _applicable(self.job.task)
        }
        labels = {name.removeprefix("axis."): value for name, value in self.labels().items() if name != "step"}
        for name, value in labels.items():
            if params.get(name, value) != value:
                params[f"param.{name}"] = params[name]
        return {safe_key(name): value for name, value in (params | labels).items()}

    def tags(self, launch: Mapping[str, Any], address: Callable[[str, str], str]) -> dict[str, str]:
        """`address` gives the link to the runs that have a tag's value."""
        tags = {"step": self.labels()["step"], "task": self.job.task.__task__.name, "orchestrator.cell": self.cell}
        tags["orchestrator.error"] = self.attempt.failure.message if self.attempt.failure else ""
        tags["mlflow.source.name"] = launch.get("plan", {}).get("file", self.study.plan.path.name)
        tags["mlflow.note.content"] = self._description(launch, address)
        if git := launch.get("git"):
            tags |= {"mlflow.source.git.commit": git["commit"], "orchestrator.git_dirty": as_text(git["dirty"])}
        if self.result:
            tags["orchestrator.hardware"] = ", ".join(hardware_of(self.result))
            tags["orchestrator.libraries"] = ", ".join(map(" ".join, self.result.libraries.items()))
            if isinstance(self.job.task, TrainingTask):
                tags["orchestrator.weights"] = str(self._weights())
        return {
            name: text.encode(errors="backslashreplace").decode()[:LONGEST_VALUE] for name, text in tags.items() if text
        }

    def _weights(self) -> Path:
        served = self.job.task.served_model() if isinstance(self.job.task, TrainingTask) else None
        return self.folder.output / (served[1] if served else "")

    def _description(self, launch: Mapping[str, Any], address: Callable[[str, str], str]) -> str:
        study, job = self.study, self.job
        lines = [
            f"Plan: {_as_markdown(study.plan.path.name)}"
            + f", by {_as_markdown(launch.get('command', ''))}" * bool(launch)
        ]
        if self.result and isinstance(job.task, TrainingTask):
            lines.append(f"Weights: {_as_markdown(str(self._weights()))}")
        lines.append(f"Files: {_as_markdown(str(Path('results', file_name(study.plan.name), path_of(job.cells[0]))))}")
        read = [
            f"[{_as_markdown(study.jobs[key].name)}]({address('orchestrator.key', key)})"
            for key in job.inputs[:MOST_LINKS]
        ]
        more = f" and {len(job.inputs) - MOST_LINKS:,} more" * (len(job.inputs) > MOST_LINKS)
        lines += [f"Read: {', '.join(read)}{more}"] * bool(read)
        ends = [f"[{_as_markdown(step)}]({address('step', step)})" for step in study.ends_of(job.key)]
        lines += [f"Reported in: {', '.join(ends)}"] * bool(ends)
        lines += [_as_markdown(f"Without {name}: {why}") for name, why in job.cells[0].missing[:MOST_LINKS]]
        return "\n\n".join(lines)

    def artifacts(self) -> list[Path]:
        paths = (self.folder.output / name for name in (self.result.files if self.result else []) if is_shown(name))
        return [path for path in paths if path.is_file()]

    def notes(self, launch: Mapping[str, Any]) -> dict[str, Any]:
        """Files to write beside them as JSON: its provenance, and a model that points at the workspace's weights."""
        if not self.result:
            return {}
        results = ChainMap({self.job.key: self.result}, self.results)  # type: ignore[arg-type]
        notes: dict[str, Any] = {"provenance.json": {**launch, **describe_jobs(self.study, [self.job.key], results)}}
        if isinstance(self.job.task, TrainingTask) and (served := self.job.task.served_model()):
            flavor = {"loader_module": served[0], "data": "weights.json", "python_version": platform.python_version()}
            notes |= {
                "model/MLmodel": {"flavors": {"python_function": flavor}},
                "model/weights.json": str(self._weights()),
            }
        return notes
