"""How results were made: by which plan, command and code, from which models and files, where and when."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from orchestrator.errors import without_password
from orchestrator.plan.reader import Plan
from orchestrator.plan.study import Study
from orchestrator.storage import read_json, write_json
from orchestrator.task.files import File, origin
from orchestrator.task.inputs import leaves
from orchestrator.task.keys import digest
from orchestrator.workspace.jobs import Manifest
from orchestrator.workspace.workspace import Workspace

_SECRET_NAME = (
    r"(?:\w*(?:secret|password|passwd|api_?key|credential)s?(?:_\w*key\w*)?"
    r"|(?:\w*(?:hf|hub|api|auth|access|bearer|session|lab|wandb|tracking)_?)?token)"
)
"""Not every token is one: here most are a model's, such as `eos_token`."""


def without_secrets(text: str, *, is_code: bool = False) -> str:
    """Less passwords in addresses, the hub's tokens, and the values of names and variables that suggest a secret."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search(r"(?i)(token|secret|password|key|credentials?)(_|$)", name):
            text = text.replace(value, "[hidden]")
    text = without_password(re.sub(r"\bhf_\w{20,}", "[hidden]", text))
    value = r""""[^"\n]{8,}"|'[^'\n]{8,}'""" + ("" if is_code else r"""|[^\s,}\]$'"\[{][^\s,}'"]{7,}""")
    return re.sub(rf"""(?i)(\b{_SECRET_NAME}["']?(?:: str)? ?[:=] ?)({value})""", r'\1"[hidden]"', text)


def shown_value(name: str, value: str) -> str:
    return (
        "[hidden]" if len(value) >= 8 and re.fullmatch(rf"(?i)(.*\.)?{_SECRET_NAME}", name) else without_secrets(value)
    )


def launcher(plan: Plan) -> dict[str, Any]:
    """This process's command, and the commit of the repository that holds the plan."""
    git = None
    with suppress(OSError, subprocess.SubprocessError):
        commit, changes = (
            subprocess.run(["git", *command], cwd=plan.path.parent, capture_output=True, check=True, timeout=20).stdout
            for command in (["rev-parse", "HEAD"], ["status", "--porcelain", "--untracked-files=no"])
        )
        own = [plan.path, *(source.path for source in plan.registry.sources)]
        tracked = subprocess.run(
            ["git", "ls-files", "--error-unmatch", *own], cwd=plan.path.parent, capture_output=True
        )
        git = {"commit": commit.decode().strip(), "dirty": bool(changes or tracked.returncode)}
    return {"command": without_secrets(shlex.join(["orchestrator", *sys.argv[1:]])), "git": git}


def describe_launch(plan: Plan) -> dict[str, Any]:
    return {
        "plan": {
            "name": plan.name,
            "file": plan.path.name,
            "text": without_secrets(plan.text),
            "set": list(map(without_secrets, plan.overrides)),
            "where": list(plan.where),
        },
        **(origin().launcher or launcher(plan)),
        "own_tasks": {
            os.path.relpath(source.path, plan.path.parent): without_secrets(source.text, is_code=True)
            for source in plan.registry.sources
        },
    }


def record_launch_provenance(workspace: Workspace, plan: Plan) -> str:
    """Returns the id under which it is kept."""
    described = describe_launch(plan)
    (path := workspace.root / "provenance" / f"{digest(described)}.json").parent.mkdir(exist_ok=True)
    write_json(path, described)
    return path.stem


def launch_of(workspace: Workspace, record: str | None) -> dict[str, Any]:
    """Empty for work of a release that kept no such record."""
    return (record and read_json(workspace.root / "provenance" / f"{record}.json")) or {}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def hardware_of(result: Manifest) -> list[str]:
    places = (
        f"{place['host']} ({place.get('gpu') or str(place['threads']) + ' threads'})" for place in result.hardware
    )
    return list(dict.fromkeys(places))


def describe_jobs(study: Study, keys: Iterable[str], results: Mapping[str, Manifest]) -> dict[str, Any]:
    """These jobs and all that they were made from."""
    models, files, libraries = {}, {}, dict[str, set[str]]()
    for key in (needed := sorted(study.with_inputs(keys))):
        values = dict(leaves(study.jobs[key].task))
        for name, value in values.items():
            if isinstance(value, File):
                files[value.path.name, value.digest] = {"name": value.path.name, "sha256": value.digest}
            elif name.endswith(".commit"):
                models[value] = {"name": values.get(name.removesuffix("commit") + "name"), "commit": value}
    done = [results[key] for key in needed if key in results]
    for name, version in (pair for result in done for pair in result.libraries.items()):
        libraries.setdefault(name, set()).add(version)
    return {
        "models": list(models.values()),
        "files": list(files.values()),
        "libraries": {name: ", ".join(sorted(versions)) for name, versions in libraries.items()},
        "hardware": sorted({place for result in done for place in hardware_of(result)}),
        "started": _date(min(result.attempt.started for result in done)) if done else None,
        "finished": _date(max(result.finished for result in done)) if done else None,
        "jobs": len(done),
        "job_seconds": round(sum(result.finished - result.attempt.resumed for result in done), 1),
    }
